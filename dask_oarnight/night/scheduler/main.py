"""The scheduler's process: Dask's scheduler, with the run's plugins and its link to the supervisor."""

import asyncio
import gc
import os
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status

from dask_oarnight.night.common import process
from dask_oarnight.night.common.link import Link
from dask_oarnight.night.common.plan import LOOPBACK, Plan
from dask_oarnight.night.scheduler import dashboard, node_names
from dask_oarnight.night.scheduler.recorder import Recorder
from dask_oarnight.night.scheduler.reroute import Rerouter
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.tls import dask_security
from dask_oarnight.runs.worker_names import node_of

# The address is in the plan, and the dashboard is ours to set up.
_HANDLED_OPTIONS = ("host", "port", "interface", "dashboard", "dashboard_address")


def serve_scheduler(folder: RunFolder, attempt: int) -> None:
    plan = Plan.read(folder, attempt)
    process.enter(folder, plan)
    process.apply_dask_settings(folder)
    process.hush_closed_connections()
    # As "dask scheduler" does: the default thresholds spend much of a busy scheduler's time.
    gc.set_threshold(*(threshold * 3 for threshold in gc.get_threshold()))
    asyncio.run(_serve(folder, attempt, plan))


async def _serve(folder: RunFolder, attempt: int, plan: Plan) -> None:
    given = folder.request.scheduler_options or {}
    options = {name: value for name, value in given.items() if name not in _HANDLED_OPTIONS}
    port = str(given.get("dashboard_address") or "").rpartition(":")[2] or "0"
    scheduler = Scheduler(
        host=plan.scheduler,
        security=dask_security(folder),
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:{port}",
        **options,
    )
    # A script may work alone for hours between two computations.
    scheduler.idle_timeout = None
    takes_node_names = node_names.install(scheduler)
    token = folder.dashboard_token.read_text()
    guarded = dashboard.guard(scheduler, token, given.get("http_prefix") or "/", given.get("dashboard", True))
    # The job ends with the script, not with one of its client.shutdown() calls.
    scheduler.handlers["terminate"] = lambda **_: None
    try:
        await scheduler
    except RuntimeError as error:
        # The run's account quotes our last line, and Dask's own names no cause.
        raise error.__cause__ or error from None
    link = await Link.open(plan.supervisor, folder.certificate)
    recorder = Recorder(scheduler, folder.attempt(attempt))
    liaison = _Liaison(scheduler, link)
    rerouter = Rerouter(scheduler, folder.request.retry_elsewhere, liaison.retire)
    for plugin in (recorder, liaison, rerouter):
        scheduler.add_plugin(plugin)
    link.send("scheduler", dashboard={"port": scheduler.http_server.port, "path": guarded} if guarded else {})
    if not rerouter.install():
        link.send("note", text="With this version of Dask, a failed task cannot be tried on another node.")
    if not takes_node_names:
        link.send("note", text="With this version of Dask, workers=[...] cannot take the name of a node.")
    liaison.spawn(recorder.record())
    liaison.spawn(_exit_when_closed(scheduler))
    async for message in link:
        if message["op"] == "stop":
            liaison.spawn(liaison.stop_workers(message["patience"]))
        elif message["op"] == "drop":
            liaison.spawn(liaison.drop(message["node"]))
        elif message["op"] == "flush":
            await recorder.finish(await liaison.ask_workers("oarnight_reused", timeout=1))
            link.send("flushed")
    os._exit(0)


async def _exit_when_closed(scheduler: Scheduler) -> None:
    """A plugin may close it. The supervisor learns of it from the exit."""
    await scheduler.finished()
    os._exit(1)


class _Liaison(SchedulerPlugin):
    """Tells the supervisor about workers, and carries out its orders."""

    name = "oarnight-liaison"

    def __init__(self, scheduler: Scheduler, link: Link) -> None:
        self._scheduler, self._link = scheduler, link
        self._names: dict[str, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = scheduler.workers[worker].name
        self.spawn(self._announce(worker))

    async def _announce(self, worker: str) -> None:
        """A worker counts once it takes tasks, which is a moment after it registers."""
        while (state := self._scheduler.workers.get(worker)) and state.status == Status.init:
            await asyncio.sleep(0.01)
        if state:
            self._link.send("joined", worker=state.name)
            if self._stopping:
                await self._scheduler.broadcast(
                    msg={"op": "oarnight_stop"}, workers=[worker], on_error="ignore"
                )

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._link.send("left", worker=self._names.pop(worker, None))

    def _workers_on(self, node: str) -> list[str]:
        return [address for address, name in self._names.items() if node_of(name) == node]

    async def drop(self, node: str) -> None:
        """Dask would wait five minutes for a silent worker."""
        for address in self._workers_on(node):
            await self._scheduler.remove_worker(address, stimulus_id=f"oarnight-lost-{node}", expected=True)

    def retire(self, node: str, reason: str) -> None:
        async def move_results_away() -> None:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    self._scheduler.retire_workers(self._workers_on(node), close_workers=True), 120
                )
            await self.drop(node)
            self._link.send("retired", node=node)

        self._link.send("faulty", node=node, reason=reason)
        self.spawn(move_results_away())

    async def ask_workers(self, op: str, timeout: float | None = None, **details: Any) -> dict[str, Any]:
        """The answers that come in time, by address."""
        asked = [
            asyncio.create_task(
                self._scheduler.broadcast(msg={"op": op, **details}, workers=[address], on_error="ignore")
            )
            for address in self._scheduler.workers
        ]
        answered = (await asyncio.wait(asked, timeout=timeout))[0] if asked else ()
        return {address: answer for task in answered for address, answer in task.result().items()}

    async def stop_workers(self, patience: float) -> None:
        self._stopping = True
        self._link.send("heard", callbacks=sum((await self.ask_workers("oarnight_stop")).values()))
        await self.ask_workers("oarnight_drain", patience=patience)
        self._link.send("drained")
