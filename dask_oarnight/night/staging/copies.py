"""The list of what each node brought home, from which the supervisor tells work that was done twice."""

import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dask_oarnight.night.staging import task_log
from dask_oarnight.runs import files

# It stays with a file that is renamed, and goes when the file is edited.
Identity = tuple[int, int]


class Copy(NamedTuple):
    """``target`` is where the file belongs, and ``name`` one that was tried in that folder."""

    attempt: int
    node: str
    target: str
    name: str
    inode: int
    modified_ns: int
    # Its origin in scratch.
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
        self._origins: dict[Path, task_log.Origin] = {}

    @contextmanager
    def opened(self, scratch: Path, sources: Iterable[Path]) -> Iterator[None]:
        """For one delivery of those files. Closing the list is what makes NFS show it to other hosts."""
        self._origins = task_log.origins(self._worker_directory, scratch, sources)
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
        origin = self._origins.get(source, task_log.Origin())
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
