"""Splits joblib's batches, whose sizes depend on timing, so that each call is a task of its own."""

import os
import threading
from collections.abc import Callable
from typing import Any

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.saving.dependencies import watching

_preparing = threading.Lock()


class JoblibCall:
    """Makes one call as its batch would have. Keys leave the batch out."""

    _is_prepared = False

    def __init__(self, batch: Callable[..., Any]) -> None:
        self._batch = batch

    def prepare(self) -> None:
        """A worker's first batch connects a client, which starts a process. That is no effect of the call."""
        with _preparing:
            if not JoblibCall._is_prepared:
                self._batch(tasks=[])
                JoblibCall._is_prepared = True

    def __call__(self, call: Any) -> Any:
        results = self._batch(tasks=[call])
        if not isinstance(results, list):  # joblib returns an error, rather than raise it.
            watching.note_effect("it failed", even_if_vouched=True)
        return results


def join(*results: Any) -> Any:
    """What the batch would have returned."""
    errors = [result for result in results if not isinstance(result, list)]
    return errors[0] if errors else [value for (value,) in results]


def split(key: Key, spec: graphs.Spec) -> dict[Key, graphs.Spec] | None:
    """The tasks that replace a batch, its own key last. None for any other task."""
    call = graphs.take_apart(spec)
    if not isinstance(call, graphs.Invocation) or call.args or list(call.kwargs) != ["tasks"]:
        return None
    if not type(call.function).__module__.startswith("joblib."):
        return None
    name = str(key).removeprefix("mixed_").removeprefix("batch_of_").rsplit("_", 2)[0].strip("_")
    one_call = JoblibCall(call.function)
    tasks: dict[Key, graphs.Spec] = {}
    for member in graphs.members(call.kwargs["tasks"]):
        own_key = f"{name}-{os.urandom(16).hex()}"
        tasks[own_key] = graphs.task(own_key, one_call, member)
    return tasks | {key: graphs.task(key, join, *map(graphs.reference, tasks))}
