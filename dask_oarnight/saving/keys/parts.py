"""What each kind of value is made of. All that it carries counts, except what ``exemptions`` lists."""

import copyreg
import enum
import hashlib
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import resolve_name
from itertools import chain
from pathlib import PurePath
from typing import Any

from dask_oarnight.freezing import code, view
from dask_oarnight.freezing.code import ATOMS
from dask_oarnight.freezing.file_hooks import Wrapper
from dask_oarnight.saving.keys import exemptions, generators, tensors
from dask_oarnight.saving.keys.global_variables import Globals, ImportedModule, data_names, is_imported

_MEMBERS = (staticmethod, classmethod, property, cached_property)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_CHUNK = 2**24
_SHORT = 128
# Saved keys know our own class by its first module.
_MOVED = ("dask_oarnight.saving.autosave", "dask_oarnight.results.autosave")


class Shape:
    """A value, taken apart one level."""

    __slots__ = ("is_foreign", "is_mutable", "is_unordered", "parts", "tag")

    def __init__(
        self,
        tag: object,
        parts: Sequence[Any] = (),
        is_mutable: bool = False,
        is_unordered: bool = False,
        is_foreign: bool = False,
    ) -> None:
        # Atoms and bytes only, alone or in tuples.
        self.tag = tag
        self.parts = parts
        self.is_mutable = is_mutable
        self.is_unordered = is_unordered
        # An installed package's object, which shares its insides with others as it sees fit.
        self.is_foreign = is_foreign


def _flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return list(chain.from_iterable(mapping.items()))


class Parts:
    """Takes apart the values of one call.

    ``earlier`` is the same call before it ran.
    """

    def __init__(self, earlier: "Parts | None", number_namespaces: bool, is_of_state: bool) -> None:
        self._earlier = earlier
        self.globals = Globals(number_namespaces, is_of_state)
        self._is_of_state = is_of_state
        # Keeps each value alive, so that its id stays its own.
        self._shapes: dict[int, tuple[Any, Shape]] = {}
        self._attribute_names: dict[int, frozenset[Any]] = {}
        self._unread: dict[int, Any] = {}
        self._modules: list[types.ModuleType] = []
        self.names: set[str] = set()
        # The user's classes, so that a saved result can be rebuilt with today's.
        self.classes: dict[str, type] = {}
        self.generator_copies: list[generators.GlobalCopy] = []
        self._strings: list[str] = []
        # The modules that its functions import as they run.
        self.imports: set[str] = set()
        # Whether a value holds state that pickle, and so the first release's keys, would not see.
        self.has_hidden_state = False

    def of(self, value: Any) -> Shape:
        """Raises for a value that cannot be taken apart."""
        known = self._shapes.get(id(value))
        if known is None:
            known = self._shapes[id(value)] = (value, self._shape_or_class(value))
        return known[1]

    def values(self) -> list[Any]:
        """All that has been taken apart."""
        return [value for value, _ in self._shapes.values()]

    def held_strings(self) -> list[str]:
        """Those of the short collections, inside packages' objects too."""
        short = (shape.parts for _, shape in self._shapes.values() if len(shape.parts) <= _SHORT)
        return [*self._strings, *(part for parts in short for part in parts if type(part) is str)]

    def _shape_or_class(self, value: Any) -> Shape:
        try:
            return self._shape(value, type(value))
        except Exception:
            if not self._is_of_state:
                raise
            return Shape(("opaque", code.full_name(type(value))))

    def _shape(self, value: Any, kind: type) -> Shape:
        if kind is types.FunctionType:
            return self._function(value)
        if kind is tuple or kind is list:
            return Shape(kind.__name__, value, is_mutable=kind is list)
        if kind is dict or kind is types.MappingProxyType:
            return Shape(kind.__name__, _flat(value), is_mutable=kind is dict)
        if kind is set or kind is frozenset:
            return Shape(kind.__name__, list(value), is_mutable=kind is set, is_unordered=True)
        if kind is bytes or kind is bytearray:
            return Shape((kind.__name__, hashlib.sha256(value).digest()), is_mutable=kind is bytearray)
        if kind is Wrapper:
            return self.of(value.__wrapped__)
        if kind is ImportedModule:
            return Shape(("import", str(value)))
        if issubclass(kind, type):
            return self._class(value)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return _array(value)
        if (
            self._is_of_state
            and kind is getattr(sys.modules.get("numpy"), "memmap", None)
            and value.mode in ("r", "r+", "w+")
        ):
            # It may be larger than memory, and its file is watched as an open one.
            return Shape(("mapped", str(value.filename), value.shape))
        if kind is types.MethodType:
            return Shape("method", (value.__func__, value.__self__))
        if kind is types.CodeType:
            return Shape(("code", code.facts(value).digest))
        if kind is memoryview or kind is pickle.PickleBuffer:
            view = memoryview(value)
            content = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
            return Shape(("buffer", view.format, view.shape, hashlib.sha256(content).digest()))
        if issubclass(kind, weakref.ref):
            return Shape("weak", (value(),))
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if issubclass(kind, PurePath):
            own = (kind, *_flat(getattr(value, "__dict__", {}))) if _is_users(kind) else ()
            return Shape(("path", kind.__name__, path_in_key(value)), own)
        if issubclass(kind, enum.Enum):
            return Shape("member", (kind, *_flat(_without(vars(value), exemptions.MEMBER_BOOKKEEPING))))
        if issubclass(kind, _MEMBERS):
            functions = [getattr(value, name, None) for name in ("__func__", "fget", "fset", "fdel")]
            attributes = _without(getattr(value, "__dict__", {}), exemptions.COPIED_BY_WRAPPERS)
            return Shape("descriptor", (kind, *functions, *_flat(attributes)))
        return self._instance(value, kind)

    def _instance(self, value: Any, kind: type) -> Shape:
        if isinstance(value, generators.GlobalCopy):
            self.generator_copies.append(value)
            return Shape("global generator")
        if generators.is_global(value):
            return Shape("global generator")
        if tensor := tensors.take_apart(value):
            return Shape(*tensor, is_mutable=True)
        if (selected := exemptions.what_matters(value)) is not None:
            return Shape("selected", (kind, *selected))
        value = self._as_in_its_file(value)
        is_error = isinstance(value, BaseException)
        # Importing distributed changes how exceptions are pickled.
        reducer = None if is_error else copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return self._singleton(value, kind, reduced)
        rebuild, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
        is_users = _is_users(kind)
        state = exemptions.settled_state(kind, state)
        if type(state) is dict:
            state = self._without_new_caches(value, state, is_users) or None
        parts = [kind, rebuild, arguments, state, items and list(items), entries and list(entries), setter]
        if is_error:
            parts.append(value.__cause__)
        if is_users:
            parts += _flat(self._left_out(value, kind, reduced[1], state))
        is_foreign = not is_users and not code.is_standard(kind.__module__)
        return Shape("object", parts, is_mutable=is_users, is_foreign=is_foreign)

    def _as_in_its_file(self, value: Any) -> Any:
        """A lazy array counts as its file, even once the call has read it."""
        before = self._earlier._unread.get(id(value)) if self._earlier else None
        unread = exemptions.unread_copy(value)
        if unread is None and before is not None and exemptions.was_only_read(value, before):
            unread = before
        return value if unread is None else self._unread.setdefault(id(value), unread)

    def _without_new_caches(self, value: Any, attributes: dict[Any, Any], is_users: bool) -> dict[Any, Any]:
        if self._earlier is None:
            self._attribute_names[id(value)] = self._attribute_names.get(id(value), frozenset()).union(
                attributes
            )
            return attributes
        if id(value) not in self._earlier._shapes:
            return attributes
        before = self._earlier._attribute_names.get(id(value), frozenset())
        return {
            name: attribute
            for name, attribute in attributes.items()
            if name in before or not exemptions.is_cache(type(value), name, of_library=not is_users)
        }

    def _left_out(self, value: Any, kind: type, arguments: Sequence[Any], state: Any) -> dict[str, Any]:
        """The attributes of a user's object that its own way of pickling omits."""
        owner = next((base for base in kind.__mro__ if "__getstate__" in vars(base)), object)
        if owner is not object and not _is_users(owner):
            return {}
        attributes = self._without_new_caches(value, _attributes(value, kind), is_users=True)
        kept: dict[Any, Any] = {}
        for group in state if type(state) is tuple else (state,):
            kept |= group if type(group) is dict else {}
        omitted = {name: own for name, own in attributes.items() if name not in kept or kept[name] is not own}
        passed = {id(part) for part in (*arguments, *(state if type(state) in (tuple, list) else (state,)))}
        self.has_hidden_state |= any(id(own) not in passed for own in omitted.values())
        # A connection or a handle is the usual reason to omit an attribute.
        return {name: own if self._can_be_taken_apart(own) else type(own) for name, own in omitted.items()}

    def _can_be_taken_apart(self, value: Any) -> bool:
        try:
            return type(value) in ATOMS or bool(self.of(value))
        except (TypeError, pickle.PicklingError):
            return False

    def _singleton(self, value: Any, kind: type, name: str) -> Shape:
        """An object that pickle knows by its name, which may have been borrowed."""
        module = getattr(value, "__module__", None)
        if kind is types.BuiltinFunctionType or _is_librarys_own(value, module):
            return Shape(("named", module, name), (kind,))
        attributes = _attributes(value, kind)
        if not attributes and not _is_users(kind) and kind.__module__ != "typing":
            raise TypeError(f"cannot tell what {value!r} holds")
        return Shape(("named", name), (kind, *_flat(_without(attributes, exemptions.COPIED_BY_WRAPPERS))))

    def _class(self, cls: type) -> Shape:
        name = code.full_name(cls).replace(*_MOVED)
        is_compiled = cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE
        if is_compiled or not _is_users(cls):
            return Shape(("class", name))
        while name in self.classes:
            name += "'"
        self.classes[name] = cls
        members = {
            key: member
            for key, member in sorted(vars(cls).items())
            if not exemptions.is_bookkeeping(cls, key, member)
        }
        if sys.version_info >= (3, 14) and (annotations := _annotations(cls)):
            members["__annotations__"] = annotations
        label = f"class {name.removeprefix('__main__:')}"
        self.globals.pending.append((label, (cls.__name__, type(cls), cls.__bases__, members)))
        self.globals.lasting.add(label)
        return Shape(("class", name))

    def _function(self, function: types.FunctionType) -> Shape:
        body, namespace = function.__code__, function.__globals__
        name = code.full_name(function)
        # On a worker, the code object of a script's function no longer tells its file.
        copy = view.booked_code(str(namespace.get("__file__")))
        is_installed = not copy and code.is_library(namespace.get("__name__"))
        if is_installed and code.is_library(function.__module__) and code.is_found_by_name(function):
            return Shape(("function", name))
        if is_installed and body.co_name == "wrapper" and "registry" in vars(function):
            return Shape(("singledispatch", name), _flat(vars(function)["registry"]))
        facts = code.facts(body)
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__ or None, vars(function) or None]
        for cell in function.__closure__ or ():
            try:
                parts += (True, cell.cell_contents)
            except ValueError:
                parts += (False, None)
        identity: object
        # Frozen code with a name of its own is known by that name. So --keep-results survives a bug fix.
        if copy and code.sole_definitions(copy).get(body.co_name) == body.co_firstlineno:
            identity = (copy_in_key(copy), body.co_name)
        else:
            identity = facts.digest
            parts += (function.__doc__, _annotations(function) or None)
        # An installed library's globals are its own business.
        if is_installed and code.is_library_file(body.co_filename):
            return Shape(("function", name, function.__name__, identity), parts)
        self._strings += facts.strings
        self._note_imports(facts, namespace)
        self.names.update(facts.names, facts.strings)
        is_dynamic = not facts.names.isdisjoint(("globals", "eval"))
        read = self.globals.queue(
            namespace, [*facts.globals, *(data_names(namespace) if is_dynamic else ())], facts
        )
        return Shape(("function", name, function.__name__, identity, read), parts)

    def _note_imports(self, facts: code.CodeFacts, namespace: dict[str, Any]) -> None:
        for spelling in sorted(facts.imports):
            with suppress(ImportError):  # The function will fail by itself.
                name = resolve_name(spelling, namespace.get("__package__"))
                self.imports.add(name)
                modules = (sys.modules.get(own) for own in (name, name.partition(".")[0]))
                self._modules += filter(None, modules) if self._is_of_state else ()

    def _module(self, module: types.ModuleType) -> Shape:
        if not is_imported(module):
            self.has_hidden_state = True
            return Shape("module", _flat(_without(vars(module), ("__builtins__",))), is_mutable=True)
        self._modules.append(module)
        return Shape(("module", module.__name__))

    def has_pending(self) -> bool:
        # A module that is passed around can be read by any of the call's functions, so it comes last.
        for module in () if self.globals.pending else self._modules:
            self.globals.queue_attributes(module, self.names, set())
            self.has_hidden_state |= bool(self.globals.pending)
        return bool(self.globals.pending)


def copy_in_key(copy: str) -> str:
    """The same in every version of the code."""
    assert view.current
    return "tree" + copy.removeprefix(view.current.tree)


def text_in_key(text: str) -> str:
    return view.current.as_first_keyed(text) if view.current else text


def path_in_key(path: PurePath) -> str:
    text = str(path)
    return text if text_in_key(text) == text else f"//frozen/tree{text}"


def _annotations(owner: Any) -> Any:
    """Since Python 3.14 they are evaluated on demand, and may name what does not exist."""
    try:
        return owner.__annotations__
    except (NameError, AttributeError):
        return None


def _without(attributes: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


def _is_users(cls: type) -> bool:
    """A class that a library makes on request, as ``make_dataclass`` does, is the user's too."""
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE:
        return False
    return not (code.is_library(cls.__module__) and code.is_found_by_name(cls))


def _is_librarys_own(value: Any, module: object) -> bool:
    if _is_users(type(value)) or (module is not None and not code.is_library(module)):
        return False
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _attributes(value: Any, kind: type) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # The slot is empty.
                    attributes[name] = member.__get__(value)
    return attributes


def _array(array: Any) -> Shape:
    """By content, whatever its layout in memory."""
    if array.dtype.hasobject:
        return Shape(("array", array.shape), (array.dtype, *array.ravel().tolist()), is_mutable=True)
    digest = hashlib.sha256()
    if array.flags.c_contiguous and array.nbytes:
        digest.update(array.reshape(-1).view("u1"))
    elif array.nbytes:
        step = max(_CHUNK // array.itemsize, 1)
        for start in range(0, array.size, step):
            digest.update(array.flat[start : start + step].tobytes())
    return Shape(("array", array.shape, digest.digest()), (array.dtype,), is_mutable=True)
