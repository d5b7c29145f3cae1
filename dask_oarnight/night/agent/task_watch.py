"""Watches one node's tasks from outside their workers: whether anything goes on, and which have run too long."""

import asyncio
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil

from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.gpus import Gpu
from dask_oarnight.night.common import process
from dask_oarnight.night.inspection import activity, stacks, task_table
from dask_oarnight.night.inspection.task_table import RunningTask, WorkerTasks
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link

_BUSY_GPU_PERCENT = 3
_GPU_TIMEOUT = 20
_MOST_REPORTED = 50


class TaskWatch:
    """``gpus`` are those of the workers, if they were given any."""

    def __init__(self, folder: RunFolder, snapshot: Snapshot, link: Link, gpus: list[Gpu]) -> None:
        self._request, self._snapshot, self._link = folder.request, snapshot, link
        self._gpus = [gpu.uuid or gpu.name for gpu in gpus]
        self._meter = activity.Meter(psutil.Process().pid, False, partial(activity.is_stray_of, folder))
        self._changes: dict[int, int] = {}
        self._reported: set[RunningTask] = set()
        self._loops = [asyncio.create_task(self._report_activity())] if self._request.stall_warning else []
        # A campaign's task is a process, which it ends by itself.
        if self._request.task_timeout and not folder.record.campaign:
            self._loops.append(asyncio.create_task(self._report_overdue(self._request.task_timeout)))

    def close(self) -> None:
        for loop in self._loops:
            loop.cancel()

    def _tables(self) -> list[WorkerTasks]:
        return list(task_table.read_all(process.worker_directory()))

    async def _report_activity(self) -> None:
        while True:
            await asyncio.sleep(activity.period(self._request))
            if await asyncio.to_thread(self._was_active):
                self._link.send(messages.Active())

    def _was_active(self) -> bool:
        before, self._changes = self._changes, {table.pid: table.changes for table in self._tables()}
        has_news = any(changes != before.get(pid, 0) for pid, changes in self._changes.items())
        return self._meter.was_busy(self._changes) or has_news or is_a_gpu_busy(self._gpus)

    async def _report_overdue(self, limit: int) -> None:
        while True:
            await asyncio.sleep(min(max(limit / 20, 0.25), 5))
            for message in await asyncio.to_thread(self._overdue, limit):
                self._link.send(message)

    def _overdue(self, limit: int) -> list[messages.Overdue]:
        def late(table: WorkerTasks) -> set[RunningTask]:
            return {entry for entry in table.entries if time.monotonic() - entry.began > limit}

        suspects = {entry for table in self._tables() for entry in late(table)}
        self._reported &= suspects
        suspects -= self._reported
        found = []
        for table in self._tables() if suspects else ():
            if entries := suspects.intersection(table.entries):
                self._reported |= entries
                found.append(messages.Overdue(table.worker, table.pid, self._describe(table, list(entries))))
        return found

    def running(self) -> list[messages.RunningTask]:
        """Those that have run longest. It blocks for a moment."""
        tables = [table for table in self._tables() if table.entries]
        with ThreadPoolExecutor(16) as pool:
            described = pool.map(lambda table: self._describe(table, table.entries), tables)
        tasks = [task for own in described for task in own]
        # Writing their stacks was no work of theirs.
        self._meter.was_busy(self._changes)
        return sorted(tasks, key=lambda task: -task.seconds)[:_MOST_REPORTED]

    def _describe(self, table: WorkerTasks, entries: list[RunningTask]) -> list[messages.RunningTask]:
        by_thread = stacks.take(table.stack_file, self._snapshot)
        return [
            messages.RunningTask(
                entry.label, table.worker, time.monotonic() - entry.began, by_thread.get(entry.thread)
            )
            for entry in entries
        ]

    def kill(self, pid: int) -> None:
        """The worker, and whatever its tasks have started."""
        if any(table.pid == pid for table in self._tables()):
            with suppress(psutil.Error):  # It has ended.
                worker = psutil.Process(pid)
                for member in [worker, *worker.children(recursive=True)]:
                    with suppress(psutil.Error):  # So has this one.
                        member.send_signal(signal.SIGKILL)


def is_a_gpu_busy(gpus: list[str]) -> bool:
    """With none named, any of the node's counts."""
    if not shutil.which("nvidia-smi"):
        return False
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    command += [f"--id={','.join(gpus)}"] if gpus else []
    try:
        output = subprocess.run(command, capture_output=True, timeout=_GPU_TIMEOUT).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    figures = (line.strip(b" %") for line in output.splitlines())
    return any(figure.isdigit() and int(figure) >= _BUSY_GPU_PERCENT for figure in figures)
