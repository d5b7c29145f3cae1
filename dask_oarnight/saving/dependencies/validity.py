"""Whether what a result rests on still holds."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from dask_oarnight.freezing.view import as_read
from dask_oarnight.runs import placing
from dask_oarnight.runs.past import Past
from dask_oarnight.saving.dependencies import caches, stamps, variables
from dask_oarnight.saving.dependencies.lasting_state import Surroundings
from dask_oarnight.saving.dependencies.modules import Modules
from dask_oarnight.saving.dependencies.older import OlderResults
from dask_oarnight.saving.dependencies.places import Places
from dask_oarnight.saving.dependencies.stored import Dependencies, FileEntry, FolderEntry, SharedLists, Use

_STAGED_USES = (Use.STAGED, Use.STAGED_LOG, Use.STAGED_UNSEEN)
# Inherited lists can be long, so they are looked at again only after so many times what a look costs.
_PATIENCE = 20
Entry = FileEntry | FolderEntry


class Validity:
    """Compares dependencies with how things are now. Its methods raise if a shared list cannot be read."""

    def __init__(self, places: Places, past: Past) -> None:
        self.places, self.past = places, past
        self.lists = SharedLists(places.results)
        self.modules = Modules(places, self.lists)
        self.older = OlderResults(places, past, self.modules)
        # For each inherited list, the entries that did not hold at the first look, with those of the lists before.
        self._doubts: dict[str | None, tuple[Entry, ...]] = {None: ()}
        self._doubts_expire = 0.0

    def objection(self, found: Dependencies, attempt: int, directory: str | None = None) -> str | None:
        """Why a result that ``attempt`` saved cannot be used, as far as files and code tell.

        ``directory`` is where the call would run, if not here.
        """
        places = self.places
        if found.directory and found.directory != (directory or os.getcwd()):
            return "the working directory differs"
        if changed := caches.objection(places.results, found.caches):
            return changed
        for file in found.files:
            if file.use in _STAGED_USES:
                if not self._is_safe(file, attempt):
                    return f"{file.path} did not come home from scratch"
            elif not self._holds(file):
                return f"{places.shown(file.path)} changed"
        for folder in found.folders:
            if not self._holds(folder):
                return f"the folder {places.shown(folder.path)} changed"
        if stale := self._stale_inheritance(found, attempt):
            return f"{places.shown(stale.path)} changed, and earlier work in its process may have kept it in memory"
        module = next(filter(None, map(self.modules.changed, found.modules)), None)
        if not found.is_observed and not self.older.has_same_packages(attempt):
            module = "the packages"
        if module and not self.past.is_vouched_for(attempt):
            return f"{places.shown(module)} changed"
        return None

    def process_objection(self, found: Dependencies, around: Surroundings) -> str | None:
        """Why a process in those surroundings would not give the same result."""
        if found.set_up != around.set_up:
            return "what client.run or a plugin sent to the workers differs"
        expected: dict[str, str | None] = dict(found.variables)
        if found.environment:
            new = (name for name in around.variables if not variables.describes_the_job(name))
            expected = dict.fromkeys(new, "") | self.lists.get(found.environment) | expected
        for name, digest in expected.items():
            # None is for a variable that the call set itself.
            if digest not in (None, around.variables.get(name, "")):
                return f"the variable {name} differs"
        return None

    def _holds(self, entry: Entry) -> bool:
        path = self.places.path_of(entry.path)
        if isinstance(entry, FolderEntry):
            return (
                stamps.names_digest(path) == entry.digest
                if entry.cover == "names"
                else self.older.holds(entry)
            )
        if entry.use is Use.APPENDED:
            return stamps.has_tail(path, entry.stamp)
        if entry.use is Use.RESOLVED:
            return stamps.resolved(path) == entry.stamp
        if entry.use in (Use.NAMED, Use.MENTIONED):
            return self.older.holds(entry)
        path = as_read(path) if entry.use is Use.READ else path
        if not stamps.matches(path, entry.stamp):
            return False
        if entry.stamp.digest or not entry.stamp.changed or path.startswith(self.places.code):
            return True
        # A copy can keep the size and date. The run's own links move the last date too.
        changed = stamps.dates(path).changed
        return changed == entry.stamp.changed or self.past.is_during_an_attempt(changed)

    def _stale_inheritance(self, found: Dependencies, attempt: int) -> Entry | None:
        began = time.monotonic()
        if began > self._doubts_expire:
            self._doubts, self._doubts_expire = {None: ()}, began
        known = len(self._doubts)
        doubts = [entry for name in found.inherited for entry in self._doubts_of(name)]
        if len(self._doubts) > known:
            self._doubts_expire += (time.monotonic() - began) * _PATIENCE
        if not doubts:
            return None
        own = {file.path for file in found.files} | {folder.path for folder in found.folders}
        return next((e for e in doubts if e.path not in own and self._is_stale(e, attempt)), None)

    def _doubts_of(self, name: str) -> Sequence[Entry]:
        doubts, unseen = self._doubts, []
        before: str | None = name
        while before and before not in doubts:
            unseen.append(before)
            before = self.lists.get(before)["before"]
        for own in reversed(unseen):
            listed = self.lists.get(own)
            entries: Iterable[Entry] = (
                *map(FileEntry.from_json, listed["files"]),
                *(FolderEntry(*folder) for folder in listed["folders"]),
            )
            new = tuple(entry for entry in entries if not self._holds(entry))
            doubts[own] = doubts[listed["before"]] + new
        return doubts[name]

    def _is_stale(self, entry: Entry, attempt: int) -> bool:
        """What an earlier attempt went on to change or remove was one of its own steps, and no input."""
        try:
            date = os.stat(self.places.path_of(entry.path)).st_ctime_ns
        except OSError:
            return False
        is_own_step = self.past.attempt_at(date) == attempt < self.past.attempt
        return not is_own_step and not self._holds(entry)

    def _is_safe(self, file: FileEntry, attempt: int) -> bool:
        """Whether a file for ``stage_out`` has come home, or is on this node and yet to."""
        if attempt == self.past.attempt and _is_copy(os.path.join(self.places.scratch, file.path), file):
            return True
        top, *rest = Path(file.path).parts
        beside = placing.beside(Path(self.places.home, top), os.path.basename(self.places.run))
        is_beside = rest and beside.is_dir()
        target = beside.joinpath(*rest) if is_beside else Path(self.places.home, file.path)
        if _is_copy(str(target), file):
            return True
        # Where the name was taken, the file got a longer one.
        start = target.name.partition(".")[0] + "."
        names = os.listdir(target.parent) if target.parent.is_dir() else []
        return any(_is_copy(str(target.parent / name), file) for name in names if name.startswith(start))


def _is_copy(path: str, file: FileEntry) -> bool:
    if file.use is Use.STAGED:
        return stamps.matches(path, file.stamp)
    if file.use is Use.STAGED_LOG:
        return stamps.has_tail(path, file.stamp)
    found = stamps.dates(path)
    # It may have been another task's, and unfinished.
    return found.is_file and found.modified >= file.stamp.modified
