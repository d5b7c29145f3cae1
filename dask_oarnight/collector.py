"""Spares Python's garbage collector a search that can find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For a block whose objects stay until the process ends. The search is a fifth of Dask's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
