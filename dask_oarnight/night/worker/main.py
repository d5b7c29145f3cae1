"""Sets up each worker: its log, its table of tasks, and its part in the clean stop."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Worker
from distributed.core import Status

from dask_oarnight import dask_internals
from dask_oarnight.freezing import file_hooks
from dask_oarnight.gpus import in_worker
from dask_oarnight.night import checkpoint
from dask_oarnight.night.common import process, warning
from dask_oarnight.night.context import session
from dask_oarnight.night.inspection import stacks
from dask_oarnight.night.inspection.task_table import TaskTable
from dask_oarnight.night.staging.task_log import TaskLog
from dask_oarnight.runs.files import private_opener
from dask_oarnight.transport import clear_comm, messages

# On import, since a worker listens before it calls ``dask_setup``.
clear_comm.register()


def _current_task(worker: Worker) -> Any:
    with suppress(AttributeError, KeyError):  # This thread runs no task.
        return worker.get_current_task()
    return None


def _follow_tasks(worker: Worker, stages_out: bool) -> None:
    table = TaskTable(process.worker_directory(), str(worker.name))
    stacks.allow(table.stack_file)
    followers: list[TaskTable | TaskLog] = [table]
    if stages_out:
        log = TaskLog(process.worker_directory(), str(worker.name), os.environ[process.SCRATCH])
        followers.append(log)
        file_hooks.write_listeners.append(partial(log.note_write, partial(_current_task, worker)))

    def begin(key: Hashable) -> None:
        for follower in followers:
            follower.begin(key)

    def end(key: Hashable) -> None:
        for follower in followers:
            follower.end(key)

    dask_internals.follow_tasks(worker, begin, table.set_thread, end)


def dask_setup(worker: Worker) -> None:
    own = session()
    assert own
    with suppress(OSError):  # Its output then goes to the node's log.
        # The agent copies it to the run's folder.
        path = process.worker_directory() / f"{worker.name}.log"
        log = private_opener(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
    process.unbuffer_output()
    with suppress(ValueError):  # Another command may run its worker in a thread.
        warning.heed(own.plan.supervisor, own.folder.certificate)
    with suppress(OSError):  # Its tasks then go unnamed, and are not timed.
        _follow_tasks(worker, stages_out=bool(own.folder.request.stage_out))
    # TLS does not cover HTTP, and other users of the node share its loopback.
    dask_internals.stop_http(worker)
    process.hush_closed_connections()

    def live_owners() -> Collection[Hashable] | None:
        running = dask_internals.running_tasks(worker)
        return None if running is None else {None, *running}

    own.current_owner, own.live_owners = partial(_current_task, worker), live_owners
    own.is_listening = own.is_worker = True
    callbacks: list[asyncio.Future[None]] = []

    def stop() -> int:
        # In this state a worker starts no task, and still serves its results.
        worker.status = Status.closing_gracefully
        loop = asyncio.get_running_loop()
        callbacks.extend(loop.run_in_executor(None, own.run_callback, due) for due in own.begin_stop())
        return len(callbacks)

    async def drain(patience: float) -> None:
        give_up = time.monotonic() + patience
        await asyncio.gather(*callbacks)
        # A task that was called back may need the whole margin to save its state.
        while live_owners() != {None} and (callbacks or time.monotonic() < give_up):
            await asyncio.sleep(0.05)

    async def reused() -> int:
        await asyncio.to_thread(checkpoint.flush_logs)
        return checkpoint.reused()

    async def has_path(path: str) -> bool:
        return await asyncio.to_thread(lambda: os.path.exists(path) or bool(shutil.which(path)))

    handlers: dict[str, Callable[..., object]] = {
        messages.StopTasks.op: stop,
        messages.DrainTasks.op: drain,
        messages.CountReused.op: reused,
        messages.HasPath.op: has_path,
    }
    dask_internals.add_handlers(worker, handlers)
    if own.plan.saves_results:
        from dask_oarnight.night.worker import saving

        saving.install(worker, own)
    in_worker.install(worker, own.folder.request)
