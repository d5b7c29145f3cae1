"""Python's objects as cells of the table: small, and plain enough for JSON. No library of the user's is imported."""

import dataclasses
import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Any

MOST_COLUMNS, MOST_ITEMS, LONGEST_TEXT = 1000, 1000, 10_000
LIMITS = f"a number, a text of up to {LONGEST_TEXT:,} characters, or a list or dict of up to {MOST_ITEMS:,} of those"
_LONGEST_DESCRIPTION, _DEEPEST, _MOST_BITS = 200, 8, 1000


class NotPlain(Exception):
    """The value is too large for a cell, or of a kind that JSON cannot hold."""


def plain(value: object) -> Any:
    """Raises ``NotPlain``."""
    try:
        return _plain(value, iter(range(MOST_ITEMS + 1)), _DEEPEST)
    except Exception:  # The value's own methods may raise anything.
        raise NotPlain from None


def _plain(value: Any, allowance: Iterator[int], depth: int) -> Any:
    if next(allowance, None) is None or not depth:
        raise NotPlain
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, str | os.PathLike) and len(words := os.fsdecode(value)) <= LONGEST_TEXT:
        return str(words)
    if isinstance(value, int) and value.bit_length() <= _MOST_BITS:
        return int(value)
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, numbers.Integral):
        return float(value)
    if (fields := fields_of(value)) is not None:
        return {str(name): _plain(item, allowance, depth - 1) for name, item in fields.items()}
    if isinstance(value, list | tuple | range) or type(value).__name__ == "ListConfig":
        return [_plain(item, allowance, depth - 1) for item in value]
    return _plain(_from_array(value), allowance, depth - 1)


def _from_array(value: Any) -> Any:
    """NumPy's scalars and arrays, and tensors. A lazy collection has neither method, so nothing is computed."""
    convert = value.item if value.ndim == 0 else value.tolist
    size = 1
    for length in value.shape:
        size *= length
    if size > MOST_ITEMS or (hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None):
        raise NotPlain
    return convert()


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a dict, or of what people use in its place."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if type(value).__name__ == "Series" and type(value).__module__.startswith("pandas"):
        return (
            dict(value.items())
            if value.index.inferred_type == "string" and len(value) <= MOST_COLUMNS
            else None
        )
    if isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace":
        return dict(vars(value))
    return None


def cell(value: object) -> Any:
    """The value if it is plain, or else a few words that say what it is."""
    with suppress(NotPlain):
        return plain(value)
    with suppress(Exception):  # Its kind will do.
        return _description(value)
    return f"<{type(value).__name__}>"


def _description(value: Any) -> str:
    kind = type(value).__name__
    if callable(value) and isinstance(getattr(value, "__name__", None), str):
        return str(value.__name__)
    if kind == "Run" and type(value).__module__ == "dask_oarnight.run":
        return str(value.id)
    if hasattr(value, "shape"):
        return f"<{kind} {' x '.join(str(int(length)) for length in value.shape)}>"
    is_builtin = isinstance(value, str | bytes | bytearray | list | tuple | set | frozenset | Mapping)
    if is_builtin and len(value) > _LONGEST_DESCRIPTION // 10:
        return f"<{kind} of {len(value):,}>"
    words = " ".join(repr(value).split())
    # An address would make equal objects differ.
    return words if len(words) <= _LONGEST_DESCRIPTION and " at 0x" not in words else f"<{kind}>"


def of_arguments(arguments: Mapping[Any, object], depth: int = _DEEPEST) -> dict[str, Any]:
    """Settings that come in a dict or a dataclass get a column each, like ``config.rate``."""
    cells: dict[str, Any] = {}
    for name, value in arguments.items():
        inner = None
        with suppress(Exception):  # It then has one column.
            fields = fields_of(value)
            if depth and fields and len(fields) <= MOST_COLUMNS // 10:
                inner = of_arguments(fields, depth - 1)
        if inner and len(inner) <= MOST_COLUMNS:
            cells |= {f"{name}.{key}": item for key, item in inner.items()}
        else:
            cells[str(name)] = cell(value)
    return cells


def of_result(value: object) -> dict[str, Any]:
    """A column for each key of a dict, and ``value`` for anything else that is small."""
    with suppress(Exception):  # It is not small, or its own methods fail.
        fields = fields_of(value)
        if fields is None:
            return {} if value is None else {"value": plain(value)}
        if len(fields) <= MOST_COLUMNS:
            return {str(name): cell(item) for name, item in fields.items()}
    return {}
