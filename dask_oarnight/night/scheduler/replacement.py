"""Lets go of a worker that must be replaced, so that nothing is held against its tasks or its node."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from dask_oarnight.gpus import RUINED_TOPIC
from dask_oarnight.transport import messages

# For moving the worker's results away: seconds, and bytes a second. A worker whose loop is blocked serves none.
_LEAST_PATIENCE, _MOST_PATIENCE, _SLOW_NETWORK = 5, 120, 50 * 10**6


async def move_results_away(scheduler: Scheduler, address: str) -> None:
    worker = scheduler.workers.get(address)
    if worker and worker.has_what and len(scheduler.workers) > 1:
        patience = min(_LEAST_PATIENCE + worker.nbytes / _SLOW_NETWORK, _MOST_PATIENCE)
        with suppress(asyncio.TimeoutError):  # What was not moved is computed again.
            moving = scheduler.retire_workers([address], close_workers=False, remove=False)
            await asyncio.wait_for(moving, patience)


class RuinedWorkers(SchedulerPlugin):
    """Replaces each worker that reports a ruined GPU context. ``send`` reaches the supervisor."""

    name = "oarnight-ruined-workers"

    def __init__(self, scheduler: Scheduler, send: Callable[[messages.Message], None]) -> None:
        self._scheduler, self._send = scheduler, send
        self._replacements: set[asyncio.Task[None]] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == RUINED_TOPIC:
            task = asyncio.create_task(self._replace(msg["worker"], msg["name"], msg["pid"]))
            self._replacements.add(task)
            task.add_done_callback(self._replacements.discard)
            self._send(
                messages.AddNote(
                    f"A task ruined its GPU context with {msg['cause']}: its worker was replaced."
                )
            )

    async def _replace(self, address: str, name: str, pid: int) -> None:
        try:
            await move_results_away(self._scheduler, address)
            await self._scheduler.remove_worker(
                address, stimulus_id="oarnight-gpu", expected=True, close=False
            )
        finally:
            self._send(messages.KillWorker(name, pid))
