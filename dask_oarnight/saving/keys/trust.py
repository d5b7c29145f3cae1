"""Which code surely gives the same value each time, and which keeps no file in memory. All other code may do either."""

import functools
import pickle
import types
from collections.abc import Iterable
from itertools import islice
from typing import Any

from dask_oarnight.freezing import code
from dask_oarnight.saving.keys import generators

_DATA_PACKAGES = frozenset(
    "builtins collections datetime decimal fractions numpy pandas pathlib pyarrow xarray zarr".split()  # noqa: SIM905
)
_STEADY_PACKAGES = _DATA_PACKAGES | frozenset(
    """_operator _thread cftime copyreg cytoolz dask dateutil distributed enum fsspec functools itertools math
    numcodecs operator pytz re tlz toolz types typing zoneinfo""".split()  # noqa: SIM905
)
# These read a file anew whenever they are asked for it, or keep it open.
_WITHOUT_FILE_CACHES = _STEADY_PACKAGES | frozenset(
    """PIL cloudpickle dask_oarnight h5netcdf h5py joblib matplotlib netCDF4 numba psutil scipy sklearn torch tqdm
    yaml""".split()  # noqa: SIM905
)
_STANDARD_WITH_CACHES = frozenset({"ctypes", "importlib", "linecache", "multiprocessing"})
# Functions and methods of those packages that draw, or read the clock or the process's state.
# A task may hold the first ones as strings, to call a method by name.
UNSTEADY_METHODS = frozenset({"now", "sample", "today", "utcnow"})
_UNSTEADY_NAMES = UNSTEADY_METHODS | {"eval", "exec", "hash", "id", "input"}
# With these, a task talks to the scheduler, where nothing watches it.
CLIENT_FUNCTIONS = frozenset({"get_client", "worker_client"})
_CLIENT_CLASSES = frozenset({"Actor", "Client", "Event", "Future", "Pub", "Queue", "Sub", "Variable"})
_ROUTINES = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
# Each version of Cython has its own classes for functions.
_CYTHON_ROUTINES = ("cython_function_or_method", "fused_cython_function")
# A task that draws from one changes it.
_GENERATORS = ("Generator", "RandomState")
_SAMPLED = 8


def origin(value: Any) -> tuple[str, str]:
    """The module and name of a function or a class; for any other value, those of its class."""
    if isinstance(value, types.ModuleType):
        return value.__name__, ""
    is_routine = isinstance(value, _ROUTINES) or type(value).__name__ in _CYTHON_ROUTINES
    named = value if is_routine else type(value)
    owner = getattr(named, "__objclass__", named)
    return str(getattr(owner, "__module__", None) or "builtins"), named.__name__


def is_steady(value: Any) -> bool:
    module, name = origin(value)
    if generators.is_global(value) or name in _UNSTEADY_NAMES:
        return False
    # The class of a function that is judged by itself, or the bytes of an Arrow array.
    if name in _CYTHON_ROUTINES or isinstance(value, pickle.PickleBuffer):
        return True
    return module.partition(".")[0] in _STEADY_PACKAGES and ("random" not in module or is_seeded_draw(value))


def is_seeded_draw(function: Any) -> bool:
    """Dask's random arrays pass each task its generator's state."""
    return origin(function)[0] == "dask.array.random"


def uses_client(value: Any) -> bool:
    module, name = origin(value)
    return module.startswith("distributed.") and (name in _CLIENT_CLASSES or name in CLIENT_FUNCTIONS)


def may_keep_files(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _STANDARD_WITH_CACHES or not (
        package in _WITHOUT_FILE_CACHES or code.is_standard(package)
    )


def is_library_routine(value: Any) -> bool:
    return isinstance(value, _ROUTINES) and code.is_library(origin(value)[0])


def is_dasks_machinery(value: Any) -> bool:
    return origin(value)[0].partition(".")[0] in (
        "distributed",
        "tornado",
        "asyncio",
        "_asyncio",
        "dask_oarnight",
    )


def are_plain_data(values: Iterable[Any], depth: int = 2) -> bool:
    """Whether they bring no code of their own to a task, as far as a quick look can tell."""
    for value in values:
        kind = type(value)
        if callable(value) or kind.__module__.partition(".")[0] not in _DATA_PACKAGES:
            return False
        if kind.__name__ in _GENERATORS:
            return False
        if depth and kind in (list, tuple, dict):
            members = value.values() if kind is dict else value
            if not are_plain_data(islice(members, _SAMPLED), depth - 1):
                return False
    return True


def code_among(values: Iterable[Any], depth: int = 2) -> tuple[Any, ...]:
    """The functions among them, and the classes of the rest."""
    found: dict[int, Any] = {}
    for value in values:
        if depth and type(value) in (list, tuple, dict):
            members = value.values() if type(value) is dict else value
            found |= {id(own): own for own in code_among(members, depth - 1)}
        elif type(value).__module__.partition(".")[0] not in _DATA_PACKAGES or callable(value):
            own = (
                value if isinstance(value, (*_ROUTINES, types.MethodType, functools.partial)) else type(value)
            )
            found[id(own)] = own
    return tuple(found.values())
