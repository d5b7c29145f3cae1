"""Checks the results of releases that had no observer, by the rules under which they were saved."""

import hashlib
import os
import posix
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from dask_oarnight.runs.past import Past
from dask_oarnight.saving.dependencies import stamps
from dask_oarnight.saving.dependencies.modules import Modules
from dask_oarnight.saving.dependencies.places import Places
from dask_oarnight.saving.dependencies.stamps import Stamp
from dask_oarnight.saving.dependencies.stored import FileEntry, FolderEntry, Use

_SKIPPED_FOLDERS = frozenset({".git", "__pycache__", "site-packages", "node_modules"})
_FILE_NAME = re.compile(r"[^\n\0]{0,1000}\w\.[A-Za-z]\w{0,7}/?|[^\n\0]{0,1000}/[^\n\0/]{1,255}")


class OlderResults:
    """The first look at a folder counts, since this attempt's tasks go on to add their own files."""

    def __init__(self, places: Places, past: Past, modules: Modules) -> None:
        self._places, self._past, self._modules = places, past, modules
        self._files_in = cache(self._list)
        self._is_untouched = cache(self._find_untouched)
        self._folder_holds = cache(self._check_folder)

    def has_same_packages(self, attempt: int) -> bool:
        """They do not say which packages were loaded, so all count."""
        started = self._past.history.last_start(self._past.attempt)
        return not started or attempt >= int(started.results.get("packages since", 0))

    def holds(self, entry: FileEntry | FolderEntry) -> bool:
        """For a file or folder that a call held by name, and that compiled code may have opened."""
        if isinstance(entry, FolderEntry):
            return self._folder_holds(entry)
        if stamps.matches(entry.path, entry.stamp) or self._is_log(entry.path):
            return True
        is_output = entry.use is Use.MENTIONED and entry.stamp == stamps.ABSENT
        with suppress(OSError):  # What cannot be dated counts as changed.
            return is_output and self._past.is_during_an_attempt(os.stat(entry.path).st_ctime_ns)
        return False

    def _is_log(self, path: str) -> bool:
        return os.path.lexists(
            Path(self._places.results, "logs", hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
        )

    def _check_folder(self, entry: FolderEntry) -> bool:
        covered = sorted(self._covered(entry))
        return hashlib.sha256(ascii(covered).encode()).hexdigest()[:32] == entry.digest

    def _covered(self, entry: FolderEntry) -> Iterator[tuple[str, int, int]]:
        """``files`` is its own files and ``tree`` all below it. The two others leave out what the run wrote."""
        for name, stamp in self._files_in(entry.path, entry.cover != "files").items():
            may_be_output = entry.cover == "inputs" or (
                entry.cover == "tree so far" and stamp.modified > entry.newest
            )
            if not (may_be_output and self._past.is_during_an_attempt(stamp.changed)):
                yield name, stamp.size, stamp.modified

    def _list(self, top: str, is_deep: bool) -> dict[str, Stamp]:
        found, pending, visited = {}, [top], {os.path.realpath(os.path.dirname(self._places.run))}
        while pending:
            folder = pending.pop()
            if os.path.realpath(folder) in visited:
                continue
            visited.add(os.path.realpath(folder))
            with suppress(OSError):  # Unreadable counts as empty.
                for name in sorted(posix.listdir(folder)):
                    path = os.path.join(folder, name)
                    if (stamp := stamps.dates(path)).is_file:
                        found[os.path.relpath(path, top)] = stamp
                    elif is_deep and name not in _SKIPPED_FOLDERS:
                        pending.append(path)
        return found

    def first_release_holds(self, held: Iterable[object], in_key: set[str], attempt: int) -> bool:
        """It stored no dependencies: all that the call holds by name must be as it was when its attempt ended."""
        if (self._places.is_staged_out and self._past.lost_a_node(attempt)) or not self.has_same_packages(
            attempt
        ):
            return False
        names = (
            str(v) for v in held if isinstance(v, Path) or (isinstance(v, str) and _FILE_NAME.fullmatch(v))
        )
        paths = {path for path in map(os.path.abspath, names) if not self._places.is_ignored(path)} - in_key
        code = [] if self._past.is_vouched_for(attempt) else self._modules.live_files()
        return all(self._is_untouched(path, attempt) for path in (*paths, *code))

    def _find_untouched(self, path: str, attempt: int) -> bool:
        if os.path.isdir(path):
            dates = [
                os.stat(path).st_ctime_ns,
                *(stamp.changed for stamp in self._files_in(path, True).values()),
            ]
        else:
            dates = [0 if self._is_log(path) else stamps.dates(path).changed]
        return not self._past.is_after_end(attempt, max(dates))
