"""A job that did not start in its night. It is taken back, so the next night is booked with no attempt used."""

import time

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.planning.calendar import Calendar
from dask_oarnight.planning.reservation import parse_reservation
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.events import Event, Note, Queued, Withdrawn
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History

# For each attempt. The night after these counts.
MOST = 3


def is_a_night(reservation: str) -> bool:
    """Or a weekend."""
    try:
        return parse_reservation(reservation, int(time.time()), Calendar()).kind in ("night", "weekend")
    except BadInput:  # A moment, which only the site's own clock has.
        return False


def last_start(attempt: Attempt) -> float | None:
    """Of a job that is not reserved, and has a window. Later, less than half of its walltime would be left."""
    terms = attempt.terms
    if not terms or terms.booking != "batch" or attempt.started or not attempt.latest_end:
        return None
    return attempt.latest_end - (terms.end - terms.start) // 2


def can_be_made_up(folder: RunFolder, history: History) -> bool:
    """A job for a given moment is not moved to another."""
    attempt = history.current
    asked = (attempt.resumed and attempt.resumed.reservation) or folder.request.reservation
    is_movable = (
        is_a_night(asked) or asked.lower() == "earliest" or (history.previous and not attempt.resumed)
    )
    missed = [
        e for e in history.events if isinstance(e, Withdrawn) and e.attempt == attempt.number and e.missed
    ]
    has_room = len({event.job_id for event in missed}) < MOST
    return bool(is_movable and last_start(attempt) and not attempt.cancelled) and has_room


def taking_back(folder: RunFolder, attempt: Attempt, job_id: str, why: str = "") -> list[Event]:
    """What to record."""
    assert attempt.terms
    # Later than the booking by any host's clock, or it would be void too.
    now = max(time.time(), attempt.terms.time + 0.001)
    words = f"Job {job_id} did not start in its window of {text.moment(attempt.terms.start, folder.zone)}."
    return [
        Queued(attempt=attempt.number, time=now, reason=f"{words} The next is not booked yet.", retry_at=now),
        Withdrawn(attempt=attempt.number, job_id=job_id, missed=attempt.latest_end),
        Note(attempt=attempt.number, text=f"{words} That used up no attempt. {why}".strip()),
    ]
