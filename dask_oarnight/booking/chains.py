"""``after``: keeps the job of a run behind those of its predecessors."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.booking import strays
from dask_oarnight.booking.booker import Booker
from dask_oarnight.booking.giving_back import give_back
from dask_oarnight.errors import BadInput, OARNightError, Refused
from dask_oarnight.runs.events import Booked, Cancelled, JobTerms, Vanished, Withdrawn
from dask_oarnight.runs.folder import RunFolder, find, own_runs
from dask_oarnight.runs.history import History
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking import predecessors
from dask_oarnight.tracking.onlooker import Onlooker, backend_of
from dask_oarnight.tracking.predecessors import Predecessor, Stage
from dask_oarnight.tracking.refresh import refresh_status

_LONGEST_WAIT_IN_JOB = 300
# A window is not given up for one that is earlier by less.
_LEAST_GAIN = 60
# From the choice of a window to the batch system's answer.
_LONGEST_BOOKING = 300
# For this long after its end, a run may be followed by its name.
_RECENT = 3600


def named_runs(state_directory: Path, names: Sequence[str]) -> list[RunFolder]:
    """Raises ``BadInput``."""
    found: dict[str, RunFolder] = {}
    for name in names:
        try:
            runs = [find(state_directory, name)]
        except BadInput as error:
            if "," not in name:
                raise BadInput(f"after: {error}") from None
            runs = named_runs(state_directory, [part.strip() for part in name.split(",") if part.strip()])
        else:
            _check_name(runs[0], name)
        found |= {run.id: run for run in runs}
    return list(found.values())


def _check_name(run: RunFolder, name: str) -> None:
    """A name that leads to an old run most likely stands for a booking that did not take place."""
    if run.id.startswith(name):
        return
    history, mark = run.history(), _refusal_mark(run.state_directory, name)
    was_refused = mark.exists() and mark.stat().st_mtime > run.record_file.stat().st_mtime
    age = time.time() - history.last_activity
    if not was_refused and (history.status in LIVE or age < _RECENT):
        return
    state = (
        f"is {history.status}"
        if history.status in LIVE
        else f"ended {text.duration(age)} ago, as {history.status}"
    )
    since = " A later booking of that name was refused." if was_refused else ""
    raise BadInput(
        f"after: {name!r} is run {run.id}, which {state}.{since} Book a new one first, or name that one by its id."
    )


def _refusal_mark(state_directory: Path, name: str) -> Path:
    return StatePaths(state_directory).refused / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def noting_refusal(state_directory: Path, name: str, is_dry_run: bool) -> Iterator[None]:
    """Around a booking, so that a later ``after`` does not take an older run of its name for it."""
    try:
        yield
    except OARNightError:
        with suppress(OSError):  # There is no older run.
            for label in () if is_dry_run else (name, "last"):
                _refusal_mark(state_directory, label).parent.mkdir(mode=0o700, exist_ok=True)
                _refusal_mark(state_directory, label).touch()
        raise


def check(runs: Sequence[RunFolder], onlooker: Onlooker, shares: bool) -> list[str]:
    """Refuse predecessors that this run could never follow, and return what the user should know."""
    notes = []
    for run in runs:
        label = f"run {run.id} ({run.record.name})"
        history = run.history() if run.record.remote else refresh_status(run).history
        is_here = run.record.backend == onlooker.backend.name and not onlooker.is_foreign(history)
        if run.record.remote or (history.status is not Status.COMPLETED and not is_here):
            raise Refused(
                f"after: {label} is at {run.record.site} ({run.record.backend}), and its end could not start "
                "a run here. Book both in one place, or leave after out."
            )
        if history.status is Status.CANCELLED:
            raise Refused(f"after: {label} was cancelled. Resume it first, or name another run.")
        if shares and not run.record.share_night and history.status in LIVE:
            notes.append(f"Without share_night, {label} will not pass its job on to this one.")
    return notes


def check_resumable(folder: RunFolder, history: History) -> None:
    for other in predecessors.awaited(folder, history, time.time()):
        if other.stage is Stage.CANCELLED:
            raise Refused(
                f"Run {folder.id} follows run {other.id}, which was cancelled. Resume that one first."
            )
        if other.stage is Stage.UNREADABLE:
            raise Refused(f"Run {folder.id} follows run {other.id}, which cannot be read. Submit it again.")


def followers(folder: RunFolder) -> set[str]:
    """The runs that come after this one, directly or not."""
    found = {folder.id}
    for other in own_runs(folder.state_directory):
        if found.intersection(other.record.after):
            found.add(other.id)
    return found - {folder.id}


def patience(terms: JobTerms) -> float:
    """How long a job that has started may wait: for a predecessor that is about to end, or for room on disk."""
    return min((terms.end - terms.start) / 10, _LONGEST_WAIT_IN_JOB)


def needs_review(folder: RunFolder, history: History) -> bool:
    """Whether the run holds a job that it cannot use, or is to be cancelled. Only folders are read."""
    if not folder.record.after or history.status not in (Status.QUEUED, Status.BOOKED):
        return False
    ahead = predecessors.awaited(folder, history, time.time())
    if job := history.current.booked:
        return bool(_in_the_way(ahead, job))
    return bool(ahead) and ahead[0].stage is Stage.CANCELLED


def may_change(folder: RunFolder, history: History) -> bool:
    """Whether ``review`` could change anything, which costs a question to the batch system."""
    is_free = history.status is Status.BOOKED and not predecessors.awaited(folder, history, time.time())
    return needs_review(folder, history) or (bool(folder.record.after) and is_free)


def review(folder: RunFolder) -> bool:
    """Give up a job that no longer suits the predecessors, and follow them if they were cancelled.

    Returns whether the run has changed.
    """
    backend = backend_of(folder)
    with folder.claim():
        state, journal = refresh_status(folder), folder.journal("day")
        history, attempt = state.history, state.history.current
        if history.status not in (Status.QUEUED, Status.BOOKED) or Onlooker(backend).is_foreign(history):
            return False
        ahead = predecessors.awaited(folder, history, time.time())
        if job := attempt.booked:
            # A job that has started decides for itself.
            is_waiting = state.job and state.job.phase == "waiting"
            if not is_waiting or os.path.lexists(folder.taken_mark(attempt.number)):
                return False
            if other := _in_the_way(ahead, job):
                give_back(journal, job, other.reason)
            elif not ahead and _can_start_sooner(folder, history, job):
                give_back(journal, job, "It can start sooner.", is_booked_at_once=True)
            else:
                return False
        is_cancelled = bool(ahead) and ahead[0].stage is Stage.CANCELLED
        if is_cancelled:
            journal.record(Cancelled(attempt=attempt.number))
            journal.record(Vanished(attempt=attempt.number, status=Status.CANCELLED, reason=ahead[0].reason))
        # Now, since the predecessor may need the nodes, or the user's right to a reservation.
        strays.remove_withdrawn(folder, backend)
    return bool(job) or is_cancelled


def _in_the_way(ahead: Sequence[Predecessor], job: Booked) -> Predecessor | None:
    late = job.start + patience(job)
    return next((other for other in ahead if other.stage >= Stage.QUEUED or other.end > late), None)


def _can_start_sooner(folder: RunFolder, history: History, job: Booked) -> bool:
    """Whether the predecessors have completed early, and a window as good is free sooner. It moves only once."""
    if job.start < time.time() + _LEAST_GAIN:
        return False
    completed = predecessors.last_completion(folder)
    has_moved = any(isinstance(event, Withdrawn) and event.time > completed for event in history.events)
    # A job that was booked just after that moment may have had its window chosen before it.
    if has_moved or job.time > completed + _LONGEST_BOOKING:
        return False
    booker = Booker(folder, folder.journal("day"))
    try:
        window = booker.finder.find(booker.asked(history))
    except Refused:
        return False
    is_a_guess = job.booking == "reserve" and booker.finder.availability.blind
    is_as_good = window.walltime >= job.end - job.start and window.nodes >= job.nodes
    return not is_a_guess and is_as_good and window.start + _LEAST_GAIN <= job.start
