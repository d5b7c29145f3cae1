"""When each task ran on this node, and what its Python code opened in scratch. That tells which task made a file."""

import hashlib
import math
import os
import struct
import sys
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_FILE = "task-log"
# The kind; the worker or the path; the task; the time.
_RECORD = struct.Struct("<BIId")
# Linux dates files by CLOCK_REALTIME_COARSE, which lags by some milliseconds.
_FILES_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
# From <linux/stat.h> and <fcntl.h>: Python has no call for a file's time of birth.
_STATX_SIZE, _STATX_BTIME, _BTIME_OFFSET, _AT_FDCWD = 256, 0x800, 80, -100


class _Kind(IntEnum):
    WORKER_STARTS, BEGINS, ENDS, WRITES_ANEW, APPENDS = range(5)


class Makers(NamedTuple):
    """Tasks, by numbers that are the same on every node."""

    # They were running at its birth and at its last change.
    possible: tuple[int, ...] = ()
    # Of those, the ones that were seen to write it anew.
    sure: tuple[int, ...] = ()


class Origin(NamedTuple):
    """When a file in scratch was made and last written, and by whom."""

    # 0 where the file system does not keep it.
    born: float = 0
    changed: float = 0
    makers: Makers = Makers()


def _number(name: Hashable) -> int:
    return int.from_bytes(hashlib.sha256(str(name).encode(errors="backslashreplace")).digest()[:4], "little")


class TaskLog:
    """A worker's end. All of a node's workers add to one file."""

    def __init__(self, directory: Path, worker: str, scratch: str) -> None:
        self._descriptor = os.open(directory / _FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._worker, self._pid = _number(worker), os.getpid()
        self._scratch_names = f"{scratch}/", f"{os.path.realpath(scratch)}/"
        self._write(_Kind.WORKER_STARTS, self._worker, None, time.time())

    def begin(self, key: Hashable) -> None:
        self._write(_Kind.BEGINS, self._worker, key, time.clock_gettime(_FILES_CLOCK))

    def end(self, key: Hashable) -> None:
        self._write(_Kind.ENDS, self._worker, key, time.time())

    def note_write(self, current_task: Callable[[], Hashable], path: str, is_anew: bool) -> None:
        whole = os.path.abspath(path)
        top = next(filter(whole.startswith, self._scratch_names), None)
        # In a fork, the log's descriptor may have gone to another file.
        if top and os.getpid() == self._pid:
            kind = _Kind.WRITES_ANEW if is_anew else _Kind.APPENDS
            self._write(kind, _number(whole.removeprefix(top)), current_task(), 0)

    def _write(self, kind: _Kind, subject: int, key: Hashable, moment: float) -> None:
        with suppress(OSError):  # The task's files are then nobody's, and all copies of them are kept.
            os.write(self._descriptor, _RECORD.pack(kind, subject, _number(key), moment))


def origins(directory: Path, scratch: Path, paths: Iterable[Path]) -> dict[Path, Origin]:
    """Of those files in scratch, by the log in that directory."""
    dates = {}
    for path in paths:
        with suppress(OSError):  # Copying it will say what is wrong.
            born = _birth(path)
            # A copy may be given an older date.
            dates[path] = born, max(born, path.stat().st_mtime)
    if not dates:
        return {}
    running = _running_at(directory, {moment for both in dates.values() for moment in both})
    written, logs = defaultdict(set), set()
    for kind, subject, task, _ in _records(directory):
        if kind == _Kind.WRITES_ANEW:
            written[subject].add(task)
        elif kind == _Kind.APPENDS:
            logs.add(subject)
    found = {}
    for path, (born, changed) in dates.items():
        number = _number(str(path.relative_to(scratch)))
        possible = set(running[born or changed]).intersection(running[changed])
        sure = possible & written[number]
        # A file that is appended to is a log, except for the task that started it anew.
        found[path] = Origin(born, changed, Makers(tuple(sure if number in logs else possible), tuple(sure)))
    return found


def _running_at(directory: Path, moments: set[float]) -> dict[float, list[int]]:
    in_order, found = sorted(moments), defaultdict(list)
    for task, began, ended in _runs(directory):
        for moment in in_order[bisect_left(in_order, began) : bisect_right(in_order, ended)]:
            found[moment].append(task)
    return found


def _runs(directory: Path) -> Iterator[tuple[int, float, float]]:
    """A task whose worker died counts as running until another takes that worker's name."""
    running: defaultdict[int, dict[int, float]] = defaultdict(dict)
    for kind, worker, task, moment in _records(directory):
        if kind == _Kind.BEGINS:
            running[worker].setdefault(task, moment)
        elif kind == _Kind.ENDS and task in running[worker]:
            yield task, running[worker].pop(task), moment
        elif kind == _Kind.WORKER_STARTS:
            yield from ((cut, began, moment) for cut, began in running.pop(worker, {}).items())
    for tasks in running.values():
        yield from ((cut, began, math.inf) for cut, began in tasks.items())


def _records(directory: Path) -> Iterator[tuple[int, int, int, float]]:
    with suppress(FileNotFoundError), (directory / _FILE).open("rb") as file:  # No worker has started.
        while len(record := file.read(_RECORD.size)) == _RECORD.size:
            yield _RECORD.unpack(record)


@cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None)


def _birth(path: Path) -> float:
    import ctypes

    status = ctypes.create_string_buffer(_STATX_SIZE)
    if not _statx() or _statx()(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status):
        return 0
    (known,) = struct.unpack_from("I", status)
    seconds, nanoseconds = struct.unpack_from("qI", status, _BTIME_OFFSET)
    return float(seconds + nanoseconds / 1e9) if known & _STATX_BTIME else 0
