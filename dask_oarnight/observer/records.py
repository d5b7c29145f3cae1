"""Reads what the library reports, from this process and from all that it starts."""

import ctypes
import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from dask_oarnight import observer

RINGS_VARIABLE = "OARNIGHT_RINGS"
# As in observer.h and ring.c.
Kind = IntEnum(
    "Kind",
    "READ LOOK LIST RESOLVE LIBRARY CREATE UPDATE APPEND REPLACE REMOVE MOVE MAKE_FOLDER CONNECT UNKNOWN "
    "FORK EXEC EXEC_FAILED SPAWNING SPAWNED HELLO PYTHON_READY",
)
ABSENT, FOLDER, SPECIAL = -1, -2, -3
_RECORD = struct.Struct("=IBBHiiqQqqq")
_BUFFER_SIZE = 2**18


class Record(NamedTuple):
    """One call. The last three are the file's state; for a change, as it was before."""

    path: str
    kind: int
    is_relative: int
    pid: int
    parent: int
    # A child's id, a command line's checksum, or a flag, by the kind.
    number: int
    tag: int
    # Or ABSENT, FOLDER or SPECIAL.
    size: int
    modified: int
    # For a folder, when it was made, if the file system knows.
    changed: int


def inspect(path: str, room: int) -> bytes | None:
    """A file's first bytes, without dropping this process's locks on it. None if that cannot be done."""
    content = ctypes.create_string_buffer(room)
    size = observer.library.observer_inspect(os.fsencode(path), content, ctypes.c_long(room))
    return ctypes.string_at(content, size) if size >= 0 else None


class Ring:
    """Raises ``OSError`` if it cannot be made. One thread at a time may use it."""

    def __init__(self) -> None:
        self._library = library = observer.library
        if not library:
            raise OSError("the observer library is not loaded")
        library.observer_open_ring.restype = ctypes.c_void_p
        library.observer_written.restype = library.observer_lost.restype = ctypes.c_uint64
        library.observer_take.restype = ctypes.c_long
        name, descriptor = f"oarnight-{os.urandom(8).hex()}", ctypes.c_int()
        self._ring = ctypes.c_void_p(library.observer_open_ring(name.encode(), ctypes.byref(descriptor)))
        if not self._ring:
            raise OSError("the observer library cannot get shared memory")
        address = f"{name}=/proc/{os.getpid()}/fd/{descriptor.value}"
        os.environ[RINGS_VARIABLE] = f"{os.environ.get(RINGS_VARIABLE, '')} {address}".strip()
        self._buffer = ctypes.create_string_buffer(_BUFFER_SIZE)
        self._taken = self._lost = 0
        self._is_broken = False

    def has_news(self) -> bool:
        library, ring = self._library, self._ring
        return self._is_broken or (library.observer_written(ring), library.observer_lost(ring)) != (
            self._taken,
            self._lost,
        )

    def take(self) -> Iterator[Record]:
        """All that had been reported when it was called. A child may go on reporting faster than this reads."""
        end = self._library.observer_written(self._ring)
        while self._taken < end and not self._is_broken:
            size = self._library.observer_take(self._ring, self._buffer, ctypes.c_long(_BUFFER_SIZE))
            self._is_broken, self._taken = size < 0, self._taken + size
            content, at = ctypes.string_at(self._buffer, max(size, 0)), 0
            while at < size:
                length, kind, is_relative, path_length, *rest = _RECORD.unpack_from(content, at)
                path = content[at + _RECORD.size : at + _RECORD.size + path_length]
                yield Record(os.fsdecode(path), kind, is_relative, *rest)
                at += length

    def has_lost_records(self) -> bool:
        """Since this was last asked."""
        before, self._lost = self._lost, self._library.observer_lost(self._ring)
        return self._is_broken or self._lost != before
