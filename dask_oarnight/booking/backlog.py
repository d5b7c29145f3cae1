"""Books what waits: called by ``oarnight deploy``, and by each job as it starts and ends."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dask_oarnight.booking import notify, routes
from dask_oarnight.booking.booker import Booker
from dask_oarnight.booking.reconcile import RunState, backend_of, is_in_backlog, look, survey
from dask_oarnight.errors import DamagedRun, OARNightError
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder, newest_first, scan

# Marks an attempt whose hook has fired, so that its supervisor can count on it.
HOOK_MARK = "hook-works"


def deploy(state_directory: Path, problems: list[str], restrict_to: str | None = None) -> list[RunState]:
    """Try each waiting run, oldest first, and return their new states."""
    tried = []
    own = [folder for folder in newest_first(state_directory, problems) if not folder.is_mirror]
    for state in reversed(survey(own, problems)):
        kind = "INTERRUPTED" if state.history.previous else "QUEUED"
        if is_in_backlog(state.history) and restrict_to in (None, kind):
            try:
                tried.append(book_waiting(state.folder))
            except (OARNightError, OSError) as error:
                problems.append(f"Run {state.folder.id} was not booked: {error}")
    return tried


def book_waiting(folder: RunFolder) -> RunState:
    with folder.claim():
        # Another booker may have been first; and a job may exist that only the batch system knows of.
        problems: list[str] = []
        state = look(folder, problems)
        if is_in_backlog(state.history) and not problems:
            Booker(folder, folder.journal("day")).book_unattended()
    state = RunState(folder, folder.history())
    if state.history.current.outcome and not state.history.current.job_id:
        tell(folder, state.history.current.number)
    return state


def wake(folder: RunFolder, hook_arguments: Sequence[str]) -> None:
    """The hook passes the job's id, its name, a tag and a comment. A supervisor's ssh passes nothing."""
    if routes.hand_to_frontend(backend_of(folder), folder, hook_arguments):
        return
    job_id, _, tag = [*hook_arguments, "", "", ""][:3]
    attempt = next((a for a in folder.history().attempts if a.job_id == job_id), None)
    if attempt:
        files.first_to_mark(folder.attempt(attempt.number) / HOOK_MARK)
        # The hook can be quicker than the change that it announces.
        for _ in range(20 if tag in ("END", "ERROR") else 0):
            if _has_ended(folder, job_id):
                break
            time.sleep(1)
    problems: list[str] = []
    deploy(folder.state_directory, problems)
    for problem in problems:
        print(problem, file=sys.stderr)
    # Several runs may have shared the job.
    for user in scan(folder.state_directory) if attempt and folder.record.get("share_night") else [folder]:
        with suppress(DamagedRun):
            for own in (own for own in user.history().jobs if own.job_id == job_id and not user.is_mirror):
                tell(user, own.number)
                if "started" in own.events and "vanished" in own.events:
                    subprocess.run(report_command(user), cwd=user.path)


def _has_ended(folder: RunFolder, job_id: str) -> bool:
    with suppress(OARNightError):
        return all(job.phase == "ended" for job in backend_of(folder).query([job_id]).values())
    return False


def tell(folder: RunFolder, number: int, on_frontend: bool = True) -> None:
    for failure in notify.catch_up(folder, folder.history().attempt(number), on_frontend):
        folder.journal("day").record("note", number, text=failure)


def report_command(folder: RunFolder) -> list[str]:
    """In a process of its own: plotting is heavy, and must not take the caller down."""
    return [sys.executable, "-m", "dask_oarnight.report", str(folder.path)]
