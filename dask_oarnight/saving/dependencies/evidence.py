"""Turns what a call was seen to do into the entries that a later attempt checks."""

import os
import posix
from collections.abc import Iterable, Iterator

from dask_oarnight.observer.records import ABSENT, FOLDER, SPECIAL, Kind, Record
from dask_oarnight.saving.dependencies import stamps, watching
from dask_oarnight.saving.dependencies.modules import Modules
from dask_oarnight.saving.dependencies.places import Places, is_under
from dask_oarnight.saving.dependencies.stamps import Stamp
from dask_oarnight.saving.dependencies.stored import FileEntry, FolderEntry, SharedLists, Use
from dask_oarnight.saving.dependencies.watching import Touch, Watch

_CHANGES = sum(1 << kind for kind in range(Kind.CREATE, Kind.MAKE_FOLDER + 1))
# A file that was not read whole is digested only up to this size.
_SMALL = 2**20
_UNKNOWN_LISTING = "changed as it ran"


def _as_found(first: Record) -> Stamp:
    return (
        Stamp(first.size, first.modified, first.changed)
        if first.size >= 0
        else Stamp(max(first.size, FOLDER))
    )


def _ancestors(paths: Iterator[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while (path := path.rpartition(os.sep)[0]) and path not in found:
            found.add(path)
    return found


class Evidence:
    """Made once the call has ended. What is code goes to ``modules``.

    With ``only_inputs``, it leaves out the changes, and digests less.
    """

    def __init__(self, watch: Watch, places: Places, modules: Modules, only_inputs: bool = False) -> None:
        self._places, self._modules, self._only_inputs = places, modules, only_inputs
        self._touches = watch.files.copy()
        # Something that cannot be checked later, and for which ``checkpointed`` vouches.
        self.effect: str | None = None
        self._anonymous = tuple(
            f"{path}/" for path, touch in self._touches.items() if self._is_anonymous(path, touch)
        )
        entries = [entry for path, touch in self._touches.items() for entry in self._entries(path, touch)]
        for folder in () if only_inputs else watch.moved_folders:
            entries += self._moved_in(folder)
        implied = _ancestors(iter([f"{places.home}/", *(e.path for e in entries if e.stamp.size != ABSENT)]))
        entries = [entry for entry in entries if entry.stamp.size != FOLDER or entry.path not in implied]
        self.files = [entry._replace(path=places.stored_name(entry.path)) for entry in entries]
        listed = (self._listing(path, records) for path, records in watch.listed.copy().items())
        self.folders = list(filter(None, listed))

    def _is_anonymous(self, path: str, touch: Touch) -> bool:
        """Made by mkstemp, mkdtemp or their like, in the temporary folder, and still there."""
        is_private = touch.first.kind in (Kind.CREATE, Kind.MAKE_FOLDER) and touch.first.number
        return bool(is_private) and self._places.is_directly_temporary(path) and os.path.lexists(path)

    def _entries(self, path: str, touch: Touch) -> Iterator[FileEntry]:
        if self._places.is_ignored(path):
            return
        first = touch.first
        if touch.kinds & _CHANGES:
            now = stamps.dates(path)
            only_opened = touch.kinds & _CHANGES == 1 << Kind.UPDATE and now == _as_found(first)
            if not only_opened:
                if not self._only_inputs:
                    yield from self._changed(path, touch, now)
                return
        if self._modules.takes(path, touch):
            return
        if first.size == SPECIAL and touch.has(Kind.READ, Kind.UPDATE):
            self.effect = "it uses a named pipe or a device"
        if touch.has(Kind.RESOLVE):
            yield FileEntry(path, Use.RESOLVED, stamps.resolved(path))
        if touch.has(Kind.LIBRARY, Kind.UPDATE):
            yield FileEntry(path, Use.READ_LIVE, self._read(path, touch))
        else:
            yield FileEntry(self._places.live_name(path), Use.READ, self._read(path, touch))

    def _read(self, path: str, touch: Touch) -> Stamp:
        found = _as_found(touch.first)
        is_read = touch.has(Kind.READ, Kind.UPDATE) and not self._only_inputs
        if not found.is_file or (found.size > _SMALL and not is_read):
            return found
        now = stamps.stamp(path)
        # If it has changed since, its content is no longer known, and its dates will never match.
        return now if now[:2] == found[:2] else found

    def _changed(self, path: str, touch: Touch, now: Stamp) -> Iterator[FileEntry]:
        was_there = touch.first.size != ABSENT
        if now == stamps.ABSENT and not was_there and not os.path.islink(path):
            if touch.first.kind == Kind.LOOK:
                yield FileEntry(path, Use.READ, now)
            return
        if is_under(path, self._places.scratch) or f"{path}/".startswith(self._anonymous):
            if path != self._places.scratch:
                self.effect = self.effect or f"it leaves a temporary {'file' if now.is_file else 'folder'}"
            yield from self._staged(path, touch, now)
        elif now == stamps.ABSENT:
            self.effect = "it removes a file that was there"
            yield FileEntry(path, Use.WRITTEN, now)
        elif not now.is_file:
            if not os.path.isdir(path) or os.path.islink(path):
                self.effect = "it makes or uses a pipe, or a link to a folder"
            yield FileEntry(path, Use.WRITTEN, now)
        elif touch.kinds & _CHANGES == 1 << Kind.APPEND and not touch.has(Kind.READ):
            yield FileEntry(path, Use.APPENDED, stamps.tail(path, now.size))
        elif touch.is_shared or self._may_hold_others_work(touch):
            yield FileEntry(path, Use.EDITED, stamps.stamp(path) if now.size <= _SMALL else now)
        else:
            yield FileEntry(path, Use.WRITTEN, stamps.stamp(path))

    @staticmethod
    def _may_hold_others_work(touch: Touch) -> bool:
        if touch.first.size == ABSENT:
            return False
        return touch.has(Kind.READ, Kind.UPDATE, Kind.APPEND) and touch.first.kind != Kind.REMOVE

    def _staged(self, path: str, touch: Touch, now: Stamp) -> Iterator[FileEntry]:
        name = self._places.staged_name(path)
        if name and now.is_file and touch.has(Kind.APPEND):
            yield FileEntry(name, Use.STAGED_LOG, stamps.tail(path, now.size))
        elif name and now.is_file:
            yield FileEntry(name, Use.STAGED, stamps.stamp(path))

    def _moved_in(self, top: str) -> Iterator[FileEntry]:
        for folder, _, names in os.walk(top):
            for path in (folder, *(os.path.join(folder, name) for name in names)):
                if path not in self._touches and not self._places.is_ignored(path):
                    yield from self._changed(path, self._touches[top], stamps.dates(path))

    def _listing(self, path: str, records: dict[int, Record]) -> FolderEntry | None:
        touch = self._touches.get(path)
        is_own = touch and touch.first.size == ABSENT and touch.kinds & _CHANGES
        if not records or self._places.is_ignored(path) or self._modules.is_installed(path):
            return None
        if not os.path.isdir(path) and (is_own or (touch and touch.has(Kind.REMOVE, Kind.MOVE))):
            return None
        listed_at = min(record.modified for record in records.values())
        live = self._places.live_name(path)
        digest = stamps.names_digest(live) if self._is_as_listed(path, listed_at) else _UNKNOWN_LISTING
        return FolderEntry(self._places.stored_name(live), digest=digest)

    def _is_as_listed(self, folder: str, date: int) -> bool:
        """Apart from the call's own changes."""
        try:
            if posix.stat(folder).st_mtime_ns == date:
                return True
            paths = {os.path.join(folder, name) for name in posix.listdir(folder) if name != "__pycache__"}
            others = [
                path
                for path in paths
                if path not in self._touches or not self._touches[path].kinds & _CHANGES
            ]
            has_own = any(
                t.kinds & _CHANGES and os.path.dirname(p) == folder for p, t in self._touches.items()
            )
            return has_own and all(posix.lstat(path).st_ctime_ns <= date for path in others)
        except OSError:
            return False


class Inheritance:
    """It only grows. Each list holds what is new, and names the one before."""

    def __init__(self, lists: SharedLists) -> None:
        self._lists = lists
        self._known: set[FileEntry | FolderEntry] = set()
        self._new: list[FileEntry | FolderEntry] = []
        self._name: str | None = None
        # Why something may be missing from it.
        self.blindness: str | None = None

    def add(self, entries: Iterable[FileEntry | FolderEntry]) -> None:
        with watching.lock:
            new = [entry for entry in dict.fromkeys(entries) if entry not in self._known]
            self._known.update(new)
            self._new += new

    def record(self) -> str | None:
        """The name of today's list, if there is anything in it."""
        with watching.lock:
            if self._new:
                files = [entry for entry in self._new if isinstance(entry, FileEntry)]
                folders = [entry for entry in self._new if isinstance(entry, FolderEntry)]
                self._name = self._lists.put({"before": self._name, "files": files, "folders": folders})
                self._new = []
            return self._name
