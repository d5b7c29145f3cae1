"""Who is blamed when an agent does not start, and how long a slow one is waited for."""

import asyncio
from types import SimpleNamespace

import pytest

from dask_oarnight import backends
from dask_oarnight.night.supervisor import agent_launcher
from dask_oarnight.night.supervisor.node_table import NodeTable
from dask_oarnight.night.supervisor.server import SupervisorServer
from dask_oarnight.options.request import Request
from dask_oarnight.runs.paths import RunPaths


def new_server(tmp_path, told):
    owner = SimpleNamespace(
        note=told.append,
        nodes_settled=lambda: None,
        node_failed=lambda node: None,
        abort=lambda *why: told.append(why),
    )
    folder = RunPaths(tmp_path)
    folder.record, folder.request = SimpleNamespace(automatic_interface=False), Request()
    folder.logs(1).mkdir(parents=True)
    return SupervisorServer(owner, folder, NodeTable(["head", "other"]), walltime=3600), folder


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

    def start(command, log, environment):
        logs.append(log.name)
        log.write_text(output)
        return SimpleNamespace(exit=asyncio.ensure_future(asyncio.sleep(0, status)))

    async def launch():
        server, folder = new_server(tmp_path, [])
        server.node_table.nodes["head"].was_ready = True
        launcher = agent_launcher.AgentLauncher(folder, 1, backend, SimpleNamespace(start=start), server)
        await launcher.launch(server.node_table.nodes["other"], None)
        return server.node_table

    node_table = asyncio.run(launch())
    assert output in node_table.nodes["other"].reason
    assert bool(node_table.to_blame("head")) is is_blamed
    assert logs == ["launch-other.log"] * 2, "it is tried again, and never writes in the node's own log"


def test_a_slow_first_start_is_told_and_waited_for(tmp_path):
    async def start_slowly():
        server, _ = new_server(tmp_path, told)
        server.node_table.nodes["head"].workers = {"head-0": [1, 1]}
        server._changed(server.node_table.nodes["head"])
        server._warn_of_slow_nodes()
        return server

    told = []
    server = asyncio.run(start_slowly())
    assert (server._starvation, len(server.node_table.usable)) == (None, 2)
    assert told == ["Still starting after 5 min: head, other. The run waits for them."]


def test_files_that_were_lost_with_a_node_are_named():
    node_table = NodeTable(["head", "other"])
    for node in node_table.nodes.values():
        node.has_worked = True
    node_table.nodes["head"].unmatched = ["*.csv"]
    assert [node.name for node in node_table.silent("head")] == ["other"]
    node_table.nodes["other"].unmatched = []
    assert node_table.silent("head") == node_table.unmatched_notes() == []
