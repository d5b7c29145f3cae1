"""The keys of the first release, kept to find the results that it saved. Nothing new is saved under them.

The bytes hashed here must never change. Where they leave out something that could tell two calls apart,
``Ambiguous`` is raised and the call is computed again.
"""

import copyreg
import enum
import hashlib
import os
import pickle
import re
import stat
import struct
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Any

from dask_oarnight.freezing.code import CALLING_FLAGS, is_found_by_name, is_library, sole_definitions
from dask_oarnight.freezing.file_hooks import Wrapper
from dask_oarnight.freezing.view import booked_code
from dask_oarnight.saving.keys.parts import copy_in_key, path_in_key, text_in_key

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MEMBERS = (types.FunctionType, staticmethod, classmethod, property, cached_property)
_CHUNK = 2**24
# Wrappers that add nothing to the function that they wrap.
_PLAIN_WRAPPERS = ("_Checkpointed", "_lru_cache_wrapper", "CPUDispatcher", "PjitFunction")
# A call that drew from one of these was saved, although skipping it changes the next call.
_GENERATORS = ("Random", "RandomState", "Generator")
# Skipped members of a class that follow from those that were hashed.
_USUAL_MEMBERS = re.compile(
    r"__(module|doc|dict|weakref|annotations|slots|slotnames|hash|match_args|firstlineno|static_attributes|"
    r"abstractmethods|dataclass_fields|dataclass_params|orig_bases|parameters)__|_abc_impl"
)


class Ambiguous(Exception):
    """Another call could have had the same key."""


@lru_cache(4096)
def _names_used(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name for value in code.co_consts if isinstance(value, types.CodeType) for name in _names_used(value)
    )
    return tuple(sorted({*code.co_names, *inner}))


class FirstKey:
    """This walk follows every path to a shared object, so it gives up after ``most_steps``.

    ``generated`` are classes that a library made on request, of which the key held only the name.
    """

    def __init__(self, script: str, most_steps: int, generated: Collection[type]) -> None:
        self._script, self._generated = script, generated
        self._steps = iter(range(most_steps))
        self._hash = hashlib.sha256()
        # Containers being encoded, by depth; and code already encoded, by order of appearance.
        self._open: dict[int, int] = {}
        self._met: dict[int, int] = {}
        self._alive: list[object] = []
        self._in_arguments = False
        self._paths: list[Path] = []
        # The user's classes, so that a saved result can be rebuilt with today's.
        self.classes: dict[str, type] = {}

    def add_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> None:
        """Raises if something cannot be encoded."""
        self._add(function)
        self._in_arguments = True
        self._add(args)
        self._add(kwargs)

    def file_states(self) -> list[tuple[int, int] | None]:
        """The size and date of the files that the arguments name with a ``Path``."""
        states: list[tuple[int, int] | None] = []
        for path in self._paths:
            try:
                found = os.stat(path)
                states.append((found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else (0, 0))
            except (OSError, ValueError):
                states.append(None)
        return states

    def key(self, file_states: list[tuple[int, int] | None]) -> bytes:
        digest = self._hash.copy()
        digest.update(repr(file_states).encode())
        return digest.digest()

    def _atom(self, tag: bytes, content: bytes | bytearray | memoryview = b"") -> None:
        self._hash.update(b"%b%d:" % (tag, len(content)))
        self._hash.update(content)

    def _sequence(self, tag: bytes, items: Iterable[Any]) -> None:
        self._atom(tag)
        for item in items:
            self._add(item)
        self._atom(b"end")

    def _add(self, value: Any) -> None:
        value = value.__wrapped__ if type(value) is Wrapper else value
        kind = type(value)
        if kind is str:
            self._atom(b"str", text_in_key(value).encode("utf-8", "surrogatepass"))
        elif kind is int:
            self._atom(b"int", b"%x" % value)
        elif kind is float:
            self._atom(b"float", struct.pack("<d", value))
        elif value is None or kind is bool or value is Ellipsis or value is NotImplemented:
            self._atom(b"constant", repr(value).encode())
        elif kind is bytes or kind is bytearray:
            self._atom(kind.__name__.encode(), value)
        elif (number := self._open.get(id(value))) is not None:
            self._atom(b"cycle", b"%d" % number)
        elif next(self._steps, None) is None:
            raise Ambiguous
        else:
            self._open[id(value)] = len(self._open)
            self._add_composite(value, kind)
            del self._open[id(value)]

    def _add_composite(self, value: Any, kind: type) -> None:
        if kind is tuple or kind is list:
            self._sequence(kind.__name__.encode(), value)
        elif kind is dict or kind is types.MappingProxyType:
            self._sequence(kind.__name__.encode(), [part for item in value.items() for part in item])
        elif kind is set or kind is frozenset:
            self._sequence(kind.__name__.encode(), sorted(map(self._digest_apart, value)))
        elif kind is types.FunctionType or isinstance(value, type):
            self._add_code(value)
        elif kind is types.CodeType:
            counts = (
                value.co_argcount,
                value.co_posonlyargcount,
                value.co_kwonlyargcount,
                value.co_flags & CALLING_FLAGS,
            )
            names = (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars)
            self._sequence(
                b"code",
                (value.co_code, getattr(value, "co_exceptiontable", b""), value.co_consts, names, counts),
            )
        elif kind is types.MethodType:
            self._sequence(b"method", (value.__func__, value.__self__))
        elif isinstance(value, types.ModuleType):
            self._atom(b"module", value.__name__.encode())
        elif isinstance(value, PurePath):
            self._sequence(b"path", (kind.__name__, path_in_key(value)))
            self._paths += [value] if self._in_arguments and isinstance(value, Path) else []
        elif kind is memoryview or kind is pickle.PickleBuffer:
            view = memoryview(value)
            self._sequence(b"buffer", (view.format, view.shape))
            self._atom(b"bytes", view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes())
        elif kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            self._add_array(value)
        elif isinstance(value, _LOCKS):
            self._atom(b"lock")
        elif isinstance(value, _MEMBERS):
            self._sequence(
                b"member",
                [kind, *(getattr(value, name, None) for name in ("__func__", "func", "fget", "fset"))],
            )
        elif hasattr(kind, "__call__") and "__wrapped__" in getattr(value, "__dict__", ()):  # noqa: B004
            is_librarys_own = is_found_by_name(value) and is_library(value.__module__)
            if kind.__name__ not in _PLAIN_WRAPPERS and not is_librarys_own:
                raise Ambiguous
            self._sequence(b"wrapper", (kind.__name__, value.__wrapped__))
        elif kind.__name__ in _GENERATORS:
            raise Ambiguous
        else:
            self._add_object(value, kind)

    def _digest_apart(self, value: Any) -> bytes:
        apart = FirstKey(self._script, 0, self._generated)
        apart._steps = self._steps
        apart._open, apart._met, apart.classes = self._open, dict(self._met), self.classes
        apart._in_arguments = self._in_arguments
        apart._add(value)
        return apart.key(apart.file_states())

    def _add_array(self, array: Any) -> None:
        self._sequence(b"array", (array.dtype, array.shape))
        if array.dtype.hasobject:
            self._add(array.tolist())
        elif array.flags.c_contiguous and array.nbytes:
            self._hash.update(array.reshape(-1).view("u1"))
        elif array.nbytes:
            step = max(_CHUNK // array.itemsize, 1)
            for start in range(0, array.size, step):
                self._hash.update(array.flat[start : start + step].tobytes())

    def _add_object(self, value: Any, kind: type) -> None:
        """By what pickle would store, without pickle's sensitivity to object identity."""
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if (kind.__module__, kind.__name__) == ("dask_oarnight.night.context", "CurrentRun"):
            reduced = (sys.modules[kind.__module__].current_run, ())  # As it was pickled then.
        if isinstance(reduced, str):
            self._sequence(b"global", (kind, getattr(value, "__module__", None), reduced))
        else:
            iterated = [part if part is None else list(part) for part in reduced[3:5]]
            self._sequence(b"object", (kind, *reduced[:3], *iterated))

    def _is_users(self, module_name: str | None) -> bool:
        file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
        return module_name in ("__main__", "__mp_main__") or bool(booked_code(file))

    def _add_code(self, value: Any) -> None:
        if (number := self._met.get(id(value))) is not None:
            return self._atom(b"again", b"%d" % number)
        self._met[id(value)] = len(self._met)
        self._alive.append(value)
        module, name = value.__module__, value.__qualname__
        self._atom(b"name", f"{module}:{name}".encode())
        is_users = self._is_users(module)
        if isinstance(value, type):
            if is_users or "<locals>" in name:
                self._add_class(value)
            elif value in self._generated:
                raise Ambiguous
        elif is_users or value.__closure__ or not _is_importable(value):
            self._add_function(value)
        return None

    def _add_class(self, cls: type) -> None:
        if self.classes.setdefault(f"{cls.__module__}:{cls.__qualname__}", cls) is not cls:
            raise Ambiguous
        # Python and its libraries keep caches and bookkeeping in a class, under such names.
        members = {
            name: member
            for name, member in sorted(vars(cls).items())
            if not re.fullmatch(r"_.*_|_abc_impl", name) or isinstance(member, _MEMBERS)
            if not isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)
        }
        skipped = [name for name in vars(cls) if name not in members and re.fullmatch(r"_.*_", name)]
        hides_state = issubclass(cls, enum.Enum) or not all(map(_USUAL_MEMBERS.fullmatch, skipped))
        if hides_state and not self._has_sole_statement(cls):
            raise Ambiguous
        self._sequence(b"class", (cls.__bases__, members))

    def _has_sole_statement(self, cls: type) -> bool:
        """Then no other class can have had its name."""
        module = sys.modules.get(cls.__module__)
        path = self._script if cls.__module__ == "__main__" else getattr(module, "__file__", "")
        return _class_statements(path).count(cls.__qualname__) == 1

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        # Frozen code with a name of its own is known by that name. So --keep-results survives a bug fix.
        # On a worker, the code object of a script's function no longer tells its file.
        frozen = booked_code(str(function.__globals__.get("__file__")))
        named = frozen and sole_definitions(frozen).get(code.co_name) == code.co_firstlineno
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append((cell.cell_contents,))
            except ValueError:
                cells.append((None, None))  # type: ignore[arg-type]
        identity = (copy_in_key(frozen), code.co_name) if frozen and named else code
        self._sequence(
            b"function", (identity, function.__defaults__, function.__kwdefaults__, cells, vars(function))
        )
        # An installed library's globals are its own business.
        if frozen or not self._is_installed(function):
            self._add_namespace(function.__globals__, _names_used(code), set())

    def _is_installed(self, function: types.FunctionType) -> bool:
        module = function.__globals__.get("__name__")
        return (
            module in sys.modules
            and not self._is_users(module)
            and _is_installed_file(function.__code__.co_filename)
        )

    def _add_namespace(self, namespace: dict[str, object], names: tuple[str, ...], visited: set[str]) -> None:
        for name in names:
            if name in namespace and name not in ("__file__", "__builtins__"):
                value = namespace[name]
                self._sequence(b"variable", (name, value))
                # "settings.SCALE" reads a global too.
                if (
                    isinstance(value, types.ModuleType)
                    and value.__name__ not in visited
                    and self._is_users(value.__name__)
                ):
                    visited.add(value.__name__)
                    self._add_namespace(vars(value), names, visited)


@cache
def _class_statements(path: str) -> list[str]:
    """The names of the classes defined at the top level of a file."""
    return re.findall(r"^class (\w+)", Path(path).read_text(errors="replace"), re.MULTILINE)


def _is_installed_file(path: str) -> bool:
    return "-packages/" in path or path.startswith((os.path.dirname(os.__file__), "<frozen"))


def _is_importable(function: Any) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function and (
        _is_installed_file(function.__code__.co_filename) or function.__module__.startswith("dask_oarnight")
    )
