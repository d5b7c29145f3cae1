"""Who is blamed when an agent does not start, and how long a slow one is waited for."""

import asyncio
from types import SimpleNamespace

import pytest

from dask_oarnight import backends
from dask_oarnight.night import agent_launcher
from dask_oarnight.night.hub import Hub
from dask_oarnight.night.roster import Roster
from dask_oarnight.request import Request


def new_hub(tmp_path, told):
    owner = SimpleNamespace(
        note=told.append, node_failed=lambda node: None, abort=lambda *why: told.append(why)
    )
    folder = SimpleNamespace(record={}, request=Request(), logs=lambda attempt: tmp_path, launcher=tmp_path)
    return Hub(owner, folder, Roster(["head", "other"])), folder


@pytest.mark.parametrize(
    ("system", "status", "output", "is_blamed"),
    [
        (
            "slurm",
            1,
            "srun: error: Unable to create step for job 2: More processors requested than permitted",
            False,
        ),
        (
            "slurm",
            1,
            "srun: error: Task launch for StepId=2.0 failed on node other: Communication connection failure",
            True,
        ),
        ("oar", 127, "/bin/sh: 0: cannot open /home/a/launch: No such file", False),
        ("oar", 255, "ssh: connect to host other port 6667: Connection refused", True),
        ("pbs", 0, "pbsdsh: task 0x00000000 exit status 127", False),
    ],
)
def test_only_the_nodes_own_fault_puts_it_on_the_bad_list(
    tmp_path, monkeypatch, system, status, output, is_blamed
):
    monkeypatch.setattr(agent_launcher, "_PAUSES", (0, 0))
    backend, logs = backends.load(system, tmp_path), []
    backend.on_node = lambda node, command, request: command

    def start(command, log):
        logs.append(log.name)
        log.write_text(output)
        return SimpleNamespace(exit=asyncio.ensure_future(asyncio.sleep(0, status)))

    async def launch():
        hub, folder = new_hub(tmp_path, [])
        hub.roster.nodes["head"].was_ready = True
        launcher = agent_launcher.AgentLauncher(folder, 1, backend, SimpleNamespace(start=start), hub)
        await launcher.launch(hub.roster.nodes["other"], None)
        return hub.roster

    roster = asyncio.run(launch())
    assert output in roster.nodes["other"].reason
    assert bool(roster.to_blame("head")) is is_blamed
    assert logs == ["launch-other.log"] * 2, "it is tried again, and never writes in the node's own log"


def test_a_slow_first_start_is_told_and_waited_for(tmp_path):
    async def start_slowly():
        hub, _ = new_hub(tmp_path, told)
        hub.roster.nodes["head"].workers = {"head-0": [1, 1]}
        hub._changed(hub.roster.nodes["head"])
        hub._warn_of_slow_nodes()
        return hub

    told = []
    hub = asyncio.run(start_slowly())
    assert (hub._starvation, len(hub.roster.usable)) == (None, 2)
    assert told == ["Still starting after 5 min: head, other. The run waits for them."]


def test_files_that_were_lost_with_a_node_are_named():
    roster = Roster(["head", "other"])
    for node in roster.nodes.values():
        node.workers = {"worker": [1, 1]}
    roster.nodes["head"].unmatched = ["*.csv"]
    assert "brought theirs home: other." in roster.staging_notes(1)[0]
    roster.nodes["other"].unmatched = []
    assert roster.staging_notes(1) == []
