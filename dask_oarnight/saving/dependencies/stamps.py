"""The state of a file or a folder, in a form that can be compared later on another node.

Call these within ``view.suspended()``, or in a process with no observer: they are about the live files.
"""

import hashlib
import io
import os
import posix
import stat
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from dask_oarnight.observer import records

ABSENT_SIZE, NOT_A_FILE = -1, -2
# A larger file counts by its size and date alone.
LARGEST_DIGESTED = 32 * 2**20
# A file this young can change again without getting a new date.
_YOUNG = 2 * 10**9
_BLOCK = 2**20
_TAIL = 4096
# By these, ``handles`` tells our descriptors from the user's.
_OWN_FLAGS = os.O_RDONLY | os.O_NONBLOCK


class Stamp(NamedTuple):
    """A file's state."""

    size: int
    modified: int = 0
    # Zero if the dates cannot vouch for the content.
    changed: int = 0
    digest: str = ""

    @property
    def is_file(self) -> bool:
        return self.size >= 0


ABSENT = Stamp(ABSENT_SIZE)


# The last parts of the files that this process has opened for update. To open one here could drop a lock of the user's.
may_be_locked: set[str] = set()


def _may_be_locked(path: str) -> bool:
    return path.rpartition(os.sep)[2] in may_be_locked


def status(path: str) -> os.stat_result:
    """NFS answers a stat from memory for up to a minute, and asks the server only at an open."""
    found = posix.stat(path)
    if stat.S_ISREG(found.st_mode) and _may_be_locked(path):
        records.inspect(path, 0)  # Its open has asked the server.
        return posix.stat(path)
    if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
        with suppress(PermissionError):
            descriptor = posix.open(path, _OWN_FLAGS)
            try:
                return os.fstat(descriptor)
            finally:
                os.close(descriptor)
    return found


def dates(path: str) -> Stamp:
    try:
        found = status(path)
    except FileNotFoundError:
        return _after_a_fresh_look(path)
    except (OSError, ValueError):
        return ABSENT
    return _dates_of(found)


def _after_a_fresh_look(path: str) -> Stamp:
    """NFS also remembers that a name is absent, until it learns that the folder has changed."""
    folder = os.path.dirname(path)
    try:
        if folder == path or dates(folder) == ABSENT:
            return ABSENT
        return _dates_of(status(path))
    except OSError:
        return ABSENT


def _dates_of(found: os.stat_result) -> Stamp:
    if not stat.S_ISREG(found.st_mode):
        return Stamp(NOT_A_FILE)
    return Stamp(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def stamp(path: str) -> Stamp:
    """With a digest, so that a file written again with the same content is still the same."""
    found = dates(path)
    if not 0 <= found.size <= LARGEST_DIGESTED:
        return found
    if time.time_ns() - found.changed < _YOUNG:
        return found._replace(changed=0, digest=digest(path, 0, found.size))
    return found._replace(digest=_settled_digest(path, found))


@lru_cache(4096)
def _settled_digest(path: str, found: Stamp) -> str:
    return digest(path, 0, found.size)


def digest(path: str, start: int, end: int) -> str:
    """Of these bytes of the file. Empty if it cannot be read."""
    if _may_be_locked(path):
        read = records.inspect(path, end) if end <= LARGEST_DIGESTED else None
        return hashlib.sha256(read[start:]).hexdigest()[:32] if read is not None else ""
    content = hashlib.sha256()
    try:
        with io.FileIO(posix.open(path, _OWN_FLAGS)) as file:
            for offset in range(start, end, _BLOCK):
                content.update(os.pread(file.fileno(), min(_BLOCK, end - offset), offset))
    except OSError:
        return ""
    return content.hexdigest()[:32]


def matches(path: str, known: Stamp) -> bool:
    found = dates(path)
    if found.size != known.size:
        return False
    if not known.digest:
        return found.modified == known.modified
    has_same_dates = (found.modified, found.changed) == (known.modified, known.changed)
    return has_same_dates or stamp(path).digest == known.digest


def names_digest(folder: str) -> str:
    try:
        names = sorted(name for name in posix.listdir(folder) if name != "__pycache__")
    except OSError:
        return ""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


def tail(path: str, size: int) -> Stamp:
    """For a file that is only appended to: what came last when it had that size."""
    return Stamp(size, digest=digest(path, max(size - _TAIL, 0), size))


def has_tail(path: str, known: Stamp) -> bool:
    return dates(path).size >= known.size and tail(path, known.size) == known


def resolved(path: str) -> Stamp:
    return Stamp(NOT_A_FILE, digest=hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32])
