"""Cloudpickle, with what it takes for a pickle to load hours later, in another process."""

import functools
import io
import marshal
import pickle
import re
import sys
import types
import typing
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from dask_oarnight.freezing import code
from dask_oarnight.functions import rebuilding
from dask_oarnight.functions.rebuilding import PYTHON

_CACHED = type(functools.cache(len))
# This version writes equal code alike, so that an update can tell that nothing has changed.
_MARSHAL = 2
_RESOLVER = re.compile(r"\$\{\s*(?!oc\.)[\w.-]+\s*:")


def is_definition(value: object) -> bool:
    """Whether it is a function or a class at the top level of the notebook, the prompt or the script."""
    if not callable(value) or getattr(value, "__module__", None) != "__main__":
        return False
    name = getattr(value, "__qualname__", None)
    return isinstance(name, str) and rebuilding.main_namespace().get(name) is value


class Pickler(cloudpickle.Pickler):
    """It notes the code that it copies, and the modules that the pickle will import."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)
        self.functions: list[types.FunctionType] = []
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            return rebuilding.code, (PYTHON, marshal.dumps(value, _MARSHAL))
        if isinstance(value, BaseException):
            return _reduce_error(value)
        if isinstance(value, getattr(sys.modules.get("distributed"), "Future", ())):
            raise pickle.PicklingError("a Dask future does not outlive its cluster, so gather it first")
        if isinstance(value, getattr(sys.modules.get("omegaconf"), "ValueNode", ())):
            return _reduce_setting(value)
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif callable(value):
            return self._reduce_callable(value)
        return super().reducer_override(value)

    def _reduce_callable(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        module = getattr(value, "__module__", None)
        if reduced is not NotImplemented:
            if isinstance(value, types.FunctionType):
                self.functions.append(value)
        elif module != "__main__":
            self.modules.add(str(module))
        # Pickle knows these by their name alone, which means nothing in another process.
        elif isinstance(value, _CACHED):
            return rebuilding.cached, (value.__wrapped__, value.cache_parameters())
        elif type(value) is typing.NewType:
            return typing.NewType, (value.__name__, value.__supertype__), vars(value)
        elif code.is_found_by_name(value) and isinstance(value.__reduce_ex__(5), str):
            raise pickle.PicklingError("it is pickled by its name alone, so move it to a module")
        return reduced


def _reduce_error(error: BaseException) -> Any:
    """Importing distributed has errors pickled with their tracebacks, which tie them to this Python."""
    kind, reduced = type(error), error.__reduce__()
    has_constructor = any(isinstance(part, types.FunctionType) for part in (kind.__init__, kind.__new__))
    if not has_constructor or isinstance(kind.__reduce__, types.FunctionType):
        return reduced
    return rebuilding.error, (kind, reduced[1]), *reduced[2:]


def _reduce_setting(node: Any) -> Any:
    """A value of OmegaConf. Its own ``oc.`` resolvers are there at night; any other gives the day's value."""
    rebuild, arguments, state, *_ = node.__reduce_ex__(5)
    with suppress(Exception):  # It fails here as it will at night.
        if _RESOLVER.search(str(state["_val"])):
            value = node._dereference_node()
            value = value._value() if isinstance(value, sys.modules["omegaconf"].ValueNode) else value
            state = state | {"_val": value.replace("${", "\\${") if isinstance(value, str) else value}
    return rebuild, arguments, state


class _MainNamespace:
    """Stands for the globals of ``__main__``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilding.main_namespace, ()


class FunctionPickler(Pickler):
    """What it copies from ``__main__`` lands in the ``__main__`` that loads it, as if a script had defined it."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.globals_ref[id(rebuilding.main_namespace())] = _MainNamespace()


class ArgumentPickler(Pickler):
    """It only names the definitions of ``__main__``, so that the arguments follow an update of them."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if is_definition(value):
            self.definitions.add(value.__qualname__)
            return value.__qualname__
        return super().reducer_override(value)


class OutcomePickler(Pickler):
    """For a process that may or may not have the definitions of ``__main__``."""

    def reducer_override(self, value: Any) -> Any:
        if is_definition(value):
            copy = io.BytesIO()
            Pickler(copy).dump(value)
            return rebuilding.own_or_copy, (value.__qualname__, copy.getvalue())
        return super().reducer_override(value)
