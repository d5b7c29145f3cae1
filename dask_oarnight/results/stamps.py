"""The state of a file or a folder, in a form that can be compared later on another node.

These are the live files: ``posix`` and ``FileIO`` do not go through the night's view.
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

ABSENT_SIZE, NOT_A_FILE = -1, -2
# A larger file counts by its size and date alone.
LARGEST_DIGESTED = 32 * 2**20
# A file this young can change again without getting a new date.
_YOUNG = 2 * 10**9
_BLOCK = 2**20
_SKIPPED_FOLDERS = frozenset({".git", "__pycache__", "site-packages", "node_modules"})
MOST_FILES = 100_000
# A folder with more files than this is looked at again only after so many times what a look costs.
_FEW_FILES, _PATIENCE = 300, 20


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


def dates(path: str) -> Stamp:
    try:
        found = posix.stat(path)
    except (OSError, ValueError):
        return ABSENT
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
    content = hashlib.sha256()
    try:
        with io.FileIO(path) as file:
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
    return (found.modified, found.changed) == (known.modified, known.changed) or stamp(
        path
    ).digest == known.digest


def names_digest(folder: str) -> str:
    try:
        names = sorted(name for name in posix.listdir(folder) if name != "__pycache__")
    except OSError:
        return ""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


class Listing:
    """The files under a folder, by relative path. It is whole unless they are too many."""

    def __init__(self, folder: str, deep: bool, leave_out: str) -> None:
        began = time.monotonic()
        self.files: dict[str, Stamp] = {}
        # What receipts have worked out from it.
        self.summaries: dict[object, tuple[int, str]] = {}
        pending, visited = [folder], {leave_out}
        while pending and self.is_whole:
            directory = pending.pop()
            real = os.path.realpath(directory)
            if real not in visited:
                visited.add(real)
                below = self._list(directory, len(folder.rstrip(os.sep)) + 1)
                if deep:
                    pending += below
        now = time.monotonic()
        self.good_until = now + (now - began) * _PATIENCE if len(self.files) > _FEW_FILES else 0

    @property
    def is_whole(self) -> bool:
        return len(self.files) <= MOST_FILES

    def _list(self, directory: str, prefix_length: int) -> list[str]:
        """Returns its folders."""
        folders = []
        with suppress(OSError), posix.scandir(directory) as entries:  # Unreadable counts as empty.
            for entry in entries:
                found = dates(entry.path)
                if found.is_file:
                    self.files[entry.path[prefix_length:]] = found
                elif entry.name not in _SKIPPED_FOLDERS and os.path.isdir(entry.path):
                    folders.append(entry.path)
        return sorted(folders)


class ListingCache:
    """Keeps the time spent looking at large folders to a small share of a process's."""

    def __init__(self, leave_out: str) -> None:
        self._leave_out = os.path.realpath(leave_out)
        self._latest: dict[tuple[str, bool], Listing] = {}

    def of(self, folder: str, deep: bool = True, fresh: bool = False) -> Listing:
        listing = self._latest.get((folder, deep))
        if listing is None or (listing.is_whole and (fresh or time.monotonic() > listing.good_until)):
            listing = Listing(folder, deep, self._leave_out)
            if listing.good_until:
                self._latest[folder, deep] = listing
            else:
                self._latest.pop((folder, deep), None)
        return listing
