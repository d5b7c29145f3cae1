"""The project as the night sees it: the live files, except that what a person has changed is as it was booked.

Every Python child of a run imports this module, so it imports little.
"""

import json
import os
import posix
import stat
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from dask_oarnight import observer
from dask_oarnight.freezing.write_log import WriteLog, with_real_parent
from dask_oarnight.runs.paths import MANIFEST, RunPaths

if TYPE_CHECKING:
    from dask_oarnight.freezing.authors import Author, Authors


class _Suspension(threading.local):
    is_suspended = False


_INSTALLED = tuple(
    os.path.join(path, "") for path in (os.path.dirname(os.__file__), __file__.rsplit(os.sep, 2)[0])
)
thread = _Suspension()
# The one that this process's imports and files go through.
current: "View | None" = None


@contextmanager
def suspended() -> Iterator[None]:
    """Within it, this thread sees the live files, and what it does is not the user's doing."""
    before, thread.is_suspended = thread.is_suspended, True
    observer.hush(1)
    try:
        yield
    finally:
        observer.hush(-1)
        thread.is_suspended = before


def is_installed(path: str) -> bool:
    """Nothing there is frozen, and an import of Dask reads a thousand such files."""
    return "/site-packages/" in path or path.startswith(_INSTALLED)


def booked_code(path: str) -> str | None:
    """The copy that the module of that file runs from, if it runs as it was booked."""
    return current.booked_source(path) if current else None


def is_rewritten_code(path: str) -> bool:
    return bool(current and path in current.files and not current.booked_source(path))


def as_read(path: str) -> str:
    """The file that Python's ``open`` reads for that path."""
    if not current or is_installed(path):
        return path
    with suspended():
        return current.instead_of(path, follow=True) or path


class View:
    """One version of a run's code. A *name* is the absolute path under which something was frozen.

    ``attempt`` is 0 by day. Where the hooks are installed, call the methods within ``suspended``.
    """

    def __init__(
        self, run: str, version: int, attempt: int = 0, former_tree: str = "", with_code: bool = True
    ) -> None:
        self.arguments = (run, version, attempt, former_tree, with_code)
        self._run, self._attempt, self.former_tree = RunPaths(run), attempt, former_tree
        self.tree = str(self._run.code(version) / "tree")
        self.log = WriteLog(self._run.writes(attempt))
        with suspended(), open(self._run.code(version) / MANIFEST, "rb") as file:
            manifest, self._booked_at = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        data = manifest.get("data", {})
        self._named: dict[str, str] = data.get("names", {})
        self._skipped = tuple(f"{folder}/" for folder in data.get("skipped", ()))
        self._code_folders = set(manifest["directories"] if with_code else ())
        self.files: dict[str, list[int]] = (manifest["files"] if with_code else {}) | data.get("files", {})
        # For each folder that leads to something frozen, its entries that do.
        self.folders: defaultdict[str, set[str]] = defaultdict(set)
        for path in (*self.files, *self._code_folders, *data.get("folders", ())):
            folder, entry = os.path.split(path)
            while entry and entry not in self.folders[folder]:
                self.folders[folder].add(entry)
                folder, entry = os.path.split(folder)
        self._last_parts = set().union(*self.folders.values())
        self._named_parts = set(map(os.path.basename, self._named))
        self._verdicts: dict[str, tuple[object, bool, Author | None]] = {}
        self._sources: dict[str, str | None] = {}

    def name_of(self, path: str, follow: bool = False) -> str | None:
        """None for what is neither frozen nor among frozen things. ``follow`` also finds a link of any name."""
        if not path or is_installed(path):
            return None
        last = path.rpartition(os.sep)[2]
        is_likely = last in self._last_parts or last in ("", ".", "..") or last.endswith(".py")
        if not is_likely and self._named:
            is_likely = not self._named_parts.isdisjoint(os.path.abspath(path).split(os.sep))
        # Most paths end here, at no cost in questions to the file server.
        if not is_likely and not (follow and os.path.islink(path)):
            return None
        # After a link, ".." does not lead where the spelling suggests.
        as_spelt = None if os.pardir in path.split(os.sep) else self._known(os.path.abspath(path))
        return as_spelt or self._known(with_real_parent(path)) or self._known(os.path.realpath(path))

    def _known(self, path: str) -> str | None:
        is_module = path.endswith(".py") and os.path.dirname(path) in self._code_folders
        is_known = path in self.files or path in self.folders or is_module
        return self.in_freeze(path) or (path if is_known else None)

    def in_freeze(self, path: str) -> str | None:
        """The name of a normalised path, if it is or lies within something that ``freeze`` names."""
        start = path
        while start not in self._named:
            start = start.rpartition(os.sep)[0]
            if not start:
                return None
        name = self._named[start] + path[len(start) :]
        return None if f"{name}/".startswith(self._skipped) else name

    def instead_of(self, path: str, follow: bool = False, is_opened: bool = False) -> str | None:
        """What to read in its place. For a file that a person has added, that is a path with no file."""
        name = self.name_of(path, follow)
        if not name:
            return None
        if self.is_changed_by_a_person(name, is_opened):
            return self.tree + name
        # At another site, the script knows what ``freeze`` names by its path on the user's machine.
        is_brought = self._named and name != os.path.abspath(path) and not os.path.lexists(path)
        return name if is_brought else None

    def booked_source(self, path: str, is_loading: bool = False) -> str | None:
        """The copy that the module of that file runs from, unless a run has rewritten it."""
        if is_installed(path):
            return None
        if is_loading or path not in self._sources:
            with suspended():
                name = self.name_of(path.removeprefix(self.tree), follow=True)
                is_booked = name in self.files and not self.author(str(name))
            self._sources[path] = f"{self.tree}{name}" if is_booked else None
        return self._sources[path]

    def is_changed_by_a_person(self, name: str, is_opened: bool = False) -> bool:
        if name in self.folders:
            inside = (os.path.join(name, entry) for entry in self.folders[name])
            return not os.path.lexists(name) and any(map(self._was_removed, inside))
        has_changed, author = self._verdict(name, is_opened)
        return has_changed and not author

    def _was_added(self, name: str) -> bool:
        """In doubt, it can be opened by its name, but is not listed."""
        has_changed, author = self._verdict(name) if self._known(name) else (False, None)
        return has_changed and (not author or author.evidence == "time")

    def _was_removed(self, name: str) -> bool:
        return (name in self.files or name in self.folders) and self.is_changed_by_a_person(name)

    def author(self, name: str) -> "Author | None":
        """The run that has changed that file since the booking, if one has."""
        return self._verdict(name)[1]

    def corrections(self, folder: str) -> tuple[set[str], list[str]]:
        """The entries that a person has added to that folder and that must not show, and those removed."""
        live = set(os.listdir(folder) if os.path.isdir(folder) else ())
        booked = self.folders.get(folder, set())
        candidates = live - booked
        if not self.in_freeze(folder):
            candidates = {entry for entry in candidates if entry.endswith(".py")}
        added = {entry for entry in candidates if self._was_added(os.path.join(folder, entry))}
        return added, sorted(
            entry for entry in booked - live if self._was_removed(os.path.join(folder, entry))
        )

    def _verdict(self, name: str, is_opened: bool = False) -> tuple[bool, "Author | None"]:
        """Whether it has changed since the booking, and the run that changed it."""
        found = _status(name, is_opened)
        is_booked = name in self.files
        if not found and not is_booked:
            return False, None
        date = date_of(name)
        is_alike = found and self.files.get(name) == [found.st_size, int(found.st_mtime * 1000)]
        if date < self._booked_at and (is_alike or not is_booked):
            return False, None
        state = (date, found and found.st_size, self.log.has_changed(name, date))
        if self._verdicts.get(name, (None,))[0] != state:
            self._verdicts[name] = (state, *self._judge(name, date, found))
        return self._verdicts[name][1:]

    def _judge(self, name: str, date: int, found: os.stat_result | None) -> tuple[bool, "Author | None"]:
        from dask_oarnight.freezing.authors import Author, has_same_content

        if found and name in self.files and has_same_content(name, self.tree + name):
            return False, None
        if self.log.has_changed(name, date):
            return True, Author(self._run.path.name)
        author = self._authors.seen_to_change(name, date, bool(found))
        if not author and name not in self.files:
            author = self._authors.likely_to_have_added(date)
            # Compiled code writes data, and no modules.
            return True, None if author and author.evidence == "time" and name.endswith(".py") else author
        # People edit modules while their runs are at work, and ``freeze`` is a promise.
        if author or name.endswith(".py") or self.in_freeze(name):
            return True, author
        return True, self._authors.likely_to_have_changed(name, date, bool(found))

    def other_names(self) -> Iterator[tuple[str, str]]:
        """At another site: each path by which the script knows what ``freeze`` names, with its name here."""
        for spelling, top in self._named.items():
            if spelling != top and not os.path.lexists(spelling):
                inside = (name for name in (*self.files, *self.folders) if f"{name}/".startswith(f"{top}/"))
                yield from ((spelling + name[len(top) :], name) for name in inside)

    @cached_property
    def _authors(self) -> "Authors":
        from dask_oarnight.freezing.authors import Authors

        return Authors(self._run, self._attempt, self._booked_at)

    @cached_property
    def _project(self) -> tuple[str, ...]:
        return tuple(os.path.join(folder, "") for folder in self._code_folders)

    def as_first_keyed(self, text: str) -> str:
        """Results of earlier releases have keys in which a path from ``__file__`` leads into the copy."""
        is_in_project = self.former_tree and f"{text}/".startswith(self._project)
        return self.former_tree + text if is_in_project else text


def _status(name: str, is_opened: bool) -> os.stat_result | None:
    try:
        found = posix.stat(name)
        if is_opened and stat.S_ISREG(found.st_mode):
            # NFS answers a stat from memory, and asks the server only at an open.
            with open(name, "rb", buffering=0) as file:
                found = os.fstat(file.fileno())
    except OSError:
        return None
    return found


def date_of(path: str) -> int:
    """Of its last change. For what is gone, the latest moment at which it can have gone."""
    while not os.path.lexists(path):
        path = os.path.dirname(path) or os.curdir
    return max(posix.lstat(path).st_ctime_ns, posix.stat(path).st_ctime_ns if os.path.exists(path) else 0)
