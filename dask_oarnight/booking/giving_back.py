"""Puts a booked attempt back in the backlog: for its predecessors' sake, or for a run with a nearer window."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dask_oarnight.backends.base import Backend, Job
from dask_oarnight.booking import strays
from dask_oarnight.errors import DamagedRun
from dask_oarnight.runs.claims import Claimed
from dask_oarnight.runs.events import Booked, Queued, Withdrawn
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.journal import Journal
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking.onlooker import is_job_of

# Windows that begin closer together than this are equally near.
_LEAST_LEAD = 600


def give_back(journal: Journal, job: Booked, reason: str, is_booked_at_once: bool = False) -> None:
    """As if the attempt had never had that job. With ``is_booked_at_once``, its followers keep theirs."""
    # Later than the booking by any host's clock, or it would be void too.
    now = max(time.time(), job.time + 0.001)
    reason = f"It gave job {job.job_id} back. {reason}"
    retry_at = now if is_booked_at_once else None
    journal.record(
        Queued(attempt=job.attempt, time=now, reason=reason, not_before=job.start, retry_at=retry_at)
    )
    journal.record(Withdrawn(attempt=job.attempt, job_id=job.job_id))


def _reservations(folder: RunFolder, waiting: list[Job]) -> Iterator[tuple[RunFolder, Booked]]:
    for other in own_runs(folder.state_directory):
        with suppress(DamagedRun):  # Its job is left alone.
            attempt = other.history().current
            job = attempt.booked if attempt.status is Status.BOOKED else None
            if job and any(each.id == job.job_id and is_job_of(attempt, each) for each in waiting):
                yield other, job


@contextmanager
def room_for(folder: RunFolder, start: float, backend: Backend) -> Iterator[RunFolder | None]:
    """If every reservation of the user's runs is for later than ``start``, withdraw the farthest, and give its run.

    That run stays claimed meanwhile: the end of its job wakes a booker, which would take the place again.
    """
    waiting = [job for job in backend.own_jobs() if job.is_reservation and job.phase == "waiting"]
    held = sorted(_reservations(folder, waiting), key=lambda each: each[1].start)
    # An earlier one frees its place as it starts, and books this run.
    if not held or held[0][1].start < start + _LEAST_LEAD:
        yield None
        return
    (other, job), has_given = held[-1], False
    with ExitStack() as claim:
        with suppress(Claimed):  # Someone is at work on it.
            claim.enter_context(other.claim(patience=5))
            if other.history().current.booked == job and not os.path.lexists(other.taken_mark(job.attempt)):
                reason = f"Run {folder.id} has a nearer window, and books this one again as it starts."
                give_back(other.journal("day"), job, reason)
                strays.remove_withdrawn(other, backend)
                has_given = True
        yield other if has_given else None
