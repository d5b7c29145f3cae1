"""Replaces a worker that Dask has paused for its memory, and that nothing will bring back: its tasks have leaked."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState

from dask_oarnight import dask_internals, text
from dask_oarnight.night.scheduler.replacement import move_results_away
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages

# How long it must be idle with its memory not falling, and how long its successor may take to start.
_PATIENCE, _START = 5, 300
_FALLING = 0.98


class PausedWorkers:
    """``send`` reaches the supervisor. ``set_aside`` is told of a worker whose leaving is no longer news."""

    def __init__(
        self, scheduler: Scheduler, send: Callable[[messages.Message], None], set_aside: Callable[[str], None]
    ) -> None:
        self._scheduler, self._send, self._set_aside = scheduler, send, set_aside
        # By address: since when, and its memory then.
        self._stuck: dict[str, tuple[float, float]] = {}
        self._replacements: dict[str, asyncio.Task[None]] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            before, self._stuck = self._stuck, {}
            for address, worker in self._scheduler.workers.items():
                if worker.status != Status.paused or worker.executing or worker.actors:
                    continue
                used = worker.metrics.get("memory", 0)
                since, level = before.get(address, (0, float("inf")))
                self._stuck[address] = (time.monotonic(), used) if used < _FALLING * level else (since, level)
                if (
                    time.monotonic() - self._stuck[address][0] > _PATIENCE
                    and address not in self._replacements
                ):
                    self._replacements[address] = asyncio.create_task(self._replace(worker, used))

    async def _replace(self, worker: WorkerState, used: float) -> None:
        """Its successor starts first, and takes its results: computed again, they would leak again."""
        scheduler, name = self._scheduler, str(worker.name)
        if not dask_internals.free_name(scheduler, worker):
            return
        self._set_aside(worker.address)
        words = (
            f"A worker on {node_of(name)} stayed paused for its memory, and was replaced. It held {text.size(used)} "
            f"with no task running, and its limit is {text.size(worker.memory_limit)}. Tasks may be leaking memory."
        )
        self._send(messages.OutOfMemory(words, is_kill=False))
        self._send(messages.Relieve(name))
        with suppress(asyncio.TimeoutError):  # The other workers take its results, if there are any.
            await asyncio.wait_for(self._arrival(name), _START)
        await move_results_away(scheduler, worker.address)
        await scheduler.remove_worker(
            worker.address, stimulus_id="oarnight-paused", expected=True, close=False
        )
        self._send(messages.Relieved(name))

    async def _arrival(self, name: str) -> None:
        workers = self._scheduler.workers
        while not any(worker.name == name and worker.status != Status.init for worker in workers.values()):
            await asyncio.sleep(0.05)
