"""The list of what each node brought home, from which the supervisor tells work that was done twice."""

import json
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dask_oarnight.night.staging import task_log
from dask_oarnight.runs import files

# From <linux/stat.h> and <fcntl.h>: Python has no call for a file's time of birth.
_STATX_SIZE, _STATX_BTIME, _BTIME_OFFSET, _AT_FDCWD = 256, 0x800, 80, -100

# It stays with a file that is renamed, and goes when the file is edited.
Identity = tuple[int, int]


class Copy(NamedTuple):
    """``target`` is where the file belongs, and ``name`` one that was tried in that folder. Its times are from scratch."""

    attempt: int
    node: str
    target: str
    name: str
    inode: int
    modified_ns: int
    # 0 where the file system does not keep it.
    born: float
    changed: float
    makers: task_log.Makers

    @property
    def identity(self) -> Identity:
        return self.inode, self.modified_ns


def identity(path: str | Path) -> Identity | None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


class CopyList:
    """One node's list for one attempt. Several threads may add to it."""

    def __init__(self, directory: Path, attempt: int, node: str, worker_directory: Path) -> None:
        self._path, self._attempt, self._node = directory / f"{attempt}-{node}.jsonl", attempt, node
        self._descriptor: int | None = None
        self._lock = threading.Lock()
        self._worker_directory = worker_directory
        self._origins: dict[Path, tuple[float, float, task_log.Makers]] = {}

    @contextmanager
    def opened(self, scratch: Path, sources: Iterable[Path]) -> Iterator[None]:
        """For one delivery of those files. Closing the list is what makes NFS show it to other hosts."""
        dates = {}
        for source in sources:
            with suppress(OSError):  # Copying it will say what is wrong.
                born = _birth(source)
                # A copy may be given an older date.
                dates[source] = born, max(born, source.stat().st_mtime)
        names = {source: str(source.relative_to(scratch)) for source in dates}
        lives = {names[source]: task_log.Life(born or last, last) for source, (born, last) in dates.items()}
        makers = task_log.makers(self._worker_directory, lives) if lives else {}
        self._origins = {source: (*dates[source], makers[name]) for source, name in names.items()}
        try:
            yield
        finally:
            if self._descriptor is not None:
                with suppress(OSError):  # Copies that are not listed are all kept.
                    os.close(self._descriptor)
                self._descriptor = None

    def add(self, source: Path, draft: Path, target: Path, name: Path) -> None:
        """Before the draft is given that name, so that a kill leaves no copy unlisted."""
        made = draft.stat()
        origin = self._origins.get(source, (0, 0, task_log.Makers()))
        copy = Copy(self._attempt, self._node, str(target), name.name, made.st_ino, made.st_mtime_ns, *origin)
        try:
            # A line that a full disk cut short must not spoil the next.
            self._append(f"\n{json.dumps(copy)}".encode())
        except OSError:
            # A second copy that nobody knows of could pass for other work.
            if name != target:
                raise

    def _append(self, line: bytes) -> None:
        with self._lock:
            if self._descriptor is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            while line:
                line = line[os.write(self._descriptor, line) :]


def read(directory: Path) -> Iterator[Copy]:
    """Of all nodes and attempts. There may be millions."""
    files.see_new_files(directory)
    for path in sorted(directory.glob("*.jsonl")):
        with path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # It is empty, or was cut short.
                    copy = Copy(*json.loads(line))
                    yield copy._replace(makers=task_log.Makers(*map(tuple, copy.makers)))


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
