"""A program that has yet to start when its nodes go must not leave the job idle until its end."""

import asyncio
import math

import psutil
from support.site import until

from dask_oarnight.night.common import plan
from dask_oarnight.night.supervisor.node_table import NodeTable
from dask_oarnight.night.supervisor.script_process import turn

NOTE_AGENT = ["--health-check", 'echo $PPID >"$OARNIGHT_DIRECTORY/agent"']


def lose_the_node(site, run):
    psutil.Process(int(site.lines("agent")[0])).kill()
    until(lambda: "local-1 is lost" in site.log(run, "supervisor"))


def test_a_slow_node_is_waited_for_once_the_ready_one_is_lost():
    table = NodeTable(["prompt", "slow"])
    prompt, slow = table.nodes.values()
    prompt.has_offered = True
    table.refresh(prompt)
    prompt.trouble, table.patient = "lost", False
    assert not table.is_settled

    slow.has_offered = True
    table.refresh(slow)
    assert table.is_settled
    assert table.ready == [slow]


def test_ranks_whose_node_is_lost_while_they_wait_their_turn_are_interrupted(local):
    async def lose_it_during_anothers_turn():
        async with turn(local.state, str(local.directory), give_up=math.inf):
            run = local.submit("true", "--ranks-per-node", 1, *NOTE_AGENT, name="run.sh")
            until(plan.host_file(local.folder(run), 1).exists)
            lose_the_node(local, run)
        return run

    local.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    run = asyncio.run(lose_it_during_anothers_turn())
    assert local.finish(run, "INTERRUPTED")["reason"].startswith("No node is left")


def test_a_fix_that_comes_after_the_last_node_is_lost_ends_the_hold(local):
    run = local.submit("exit 1", "--hold-on-failure", "5m", *NOTE_AGENT, name="run.sh")
    until(lambda: local.status(run)["held_until"])
    lose_the_node(local, run)
    local.write("run.sh", "echo mended")
    local.oarnight("update", run)
    assert local.finish(run, "INTERRUPTED")["reason"].startswith("No node is left")
