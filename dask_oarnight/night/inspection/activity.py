"""Tells whether processes are computing, reading or writing, or only waiting."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import psutil

from dask_oarnight.options.request import Request
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RUN_VARIABLE, RunFolder

# Shares of one core. A worker's event loop has its own, since it profiles a sleeping task as it does any other.
_BUSY, _BUSY_LOOP = 0.06, 0.3
# Bytes a second. Polling a file reads less, and the heartbeats of a script's client write less.
_READING, _CLIENTS_WRITING = 100_000, 20_000
_OUR_COMMAND = "dask_oarnight.night"


def period(request: Request) -> float:
    """Between two looks. Over less than a second, the kernel's ticks would pass for work."""
    return min(max(request.stall_warning / 10, 1), 30 if request.dask and not request.one_per_node else 300)


class _Use(NamedTuple):
    """What a process has used so far. A worker's event loop counts only in ``loop``."""

    loop: float = 0
    seconds: float = 0
    read: int = 0
    written: int = 0


class Meter:
    """Watches the descendants of one process. ``is_stray`` picks out other processes that work for the run."""

    def __init__(
        self, pid: int, counts_itself: bool, is_stray: Callable[[psutil.Process], bool] | None = None
    ) -> None:
        self._pid, self._counts_itself, self._is_stray = pid, counts_itself, is_stray
        self._when = time.monotonic()
        self._uses: dict[int, _Use] = {}

    def was_busy(self, workers: Collection[int] = ()) -> bool:
        """Since the last call."""
        before, self._uses = self._uses, {}
        for process in self._processes():
            with suppress(psutil.Error):  # It has ended.
                self._uses[process.pid] = _use(process, process.pid in workers)
        elapsed, self._when = time.monotonic() - self._when, time.monotonic()
        for pid, use in self._uses.items():
            loop, seconds, read, written = (
                new - old for new, old in zip(use, before.get(pid, _Use()), strict=True)
            )
            if loop > _BUSY_LOOP * elapsed or seconds > _BUSY * elapsed or read > _READING * elapsed:
                return True
            if written > (_CLIENTS_WRITING * elapsed if pid == self._pid else 0):
                return True
        return False

    def _processes(self) -> set[psutil.Process]:
        found = set()
        with suppress(psutil.Error):  # It has ended.
            top = psutil.Process(self._pid)
            found = {*([top] if self._counts_itself else []), *top.children(recursive=True)}
        for process in psutil.process_iter() if self._is_stray else ():
            with suppress(psutil.Error):  # It has ended, or is not the user's.
                if self._is_stray and process not in found and self._is_stray(process):
                    found.add(process)
        return found


def is_stray_of(folder: RunFolder, process: psutil.Process) -> bool:
    """Started through ``oarsh``, ``ssh`` or ``srun``, or detached. On a real node, any of the user's may be."""
    if process.uids().real != os.getuid() or _OUR_COMMAND in process.cmdline():
        return False
    if folder.record.frontend:
        return process.create_time() > psutil.Process().create_time() - 1
    return process.environ().get(RUN_VARIABLE) == str(folder)


def _use(process: psutil.Process, is_worker: bool) -> _Use:
    times = process.cpu_times()
    total = times.user + times.system + times.children_user + times.children_system
    threads = process.threads() if is_worker else []
    loop = sum(thread.user_time + thread.system_time for thread in threads if thread.id == process.pid)
    if not is_worker:
        return _Use(loop, total, *_bytes(f"/proc/{process.pid}/io"))
    others = [_bytes(f"/proc/{process.pid}/task/{each.id}/io") for each in threads if each.id != process.pid]
    return _Use(loop, total - loop, sum(read for read, _ in others), sum(written for _, written in others))


def _bytes(path: str) -> tuple[int, int]:
    with suppress(OSError):  # This is not Linux, or it has ended.
        words = files.read_bytes(path).split()
        return int(words[1]), int(words[3])
    return 0, 0
