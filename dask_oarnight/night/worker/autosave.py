"""Ties ``autosave`` to a Dask worker."""

import asyncio
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed import Worker, worker_client

from dask_oarnight import dask_internals
from dask_oarnight.dask_internals import graphs, outside_tasks
from dask_oarnight.night.context import Session
from dask_oarnight.saving.autosave import tasks
from dask_oarnight.saving.autosave.describing import USES_CLIENT, content_digest
from dask_oarnight.saving.autosave.task_saver import NotStored, TaskSaver
from dask_oarnight.saving.dependencies import watching
from dask_oarnight.saving.dependencies.observation import Witness
from dask_oarnight.saving.keys import trust
from dask_oarnight.saving.store.space import Grant
from dask_oarnight.transport import autosave_messages as messages

_LONGEST_ANSWER = 120


def install(worker: Worker, own: Session, witness: Witness) -> None:
    """Call it on the worker's loop."""
    if not outside_tasks.before_client_calls("sync", _note_client, dask_internals.AUTOSAVE_OFF):
        return
    host = _Host(worker, own, witness)
    tasks.executor = host.saver
    handlers: dict[str, Callable[..., object]] = {
        messages.DigestValues.op: host.digest,
        messages.StoreValues.op: host.store,
        messages.AskSurroundings.op: lambda: json.dumps(witness.state.surroundings(), sort_keys=True),
    }
    dask_internals.add_handlers(worker, handlers)


def _note_client(*_: object) -> None:
    if watching.current():
        watching.note_effect(USES_CLIENT)


class _Host:
    """What the ``TaskSaver`` needs from this worker, and the orders that the scheduler gives it."""

    def __init__(self, worker: Worker, own: Session, witness: Witness) -> None:
        self._worker, self._session = worker, own
        self._loop = asyncio.get_running_loop()
        self.may_be_partial = own.may_be_partial
        self.saver = TaskSaver(self, witness, own.folder.autosaved(own.plan.results))

    @property
    def is_stopping(self) -> bool:
        return self._session.stopping

    def report(self, key: Key, outcome: tasks.TaskReport | None) -> None:
        fields = outcome and tuple(outcome._replace(value=outcome.value and tuple(outcome.value)))  # type: ignore[arg-type]
        graphs.report(self._worker, key, fields)

    def _ask_scheduler(self, message: messages.Reserve | messages.LoadFailed) -> Any:
        async def ask() -> Any:
            return await getattr(self._worker.scheduler, message.op)(**vars(message))

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result(_LONGEST_ANSWER)

    def reserve(self, size: int, debt: float, full: tuple[str, int] | None) -> Grant | None:
        granted = self._ask_scheduler(messages.Reserve(self._worker.address, size, debt, full))
        return Grant(*granted) if granted else None

    def compute_again(self, key: Key, error: Exception) -> Any:
        new_key = f"compute_again-{os.urandom(16).hex()}"
        self._ask_scheduler(messages.LoadFailed(key, new_key, str(error)[:100]))
        with worker_client() as client:
            # The scheduler puts the task's own graph in this one's place.
            future = client.submit(type(None), key=new_key)
            try:
                return future.result()
            except BaseException as failure:
                # The task's own error is the script's to handle.
                if future.status != "error" or tasks.WOULD_MIX in str(failure):
                    self._session.interrupt(
                        "a saved value is damaged, and only a new attempt can compute it again"
                    )
                raise

    async def _for_each(self, keys: list[Key], act: Callable[[int, Any], Any]) -> list[Any]:
        answers = []
        for position, key in enumerate(keys):
            # Dask reads a spilled value on this thread only.
            is_here = key in self._worker.data
            answers.append(
                await asyncio.to_thread(act, position, self._worker.data[key]) if is_here else None
            )
        return answers

    async def digest(self, keys: list[Key]) -> list[str | None]:
        def digest_one(_: int, value: Any) -> str | None:
            with suppress(Exception):  # What rests on it is not saved, and the run says so.
                return content_digest(value)
            return None

        return await self._for_each(keys, digest_one)

    async def store(self, keys: list[Key], debts: list[float]) -> list[tuple[Any, ...] | None]:
        def store_one(position: int, value: Any) -> tuple[Any, ...] | None:
            # An object with code of its own may have been changed by the tasks that have used it since.
            if trust.are_plain_data([value]):
                with suppress(NotStored):  # It is computed again.
                    return tuple(self.saver.store_later(value, debts[position]))
            return None

        return await self._for_each(keys, store_one)
