"""How the script's clients and cluster object reach the supervisor's scheduler."""

import asyncio
import os
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MethodType
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Security, Worker, WorkerPlugin
from distributed.core import rpc

from dask_oarnight import dask_internals, text
from dask_oarnight.dask_internals import gpu_work
from dask_oarnight.night.context import Session, session
from dask_oarnight.transport.autosave_messages import WORKING_DIRECTORY
from dask_oarnight.transport.tls import dask_security


def warn(own: Session, words: str) -> None:
    warnings.warn(words, stacklevel=3)
    own.note(words)


async def wait_for_workers(own: Session, number: int, timeout: float | str | None) -> None:
    """Wait for ``number`` workers, or for as many as will ever come."""
    give_up = time.monotonic() + (parse_timedelta(timeout) if timeout else float("inf"))
    while True:
        roster = await asyncio.to_thread(own.roster)
        if roster.connected >= min(number, roster.expected):
            break
        if time.monotonic() > give_up:
            raise TimeoutError(f"Only {roster.connected}/{number} workers arrived after {timeout}")
        await asyncio.sleep(0.1)
    if roster.connected < number:
        wanted = text.count(number, "worker")
        warn(own, f"The script waits for {wanted}, but goes on with the {roster.connected} it has.")


class _ChangeDirectory(WorkerPlugin):
    """Moves each worker, those that start later included, to the script's working directory."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def setup(self, worker: Worker) -> None:
        try:
            os.chdir(self._directory)
        except OSError:
            if own := session():
                own.note(
                    f"A node lacks the script's directory, {self._directory}. Its tasks run in {os.getcwd()}."
                )


# Where this process last sent the workers.
_shared_directory: str | None = None


async def prepare_client(own: Session) -> None:
    """Just before a client connects, when the script has imported what it needs."""
    if own.folder.uses_autosave:
        from dask_oarnight.night.script import saving
        from dask_oarnight.saving.keys import generators

        if not own.is_worker:
            saving.before_first_client()
        generators.mark_copies()
        dask_internals.steady_quantiles()
    if own.folder.request.gpus:
        gpu_work.send_any_tensor()
    await _share_directory(own)


async def _share_directory(own: Session) -> None:
    """Have tasks run where the script is now, so that a relative path means the same to both."""
    global _shared_directory
    # Only the script has this variable: a task that connects moves no other worker.
    if "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER" not in os.environ:
        return
    try:
        directory = os.getcwd()
        unchanged = directory == (_shared_directory or os.path.realpath(own.plan.directory))
        # What tasks wrote in one node's scratch would be gone with the job.
        if unchanged or Path(directory).is_relative_to(os.path.realpath(own.plan.control_scratch)):
            return
        arguments = dask_security(own.folder).get_connection_args("client")
        async with rpc(own.plan.scheduler, connection_args=arguments) as scheduler:
            await dask_internals.register_worker_plugin(
                scheduler, _ChangeDirectory(directory), "oarnight-directory"
            )
            await scheduler.set_metadata(keys=[WORKING_DIRECTORY], value=directory)
        _shared_directory = directory
    except OSError as error:
        own.note(f"Some workers may not have followed the script to its working directory: {error}")


def _wait_for_granted_workers(client: Client, n_workers: int, timeout: float | None = None) -> Any:
    return client.sync(wait_for_workers, session(), n_workers, timeout)


def security_for(info: Mapping[str, str]) -> Security | None:
    """Dask calls this for each ``Client`` that is given an address and no credentials."""
    own = session()
    if not own or info["address"] != own.plan.scheduler:
        return None
    own.roster()  # It is answered once the nodes are at work.
    # In a thread, since this one may have an event loop of its own.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, prepare_client(own)).result()
    # Dask's own method would wait until morning for a node that was not granted.
    client = dask_internals.client_being_built()
    if client is not None:
        client.wait_for_workers = MethodType(_wait_for_granted_workers, client)
    return dask_security(own.folder)
