"""The loaded modules that can change unnoticed: those outside the frozen code, and those of small packages.

A large package counts by the list of hashes that its installer wrote, which is read as the attempt starts.
"""

import hashlib
import json
import os
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from dask_oarnight.freezing import code
from dask_oarnight.freezing.view import booked_code, is_rewritten_code
from dask_oarnight.results import stamps
from dask_oarnight.results.places import Places, is_under
from dask_oarnight.results.stamps import Stamp
from dask_oarnight.runs import files

_MOST_MODULES, _MOST_BYTES = 20, 2**20
_AS_BOOKED = Stamp(-3)
# These cannot change what a task computes.
TOOLS = frozenset({"dask-oarnight", "pip", "setuptools", "uv", "wheel"})
_TOOL_MODULES = TOOLS | {"_distutils_hack", "_virtualenv", "pkg_resources"}


class Modules:
    """The list is kept in a file of its own, since it is long and the same for most results."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._lock = threading.Lock()
        self._number_loaded = 0
        self._known: set[str] = set()
        self._installed: defaultdict[str, set[str]] = defaultdict(set)
        self._stamps: dict[str, Stamp] = {}
        self._name: str | None = None
        self._verdicts: dict[str, str | None] = {}

    def _file(self, name: str) -> Path:
        return Path(self._places.results, "modules", name)

    def refresh(self) -> None:
        """Stamp the modules loaded since the last look."""
        if len(sys.modules) == self._number_loaded:
            return
        with self._lock:
            loaded = sys.modules.copy()
            paths, packages = set(), set()
            for name in loaded.keys() - self._known:
                path = _source(loaded[name])
                if not path or path.startswith(code.OWN_PACKAGE) or is_under(path, self._places.run):
                    continue
                if booked_code(path):
                    paths.add(path)
                elif "-packages/" in path:
                    package = name.partition(".")[0]
                    packages.add(package)
                    self._installed[package].add(path)
                elif not code.is_library_file(path) and not is_under(path, self._places.scratch):
                    paths.add(os.path.abspath(path))
            for package in packages - _TOOL_MODULES:
                own = self._installed[package]
                if len(own) <= _MOST_MODULES:
                    paths.update(path for path in own if stamps.dates(path).size <= _MOST_BYTES)
            for path in paths - self._stamps.keys():
                self._stamps[path] = _AS_BOOKED if booked_code(path) else stamps.stamp(path)
                self._name = None
            self._known.update(loaded)
            self._number_loaded = len(loaded)

    def live_files(self) -> list[str]:
        self.refresh()
        stamped = (path for path, known in self._stamps.copy().items() if known != _AS_BOOKED)
        return [path for path in stamped if not code.is_library_file(path)]

    def record(self) -> str:
        """The name of today's list, which is written if it is new."""
        self.refresh()
        with self._lock:
            if self._name is None:
                content = json.dumps(self._stamps, sort_keys=True)
                name = hashlib.sha256(content.encode()).hexdigest()[:16]
                if not self._file(name).exists():
                    for folder in (Path(self._places.results), self._file(name).parent):
                        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    files.publish(self._file(name), content)
                self._name = name
                self._verdicts[name] = None
            return self._name

    def changed(self, name: str) -> str | None:
        """A module of that list that is no longer the same. Raises if the list cannot be read."""
        if name not in self._verdicts:
            listed = json.loads(files.read_bytes(self._file(name)))
            different = (path for path, known in listed.items() if not _is_same(path, Stamp(*known)))
            self._verdicts[name] = next(filter(self._counts, different), None)
        return self._verdicts[name]

    def _counts(self, path: str) -> bool:
        """A temporary module that is gone was generated for one job."""
        return os.path.exists(path) or not self._places.is_temporary(path)


def _is_same(path: str, known: Stamp) -> bool:
    """New versions of the booked code are judged as the attempt starts, but a run may have rewritten a module."""
    return not is_rewritten_code(path) if known == _AS_BOOKED else stamps.matches(path, known)


def _source(module: object) -> str | None:
    with suppress(AttributeError, KeyError):  # It is built in, or is no module.
        # Any ordinary access would load a lazy module.
        path = object.__getattribute__(module, "__dict__")["__file__"]
        return path if isinstance(path, str) else None
    return None
