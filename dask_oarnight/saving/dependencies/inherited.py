"""Files that earlier work in a process may have kept in memory, on which later calls then rest too."""

from collections.abc import Iterable

from dask_oarnight.saving.dependencies import watching
from dask_oarnight.saving.dependencies.stored import FileEntry, FolderEntry, SharedLists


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
