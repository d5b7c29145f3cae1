"""When each task ran on this node, by the node's own clock. A file's dates then tell which tasks may have made it."""

import hashlib
import math
import os
import struct
import sys
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FILE = "task-times"
# What happened, to which worker and task, and when.
_RECORD = struct.Struct("<BIId")
_WORKER_STARTS, _BEGINS, _ENDS = range(3)
# Linux dates files by CLOCK_REALTIME_COARSE, which lags by some milliseconds.
_FILES_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME


class Life(NamedTuple):
    """When a file was made, and last written."""

    first: float
    last: float


def _number(name: Hashable) -> int:
    return int.from_bytes(hashlib.sha256(str(name).encode(errors="backslashreplace")).digest()[:4], "little")


class TaskTimes:
    """A worker's end. All of a node's workers add to one file."""

    def __init__(self, directory: Path, worker: str) -> None:
        self._descriptor = os.open(directory / _FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._worker = _number(worker)
        self._write(_WORKER_STARTS, 0, time.time())

    def begin(self, key: Hashable) -> None:
        self._write(_BEGINS, _number(key), time.clock_gettime(_FILES_CLOCK))

    def end(self, key: Hashable) -> None:
        self._write(_ENDS, _number(key), time.time())

    def _write(self, kind: int, task: int, moment: float) -> None:
        with suppress(OSError):  # The task's files are then nobody's, and all copies of them are kept.
            os.write(self._descriptor, _RECORD.pack(kind, self._worker, task, moment))


def makers(directory: Path, lives: Mapping[Path, Life]) -> dict[Path, list[int]]:
    """For each file, the tasks that ran all through its life, by numbers that are the same on every node."""
    in_order = sorted(lives, key=lives.__getitem__)
    firsts, found = [lives[path].first for path in in_order], defaultdict(list)
    for task, began, ended in _runs(directory / _FILE):
        for path in in_order[bisect_left(firsts, began) : bisect_right(firsts, ended)]:
            if lives[path].last <= ended:
                found[path].append(task)
    return found


def _runs(path: Path) -> Iterator[tuple[int, float, float]]:
    """A task whose worker died counts as running until another takes that worker's name."""
    running: defaultdict[int, dict[int, float]] = defaultdict(dict)
    with suppress(FileNotFoundError), path.open("rb") as file:  # No worker has started.
        while len(record := file.read(_RECORD.size)) == _RECORD.size:
            kind, worker, task, moment = _RECORD.unpack(record)
            if kind == _BEGINS:
                running[worker].setdefault(task, moment)
            elif kind == _ENDS and task in running[worker]:
                yield task, running[worker].pop(task), moment
            elif kind == _WORKER_STARTS:
                yield from ((cut, began, moment) for cut, began in running.pop(worker, {}).items())
    for tasks in running.values():
        yield from ((cut, began, math.inf) for cut, began in tasks.items())
