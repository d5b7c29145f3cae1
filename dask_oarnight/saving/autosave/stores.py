"""Splits the write of a block from the work that Dask has fused it with, where all blocks go to one file.

A script makes such a file anew in each attempt, so the writes run again. The blocks need not.
"""

import os
from collections.abc import Mapping
from typing import Any

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.saving.keys import trust

_WRITERS = {("dask.array.core", "load_store_chunk"), ("dask.array.core", "store_chunk")}


def split(key: Key, spec: graphs.Spec) -> dict[Key, graphs.Spec] | None:
    """The tasks that replace it, one of them under its own key. None for any other task."""
    if not graphs.is_fused(spec) or not _ends_in_one_file(spec, {}):
        return None
    return graphs.unfused(key, spec, lambda name: f"{name}-{os.urandom(16).hex()}")


def _ends_in_one_file(part: Any, named: Mapping[Key, Any]) -> bool:
    match graphs.take_apart(part):
        case graphs.Fused(tasks, output, inputs):
            return _ends_in_one_file(tasks[output], {**named, **inputs, **tasks})
        case graphs.Reference(key) if key in named:
            return _ends_in_one_file(named[key], {name: own for name, own in named.items() if name != key})
        case graphs.Invocation(function, [_, target, *_]) if trust.origin(function) in _WRITERS:
            return not _is_zarr(target, named)
    return False


def _is_zarr(target: Any, named: Mapping[Key, Any]) -> bool:
    """There, each block has a file of its own, which is kept."""
    match graphs.take_apart(target):
        case graphs.Reference(key) if key in named:
            return _is_zarr(named[key], {name: own for name, own in named.items() if name != key})
        case graphs.Constant(value):
            return "zarr" in trust.origin(value)[0]
    return False
