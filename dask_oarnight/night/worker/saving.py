"""Readies a worker to save results. Its tasks rest on all that it was sent to run outside any task."""

import builtins
import os
import sys
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from distributed import Worker

from dask_oarnight import dask_internals, observer
from dask_oarnight.dask_internals import outside_tasks
from dask_oarnight.freezing import view
from dask_oarnight.night.common.places import witness_of
from dask_oarnight.night.context import Session
from dask_oarnight.saving.dependencies import variables
from dask_oarnight.saving.dependencies.lasting_state import SET_UP, StateWatch
from dask_oarnight.saving.dependencies.observation import Witness
from dask_oarnight.transport import autosave_messages as messages

_NOT_THE_USERS = ("distributed.shuffle", "dask_oarnight")


def install(worker: Worker, own: Session) -> None:
    """Before the user's preloads start."""
    witness = witness_of(own.folder, own.attempt, own.plan, is_worker=True)
    outside_tasks.wrap_own_connections(observer.hushed)
    uses_autosave = own.folder.uses_autosave and dask_internals.can_read_graphs()
    _follow_set_up(worker, witness, tells_scheduler=uses_autosave)
    if uses_autosave:
        from dask_oarnight.night.worker import autosave

        autosave.install(worker, own, witness)


def _follow_set_up(worker: Worker, witness: Witness, tells_scheduler: bool) -> None:
    state = witness.state
    for title, owner in (("worker", worker), ("builtins", builtins), ("__main__", sys.modules["__main__"])):
        state.hold_new_attributes(title, owner)
    state.holders.append(partial(_users_plugins, worker))

    @asynccontextmanager
    async def around(
        code: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> AsyncIterator[None]:
        if str(getattr(code, "__module__", "")).startswith(_NOT_THE_USERS):
            yield
            return
        with ExitStack() as stack:
            # If it cannot be hashed, its digest is random, and nothing that follows is reused.
            with view.suspended(), suppress(Exception):
                # A preload is the same in each attempt, and so is what it registers. What it leaves is watched.
                if not outside_tasks.is_preloading.get():
                    state.add_set_up(code, args, kwargs)
                stack.enter_context(StateWatch(state, (code, args, kwargs), SET_UP))
            stack.callback(variables.is_set_up.reset, variables.is_set_up.set(True))
            yield
        # A worker that is still starting is asked when it has joined.
        if tells_scheduler and outside_tasks.has_joined(worker):
            with suppress(Exception):  # autosave is off, or the scheduler is gone.
                await getattr(worker.scheduler, messages.SetUpChanged.op)()

    if not outside_tasks.follow(worker, around):
        state.set_up = os.urandom(8).hex()


def _users_plugins(worker: Worker, names: Collection[str] | None) -> dict[str, object]:
    """Many count tasks as they go, so they matter only to code that asks for them."""
    if names is not None and "plugins" not in names:
        return {}
    plugins = (
        plugin
        for plugin in worker.plugins.values()
        if not type(plugin).__module__.startswith(("distributed", "dask"))
    )
    return {f"the plugin {type(plugin).__name__}": plugin for plugin in plugins}
