"""What stored pickles call as they load. They name these functions, which therefore stay where they are."""

import functools
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dask_oarnight.errors import Refused

# Interpreters with the same name run each other's bytecode.
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def code(python: str, content: bytes) -> types.CodeType:
    """Another Python's bytecode would crash this one, or compute something else."""
    if python != PYTHON:
        raise Refused(f"It holds code of {python}, and this is {PYTHON}. Use {python}.")
    loaded: types.CodeType = marshal.loads(content)
    return loaded


def own_or_copy(name: str, copy: bytes) -> Any:
    """A class or function of a notebook: the caller's own if it has one, so that ``isinstance`` works."""
    own = main_namespace().get(name)
    is_defined_here = callable(own) and getattr(own, "__module__", None) == "__main__"
    return own if is_defined_here and getattr(own, "__qualname__", None) == name else pickle.loads(copy)


def cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(parameters["maxsize"], parameters["typed"])(function)


def error(kind: type[BaseException], args: Sequence[object]) -> BaseException:
    """As the built-in error that it derives from: its own constructor need not take the error's ``args``."""
    base = next(
        each for each in kind.__mro__ if each.__module__ == "builtins" and issubclass(each, BaseException)
    )
    rebuilt = base.__new__(kind, *args)
    with suppress(TypeError):  # Its constructor never called the base's.
        base.__init__(rebuilt, *args)
    return rebuilt
