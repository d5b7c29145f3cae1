"""Calls a booked function, and keeps what it returns or raises."""

import asyncio
import inspect
import linecache
import pickle
import sys
from functools import reduce
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from dask_oarnight.freezing import view
from dask_oarnight.freezing.functions import outcome
from dask_oarnight.night.common.plan import of_rank
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import CallPaths


def call_function(folder: RunFolder, attempt: int, version: int, call: CallPaths, rank: int | None) -> None:
    """In a new ``__main__``, which the pickles fill."""
    # A child that is not forked then imports that module, in place of the script that there is not.
    sys.modules["__main__"].__spec__ = ModuleSpec(f"{__package__}.definitions", None)
    try:
        function = _define(call, with_state=True)
        args, kwargs = _load(folder.arguments_file)
        value = function(*args, **kwargs)
        if inspect.iscoroutine(value):
            value = asyncio.run(value)
        outcome.keep_value(of_rank(folder.returned(attempt, version), rank), value)
    except Exception as error:
        outcome.keep_error(of_rank(folder.raised(attempt, version), rank), error)
        raise


def gather(folder: RunFolder, attempt: int, version: int, call: CallPaths, ranks: int) -> None:
    """Keep the list of the ranks' values as the function's."""
    _define(call, with_state=True)
    returned = folder.returned(attempt, version)
    files.see_new_files(returned.parent)
    paths = [of_rank(returned, rank) for rank in range(ranks)]
    # A rank may have left by sys.exit(0).
    outcome.keep_value(returned, [_load(path) if path.exists() else None for path in paths])
    for path in paths:
        path.unlink(missing_ok=True)


def define_in_child() -> None:
    """As after any script, such a child has its modules as their files make them."""
    assert view.current
    _define(CallPaths.of_version(Path(view.current.tree).parent), with_state=False)


def _define(call: CallPaths, with_state: bool) -> Any:
    """Fill ``__main__``. Returns the function."""
    for path, lines in files.read_json(call.texts).items():
        # With no date, linecache never looks for the file, which may have changed or never have existed.
        linecache.cache[path] = (sum(map(len, lines)), None, lines, path)
    function, definitions, *states = _load(call.function)
    namespace = vars(sys.modules["__main__"])
    namespace.update(definitions)
    if states and with_state:
        _set_variables(*states)
    # ``@checkpointed`` ran by day, and part of what it does is not in a pickle.
    if checkpoint := sys.modules.get("dask_oarnight.night.checkpoint"):
        checkpoint.adopt(namespace.values())
    return function


def _set_variables(values: dict[tuple[str, str], object]) -> None:
    """All modules are imported first: one may read another's variable as it is imported."""
    modules = {module: import_module(module) for module, _ in values}
    for (module, path), value in values.items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, modules[module]), name, value)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
