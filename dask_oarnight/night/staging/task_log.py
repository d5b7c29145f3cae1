"""When each task ran on this node, and what its Python code opened in scratch. That tells which task made a file."""

import hashlib
import math
import os
import struct
import sys
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_FILE = "task-log"
# The kind; the worker or the path; the task; the time.
_RECORD = struct.Struct("<BIId")
# Linux dates files by CLOCK_REALTIME_COARSE, which lags by some milliseconds.
_FILES_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME


class _Kind(IntEnum):
    WORKER_STARTS, BEGINS, ENDS, WRITES_ANEW, APPENDS = range(5)


class Life(NamedTuple):
    """When a file was made, and last written."""

    first: float
    last: float


class Makers(NamedTuple):
    """Tasks, by numbers that are the same on every node."""

    # They were running at its birth and at its last change.
    possible: tuple[int, ...] = ()
    # Of those, the ones that were seen to write it anew.
    sure: tuple[int, ...] = ()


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


def makers(directory: Path, lives: Mapping[str, Life]) -> dict[str, Makers]:
    """For files, by their paths under scratch."""
    at_birth = _running_at(directory, {path: life.first for path, life in lives.items()})
    at_the_end = _running_at(directory, {path: life.last for path, life in lives.items()})
    written, logs = defaultdict(set), set()
    for kind, subject, task, _ in _records(directory):
        if kind == _Kind.WRITES_ANEW:
            written[subject].add(task)
        elif kind == _Kind.APPENDS:
            logs.add(subject)
    found = {}
    for path in lives:
        number, possible = _number(path), set(at_birth[path]).intersection(at_the_end[path])
        sure = possible & written[number]
        # A file that is appended to is a log, except for the task that started it anew.
        found[path] = Makers(tuple(sure if number in logs else possible), tuple(sure))
    return found


def _running_at(directory: Path, moments: Mapping[str, float]) -> dict[str, list[int]]:
    paths = sorted(moments, key=moments.__getitem__)
    in_order, found = [moments[path] for path in paths], defaultdict(list)
    for task, began, ended in _runs(directory):
        for path in paths[bisect_left(in_order, began) : bisect_right(in_order, ended)]:
            found[path].append(task)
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
