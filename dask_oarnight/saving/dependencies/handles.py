"""The files, memory maps and connections that stay open after the call that opened them.

The observer sees an opening, and not what later goes through it.
"""

import fcntl
import logging
import os
import posix
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dask_oarnight.observer.records import Kind
from dask_oarnight.saving.dependencies import stamps, watching
from dask_oarnight.saving.dependencies.modules import Modules
from dask_oarnight.saving.dependencies.places import Places
from dask_oarnight.saving.dependencies.stored import FileEntry, Use
from dask_oarnight.saving.dependencies.watching import Watch

CONNECTION = "a connection"
_TIME_TO_REPORT = 0.05
_OPENINGS = sum(1 << kind for kind in (Kind.READ, Kind.CREATE, Kind.UPDATE, Kind.APPEND))


class Handle(NamedTuple):
    """An open file or socket."""

    # Its path, or CONNECTION.
    name: str
    inode: int
    flags: int

    @property
    def can_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY


def _descriptors() -> Iterator[Handle]:
    for name in posix.listdir("/proc/self/fd"):
        with suppress(OSError):  # It has just been closed.
            found = os.fstat(int(name))
            if stat.S_ISSOCK(found.st_mode):
                yield Handle(CONNECTION, found.st_ino, os.O_RDWR)
            elif stat.S_ISREG(found.st_mode) and found.st_nlink and int(name) > 2:
                yield Handle(
                    os.readlink(f"/proc/self/fd/{name}"), found.st_ino, fcntl.fcntl(int(name), fcntl.F_GETFL)
                )


def _shared_maps() -> Iterator[Handle]:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if b" rw-s " in line and not line.endswith(b"(deleted)\n"):
                inode, path = line.rstrip(b"\n").split(maxsplit=5)[4:]
                yield Handle(os.fsdecode(path), int(inode), os.O_RDWR)


def log_files() -> set[str]:
    """Logging is no effect, and its handlers keep their files open."""
    handlers = (reference() for reference in getattr(logging, "_handlerList", [])[:])
    return {handler.baseFilename for handler in handlers if isinstance(handler, logging.FileHandler)}


class Handles:
    """One process's."""

    def __init__(self, places: Places, modules: Modules) -> None:
        self._places, self._modules = places, modules
        # Those through which something can be changed.
        self._writable: set[Handle] = set()
        self._readable: dict[Handle, FileEntry] = {}

    def left_by(self, watch: Watch, only_readable: bool = False) -> list[FileEntry]:
        """Notes what it left open. Returns the files that can still be read."""
        opened = {
            path: touch
            for path, touch in watch.files.items()
            if touch.kinds & _OPENINGS
            and not self._places.is_ignored(path)
            and not self._modules.is_installed(path)
        }
        if not opened and not watch.sockets:
            return []
        handles = list(_descriptors())
        watching.catch_up()
        if any(
            touch.has(Kind.UPDATE, Kind.CREATE) and touch.first.pid == os.getpid()
            for touch in opened.values()
        ):
            handles += _shared_maps()
        # By last part and by date, since the kernel names a file by its real path.
        spellings = {os.path.basename(path): path for path in opened}
        by_date = {touch.first.changed: path for path, touch in opened.items()}
        readable = {}
        for handle in handles:
            if (
                only_readable
                and handle.can_write
                and (handle.name == CONNECTION or not handle.flags & os.O_RDWR)
            ):
                continue
            if handle.name == CONNECTION:
                self._writable |= {handle} if handle.inode in watch.sockets else set()
                continue
            if self._places.is_ignored(handle.name):
                continue
            path = spellings.get(os.path.basename(handle.name)) or by_date.get(
                stamps.dates(handle.name).changed
            )
            if not path or self._is_anothers(handle, path, watch):
                continue
            if handle.can_write and not only_readable:
                self._writable |= set() if self._turns_out_anothers(handle, path, watch) else {handle}
            elif not handle.flags & os.O_NONBLOCK and opened[path].last_read:
                stamp = stamps.stamp(path)
                name = self._places.stored_name(self._places.live_name(path))
                readable[handle] = FileEntry(name, Use.READ, stamp)
        with watching.lock:
            self._readable = self._readable | readable
        return list(readable.values())

    @staticmethod
    def _is_anothers(handle: Handle, path: str, watch: Watch) -> bool:
        """A call that is still running answers for a file that it writes, as it ends."""
        with suppress(OSError):
            if posix.stat(path).st_ino != handle.inode:
                return True
        return handle.can_write and any(
            path in other.files for other in watching.running() if other not in watch.chain
        )

    def _turns_out_anothers(self, handle: Handle, path: str, watch: Watch) -> bool:
        """A neighbour may have opened it a moment ago, and not have reported yet."""
        if set(watching.running()) <= set(watch.chain) and handle in {*_descriptors(), *_shared_maps()}:
            return False
        time.sleep(_TIME_TO_REPORT)
        watching.catch_up()
        return self._is_anothers(handle, path, watch) or handle not in {*_descriptors(), *_shared_maps()}

    def readable(self) -> list[FileEntry]:
        """The files that have been open at some moment since this was last asked."""
        with watching.lock:
            found = self._readable
            still_open = set(_descriptors()) if found and not watching.running() else found
            self._readable = {handle: entry for handle, entry in found.items() if handle in still_open}
        return list(found.values())

    def writable(self) -> list[Handle]:
        """Those that are still open."""
        if self._writable:
            still_open = set(_descriptors())
            if not self._writable <= still_open:
                still_open.update(_shared_maps())
            self._writable &= still_open
        return sorted(self._writable)
