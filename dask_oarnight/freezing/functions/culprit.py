"""Finds, by name, the part of a value that cannot be pickled."""

import functools
import os
import reprlib
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from dask_oarnight.freezing import code
from dask_oarnight.freezing.functions.pickling import Pickler

_MOST_PARTS, _DEEPEST = 2000, 20


def explain(values: Mapping[str, object], error: Exception) -> str:
    """``values`` could not be pickled together, and are given by what the user calls them."""
    parts: Iterator[tuple[str, object]] = iter(values.items())
    label, holders = " or ".join(values), list[object]()
    while len(holders) < _DEEPEST and (found := _first_failure(parts, holders)):
        label, value, error = found
        holders.append(value)
        parts = islice(_parts(label, value), _MOST_PARTS)
    kind = f", of type {type(holders[-1]).__name__}," if holders else ""
    return f"{label}{kind} cannot be pickled: {str(error).rstrip('.') or type(error).__name__}."


def _first_failure(
    parts: Iterator[tuple[str, object]], holders: Sequence[object]
) -> tuple[str, object, Exception] | None:
    with open(os.devnull, "wb") as nowhere:
        for label, value in parts:
            try:
                _Trial(nowhere, holders).dump(value)
            except Exception as error:
                return label, value, error
    return None


class _Trial(Pickler):
    """A part is not to blame for referring back to what holds it."""

    def __init__(self, file: Any, holders: Sequence[object]) -> None:
        super().__init__(file)
        self._holders = set(map(id, holders))

    def persistent_id(self, value: object) -> int | None:
        return 0 if id(value) in self._holders else None


def _parts(label: str, value: Any) -> Iterator[tuple[str, object]]:
    """A library's object is named whole: its insides would mean nothing to the user."""
    if isinstance(value, types.FunctionType):
        yield from _held_by(value)
    elif isinstance(value, types.MethodType):
        yield from ((f"the object of {value.__name__}()", value.__self__), (label, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f"{label}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, dict):
        yield from ((f"{label}[{reprlib.repr(key)}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{label}[{position}]", item) for position, item in enumerate(value))
    elif isinstance(value, type):
        own = (name for name in vars(value) if name not in ("__dict__", "__weakref__", "_abc_impl"))
        yield from ((f"{value.__name__}.{name}", vars(value)[name]) for name in own)
    elif not code.is_library(type(value).__module__):
        yield f"the class {type(value).__name__}", type(value)
        yield from ((f"{label}.{name}", item) for name, item in getattr(value, "__dict__", {}).items())
    elif callable(value) and hasattr(value, "__wrapped__"):
        yield label, value.__wrapped__


def _held_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    owner, namespace = f"{function.__name__}()", function.__globals__
    for name in code.facts(function.__code__).globals:
        if name in namespace:
            yield f"{owner}'s global {name}", namespace[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield f"{owner}'s variable {name}", cell.cell_contents
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    for name, default in (defaults | (function.__kwdefaults__ or {})).items():
        yield f"{owner}'s default of {name}", default
