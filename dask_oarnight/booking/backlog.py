"""Books what waits: called by ``oarnight deploy``, and by each job as it starts and ends."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_oarnight.booking import chains, notify, strays, triggers
from dask_oarnight.booking.booker import Booker
from dask_oarnight.errors import BackendDown, DamagedRun, OARNightError
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.events import Note
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.history import History
from dask_oarnight.runs.next_step import is_in_backlog
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.onlooker import Onlooker, backend_of
from dask_oarnight.tracking.refresh import refresh_status, refresh_statuses
from dask_oarnight.tracking.state import RunState

# After a passing failure, a job's booker tries again after each of these pauses. They fit in a hook's job.
_PAUSES = (1, 3, 6, 15, 30, 60, 60, 60, 60, 60)
# In the place of a job's id. Launchers are stored, and know no role but "wake" for the frontend.
_ONLY_TELL = "tell"
_RELAY_TIMEOUT = 60


def deploy(
    state_directory: Path, problems: list[str], restrict_to: str | None = None, waker: str | None = None
) -> list[RunState]:
    """Try each waiting run of this cluster, the nearest window first, and return their new states.

    ``waker`` is the run whose job calls.
    """
    return _deploy(own_runs(state_directory, problems), problems, restrict_to, waker)


def deploy_followers(folder: RunFolder) -> list[str]:
    """After the user has cancelled or resumed a run. Returns what went wrong."""
    problems: list[str] = []
    if followers := chains.followers(folder):
        _deploy(
            [run for run in own_runs(folder.state_directory) if run.id in {folder.id, *followers}], problems
        )
    return problems


def _deploy(
    runs: Sequence[RunFolder], problems: list[str], restrict_to: str | None = None, waker: str | None = None
) -> list[RunState]:
    states = refresh_statuses(runs, problems)
    tried: dict[str, RunState] = {}
    _review(states, problems)
    for is_last_round in (False, True):
        for state in sorted(states, key=_urgency):
            kind = "INTERRUPTED" if state.history.previous else "QUEUED"
            if is_in_backlog(state.history, time.time()) and restrict_to in (None, kind):
                with _noting_failure(state, problems):
                    booked = book_waiting(state.folder, by_own_job=state.folder.id == waker)
                    tried |= {} if booked.other_cluster else {state.folder.id: booked}
        # What was booked just now, or could not be, may displace the runs that follow.
        if is_last_round or not _review(states, problems):
            break
    return list(tried.values())


def _urgency(state: RunState) -> tuple[bool, float]:
    """The nearest window first. Those that follow others come last, in the order of their chains."""
    queued, follows = state.history.current.queued, bool(state.folder.record.after)
    return follows, 0 if follows or not queued else max(queued.not_before or 0, time.time()) // 3600


def _review(states: Sequence[RunState], problems: list[str]) -> bool:
    """Returns whether any run that follows another has changed."""
    has_changed = False
    for state in states:
        if state.folder.record.after and state.status in (Status.QUEUED, Status.BOOKED):
            with _noting_failure(state, problems):
                if chains.may_change(state.folder, state.history):
                    has_changed |= chains.review(state.folder)
            with _noting_failure(state, problems):
                state.reread()
                if state.history.status is Status.CANCELLED:
                    tell(state.folder, state.history.current.number)
    return has_changed


@contextmanager
def _noting_failure(state: RunState, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (OARNightError, OSError) as error:
        problems.append(f"Run {state.folder.id} was not booked: {error}")


def book_waiting(folder: RunFolder, by_own_job: bool = False) -> RunState:
    onlooker, history = Onlooker(backend_of(folder)), folder.history()
    if onlooker.is_foreign(history):
        return RunState(folder, history, other_cluster=history.cluster)
    in_doubt = history.cluster and not onlooker.is_own(history)
    if in_doubt and not by_own_job and folder.record.frontend != socket.getfqdn():
        raise BackendDown(f"{onlooker.backend.title} did not say whether this is {history.cluster}.")
    with folder.claim():
        # Another booker may have been first; and a job may exist that only the batch system knows of.
        problems: list[str] = []
        folder.reread()
        state = refresh_status(folder, problems)
        if is_in_backlog(state.history, time.time()) and not problems and not state.unrecorded:
            Booker(folder, folder.journal("day")).book_unattended()
    state = RunState(folder, folder.history())
    if state.history.current.outcome and not state.history.current.job_id:
        tell(folder, state.history.current.number)
    return state


def wake(folder: RunFolder, hook_arguments: Sequence[str]) -> None:
    """The hook passes the job's id, its name, a tag and a comment. A supervisor's ssh passes nothing."""
    if hook_arguments and hook_arguments[0] == _ONLY_TELL:
        tell(folder, int(hook_arguments[1]))
        return
    if triggers.hand_to_frontend(backend_of(folder), folder, hook_arguments):
        return
    job_id, _, tag = [*hook_arguments, "", "", ""][:3]
    attempt = next((a for a in folder.history().attempts if a.job_id == job_id), None)
    ended_job = job_id if attempt and tag in ("END", "ERROR") else None
    if attempt:
        with suppress(OSError):  # Without it, the supervisor wakes the booker too.
            files.first_to_mark(folder.hook_mark(attempt.number))
    # The hook can be quicker than the change that it announces.
    for _ in range(20 if ended_job else 0):
        if not _is_listed_as_live(folder, job_id):
            break
        time.sleep(1)
    for pause in _PAUSES:
        if _catch_up(folder, ended_job, is_pause_short=pause < 10):
            break
        time.sleep(pause)
    # Several runs may have shared the job.
    for user in own_runs(folder.state_directory) if attempt and folder.record.share_night else [folder]:
        with suppress(DamagedRun):  # The others are still told.
            for own in (own for own in user.history().jobs if own.job_id == job_id):
                tell(user, own.number)
                if own.started and own.outcome and not (own.ended and own.ended.reported):
                    subprocess.run(report_command(user), cwd=user.path)


def _catch_up(folder: RunFolder, ended_job: str | None, is_pause_short: bool) -> bool:
    """Book what waits. Returns whether nothing is left that another try could mend."""
    problems: list[str] = []
    was_unanswered = folder.history().current.unanswered
    tried = deploy(folder.state_directory, problems, waker=folder.id)
    is_tidy = True
    try:
        with folder.claim():
            strays.remove(folder, backend_of(folder))
            if was_unanswered and folder.history().current.submissions == 1:
                Booker(folder, folder.journal("day")).attach_missing_hook()
    except (OARNightError, OSError) as error:
        problems.append(str(error))
        is_tidy = False
    for problem in problems:
        print(problem, file=sys.stderr)
    history = folder.history()
    end_is_unseen = ended_job and history.status in LIVE and history.current.job_id == ended_job
    # A supervisor may be holding its nodes meanwhile, so for other runs only an outage gets the long pauses.
    waiting = [history, *(state.history for state in tried if is_pause_short)]
    if not is_tidy or end_is_unseen or any(map(_met_passing_failure, waiting)):
        return False
    return not _any_met_an_outage(
        folder.state_directory, history.cluster, {state.folder.id for state in tried}
    )


def _any_met_an_outage(state_directory: Path, cluster: str | None, tried: set[str]) -> bool:
    """Whether a run could not be booked or moved for want of an answer. No other job may end tonight."""
    for run in own_runs(state_directory):
        with suppress(DamagedRun):  # It cannot be booked either.
            history = run.history()
            if cluster and history.cluster not in (None, cluster):
                continue
            queued = history.current.queued if history.status is Status.QUEUED else None
            got_no_answer = queued and queued.retry_at is not None and not queued.refused_since
            was_not_tried = run.id not in tried and is_in_backlog(history, time.time())
            if got_no_answer or was_not_tried or chains.needs_review(run, history):
                return True
    return False


def _met_passing_failure(history: History) -> bool:
    queued = history.current.queued
    return history.status is Status.QUEUED and (not queued or queued.retry_at is not None)


def _is_listed_as_live(folder: RunFolder, job_id: str) -> bool:
    with suppress(OARNightError):  # The caller asks again, with patience.
        return backend_of(folder).query([job_id])[job_id].phase in ("waiting", "running")
    return False


def tell(folder: RunFolder, number: int, on_frontend: bool = True) -> None:
    for failure in notify.catch_up(folder, folder.history().attempt(number), on_frontend):
        folder.journal("day").record(Note(attempt=number, text=failure))


def tell_from_node(folder: RunFolder, number: int) -> None:
    """No hook fires for an alert, so what this node cannot send goes by way of the frontend."""

    def is_unsent() -> bool:
        return notify.has_unsent_alert(folder, folder.history().attempt(number))

    tell(folder, number, on_frontend=False)
    if folder.record.frontend and is_unsent():
        relay = triggers.over_ssh(
            folder.record.frontend, launcher.command(folder.launcher, "wake", _ONLY_TELL, number)
        )
        with suppress(OSError, subprocess.TimeoutExpired):  # This node may have a sendmail of its own.
            subprocess.run(relay, stdin=subprocess.DEVNULL, timeout=_RELAY_TIMEOUT)
    if is_unsent() and any(target.startswith("mail:") for target in folder.request.notify):
        tell(folder, number)
        if is_unsent() and not triggers.sendmail():
            words = "News of the run was not mailed: no sendmail is on the node, or on a frontend that it can reach."
            folder.journal("day").record(Note(attempt=number, text=words))


def report_command(folder: RunFolder) -> list[str]:
    """In a process of its own: plotting is heavy, and must not take the caller down."""
    return [sys.executable, "-m", "dask_oarnight.report", str(folder.path)]
