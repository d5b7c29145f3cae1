"""What a run needs next: a pure function of its history and the time."""

from enum import Enum, auto

from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import LIVE, Status

# A batch command outlives a caller that is killed, and may need this long to create its job.
SUBMISSION_GRACE = 60


class Step(Enum):
    """What a booker should do about a run."""

    NOTHING = auto()
    # It has a job, or is being given one.
    WAIT = auto()
    # Its current attempt is in the backlog: a first one, or the continuation of one that was cut short.
    BOOK = auto()
    # Its window has passed, or its first submitter died.
    GIVE_UP = auto()


def next_try(attempt: Attempt) -> float:
    """When the attempt may be submitted again."""
    sent, queued = attempt.unanswered, attempt.queued
    if not sent:
        return 0
    if queued and queued.retry_at and queued.time >= sent.time:
        return queued.retry_at
    return sent.time + SUBMISSION_GRACE


def next_step(history: History, now: float) -> Step:
    if history.status is not Status.QUEUED:
        return Step.WAIT if history.status in LIVE else Step.NOTHING
    attempt = history.current
    if attempt.queued and now >= (attempt.queued.expires or float("inf")):
        return Step.GIVE_UP
    if now < next_try(attempt):
        return Step.WAIT
    if attempt.queued or history.previous:
        return Step.BOOK
    # The user saw no receipt, and may well have submitted again.
    return Step.GIVE_UP if now > history.last_activity + SUBMISSION_GRACE else Step.WAIT


def is_in_backlog(history: History, now: float) -> bool:
    return next_step(history, now) is Step.BOOK
