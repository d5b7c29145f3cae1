"""Whether a job that has started may run its attempt, and go on running it.

It does, whatever an onlooker concluded, unless the user cancelled it or another attempt took its place.
A run that follows others gives its job back until they have completed.
"""

import time
from contextlib import ExitStack, suppress

from dask_oarnight import text
from dask_oarnight.booking import chains, giving_back
from dask_oarnight.runs import files
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.claims import Claimed
from dask_oarnight.runs.events import Note, Overruled, Vanished, Withdrawn
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal
from dask_oarnight.runs.states import Status
from dask_oarnight.runs.update_log import UpdateLog
from dask_oarnight.tracking import missed_nights, predecessors
from dask_oarnight.tracking.predecessors import Stage

_CLAIM_PATIENCE = 60


def order_to_stop(history: History, number: int) -> tuple[Status, str] | None:
    if history.attempt(number).cancelled:
        return Status.CANCELLED, "Cancelled by the user."
    if history.is_replaced(number):
        return Status.INTERRUPTED, "Another attempt has taken this one's place."
    return None


def overrule(journal: Journal, attempt: Attempt) -> bool:
    """Say that the job is alive, if an onlooker has taken it for dead. Returns whether one had."""
    if not attempt.conclusions:
        return False
    earlier = attempt.overruled.conclusions if attempt.overruled else ()
    times = (*earlier, *(event.time for event in attempt.conclusions))
    with suppress(OSError):  # The journal writes it with its next event.
        journal.record(Overruled(attempt=attempt.number, conclusions=times))
    return True


def refusal(folder: RunFolder, number: int, job_id: str) -> str | None:
    """Take the attempt for this job, or say why not."""
    _wait_for_room(folder, number)
    if not folder.record.after or folder.request.job:
        return _refusal(folder, number, job_id)
    _wait_for_predecessors(folder, number)
    with ExitStack() as stack:
        # A booker may be giving this very job back.
        with suppress(Claimed, OSError):  # A job that starts runs.
            stack.enter_context(folder.claim(_CLAIM_PATIENCE))
        return _refusal(folder, number, job_id)


def _wait_for_room(folder: RunFolder, number: int) -> None:
    """A shared disk may be full for a moment only, and a launch on a full disk would cost the night."""
    if not files.lack_of_room(folder.attempt(number)):
        return
    terms, began = folder.history().attempt(number).terms, time.time()
    give_up = began + (chains.patience(terms) if terms else 0)
    while time.time() < give_up and not order_to_stop(folder.history(), number):
        time.sleep(1)
        if not files.lack_of_room(folder.attempt(number)):
            words = f"The disk was full as the job started, which cost {text.duration(time.time() - began)}."
            with suppress(OSError):  # It is full again.
                folder.journal("supervisor").record(Note(attempt=number, text=words))
            return


def _wait_for_predecessors(folder: RunFolder, number: int) -> None:
    """Only for those that are about to end, or that the file server may show in a moment."""
    terms = folder.history().attempt(number).terms
    give_up = time.time() + (chains.patience(terms) if terms else 0)
    while time.time() < give_up:
        awaited = predecessors.awaited(folder, folder.history(), time.time())
        passing = (Stage.RUNNING, Stage.UNREADABLE)
        if not awaited or not all(other.stage in passing and other.end <= give_up for other in awaited):
            return
        time.sleep(1)


def _refusal(folder: RunFolder, number: int, job_id: str) -> str | None:
    history = folder.history()
    attempt = history.attempt(number)
    if order := order_to_stop(history, number):
        return order[1]
    is_premature = any(later.number == number for later in history.premature)
    if is_premature or (history.superfluous and number == history.current.number):
        folder.journal("supervisor").record(Withdrawn(attempt=number, job_id=job_id))
        return "The attempt before this one is still at work, or needs no continuing."
    if not attempt.terms or job_id in history.withdrawn(number):
        return "This job was withdrawn."
    if not attempt.is_borrowed and (awaited := predecessors.awaited(folder, history, time.time())):
        _give_back(folder, attempt, job_id, awaited[0].reason)
        return awaited[0].reason
    is_late = time.time() > (missed_nights.last_start(attempt) or float("inf"))
    if is_late and attempt.job_id == job_id and missed_nights.can_be_made_up(folder, history):
        journal = folder.journal("supervisor")
        for event in missed_nights.taking_back(folder, attempt, job_id):
            journal.record(event)
        return "The job started too late for its window."
    if not _take(folder, number):
        return "Another job has taken this attempt."
    # No job of an earlier attempt may start beside this one.
    for earlier in range(1, number):
        _take(folder, earlier)
    # Not every batch system can hold a job to a deadline.
    is_reserved = attempt.terms.booking in ("reserve", "shared")
    if not is_reserved and time.time() >= (attempt.latest_end or float("inf")):
        reason = "The job started after the end of its window, so the script was not run."
        folder.journal("supervisor").record(Vanished(attempt=number, status=Status.TIMED_OUT, reason=reason))
        return reason
    return None


def _give_back(folder: RunFolder, attempt: Attempt, job_id: str, reason: str) -> None:
    journal, job = folder.journal("supervisor"), attempt.booked
    if not job and attempt.submitting:
        journal.record(job := attempt.submitting.accepted(job_id))
    # Else this job is a twin, and the other decides for itself.
    if job and job.job_id == job_id:
        giving_back.give_back(journal, job, reason)


def settle_code(folder: RunFolder, number: int, journal: Journal) -> History:
    """Take no more updates. Returns the history with all that came in time."""
    updates = []
    with suppress(OSError):  # On a full disk, no update can be made either.
        updates = UpdateLog(folder, number).close()
    history = folder.history()
    # Their author may not have got as far as the journal, or NFS may still hide its file.
    unseen = [update for update in updates if update not in history.events]
    for update in unseen:
        with suppress(OSError):  # The journal writes it with its next event.
            journal.record(update)
    files.see_new_files(folder.code_versions)
    return folder.history(unseen) if unseen else history


def _take(folder: RunFolder, number: int) -> bool:
    try:
        return files.first_to_mark(folder.taken_mark(number))
    except OSError:
        return True  # A full disk is no rival.
