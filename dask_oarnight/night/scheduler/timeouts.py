"""Fails the tasks that have passed ``task_timeout``. A thread cannot be stopped, so their worker is replaced."""

import asyncio
from collections.abc import Callable

from distributed import Scheduler

from dask_oarnight import dask_internals, text
from dask_oarnight.night.inspection import task_table
from dask_oarnight.night.scheduler.replacement import move_results_away
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages

# Tasks that began together pass the limit a moment apart, and should cost one worker and not several.
_GATHERING = 0.5


class Timeouts:
    """``send`` reaches the supervisor."""

    def __init__(self, scheduler: Scheduler, limit: int, send: Callable[[messages.Message], None]) -> None:
        self._scheduler, self._limit, self._send = scheduler, limit, send
        self._overdue: dict[str, list[messages.RunningTask]] = {}

    async def end(self, report: messages.Overdue) -> None:
        if report.worker in self._overdue:
            self._overdue[report.worker] += report.tasks
            return
        self._overdue[report.worker] = list(report.tasks)
        try:
            workers = self._scheduler.workers
            for address in [address for address, worker in workers.items() if worker.name == report.worker]:
                await asyncio.gather(move_results_away(self._scheduler, address), asyncio.sleep(_GATHERING))
                self._fail(address, self._overdue[report.worker])
                # As expected, so that its other tasks start again with nothing held against them.
                await self._scheduler.remove_worker(
                    address, stimulus_id="oarnight-timeout", expected=True, close=False
                )
        finally:
            del self._overdue[report.worker]
            self._send(messages.KillWorker(report.worker, report.pid))

    def _fail(self, address: str, overdue: list[messages.RunningTask]) -> None:
        by_label = {task.label: task for task in overdue}
        worker = self._scheduler.workers.get(address)
        for task in list(worker.processing) if worker else ():
            if seen := by_label.get(task_table.label(task.key)):
                words = (
                    f"Task {seen.label} was ended on {node_of(seen.worker)}, since it ran longer than task_timeout "
                    f"({text.duration(self._limit)})."
                )
                words += f" It was at {seen.stack}." if seen.stack else ""
                dask_internals.fail_task(self._scheduler, task, address, TimeoutError(words))
                self._send(
                    messages.AddNote(f"task_timeout ended one or more tasks of the kind {task.prefix.name}.")
                )
