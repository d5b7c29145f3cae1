"""Jobs that a run does not want: the twin of a submission that was repeated, or a continuation booked too soon."""

from dask_oarnight.backends.base import Backend
from dask_oarnight.booking import triggers
from dask_oarnight.runs.events import Withdrawn
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import LIVE
from dask_oarnight.tracking.observer import is_job_of


def are_possible(history: History) -> bool:
    attempts = [*history.attempts, *history.premature]
    is_unneeded = bool(history.premature) or history.superfluous
    never_ran = any(attempt.submissions and attempt.outcome and not attempt.hosts for attempt in attempts)
    return is_unneeded or never_ran or any(attempt.submissions > 1 for attempt in attempts)


def remove(folder: RunFolder, backend: Backend) -> None:
    """Withdraw those that still wait. One that starts finds out by itself, and ends. The caller holds the claim."""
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
