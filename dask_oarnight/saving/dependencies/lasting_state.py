"""What outlives a call in its process: modules' globals, classes, caches, and what is put on the worker."""

import functools
import hashlib
import operator
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from dask_oarnight.freezing import code, view
from dask_oarnight.saving.dependencies import variables, watching
from dask_oarnight.saving.dependencies.stored import Dependencies
from dask_oarnight.saving.keys import trust
from dask_oarnight.saving.keys.fingerprint import Fingerprint
from dask_oarnight.saving.keys.global_variables import ImportedModule
from dask_oarnight.saving.keys.parts import Parts

SET_UP = "(set-up)"
# Through these, code gets at the holders.
_HOLDER_NAMES = frozenset({"get_worker", "builtins", "__builtins__", "__main__", "modules", "__import__"})
_CACHE = type(functools.cache(int))


class Reach(NamedTuple):
    """What some code can get at, apart from what it is given."""

    # Of the users' globals and classes.
    labels: frozenset[str] = frozenset()
    # Modules of the user's that it imports as it runs, or the holders. A key has neither.
    has_hidden_state: bool = False
    has_cache: bool = False
    has_unknown_library: bool = False

    @classmethod
    def of(cls, parts: Parts) -> "Reach":
        members = parts.values()
        imported = {name.partition(".")[0] for name in parts.imports}
        modules = (own if type(own) is ImportedModule else trust.origin(own)[0] for own in members)
        packages = {*imported, *(module.partition(".")[0] for module in modules)}
        unknown = {name for name in packages if name not in code.MAIN and trust.may_keep_files(name)}
        libraries = {name for name in unknown if _is_library(name)}
        return cls(
            frozenset(parts.globals.lasting),
            bool(imported & unknown - libraries) or not _HOLDER_NAMES.isdisjoint(parts.names),
            any(isinstance(member, _CACHE | functools.cached_property) for member in members),
            bool(libraries),
        )

    def joined(self, other: "Reach") -> "Reach":
        return Reach(*map(operator.or_, self, other))


NO_REACH = Reach()


def _is_library(package: str) -> bool:
    """Without importing it."""
    if package in sys.modules or code.is_standard(package):
        return code.is_library(package)
    from importlib.util import find_spec

    spec = find_spec(package) if package.isidentifier() else None
    return bool(spec and spec.origin and code.is_library_file(spec.origin))


class Surroundings(NamedTuple):
    """Of one process, at one moment. It holds only plain values, so that a worker can send it."""

    set_up: str
    variables: dict[str, str]
    # By label: a digest of each piece of state that was changed, and the names of the tasks that changed it.
    altered: dict[str, tuple[str, list[str]]]


class LastingState:
    """One for the process."""

    def __init__(self) -> None:
        self.set_up = ""
        self.has_run_a_task = False
        # Each gives, by label, things that any code may have put somewhere. It is told the names in the code that asks.
        self.holders: list[Callable[[Collection[str] | None], Mapping[str, object]]] = []
        self.watches: set[StateWatch] = set()
        self.as_imported: dict[str, str] = {}
        self.latest: dict[str, str] = {}
        self.authors: defaultdict[str, set[str]] = defaultdict(set)
        self.cache_misses: dict[int, int] = {}
        _follow_imports()

    def hold_new_attributes(self, title: str, owner: object) -> None:
        """Those that it does not have yet."""
        usual = set(vars(owner))

        def new_attributes(_: object) -> dict[str, object]:
            added = ((name, value) for name, value in vars(owner).copy().items() if name not in usual)
            return {f"{title}.{name}": value for name, value in added if not trust.is_dasks_machinery(value)}

        self.holders.append(new_attributes)

    def add_set_up(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Once tasks run, a call that carries nothing, as one that only looks at the worker, is left out."""
        is_bare = (
            not args and not kwargs and (code.shares_nothing(function) or trust.is_library_routine(function))
        )
        if is_bare and self.has_run_a_task:
            return
        try:
            key = Fingerprint(function, args, kwargs).key
        except Exception:
            key = os.urandom(16)
        self.set_up = hashlib.sha256(self.set_up.encode() + key).hexdigest()[:16]

    def surroundings(self, for_result: Dependencies | None = None) -> Surroundings:
        """Only as much as that result needs, if one is given."""
        if for_result and not for_result.variables and not for_result.environment:
            return Surroundings(self.set_up, {}, {})
        with watching.lock:
            altered = {
                label: (self.latest.get(label, ""), sorted(own)) for label, own in self.authors.items()
            }
        return Surroundings(self.set_up, variables.digests(), altered)


class StateWatch:
    """A context manager around a call of ``author``, whose code is ``roots``. Raises if it cannot be hashed."""

    def __init__(self, state: LastingState, roots: Iterable[object], author: str) -> None:
        self._state, self._roots, self._author = state, tuple(roots), author
        # The labels of what it changed.
        self.changed: list[str] = []
        # Whether something was put in a cache or a global while it ran, by it or beside it.
        self.may_have_cached = False
        self.failure: Exception | None = None
        self._fingerprint: Fingerprint | None = None
        self.before = self._look()

    def _look(self) -> dict[str, str]:
        state, earlier = self._state, self._fingerprint
        reaches_holders = self._author == SET_UP or (
            earlier and not _HOLDER_NAMES.isdisjoint(earlier.parts.names)
        )
        names = earlier.parts.names if earlier and self._author != SET_UP else None
        held = {
            label: value
            for holder in state.holders
            if reaches_holders
            for label, value in holder(names).items()
        }
        self._fingerprint = now = Fingerprint(tuple, self._roots, {}, earlier, beside=held)
        if not reaches_holders and not _HOLDER_NAMES.isdisjoint(now.parts.names):
            return self._look()
        digests = now.digests(now.parts.globals.lasting)
        caches = [own for own in now.parts.values() if isinstance(own, _CACHE)]
        self.users_caches = [own for own in caches if not code.is_library(own.__module__)]
        misses = {id(own): own.cache_info().misses for own in caches}
        with watching.lock:
            has_moved = any(state.latest.get(label, digest) != digest for label, digest in digests.items())
            has_moved |= any(state.cache_misses.get(cache, 0) != number for cache, number in misses.items())
            for watch in state.watches if has_moved else ():
                watch.may_have_cached = True
            state.latest |= digests
            state.cache_misses |= misses
        return digests

    def __enter__(self) -> "StateWatch":
        assert self._fingerprint
        members = self._fingerprint.parts.values()
        self.may_have_cached = any(isinstance(member, functools.cached_property) for member in members)
        with watching.lock:
            self._state.watches.add(self)
        _thread.watches = (*_thread.watches, self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.watches = tuple(watch for watch in _thread.watches if watch is not self)
        state = self._state
        try:
            with view.suspended():
                after = self._look()
            known = state.as_imported | self.before
            self.changed = [label for label in after | self.before if known.get(label) != after.get(label)]
        except Exception as error:
            self.failure = error
        with watching.lock:
            state.watches.discard(self)
            for label in self.changed:
                state.authors[label].add(self._author)
        self.may_have_cached |= bool(self.changed)

    def after_import(self) -> None:
        """A module that the call has just imported starts from what it is now."""
        new = {label: digest for label, digest in self._look().items() if label not in self.before}
        self._state.as_imported |= new
        self.before |= new
        self.may_have_cached = True

    def altered_by_others(self) -> dict[str, str]:
        """What only tasks of its own name have set, a new worker's first such task sets again."""
        authors = self._state.authors
        return {
            label: own for label, own in self.before.items() if authors.get(label, set()) - {self._author}
        }


class _Thread(threading.local):
    watches: tuple[StateWatch, ...] = ()
    imports_under_way = 0
    has_imported_state = False


_thread = _Thread()


@functools.cache
def _follow_imports() -> None:
    stock = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if not _thread.watches:
            return stock(loader, module)
        _thread.imports_under_way += 1
        is_users = not code.is_library_file(os.fsdecode(loader.path))
        _thread.has_imported_state |= is_users or trust.may_keep_files(loader.name)
        try:
            stock(loader, module)
        finally:
            _thread.imports_under_way -= 1
        if not _thread.imports_under_way and _thread.has_imported_state:
            _thread.has_imported_state = False
            _note_import()
        return None

    SourceFileLoader.exec_module = exec_module  # type: ignore[assignment, method-assign]


def _note_import() -> None:
    for watch in _thread.watches:
        try:
            with view.suspended():
                watch.after_import()
        except Exception as error:  # It would surface in the user's code.
            watch.failure = error
