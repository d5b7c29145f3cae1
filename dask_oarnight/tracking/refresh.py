"""Brings runs up to date with the batch system, for jobs that could not speak for themselves.

Nothing final follows from a failed command, an answer that cannot be read, or another cluster's answer.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from dask_oarnight import text
from dask_oarnight.backends.base import Job
from dask_oarnight.errors import DamagedRun, OARNightError
from dask_oarnight.runs import files, launcher, prologue_errors
from dask_oarnight.runs.claims import Claimed
from dask_oarnight.runs.events import Note, Vanished
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.next_step import Step, next_step
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking import borrowed, missed_nights
from dask_oarnight.tracking.onlooker import Onlooker, backend_of, is_job_of
from dask_oarnight.tracking.state import RunState

NO_TRACE = "The node wrote nothing in"
SHARING_ADVICE = (
    "Either that folder is not shared with the nodes, or they cannot write there. "
    "Set state_directory to a folder that they can write in, such as one in $SCRATCH."
)


def refresh_status(folder: RunFolder, problems: list[str] | None = None) -> RunState:
    state = RunState(folder, folder.history())
    reconcile([state], problems if problems is not None else [])
    return state


def read_status(folder: RunFolder) -> RunState:
    """As ``refresh_status``, but nothing is written."""
    state = RunState(folder, folder.history(), may_write=False)
    reconcile([state], [])
    return state


def refresh_statuses(
    folders: Iterable[RunFolder], problems: list[str], may_write: bool = True
) -> list[RunState]:
    """The state of each readable run. Whatever could not be read or asked is added to ``problems``."""
    states = []
    for folder in folders:
        try:
            states.append(RunState(folder, folder.history(), may_write=may_write))
        except DamagedRun as error:
            problems.append(str(error))
    reconcile(states, problems)
    return states


def reconcile(states: Iterable[RunState], problems: list[str]) -> None:
    """One query per site, and none if no run is live. A mirror is left as it is: its own site tracks the run."""
    by_site: defaultdict[tuple[str, str], list[RunState]] = defaultdict(list)
    for state in states:
        record = state.folder.record
        if state.status in LIVE and not record.remote:
            by_site[record.site, record.backend].append(state)
    for live in by_site.values():
        with noting_failure(problems):
            _reconcile(Onlooker(backend_of(live[0].folder)), live, problems)


@contextmanager
def noting_failure(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except OARNightError as error:
        problems.append(f"The batch system did not answer, so this is what the run folders know. {error}")
    except OSError as error:
        problems.append(f"A run's folder could not be brought up to date: {error}")


def _reconcile(onlooker: Onlooker, states: list[RunState], problems: list[str]) -> None:
    if unanswered := [state for state in states if state.history.current.unanswered]:
        own_jobs = onlooker.backend.own_jobs()
        for state in unanswered:
            adopt(state, own_jobs)
    for state, job in _jobs(onlooker, states):
        if _has_missed_its_night(state, job):
            for event in missed_nights.taking_back(state.folder, state.history.current, job.id, job.reason):
                state.conclude(event)
        elif job.phase == "ended":
            _close(state, job)
        elif job.phase != "unknown":
            state.job = job
        elif onlooker.is_foreign(state.history):
            state.other_cluster = state.history.cluster
        else:
            words = f"{onlooker.backend.title} did not answer about job {job.id}, so this is what its folder knows."
            problems.append(f"{words} {job.reason}".strip())
    for state in states:
        if next_step(state.history, time.time()) is Step.GIVE_UP and not onlooker.is_foreign(state.history):
            _give_up(state)


def _has_missed_its_night(state: RunState, job: Job) -> bool:
    """The booker then withdraws a job that still waits."""
    last_start = missed_nights.last_start(state.history.current)
    if not last_start or not (job.found_no_room or (job.phase == "waiting" and time.time() > last_start)):
        return False
    # Another onlooker may have been first.
    state.reread()
    return state.history.current.job_id == job.id and missed_nights.can_be_made_up(
        state.folder, state.history
    )


def _jobs(onlooker: Onlooker, states: list[RunState]) -> Iterator[tuple[RunState, Job]]:
    booked = []
    for state in states:
        if state.history.current.is_borrowed:
            yield state, borrowed.as_a_job(onlooker, state)
        elif state.history.current.job_id:
            booked.append(state)
    yield from zip(booked, onlooker.jobs([state.history for state in booked]), strict=True)


def adopt(state: RunState, own_jobs: Iterable[Job]) -> None:
    """Find, by its name, the job of a submission that got no answer."""
    attempt = state.history.current
    withdrawn = state.history.withdrawn(attempt.number)
    job = next((job for job in own_jobs if is_job_of(attempt, job) and job.id not in withdrawn), None)
    if job and attempt.unanswered:
        state.conclude(attempt.unanswered.accepted(job.id))


def _give_up(state: RunState) -> None:
    """Unless a booker is at work on it."""
    if state.may_write:
        with suppress(Claimed), state.folder.claim(patience=0):
            _fail_unbooked(state)
    elif not state.folder.is_claimed():
        _fail_unbooked(state)


def _fail_unbooked(state: RunState) -> None:
    state.reread()
    attempt = state.history.current
    if next_step(state.history, time.time()) is not Step.GIVE_UP:
        return
    reason = "The submitting process died before it had booked a job. Submit again, or resume."
    if attempt.queued and attempt.queued.expires:
        passed = text.moment(attempt.queued.expires, state.folder.zone)
        reason = f"Its window passed, at {passed}, before it was booked. {attempt.queued.reason}"
    state.conclude(Vanished(attempt=attempt.number, status=Status.FAILED, reason=reason))


def _close(state: RunState, job: Job) -> None:
    # The supervisor may have had its say while we were asking.
    state.reread()
    folder, attempt = state.folder, state.history.current
    if attempt.job_id != job.id or attempt.outcome:
        return
    ending = Vanished(
        attempt=attempt.number, job_id=job.id, status=job.status, reason=job.reason, end=job.end
    )
    if attempt.cancelled:
        ending.status, ending.reason = Status.CANCELLED, "Cancelled by the user."
    elif (hold := attempt.unfixed) and job.status is not Status.CANCELLED:
        # Another attempt would only fail in the same way.
        ending.status, ending.reason = Status.FAILED, hold.reason
        ending.exit_code, ending.traceback = hold.exit_code, hold.traceback
    elif job.status is Status.FAILED:
        _explain_launch_failure(folder, ending, state.may_write)
    if attempt.started:
        # Loaded only now, to keep "status" quick.
        from dask_oarnight.tracking import progress_check

        timed_out = ending.status is Status.TIMED_OUT
        ending.stalled = timed_out and progress_check.is_stalled(
            folder, attempt.number, attempt.started.checkpoint
        )
        notes = progress_check.closing_notes(folder, attempt.number)
        if folder.request.stage_out:
            notes.append(
                f"stage_out: files of attempt {attempt.number} may be missing, since its job was killed. "
                f"Where a folder's name was taken, they are beside it, with {folder.id} in the name."
            )
        for note in notes:
            state.conclude(Note(attempt=attempt.number, text=note))
    state.conclude(ending)


def _explain_launch_failure(folder: RunFolder, ending: Vanished, may_write: bool) -> None:
    files.see_new_files(folder.logs(ending.attempt))
    own_log, batch_log = (folder.log(ending.attempt, writer) for writer in ("supervisor", "batch"))
    output = files.tail(own_log, 15) or "\n".join(
        line for line in files.tail(batch_log, 15).splitlines() if not line.startswith(launcher.POINTER)
    )
    if failed_lines := prologue_errors.read(folder, own_log):
        ending.reason = " ".join([str(ending.reason), *failed_lines])
    if may_write and (error := files.lack_of_room(folder.path)):
        ending.reason, ending.cause = f"{ending.reason} {files.no_room(folder.path, error)}", "disk"
    if output:
        ending.reason, ending.traceback = f"{ending.reason} Its last words: {output.splitlines()[-1]}", output
    if not own_log.exists() and not ending.cause:
        ending.reason = f"{ending.reason} {NO_TRACE} {folder.state_directory}. {SHARING_ADVICE}"
