"""The parts of hang detection and of a hold, in this process."""

import asyncio
import os
import threading
import time
from types import SimpleNamespace

import pytest
from distributed import Client, Scheduler, Worker

from dask_oarnight import dask_internals
from dask_oarnight.night.agent.task_watch import is_a_gpu_busy
from dask_oarnight.night.inspection import task_table
from dask_oarnight.night.scheduler import timeouts
from dask_oarnight.night.scheduler.reroute import Rerouter
from dask_oarnight.night.scheduler.unplaceable import UnplaceableTasks
from dask_oarnight.night.supervisor.account import Account, Ending
from dask_oarnight.night.supervisor.hangs import describe
from dask_oarnight.night.supervisor.hold import Hold
from dask_oarnight.options.request import Request
from dask_oarnight.runs import events
from dask_oarnight.runs.states import Status
from dask_oarnight.runs.update_log import UpdateLog
from dask_oarnight.tracking.refresh import refresh_status
from dask_oarnight.transport import messages

QUIET = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
release = threading.Event()


def on_two_nodes(test):
    async def run(tmp_path):
        release.clear()
        async with (
            Scheduler(host="127.0.0.1", **QUIET) as scheduler,
            Worker(scheduler.address, name="a-0", nthreads=2, resources={"GPU": 1}, **QUIET) as first,
            Worker(scheduler.address, name="b-0", nthreads=1, **QUIET),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            try:
                await asyncio.wait_for(test(scheduler, first, client, tmp_path), 60)
            finally:
                release.set()

    return lambda tmp_path: asyncio.run(run(tmp_path))


async def until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.01)
    return value


def hang_on_the_first_node(*_):
    import sys

    from distributed import get_worker

    if get_worker().name == "a-0":
        next(m for name, m in sys.modules.items() if name.endswith("test_hangs")).release.wait()
    return get_worker().name


@on_two_nodes
async def test_an_overdue_task_fails_like_any_other_and_its_neighbours_lose_nothing(
    scheduler, worker, client, folder
):
    table, sent = task_table.TaskTable(folder, "a-0"), []
    dask_internals.follow_tasks(worker, table.begin, table.set_thread, table.end)
    rerouter = Rerouter(scheduler, Request(retry_elsewhere=2), None, None, print)
    rerouter.install()
    scheduler.add_plugin(rerouter)
    for address in scheduler.workers:
        rerouter.add_worker(scheduler, address)
    scattered = await client.scatter(41, workers=["a-0"])
    pinned = client.submit(hang_on_the_first_node, key="pinned" * 100, workers=["a-0"])
    free = client.submit(hang_on_the_first_node, key="free", workers=["a-0"], allow_other_workers=True)

    def running():
        (seen,) = task_table.read_all(folder)
        return len([entry for entry in seen.entries if entry.thread]) == 2 and seen.entries

    tasks = [messages.RunningTask(entry.label, "a-0", 9, "line 3") for entry in await until(running)]
    report = messages.decode(messages.Overdue("a-0", 7, tasks).encode())
    await timeouts.Timeouts(scheduler, 8, sent.append).end(report)
    with pytest.raises(TimeoutError, match=r"longer than task_timeout \(8 s\). It was at line 3"):
        await pinned
    assert (await free, await scattered, sent[-1]) == ("b-0", 41, messages.KillWorker("a-0", 7))
    release.set()
    await until(lambda: not next(task_table.read_all(folder)).entries)


@on_two_nodes
async def test_a_task_that_no_worker_can_take_is_named_once(scheduler, worker, client, folder):
    told = []
    plugin = UnplaceableTasks(scheduler, ["a", "b", "late.site"], told.append)
    scheduler.add_plugin(plugin)
    demands = {
        "two-gpus": {"resources": {"GPU": 2}},
        "misspelt": {"workers": ["c-0"]},
        "early": {"workers": ["late"]},
        "one-gpu": {"resources": {"GPU": 1}},
        "wishful": {"workers": ["c-0"], "allow_other_workers": True},
    }
    futures = {key: client.submit(abs, 1, key=key, **options) for key, options in demands.items()}
    await client.gather([futures["one-gpu"], futures["wishful"]])
    for seconds in (0, 5, 6):
        plugin.look(time.monotonic() + seconds)
    (words,) = told
    assert "two-gpus: none has the resources GPU=2" in words
    assert "misspelt: workers=['c-0'] names none that is there. The workers are a-0, b-0." in words
    assert "early" not in words
    plugin.look(time.monotonic() + 100)
    assert told[1].startswith("No worker can take early")


@pytest.mark.parametrize(
    ("use", "loss"),
    [
        (
            lambda changed: dask_internals.follow_tasks(changed, None, None, None),
            "tasks that hang are not named",
        ),
        (
            lambda changed: dask_internals.fail_task(changed, changed, "", ValueError()),
            "starts again instead",
        ),
        (dask_internals.demands, "no worker can take is not named"),
    ],
)
def test_a_dask_without_the_private_parts_gets_a_warning(monkeypatch, use, loss):
    monkeypatch.setattr(dask_internals, "fallbacks", [])
    with pytest.warns(UserWarning, match=loss):
        use(SimpleNamespace())


@pytest.mark.parametrize(("output", "is_busy"), [("0\n97", True), ("0\n0", False), ("[N/A]", False)])
def test_a_gpu_counts_as_work(tmp_path, monkeypatch, output, is_busy):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert is_a_gpu_busy(["0", "1"]) is is_busy


def test_tasks_at_one_place_share_a_sentence():
    tasks = [
        messages.RunningTask(name, "n-1-0", 60, stack)
        for name, stack in zip("abc", ["x", None, "x"], strict=True)
    ]
    assert describe(tasks) == [
        "Tasks a (on n-1, for 1 min), c (on n-1, for 1 min) are at x.",
        "Task b (on n-1, for 1 min) is running.",
    ]


@pytest.fixture
def held(simulated_slurm):
    """A run whose hold has begun, and is cut short. Gives the run, and what the supervisor would conclude."""
    folder = simulated_slurm.book(hold_on_failure="2h")
    simulated_slurm.start(folder, *simulated_slurm.system.live())
    hold = Hold(folder, 1, Account(folder, 1), notify=lambda: None)
    plan = SimpleNamespace(deadline=simulated_slurm.now + 3000, code_version=1)
    failure = Ending(Status.FAILED, "A typo.", 1)

    async def begin():
        waiting = asyncio.create_task(hold.wait_for_fix(failure, plan, lambda: False))
        await asyncio.sleep(0)
        waiting.cancel()

    asyncio.run(begin())
    assert folder.history().current.hold.until == plan.deadline
    return folder, lambda status: hold.ending(Ending(status, "Stopped.")).status


@pytest.mark.parametrize(
    ("cause", "ending"), [("TIMED_OUT", "FAILED"), ("INTERRUPTED", "FAILED"), ("CANCELLED",) * 2]
)
def test_a_hold_that_is_cut_short_is_the_scripts_failure_and_takes_no_more_updates(held, cause, ending):
    folder, conclude = held
    assert conclude(Status(cause)) == ending
    assert not UpdateLog(folder, 1).offer(events.Updated(attempt=1, code=2))


def test_a_fix_that_comes_as_the_job_is_stopped_is_left_for_the_next_attempt(held):
    folder, conclude = held
    assert UpdateLog(folder, 1).offer(events.Updated(attempt=1, code=2))
    assert conclude(Status.INTERRUPTED) == "INTERRUPTED"


def test_a_held_job_that_is_killed_is_not_continued(held, simulated_slurm):
    simulated_slurm.end(held[0], *simulated_slurm.system.live())
    history = refresh_status(held[0]).history
    assert (history.status, history.reason, len(history.attempts)) == ("FAILED", "A typo.", 1)
