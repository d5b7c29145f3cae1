"""``job``: runs the script in a job that the user holds. That job is never signalled, ended or extended."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.base import Backend, HeldJob, Window
from dask_oarnight.errors import Refused
from dask_oarnight.options.request import OPTIONS, Request
from dask_oarnight.options.values import Nodes
from dask_oarnight.processes import how_it_ended
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.events import BORROWED, Booked, Queued, Withdrawn
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.journal import Journal, set_room_aside

# What only a booking could honour.
OVERRIDDEN = ("reservation", "nodes", "walltime", "max_attempts", "share_night", "booking")
_SHORTEST_RUN = 10
# The prologue runs meanwhile.
_START_PATIENCE = 300


def usable_job(backend: Backend, job_id: str) -> HeldJob:
    """Raises ``Refused``."""
    job = backend.held_job(job_id)
    if job.end - time.time() < _SHORTEST_RUN:
        raise Refused(
            f"job: {job_id} is at the end of its walltime. Extend it, or leave job out to book one."
        )
    return job


def fit(request: Request, job: HeldJob) -> tuple[Request, list[str]]:
    """The request as that job can honour it, and what the user should know."""
    usual: dict[str, Any] = {name: OPTIONS[name].default for name in OVERRIDDEN}
    size = len(job.hosts)
    fitted = replace(replace(request, **usual), reservation="now", nodes=Nodes(size, size))
    unused = [
        name for name in OVERRIDDEN if getattr(request, name) not in (usual[name], getattr(fitted, name))
    ]
    note = (
        f"Job {job.id} sets the nodes and the deadline, and nothing is booked. Not used: {', '.join(unused)}."
    )
    return fitted, [note] if unused else []


def window_of(job: HeldJob) -> Window:
    return Window(int(time.time()), int(job.end), (len(job.hosts),), BORROWED)


def start(folder: RunFolder, journal: Journal, backend: Backend, number: int) -> None:
    """Return once the attempt is under way in the job. The caller holds the run's claim. Raises ``Refused``."""
    job = usable_job(backend, str(folder.request.job))
    folder.logs(number).mkdir(mode=0o700, parents=True, exist_ok=True)
    set_room_aside(folder.journal_reserve(number))
    window = window_of(job)
    booked = Booked(
        attempt=number,
        job_id=job.id,
        job_name=f"{folder.id}.{number}",
        start=window.start,
        end=window.end,
        latest_end=window.end,
        nodes=window.nodes,
        booking=BORROWED,
    )
    journal.record(booked)
    if problem := _enter(folder, backend, job, number):
        reason = f"It could not start in job {job.id}: {problem}"
        journal.record(Queued(attempt=number, reason=reason))
        journal.record(Withdrawn(attempt=number, job_id=job.id))
        raise Refused(reason)


def _enter(folder: RunFolder, backend: Backend, job: HeldJob, number: int) -> str | None:
    """What went wrong, if anything."""
    command = backend.into_job(job, launcher.command(folder.launcher, "supervise", number))
    log = folder.log(number, "batch")
    try:
        with open(log, "ab", opener=files.private_opener) as output:
            # In a session of its own, so that it outlives the user's terminal.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            )
    except OSError as error:
        return f"{error.filename}: {error.strerror}."
    give_up = time.monotonic() + _START_PATIENCE
    while time.monotonic() < give_up:
        code = process.poll()
        files.see_new_files(folder.attempt(number))
        if os.path.isdir(folder.presence(number)):
            if code is None and backend.ends_what_is_left:
                _let_go(process)
            return None
        if code is not None:
            files.see_new_files(folder.logs(number))
            last_words = files.tail(folder.log(number, "supervisor"), 3) or files.tail(log, 3)
            return f"its launch {how_it_ended(code)}. {last_words}".strip()
        time.sleep(0.1)
    return f"{job.hosts[0]} showed no sign of it in {text.duration(_START_PATIENCE)}. Does it see {folder}?"


def _let_go(entry: subprocess.Popen[bytes]) -> None:
    """Leave the attempt to the job, so that nothing here can take it along at a logout.

    ``srun`` cancels its step when it is asked to end, and its child does so when ``srun`` is killed.
    Killed at one stroke, neither can.
    """
    with suppress(OSError):  # It then stays until the attempt ends.
        os.killpg(entry.pid, signal.SIGKILL)
        entry.wait()
