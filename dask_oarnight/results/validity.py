"""Whether a receipt still holds."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dask_oarnight.freezing.view import as_read
from dask_oarnight.results import stamps
from dask_oarnight.results.modules import Modules
from dask_oarnight.results.places import Places
from dask_oarnight.results.receipt import Cover, FileEntry, FolderEntry, Receipt, Use
from dask_oarnight.results.stamps import ListingCache, Stamp
from dask_oarnight.runs import files, placing
from dask_oarnight.runs.past import Past

_STAGED_USES = (Use.STAGED, Use.STAGED_LOG, Use.STAGED_UNSEEN)
# Of a staged log, this much of what came last must have come home.
_LOG_TAIL = 4096


class Validity:
    """Compares receipts with the files as they are now."""

    def __init__(self, places: Places, past: Past) -> None:
        self.places, self._past = places, past
        self.listings = ListingCache(leave_out=os.path.dirname(places.run))
        self.modules = Modules(places)
        self._logs: set[str] = set()
        self._untouched: dict[tuple[str, int], bool] = {}

    def objection(self, receipt: Receipt, attempt: int, directory: str | None = None) -> str | None:
        """Why a result that ``attempt`` saved with this receipt cannot be used, if it cannot.

        ``directory`` is where the call would run, if not here.
        """
        places = self.places
        if receipt.directory and receipt.directory != (directory or os.getcwd()):
            return "the working directory differs"
        for file in receipt.files:
            if file.use in _STAGED_USES:
                if not self._is_safe(file, attempt):
                    return f"{file.path} did not come home from scratch"
            elif not self._holds(file):
                return f"{places.shown(file.path)} changed"
        for folder in receipt.folders:
            if self.summary(folder.path, folder.cover, folder.newest) != folder:
                return f"the folder {places.shown(folder.path)} changed"
        module = next(filter(None, map(self.modules.changed, receipt.modules)), None)
        if module and not self._past.is_vouched_for(attempt):
            return f"{places.shown(module)} changed"
        return None

    def _holds(self, file: FileEntry) -> bool:
        # Compiled code and other programs get the live file.
        path = as_read(file.path) if file.use is Use.READ else file.path
        if file.use is Use.APPENDED:
            return _has_tail(path, file.stamp)
        if stamps.matches(path, file.stamp):
            return True
        if file.use is Use.MENTIONED and file.stamp == stamps.ABSENT:
            with suppress(OSError):  # What cannot be dated counts as changed.
                if self._past.is_during_an_attempt(os.stat(path).st_ctime_ns):
                    return True
        return file.use in (Use.NAMED, Use.MENTIONED) and self.is_log(path)

    def summary(self, folder: str, cover: Cover, newest: int | None = None) -> FolderEntry:
        """``newest`` is that of the entry to compare with, if there is one."""
        if cover is Cover.NAMES:
            return FolderEntry(folder, cover, 0, stamps.names_digest(folder))
        listing = self.listings.of(folder, deep=cover is not Cover.FILES)
        if (cover, newest) not in listing.summaries:
            covered = sorted(self._covered(listing.files, cover, newest))
            latest = max((date for _, _, date in covered), default=0) if newest is None else newest
            listing.summaries[cover, newest] = (
                latest,
                hashlib.sha256(ascii(covered).encode()).hexdigest()[:32],
            )
        return FolderEntry(folder, cover, *listing.summaries[cover, newest])

    def _covered(
        self, found: dict[str, Stamp], cover: Cover, newest: int | None
    ) -> Iterator[tuple[str, int, int]]:
        for name, stamp in found.items():
            is_new = newest is not None and stamp.modified > newest
            if cover is Cover.INPUTS and self._past.is_during_an_attempt(stamp.changed):
                continue
            if cover is Cover.TREE_SO_FAR and is_new and self._past.is_during_an_attempt(stamp.changed):
                continue
            yield name, stamp.size, stamp.modified

    def _is_safe(self, file: FileEntry, attempt: int) -> bool:
        """Whether a file for ``stage_out`` has come home, or is on this node and yet to."""
        if attempt == self._past.attempt and _is_copy(os.path.join(self.places.scratch, file.path), file):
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

    def _log_mark(self, path: str) -> Path:
        return Path(self.places.results, "logs", hashlib.sha256(os.fsencode(path)).hexdigest()[:16])

    def mark_log(self, path: str) -> None:
        """Tell other calls that merely hold this name that tasks append to the file."""
        if path not in self._logs:
            self._logs.add(path)
            with suppress(OSError):  # Without the mark, those calls only miss.
                self._log_mark(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                files.first_to_mark(self._log_mark(path))

    def is_log(self, path: str) -> bool:
        return path in self._logs or os.path.lexists(self._log_mark(path))

    def holds_without_receipt(self, paths: Iterable[str], attempt: int) -> bool:
        """For a result of the first release: whether these are all as they were when its attempt ended."""
        if self.places.is_staged_out and self._past.lost_a_node(attempt):
            return False
        code = [] if self._past.is_vouched_for(attempt) else self.modules.live_files()
        return all(self._is_untouched(path, attempt) for path in (*paths, *code))

    def _is_untouched(self, path: str, attempt: int) -> bool:
        # The first look counts, since this attempt's tasks go on to add their own files.
        if (path, attempt) not in self._untouched:
            if os.path.isdir(path):
                dates = [stamp.changed for stamp in self.listings.of(path).files.values()]
                dates.append(os.stat(path).st_ctime_ns)
            else:
                dates = [0 if self.is_log(path) else stamps.dates(path).changed]
            self._untouched[path, attempt] = not self._past.is_after_end(attempt, max(dates))
        return self._untouched[path, attempt]


def log_stamp(path: str, size: int) -> Stamp:
    return Stamp(size, digest=stamps.digest(path, max(size - _LOG_TAIL, 0), size))


def _has_tail(path: str, known: Stamp) -> bool:
    return stamps.dates(path).size >= known.size and log_stamp(path, known.size) == known


def _is_copy(path: str, file: FileEntry) -> bool:
    if file.use is Use.STAGED:
        return stamps.matches(path, file.stamp)
    if file.use is Use.STAGED_LOG:
        return _has_tail(path, file.stamp)
    found = stamps.dates(path)
    # It may have been another task's, and unfinished.
    return found.is_file and found.modified >= file.stamp.modified
