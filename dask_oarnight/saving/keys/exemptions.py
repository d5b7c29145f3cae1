"""All that a key leaves out, because it cannot change what a call computes. Each entry has a test."""

import copy
import io
import sys
import types
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

# Where Python and pydantic keep a class's place in its file, and what they derive from its other members.
_CLASS_BOOKKEEPING = frozenset(
    {
        "__abstractmethods__",
        "__annotate_func__",
        "__annotations_cache__",
        "__firstlineno__",
        "__module__",
        "__slotnames__",
        "__static_attributes__",
        "_abc_impl",
        "_value2member_map_",
        "__pydantic_core_schema__",
        "__pydantic_decorators__",
        "__pydantic_parent_namespace__",
        "__pydantic_serializer__",
        "__pydantic_setattr_handlers__",
        "__pydantic_validator__",
        "__signature__",
    }
)
MEMBER_BOOKKEEPING = frozenset({"__objclass__", "_inverted_", "_sort_order_"})
# What functools.update_wrapper copies from the function, which is in the key itself.
COPIED_BY_WRAPPERS = frozenset(
    {
        "__module__",
        "__name__",
        "__qualname__",
        "__doc__",
        "__annotations__",
        "__annotate__",
        "__type_params__",
    }
)


def is_bookkeeping(cls: type, name: str, member: object) -> bool:
    if name in _CLASS_BOOKKEEPING or isinstance(
        member, types.MemberDescriptorType | types.GetSetDescriptorType
    ):
        return True
    if name == "__annotations__":
        return not member  # Merely reading it creates an empty one.
    # A dataclass's automatic docstring shows its defaults, with their addresses.
    return (
        name == "__doc__"
        and "__dataclass_fields__" in vars(cls)
        and str(member).startswith(f"{cls.__name__}(")
    )


def _nothing(value: Any) -> list[Any]:
    return []


def _attributes_except(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [part for item in vars(value).items() if item[0] not in names for part in item]


def _file_manager(manager: Any) -> list[Any]:
    """How xarray opens a file, without the random id under which it caches the handle."""
    opener, arguments, mode, options = manager.__getstate__()[:4]
    named = [Path(argument) for argument in arguments[:1] if isinstance(argument, str)]
    return [opener, arguments, mode, options, *named]


def _scikit_learn_call(wrapper: Any) -> list[Any]:
    """It copies the script's warning filters, which each import can add to. Only those that raise can matter."""
    raising = [rule for rule in getattr(wrapper, "warning_filters", ()) if rule[0] == "error"]
    return [*_attributes_except("warning_filters")(wrapper), raising]


# By the package and name of a class: the parts of its instances that do matter.
_WHAT_MATTERS: dict[tuple[str, str], Callable[[Any], list[Any]]] = {
    ("_thread", "lock"): _nothing,
    ("_thread", "RLock"): _nothing,
    ("dask", "SerializableLock"): _nothing,
    ("xarray", "SerializableLock"): _nothing,
    ("xarray", "CombinedLock"): _nothing,
    ("xarray", "CachingFileManager"): _file_manager,
    ("os", "_Environ"): _nothing,
    # Its place in a search, without the random id and the time that go into progress reports.
    ("sklearn", "CallbackContext"): lambda context: [context._callbacks, context.task_name, context.task_id],
    ("sklearn", "_FuncWrapper"): _scikit_learn_call,
    # These two cache what they compile.
    ("numpy", "vectorize"): _attributes_except("_ufunc"),
    ("numba", "CPUDispatcher"): lambda jitted: [jitted.py_func, jitted.targetoptions, jitted.locals],
    ("dask_oarnight", "JoblibCall"): _nothing,
    ("dask_oarnight", "_Checkpointed"): _attributes_except("_carrier", "_pickled", *COPIED_BY_WRAPPERS),
}


def _known_as(kind: type) -> tuple[str, str]:
    return str(kind.__module__).partition(".")[0], kind.__name__


def what_matters(value: Any) -> list[Any] | None:
    """None for a value that is not on the list, and so counts whole."""
    if select := _WHAT_MATTERS.get(_known_as(type(value))):
        return select(value)
    if value is sys.stdout or value is sys.stderr:
        return []
    if isinstance(value, io.IOBase) and getattr(value, "mode", None) in ("a", "ab"):
        return [getattr(value, "name", None)]
    return None


def is_cache(kind: type, name: object, of_library: bool) -> bool:
    """Whether an attribute that appeared during a call leaves its object as it was."""
    if not isinstance(name, str):
        return False
    return (of_library and name.startswith("_")) or isinstance(getattr(kind, name, None), cached_property)


def settled_state(kind: type, state: Any) -> Any:
    """Xarray replaces ``None`` by an empty dict, and caches its accessors, when they are first read.

    Zarr 2 notes the kind of array that it returns by a sample, whose memory is not initialised.
    """
    if _known_as(kind) == ("zarr", "Array") and type(state) is dict and "meta_array" in state:
        return state | {"meta_array": type(state["meta_array"])}
    if _known_as(kind)[0] != "xarray" or type(state) is not tuple or not state or type(state[-1]) is not dict:
        return state
    slots = {name: value for name, value in state[-1].items() if name != "_cache"}
    slots |= {name: slots[name] or None for name in ("_attrs", "_encoding") if name in slots}
    return (*state[:-1], slots)


def unread_copy(value: Any) -> Any:
    """For an xarray variable that is still in its file, a copy that stays so when the call reads it."""
    if _known_as(type(value)) != ("xarray", "Variable") or getattr(value, "_in_memory", True):
        return None
    if value.chunks is not None:
        return None
    unread = value.copy(deep=False)
    unread._data = copy.copy(value._data)
    return unread


def was_only_read(variable: Any, unread: Any) -> bool:
    return bool(variable._in_memory and variable.identical(unread_copy(unread)))
