"""Which globals and classes a call can read. Each is hashed by itself, and only named where it is used."""

import sys
import types
from collections.abc import Iterable
from typing import Any

from dask_oarnight.freezing import code
from dask_oarnight.freezing.code import ATOMS
from dask_oarnight.saving.keys import trust

_PLAIN_DATA = ATOMS | {bytes, tuple, list, dict, set, frozenset}
# A function that uses one of these can read a variable without naming it.
_LOOKUPS = frozenset({"getattr", "vars", "globals", "eval", "__dict__"})


class ImportedModule(str):
    """Stands for a module that a global holds. Only the functions that use the global can read it."""


class Globals:
    """A worker holds several copies of each, in no fixed arrangement. ``number_namespaces`` tells them apart."""

    def __init__(self, number_namespaces: bool, with_libraries: bool) -> None:
        self._number_namespaces, self._with_libraries = number_namespaces, with_libraries
        self._namespaces: dict[int, int] = {}
        self._queued: set[tuple[int, str]] = set()
        # What is still to be hashed, after its label.
        self.pending: list[tuple[str, Any]] = []
        # Labels of the globals that belong to a module, and so outlive the task.
        self.lasting: set[str] = set()

    def queue(
        self, namespace: dict[str, object], names: Iterable[str], facts: code.CodeFacts | None
    ) -> object:
        """Have these variables hashed. Returns their labels."""
        labels = []
        for name in names:
            if name not in namespace or name in ("__file__", "__builtins__"):
                continue
            label, value = self._label(namespace, name), namespace[name]
            labels.append(label)
            if facts and isinstance(value, types.ModuleType) and is_imported(value):
                # "settings.SCALE" reads a global too.
                self.queue_attributes(value, {*facts.names, *facts.strings}, set())
            if (id(namespace), name) not in self._queued:
                self._queued.add((id(namespace), name))
                if isinstance(value, types.ModuleType) and is_imported(value):
                    value = ImportedModule(value.__name__)
                self.pending.append((label, value))
                if not code.is_shipped(namespace):
                    self.lasting.add(label)
        return tuple(labels)

    def _label(self, namespace: dict[str, object], name: str) -> str:
        module = namespace.get("__name__")
        label = f"global {name}" if module in code.MAIN else f"global {module}.{name}"
        if self._number_namespaces:
            label += "'" * self._namespaces.setdefault(id(namespace), len(self._namespaces))
        return label

    def queue_attributes(self, module: types.ModuleType, names: set[str], visited: set[int]) -> None:
        if id(module) in visited:
            return
        visited.add(id(module))
        namespace = vars(module)
        if code.is_library(module.__name__):
            # The user's own package may be an installed one, with settings like any module's.
            if (
                self._with_libraries
                and trust.may_keep_files(module.__name__)
                and not code.is_standard(module.__name__)
            ):
                self.queue(namespace, sorted(names.intersection(data_names(namespace))), None)
            return
        wanted = names.intersection(namespace)
        wanted.update(() if names.isdisjoint(_LOOKUPS) else data_names(namespace))
        self.queue(namespace, sorted(wanted), None)
        for name in sorted(wanted):
            if isinstance(namespace[name], types.ModuleType):
                self.queue_attributes(namespace[name], names, visited)


def is_imported(module: types.ModuleType) -> bool:
    name = getattr(module, "__name__", "")
    return sys.modules.get(name) is module or code.is_library(name)


def data_names(namespace: dict[str, object]) -> list[str]:
    return sorted(
        name for name, value in namespace.items() if type(value) in _PLAIN_DATA and name[:2] != "__"
    )
