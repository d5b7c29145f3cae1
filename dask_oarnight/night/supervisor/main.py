"""The process that owns the job. It imports no Dask, so it starts at once and outlives the rest."""

import asyncio
import logging
import os
import subprocess
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import backends
from dask_oarnight.backends.base import Allocation, Backend
from dask_oarnight.booking import triggers
from dask_oarnight.night.supervisor import admission
from dask_oarnight.night.supervisor.account import logger
from dask_oarnight.night.supervisor.lifecycle import Supervisor
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status

_WAKE_TIMEOUT = 120


def supervise(folder: RunFolder, number: int) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    backend = backends.load(folder.record.backend, folder.state_directory)
    allocation = backend.allocation()
    if refusal := admission.refusal(folder, number, allocation.job_id):
        logger.info("%s", refusal)
        if folder.record.frontend and (folder.record.after or folder.history().status is Status.QUEUED):
            # The job may have been given back, and may have no hook.
            with suppress(OSError, subprocess.TimeoutExpired):  # The predecessor's end wakes the booker too.
                subprocess.run(
                    triggers.wake_command(backend, folder), stdin=subprocess.DEVNULL, timeout=_WAKE_TIMEOUT
                )
    else:
        asyncio.run(_main(folder, number, backend, allocation))


async def _main(folder: RunFolder, number: int, backend: Backend, allocation: Allocation) -> None:
    # A run that takes over a job may want fewer nodes than it has.
    booked = folder.history().attempt(number).booked
    only = booked.only_hosts if booked else ()
    used = replace(allocation, nodes=[node for node in allocation.nodes if not only or node.name in only])
    if backend.runs_on_frontend(folder.request):
        used = replace(used, here=files.HOST)
    supervisor = Supervisor(folder, number, backend, used)
    verdict = await supervisor.run(spare=[node.name for node in allocation.nodes if node not in used.nodes])
    if supervisor.successor:
        guest, attempt = supervisor.successor
        # The same process, so that the batch system's signals still reach the supervisor.
        command = launcher.command(guest.launcher, "supervise", attempt)
        os.execve(command[0], command, launcher.job_environment())
    # Links to dead nodes would hold up an orderly exit, and the nodes with it.
    os._exit(1 if verdict.status is Status.FAILED else 0)
