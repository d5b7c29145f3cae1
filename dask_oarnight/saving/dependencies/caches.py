"""Objects that ``lru_cache`` hands out, and that calls then change: a random generator, a list, a model in training.

Skipping one such call would change what the next finds. A cache that is caught at it is marked for the whole run,
which also voids the results that were saved before anyone could know.
"""

import gc
import hashlib
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dask_oarnight.freezing.code import ATOMS
from dask_oarnight.saving.keys.fingerprint import Fingerprint

# A large model is dear to hash. After a look that took longer than a moment, the next waits so many times as long.
_MOMENT, _PATIENCE = 0.002, 20
_VALUE = ["argument 1"]


def name_of(cache: Any) -> str:
    return f"{getattr(cache, '__qualname__', 'a function')}()"


def _mark(results: str, name: str) -> Path:
    return Path(results, f"changed-{hashlib.sha256(name.encode()).hexdigest()[:16]}")


def objection(results: str, names: Iterable[str]) -> str | None:
    changed = next((name for name in names if _mark(results, name).exists()), None)
    return changed and f"calls change an object that {changed} has cached"


def _held_by(cache: Any) -> list[Any]:
    """Only the collector is told. A bounded cache shows it each value; an unbounded one, its table."""
    members = [
        own for own in gc.get_referents(cache) if own is not cache.__wrapped__ and own is not vars(cache)
    ]
    if cache.cache_parameters()["maxsize"] is None:
        members = [value for table in members if type(table) is dict for value in list(table.values())]
    return [own for own in members if type(own) not in ATOMS and not _is_machinery(own)]


def _is_machinery(member: Any) -> bool:
    if type(member) is dict:
        return any(type(link).__name__ == "_lru_list_elem" for link in list(member.values())[:1])
    return type(member) is object or isinstance(member, type)


class CacheContents:
    """One for the process."""

    def __init__(self, results: str) -> None:
        self._results = results
        # By cache, and by each value's id: the value, and what it was when first seen.
        self._first: dict[Any, dict[int, tuple[Any, Fingerprint]]] = {}
        self._next_look: dict[Any, float] = {}
        self._lock = threading.Lock()

    def look(self, cache: Any) -> None:
        """After a call that can reach it. One look at a time is enough."""
        if time.monotonic() < self._next_look.get(cache, 0) or not self._lock.acquire(blocking=False):
            return
        try:
            began = time.thread_time()
            if self._has_changed(cache):
                Path(self._results).mkdir(mode=0o700, parents=True, exist_ok=True)
                _mark(self._results, name_of(cache)).touch()
                self._next_look[cache], self._first[cache] = float("inf"), {}
            elif (cost := time.thread_time() - began) > _MOMENT:
                self._next_look[cache] = time.monotonic() + _PATIENCE * cost
        finally:
            self._lock.release()

    def _has_changed(self, cache: Any) -> bool:
        known, still_held = self._first.get(cache, {}), {}
        for value in _held_by(cache):
            _, first = known.get(id(value), (None, None))
            now = Fingerprint(tuple, [value], {}, first, beside={})
            if first and now.digests(_VALUE) != first.digests(_VALUE):
                return True
            still_held[id(value)] = (value, first or now)
        self._first[cache] = still_held
        return False
