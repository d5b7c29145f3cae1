"""The library that is preloaded in runs that need it. It reports what tasks touch, and finds frozen copies.

This module is the handle on it. Every Python child of a run imports it, so it imports little.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

NAME = "oarnight-observer"
TABLE_VARIABLE = "OARNIGHT_BOOKED"
Result = TypeVar("Result")


def _find() -> Any:
    if NAME not in os.environ.get("LD_PRELOAD", ""):
        return None
    import ctypes

    # Unlike CDLL it keeps the interpreter's lock, which a busy worker is slow to give back.
    found = ctypes.PyDLL(None)
    if not hasattr(found, "observer_tag"):
        return None
    found.observer_tag.argtypes, found.observer_tag.restype = [ctypes.c_uint64], ctypes.c_uint64
    return found


# None in a process that has not loaded it.
library = _find()
# With 1, what this thread does is neither reported nor redirected, until the matching -1.
hush: Callable[[int], object] = library.observer_quiet if library else abs
# For ``hush``: it is still reported, but not redirected.
AS_GIVEN = 1 << 16
# Marks this thread's records, and returns the former mark.
set_tag: Callable[[int], int] = library.observer_tag if library else abs
context_tag = ContextVar("oarnight_tag", default=0)


def hushed(function: Callable[..., Result]) -> Callable[..., Result]:
    def call(*args: Any, **kwargs: Any) -> Result:
        hush(1)
        try:
            return function(*args, **kwargs)
        finally:
            hush(-1)

    return call


def use_booked_table(path: str) -> None:
    """In this process, and in those that it starts."""
    if library and path:
        os.environ[TABLE_VARIABLE] = path
        library.observer_open_booked_table()
