"""Dataclasses from JSON. Fields that a later release has added are ignored, and absent ones take their default."""

import types
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

# An object as it is read from JSON, or about to be written.
Json = dict[str, Any]
Record = TypeVar("Record")
_Converter = Callable[[Any], Any]


def load(kind: type[Record], stored: Mapping[str, Any]) -> Record:
    """Raises ``TypeError`` or ``ValueError`` if a field that must be there is missing or wrong."""
    values = {}
    for name, convert in _converters(kind):  # type: ignore[arg-type]
        if name in stored:
            value = stored[name]
            values[name] = convert(value) if convert and value is not None else value
    return kind(**values)


@cache
def _converters(kind: type) -> list[tuple[str, _Converter | None]]:
    hints = get_type_hints(kind)
    return [(field.name, _converter(hints[field.name])) for field in fields(kind)]


def _converter(hint: Any) -> _Converter | None:
    """None for what JSON already gives as it is."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return _converter(arguments[0])
    if origin in (tuple, list):
        item = _converter(arguments[0])
        return (lambda values: origin(map(item, values))) if item else origin
    if origin is dict:
        entry = _converter(arguments[1])
        return entry and (lambda values: {key: entry(value) for key, value in values.items()})
    if isinstance(hint, type) and is_dataclass(hint):
        return partial(load, hint)
    return hint if isinstance(hint, type) and issubclass(hint, Enum) else None
