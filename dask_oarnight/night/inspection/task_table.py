"""The tasks that a worker is running, in a file that it maps into memory and that its node's agent reads.

A task that holds Python's lock in compiled code silences the whole worker. This can still be read.
"""

import hashlib
import mmap
import os
import struct
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dask_oarnight.runs import files

# How many tasks have begun or ended, how many slots were ever used, and the worker's name.
_COUNTS, _NAME = struct.Struct("<QQ"), struct.Struct("<256s")
# When the task began, on the node's monotonic clock; its thread; its label. A free slot began at zero.
_SLOT, _NUMBER = struct.Struct("<dQ240s"), struct.Struct("<Q")
_FIRST_SLOT, _SLOTS = _COUNTS.size + _NAME.size, 1024
_LONGEST_LABEL = 200


def label(key: Hashable) -> str:
    """Short, and different for each key."""
    whole = str(key).encode(errors="backslashreplace").replace(b"\0", b" ")
    if len(whole) <= _LONGEST_LABEL:
        return whole.decode()
    return f"{whole[:_LONGEST_LABEL].decode(errors='ignore')}...{hashlib.sha256(whole).hexdigest()[:12]}"


class TaskTable:
    """The worker's end. Only ``set_thread`` is called outside its event loop."""

    def __init__(self, directory: Path, worker: str) -> None:
        path = directory / f"{os.getpid()}.tasks"
        self.stack_file = path.with_suffix(".stack")
        with open(path, "w+b", opener=files.private_opener) as file:
            # Written out, since a mapped page for which the disk has no room would kill the process.
            file.write(_COUNTS.pack(0, 0) + _NAME.pack(worker.encode()) + bytes(_SLOT.size * _SLOTS))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        self._free = list(reversed(range(_SLOTS)))
        self._slots: dict[Hashable, int] = {}
        self._changes = self._used = 0

    def begin(self, key: Hashable) -> None:
        if self._free and key not in self._slots:
            self._slots[key] = slot = self._free.pop()
            self._used = max(self._used, slot + 1)
            _SLOT.pack_into(self._memory, _offset(slot), time.monotonic(), 0, label(key).encode())
        self._count()

    def set_thread(self, key: Hashable, thread: int) -> None:
        if (slot := self._slots.get(key)) is not None:
            _NUMBER.pack_into(self._memory, _offset(slot) + _NUMBER.size, thread)

    def end(self, key: Hashable) -> None:
        if (slot := self._slots.pop(key, None)) is not None:
            _NUMBER.pack_into(self._memory, _offset(slot), 0)
            self._free.append(slot)
        self._count()

    def _count(self) -> None:
        self._changes += 1
        _COUNTS.pack_into(self._memory, 0, self._changes, self._used)


def _offset(slot: int) -> int:
    return _FIRST_SLOT + slot * _SLOT.size


class RunningTask(NamedTuple):
    """A running task. ``thread`` is zero for one that runs in the event loop, or in another process."""

    began: float
    thread: int
    label: str


@dataclass(frozen=True)
class WorkerTasks:
    """One table, as the agent read it."""

    pid: int
    worker: str
    changes: int
    entries: list[RunningTask]
    stack_file: Path


def pids(directory: Path) -> list[int]:
    """Of the workers that have a table, alive or not."""
    return [int(path.stem) for path in directory.glob("*.tasks")]


def read_all(directory: Path) -> Iterator[WorkerTasks]:
    """Of the living. An entry that was being written may be garbled, so read again before acting on one."""
    return filter(None, (_read(directory, pid) for pid in pids(directory) if _is_ours(pid)))


def take_if_ended(directory: Path, pid: int) -> WorkerTasks | None:
    """What a dead worker was running. Its table is then removed."""
    if _is_ours(pid):
        return None
    table = _read(directory, pid)
    (directory / f"{pid}.tasks").unlink(missing_ok=True)
    return table


def _read(directory: Path, pid: int) -> WorkerTasks | None:
    path = directory / f"{pid}.tasks"
    with suppress(OSError, struct.error), path.open("rb") as file:  # Its worker is starting.
        changes, used = _COUNTS.unpack(file.read(_COUNTS.size))
        (worker,) = _NAME.unpack(file.read(_NAME.size))
        slots = _SLOT.iter_unpack(file.read(used * _SLOT.size))
        entries = [RunningTask(began, thread, _text(name)) for began, thread, name in slots if began]
        return WorkerTasks(pid, _text(worker), changes, entries, path.with_suffix(".stack"))
    return None


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="replace")


def _is_ours(pid: int) -> bool:
    """A dead worker's number may have gone to another process."""
    import psutil

    try:
        while pid > 1 and pid != os.getpid():
            pid = psutil.Process(pid).ppid()
    except psutil.Error:
        return False
    return pid == os.getpid()
