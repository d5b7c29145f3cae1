"""Jobs that a run does not want: the twin of a submission that was repeated, or a continuation booked too soon."""

import time

from dask_oarnight.backends.base import Backend, Job
from dask_oarnight.booking import triggers
from dask_oarnight.errors import BackendDown
from dask_oarnight.runs.events import Withdrawn
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import LIVE
from dask_oarnight.tracking.onlooker import is_job_of

# OAR takes a few seconds to delete a job, and counts it until then.
_DELETION_PAUSES = (0, 1, 1, 2, 2, 4, 5, 15, 30)


def are_possible(history: History) -> bool:
    attempts = [*history.attempts, *history.premature]
    is_unneeded = bool(history.premature) or history.superfluous
    never_ran = any(attempt.submissions and attempt.outcome and not attempt.hosts for attempt in attempts)
    return is_unneeded or never_ran or any(attempt.submissions > 1 for attempt in attempts)


def remove(folder: RunFolder, backend: Backend) -> None:
    """Withdraw those that still wait. One that starts finds out by itself, and ends. The caller holds the claim."""
    remove_withdrawn(folder, backend)
    history = folder.history()
    if not are_possible(history):
        return
    wanted = history.current if history.status in LIVE else None
    waiting = [job for job in backend.own_jobs() if job.phase == "waiting"]
    for attempt in (*history.attempts, *history.premature):
        for job in waiting:
            is_wanted = attempt is wanted and attempt.job_id in (None, job.id)
            if is_wanted or not is_job_of(attempt, job):
                continue
            if attempt is not wanted:
                triggers.drop_hooks(backend, [attempt])
            if attempt.job_id == job.id and not attempt.outcome:
                folder.journal("day").record(Withdrawn(attempt=attempt.number, job_id=job.id))
            backend.cancel(job.id)


def remove_withdrawn(folder: RunFolder, backend: Backend) -> None:
    """Return once no job that the current attempt gave back still waits. Raises ``BackendDown``."""
    history = folder.history()
    withdrawn = history.withdrawn(history.current.number)
    if not withdrawn:
        return

    def waiting() -> list[Job]:
        jobs = (job for job in backend.own_jobs() if job.phase == "waiting")
        return [job for job in jobs if job.id in withdrawn and folder.id in (job.name or "")]

    jobs = waiting()
    for job in jobs:
        if not history.current.terms:  # Else the hook may be that of the next job, which has the same name.
            backend.drop_hook(str(job.name))
        backend.cancel(job.id)
    for pause in _DELETION_PAUSES:
        time.sleep(pause)
        if not jobs or not waiting():
            return
    raise BackendDown(f"{backend.title} has not confirmed that job {jobs[0].id} is gone.")
