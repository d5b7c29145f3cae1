"""The runs that must complete before a run's script starts, as their folders tell of them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path

from dask_oarnight.errors import DamagedRun
from dask_oarnight.runs import files
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import LIVE, Status

# For a job that is past its end, and has not been seen to end.
_OVERDUE = 60


class Stage(IntEnum):
    """How far a run is from completing. A later one is further."""

    RUNNING = auto()
    BOOKED = auto()
    # It should have a job within moments, perhaps for the rest of the same window.
    BOOKING = auto()
    UNREADABLE = auto()
    # Its next window is unknown.
    QUEUED = auto()
    # It needs the user.
    STOPPED = auto()
    CANCELLED = auto()


@dataclass(frozen=True)
class Predecessor:
    """One that has not completed."""

    id: str
    stage: Stage
    # What it means for the run that follows.
    reason: str
    # The job that it has, or waits to take over.
    job_id: str | None = None
    # With a job of its own: when it should have ended.
    end: float = 0


def unfinished(state_directory: Path, run_ids: Iterable[str], now: float) -> list[Predecessor]:
    """The one that is furthest from completing comes first."""
    found = (_look_at(StatePaths(state_directory).run(run_id).path, now) for run_id in run_ids)
    return sorted(filter(None, found), key=lambda each: (each.stage, each.end), reverse=True)


def awaited(folder: RunFolder, history: History, now: float) -> list[Predecessor]:
    """Once the script has started, a predecessor that was removed had completed."""
    run_ids = folder.record.after
    if history.last_start(history.current.number):
        run_ids = tuple(each for each in run_ids if os.path.lexists(folder.path.with_name(each)))
    return unfinished(folder.state_directory, run_ids, now)


def last_completion(folder: RunFolder) -> float:
    """When its predecessors, which have all completed, last did anything."""
    paths = (folder.path.with_name(run_id) for run_id in folder.record.after)
    return max((RunFolder(path).history().last_activity for path in paths if path.exists()), default=0)


def _look_at(path: Path, now: float) -> Predecessor | None:
    try:
        folder = RunFolder(path)
        files.see_new_files(folder.events)
        history = folder.history()
    except DamagedRun as error:
        if not path.exists() and (StatePaths(path.parent.parent).completed / path.name).exists():
            return None
        return Predecessor(path.name, Stage.UNREADABLE, f"It waits for run {path.name}. {error}")
    status, attempt = history.status, history.current
    run = f"run {folder.id} ({folder.record.name})"
    if status is Status.COMPLETED:
        return None
    if status is Status.CANCELLED:
        return Predecessor(folder.id, Stage.CANCELLED, f"It was to follow {run}, which was cancelled.")
    if status not in LIVE:
        reason = f"It waits for {run}, which is {status}, to be resumed and to complete."
        return Predecessor(folder.id, Stage.STOPPED, f"{reason} {history.reason or ''}".strip())
    if status is Status.QUEUED:
        reason = f"It waits for {run}, which has no job yet."
        behind = attempt.queued.behind if attempt.queued else None
        return Predecessor(folder.id, _stage_without_job(history), reason, behind)
    stage = Stage.RUNNING if status is Status.RUNNING else Stage.BOOKED
    return Predecessor(
        folder.id, stage, f"It waits for {run} to complete.", attempt.job_id, _end(attempt, now)
    )


def _stage_without_job(history: History) -> Stage:
    queued, previous = history.current.queued, history.previous
    needs_another_window = previous and previous.status is Status.TIMED_OUT
    is_held_up = queued and queued.retry_at is None
    return Stage.QUEUED if needs_another_window or is_held_up else Stage.BOOKING


def _end(attempt: Attempt, now: float) -> float:
    if attempt.started:
        return attempt.started.end if attempt.started.end > now else now + _OVERDUE
    job = attempt.booked
    assert job
    # Only a reservation keeps its end when it starts late.
    end = job.end if job.booking == "reserve" else max(job.end, now + job.end - job.start)
    return max(end, now + _OVERDUE)
