"""The code that a process has loaded and that can change unnoticed: packages, other modules, compiled libraries."""

import os
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from dask_oarnight.freezing import code
from dask_oarnight.freezing.view import booked_code, is_rewritten_code
from dask_oarnight.observer.records import Kind
from dask_oarnight.runs import files
from dask_oarnight.saving.dependencies import stamps, watching
from dask_oarnight.saving.dependencies.packages import PackageTable
from dask_oarnight.saving.dependencies.places import Places, is_under
from dask_oarnight.saving.dependencies.stamps import Stamp
from dask_oarnight.saving.dependencies.stored import SharedLists
from dask_oarnight.saving.dependencies.watching import Touch, Watch

# People edit small packages by hand, which their installer's list does not show.
_MOST_MODULES, _MOST_BYTES = 20, 2**20
_AS_BOOKED = Stamp(-3)
PACKAGE = "package "
_METADATA = (".dist-info", ".egg-info", ".pth")


class Modules:
    """The list only grows, and is the same for most results."""

    def __init__(self, places: Places, lists: SharedLists) -> None:
        self._places, self._lists = places, lists
        self._number_loaded = 0
        self._known: set[str] = set()
        self._sources: set[str] = set()
        self._installed: defaultdict[str, set[str]] = defaultdict(set)
        self._stamps: dict[str, Stamp] = {}
        self._name: str | None = None
        self._verdicts: dict[str, str | None] = {}
        self._is_in_table = cache(lambda folder: os.path.realpath(folder) in self._table.folders)

    @cached_property
    def _table(self) -> PackageTable:
        return PackageTable(**files.read_json(Path(self._places.package_table)))

    def _package_of(self, path: str) -> str | None:
        """The entry of a known folder of packages that holds it. It is empty for that folder itself."""
        found = code.PACKAGE_FOLDER.search(f"{path}/")
        return (
            path[found.end() :].partition("/")[0]
            if found and self._is_in_table(path[: found.end()])
            else None
        )

    def is_installed(self, path: str) -> bool:
        return self._package_of(path) is not None

    def _add(self, name: str, stamp: Stamp) -> None:
        with watching.lock:
            if name not in self._stamps:
                self._stamps[name], self._name = stamp, None

    def _add_package(self, entry: str | None) -> bool:
        digest = self._table.digests.get(entry or "")
        if digest and not str(entry).endswith(_METADATA):
            self._add(f"{PACKAGE}{entry}", Stamp(0, digest=digest))
        return digest is not None

    def takes(self, path: str, touch: Touch) -> bool:
        """Whether this path, which a call has read, is code that counts here instead."""
        entry = self._package_of(path)
        if entry is not None:
            return self._add_package(entry) or touch.first.size < 0 or entry.endswith(_METADATA)
        if path.endswith(".py") and booked_code(path):
            self._add(self._places.live_name(path), _AS_BOOKED)
            return True
        return path in self._sources or (touch.has(Kind.LIBRARY) and touch.first.pid == os.getpid())

    def add_libraries(self, watch: Watch) -> None:
        """Those that this process has loaded stay for its later calls, as do the system's files that it has used."""
        self.refresh()
        for path, touch in watch.files.copy().items():
            if touch.first.size >= 0 and self._places.is_system_software(path):
                # A package's files have the same date on every node.
                self._add(path, Stamp(touch.first.size, touch.first.modified))
                continue
            is_own = touch.kinds >> Kind.LIBRARY & 1 and touch.first.pid == os.getpid()
            if is_own and not self._places.is_ignored(path) and not self._add_package(self._package_of(path)):
                is_small = touch.first.size <= _MOST_BYTES
                self._add(path, stamps.stamp(path) if is_small else stamps.dates(path))

    def refresh(self) -> None:
        """Stamp the modules loaded since the last look."""
        if len(sys.modules) == self._number_loaded:
            return
        with watching.lock:
            loaded = sys.modules.copy()
            paths, packages = set(), set()
            for name in loaded.keys() - self._known:
                path = _source(loaded[name])
                if not path or self._places.is_ignored(path) or is_under(path, self._places.run):
                    continue
                self._sources.add(os.path.abspath(path))
                entry = self._package_of(path)
                if entry and self._add_package(entry):
                    packages.add(entry)
                    self._installed[entry].add(path)
                elif not is_under(path, self._places.scratch):
                    paths.add(os.path.abspath(path))
            for entry in packages:
                if len(self._installed[entry]) <= _MOST_MODULES and self._table.digests[entry]:
                    paths.update(
                        path for path in self._installed[entry] if stamps.dates(path).size <= _MOST_BYTES
                    )
            for path in paths - self._stamps.keys():
                self._add(path, _AS_BOOKED if booked_code(path) else stamps.stamp(path))
            self._known.update(loaded)
            self._number_loaded = len(loaded)

    def live_files(self) -> list[str]:
        self.refresh()
        stamped = (path for path, known in self._stamps.copy().items() if known != _AS_BOOKED)
        return [path for path in stamped if path.startswith("/") and not code.is_library_file(path)]

    def record(self) -> str:
        """The name of today's list, which is written if it is new."""
        self.refresh()
        with watching.lock:
            if self._name is None:
                self._name = self._lists.put(self._stamps)
                self._verdicts[self._name] = None
            return self._name

    def changed(self, name: str) -> str | None:
        """Something in that list that is no longer the same. Raises if the list cannot be read."""
        if name not in self._verdicts:
            listed = self._lists.get(name).items()
            self._verdicts[name] = next(
                (path for path, known in listed if not self._is_same(path, Stamp(*known))), None
            )
        return self._verdicts[name]

    def _is_same(self, path: str, known: Stamp) -> bool:
        if path.startswith(PACKAGE):
            return self._table.digests.get(path.removeprefix(PACKAGE)) == known.digest
        # New versions of the booked code are judged as the attempt starts, but a run may have rewritten a module.
        if known == _AS_BOOKED:
            return not is_rewritten_code(path)
        # A temporary module that is gone was generated for one job.
        return stamps.matches(path, known) or (self._places.is_temporary(path) and not os.path.exists(path))


def changed_packages(lists: SharedLists, table: PackageTable) -> list[str]:
    """Those that some saved result has loaded."""
    changed = set()
    for name in lists.names():
        with suppress(OSError, ValueError):  # The results that name it are computed again.
            for entry, known in lists.get(name).items():
                if entry.startswith(PACKAGE) and table.digests.get(entry.removeprefix(PACKAGE)) != known[-1]:
                    changed.add(entry.removesuffix(".py"))
    return sorted(changed)


def _source(module: object) -> str | None:
    with suppress(AttributeError, KeyError):  # It is built in, or is no module.
        # Any ordinary access would load a lazy module.
        path = object.__getattribute__(module, "__dict__")["__file__"]
        return path if isinstance(path, str) else None
    return None
