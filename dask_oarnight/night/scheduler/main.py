"""The scheduler's process: Dask's scheduler, with the run's plugins and its link to the supervisor."""

import asyncio
import gc
import os
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status

from dask_oarnight import dask_internals
from dask_oarnight.dask_internals import gpu_work
from dask_oarnight.night.common import process
from dask_oarnight.night.common.plan import LOOPBACK, Plan
from dask_oarnight.night.scheduler import dashboard
from dask_oarnight.night.scheduler.leftovers import Leftovers
from dask_oarnight.night.scheduler.node_checks import NodeChecks
from dask_oarnight.night.scheduler.paused import PausedWorkers
from dask_oarnight.night.scheduler.recorder import MetricsRecorder
from dask_oarnight.night.scheduler.replacement import RuinedWorkers
from dask_oarnight.night.scheduler.reroute import Rerouter
from dask_oarnight.night.scheduler.timeouts import Timeouts
from dask_oarnight.night.scheduler.unplaceable import UnplaceableTasks
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link
from dask_oarnight.transport.tls import dask_security

if TYPE_CHECKING:
    from dask_oarnight.night.scheduler.autosave import Autosaver

# The address is in the plan, and the dashboard is ours to set up.
_HANDLED_OPTIONS = ("host", "port", "interface", "dashboard", "dashboard_address")


def serve_scheduler(folder: RunFolder, attempt: int) -> None:
    plan = Plan.read(folder, attempt)
    process.enter(folder, attempt, plan)
    process.apply_dask_settings(folder)
    process.hush_closed_connections()
    gpu_work.ignore_broken_nvml()
    # As "dask scheduler" does: the default thresholds spend much of a busy scheduler's time.
    gc.set_threshold(*(threshold * 3 for threshold in gc.get_threshold()))
    asyncio.run(_serve(folder, attempt, plan))


async def _serve(folder: RunFolder, attempt: int, plan: Plan) -> None:
    given = folder.request.scheduler_options or {}
    options = {name: value for name, value in given.items() if name not in _HANDLED_OPTIONS}
    port = str(given.get("dashboard_address") or "").rpartition(":")[2] or "0"
    scheduler = Scheduler(
        host=plan.scheduler,
        protocol=plan.scheduler.partition("://")[0],
        security=dask_security(folder),
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:{port}",
        **options,
    )
    # The job ends with the script, which may work alone for hours, or call client.shutdown() and go on.
    dask_internals.stay_open(scheduler)
    dask_internals.accept_names(scheduler, partial(workers_of_node, scheduler))
    token = folder.dashboard_token.read_text()
    pages = dashboard.protect(scheduler, token, given.get("http_prefix") or "/", given.get("dashboard", True))
    try:
        await scheduler
    except RuntimeError as error:
        # The run's account quotes our last line, and Dask's own names no cause.
        raise error.__cause__ or error from None
    link = await Link.open(plan.supervisor, folder.certificate)
    autosaver = _start_autosave(scheduler, folder, attempt, plan, link)
    recorder = MetricsRecorder(scheduler, folder, attempt)
    orders = _SupervisorPlugin(scheduler, link, autosaver)
    checks, leftovers = NodeChecks(scheduler, folder.request, plan, link.send), Leftovers(scheduler)
    rerouter = Rerouter(scheduler, folder.request, checks, orders.retire, recorder.count_retry)
    unplaceable = UnplaceableTasks(
        scheduler, plan.nodes, lambda words: link.send(messages.Unplaceable(words))
    )
    timeouts = Timeouts(scheduler, folder.request.task_timeout or 0, link.send)
    for plugin in (recorder, orders, rerouter, unplaceable, leftovers, RuinedWorkers(scheduler, link.send)):
        scheduler.add_plugin(plugin)
    rerouter.install()
    link.send(messages.SchedulerGreeting(pages))
    dask_internals.probe()
    for words in dask_internals.fallbacks:
        link.send(messages.AddNote(words))
    orders.spawn(recorder.record())
    orders.spawn(unplaceable.watch())
    orders.spawn(PausedWorkers(scheduler, link.send, orders.set_aside).watch())
    orders.spawn(_exit_when_closed(scheduler))
    async for message in link:
        match message:
            case messages.Stop(patience):
                orders.spawn(orders.stop_workers(patience))
            case messages.DropNode(node):
                orders.spawn(orders.drop(node))
            case messages.Overdue():
                orders.spawn(timeouts.end(message))
            case messages.NodeChecked():
                checks.hear(message)
            case messages.AwaitTasks(is_stopping):
                orders.spawn(_await_tasks(leftovers, link, is_stopping))
            case messages.Flush():
                if autosaver:
                    await autosaver.flush()
                await recorder.finish(sum(await orders.ask_workers(messages.CountReused(), timeout=1)))
                link.send(messages.Flushed())
    os._exit(0)


def _start_autosave(
    scheduler: Scheduler, folder: RunFolder, attempt: int, plan: Plan, link: Link
) -> "Autosaver | None":
    if not folder.uses_autosave or not dask_internals.can_read_graphs():
        return None
    from dask_oarnight.night.scheduler import autosave

    return autosave.start(scheduler, folder, attempt, plan, lambda words: link.send(messages.AddNote(words)))


def workers_of_node(scheduler: Scheduler, name: str) -> set[str]:
    """Their addresses. The node may be named with or without its domain."""
    nodes = {address: node_of(worker.name) for address, worker in scheduler.workers.items()}
    short = name.partition(".")[0]
    return {
        address for address, node in nodes.items() if node in (name, short) or node.startswith(f"{name}.")
    }


async def _await_tasks(leftovers: Leftovers, link: Link, is_stopping: bool) -> None:
    for words in await leftovers.settle(names_dropped=not is_stopping):
        link.send(messages.AddNote(words))
    link.send(messages.TasksEnded())


async def _exit_when_closed(scheduler: Scheduler) -> None:
    """A plugin may close it. The supervisor learns of it from the exit."""
    await scheduler.finished()
    os._exit(1)


class _SupervisorPlugin(SchedulerPlugin):
    """Tells the supervisor about workers, and carries out its orders."""

    name = "oarnight-supervisor"

    def __init__(self, scheduler: Scheduler, link: Link, autosaver: "Autosaver | None") -> None:
        self._scheduler, self._link, self._autosaver = scheduler, link, autosaver
        self._names: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = str(scheduler.workers[worker].name)
        self.spawn(self._announce(worker))

    async def _announce(self, worker: str) -> None:
        """A worker counts once it takes tasks, which is a moment after it registers."""
        while (state := self._scheduler.workers.get(worker)) and state.status == Status.init:
            await asyncio.sleep(0.01)
        if state:
            self._link.send(messages.WorkerJoined(str(state.name)))
            if self._stopping:
                await self._ask(worker, messages.StopTasks())

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._link.send(messages.WorkerLeft(self._names.pop(worker, None)))

    def set_aside(self, worker: str) -> None:
        """Another takes its name, which must not leave with it."""
        self._names.pop(worker, None)

    def _workers_on(self, node: str) -> list[str]:
        return [address for address, name in self._names.items() if node_of(name) == node]

    async def drop(self, node: str) -> None:
        """Dask would wait five minutes for a silent worker."""
        for address in self._workers_on(node):
            await self._scheduler.remove_worker(address, stimulus_id=f"oarnight-lost-{node}", expected=True)

    def retire(self, node: str, reason: str) -> None:
        async def move_results_away() -> None:
            with suppress(asyncio.TimeoutError):  # What was not moved is computed again.
                await asyncio.wait_for(
                    self._scheduler.retire_workers(self._workers_on(node), close_workers=True), 120
                )
            await self.drop(node)
            self._link.send(messages.NodeRetired(node))

        self._link.send(messages.NodeFaulty(node, reason))
        self.spawn(move_results_away())

    async def _ask(self, address: str, message: messages.Message) -> list[int]:
        """The worker's reply, or nothing if it is gone."""
        replies = await self._scheduler.broadcast(msg=message.to_json(), workers=[address], on_error="ignore")
        return list(replies.values())

    async def ask_workers(self, message: messages.Message, timeout: float | None = None) -> list[int]:
        """The replies that come in time."""
        asked = [asyncio.create_task(self._ask(address, message)) for address in self._scheduler.workers]
        if asked:
            await asyncio.wait(asked, timeout=timeout)
        return [reply for task in asked if task.done() for reply in task.result()]

    async def stop_workers(self, patience: float) -> None:
        self._stopping = True
        callbacks = await self.ask_workers(messages.StopTasks())
        self._link.send(messages.Heard(sum(callbacks)))
        # Tasks that end from now on store their own values.
        storing = [self._autosaver.store_what_is_in_memory(patience)] if self._autosaver else []
        await asyncio.gather(self.ask_workers(messages.DrainTasks(patience)), *storing)
        self._link.send(messages.Drained())
