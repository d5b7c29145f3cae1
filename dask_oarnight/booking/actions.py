"""Cancelling and resuming a run."""

import shutil
import time
from collections.abc import Callable

from dask_oarnight import text
from dask_oarnight.backends.base import Backend
from dask_oarnight.booking import mirror, preflight, routes
from dask_oarnight.booking.booker import Booker
from dask_oarnight.booking.reconcile import RunState, backend_of, look
from dask_oarnight.errors import BackendDown, BadInput, Refused
from dask_oarnight.runs import snapshot
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import LIVE, Status

# How long a cancelled job has to stop cleanly, and how long the batch system has to remove a job.
_CLEAN_STOP, _REMOVAL = 90, 60


def _eventually(condition: Callable[[], object], timeout: float) -> bool:
    give_up, pause = time.monotonic() + timeout, 0.2
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(pause := min(pause * 1.3, 2))
    return True


def _is_gone(backend: Backend, job_id: str) -> bool:
    return all(job.phase == "ended" for job in backend.query([job_id]).values())


def cancel(folder: RunFolder) -> bool:
    """Stop the run for good. Returns whether there was anything to stop."""
    if folder.is_mirror:
        stopped = mirror.frontend_of(folder).ask("cancel", run_id=folder.id)
        mirror.refresh([folder])
        return bool(stopped)
    backend = backend_of(folder)
    with folder.claim():
        state = look(folder)
        attempt, was_live = state.history.current, state.status in LIVE
        if was_live:
            state.record("cancelled")
        sent = attempt.events.get("submitting")
        job_ids = [attempt.job_id] if attempt.job_id and attempt.status in LIVE else []
        if sent and not attempt.job_id:
            job_ids = [job.id for job in backend.own_jobs() if job.name == sent["job_name"]]
        if was_live and not attempt.job_id:
            state.record("vanished", status=Status.CANCELLED, reason="Cancelled by the user.")
    routes.drop_hooks(backend, state.history.attempts[-2:])
    for job_id in job_ids:
        _remove(backend, job_id, gently=attempt.status is Status.RUNNING)
    look(folder)
    return was_live or bool(job_ids)


def _remove(backend: Backend, job_id: str, gently: bool) -> None:
    if gently and backend.ask_to_stop(job_id) and _eventually(lambda: _is_gone(backend, job_id), _CLEAN_STOP):
        return
    backend.cancel(job_id)
    if not _eventually(lambda: _is_gone(backend, job_id), _REMOVAL):
        raise BackendDown(
            f"{backend.title} was told to delete job {job_id}, but still lists it. Check again later."
        )


def resume(
    folder: RunFolder,
    update_code: bool = False,
    keep_results: bool = False,
    reservation: str | None = None,
    failed: bool = False,
) -> tuple[RunState, list[str]]:
    """Book one more attempt. Returns the run's new state and what the user should know."""
    with folder.claim():
        state, journal = look(folder), folder.journal("day")
        history = state.history
        waiting = state.status is Status.QUEUED and history.previous and not history.current.unanswered
        if state.status in LIVE and not waiting:
            raise Refused(f"Run {folder.id} is {state.status}. Wait for it to end, or cancel it first.")
        if state.status is Status.COMPLETED and not update_code:
            raise Refused(f"Run {folder.id} has completed. Submit its script again, or pass --update-code.")
        booker = Booker(folder, journal)
        if reservation:
            booker.scout.when(int(time.time()), reservation)
        number = history.current.number + (not waiting)
        old_version = history.code_version(number)
        version = old_version + update_code
        notes = []
        try:
            if update_code:
                notes = _freeze_again(folder, old_version, version)
                fate = "kept" if keep_results else "set aside (--keep-results keeps them)"
                notes.append(f"Today's code is frozen. Results saved so far are {fate}.")
            journal.record(
                "resumed",
                number,
                code=version,
                keep_results=keep_results,
                reservation=reservation,
                failed=failed or history.failures_count_from == number > 1,
            )
            booker.book_now()
        except (Refused, BadInput):
            journal.retract()
            if update_code:
                shutil.rmtree(folder.code(version), ignore_errors=True)
            raise
    if not update_code and history.current.status is Status.FAILED and folder.request.snapshot:
        notes.append(
            f"This runs the code frozen on {text.moment(folder.record['created'], folder.zone)} or at the last "
            "--update-code. After a bug fix, cancel and pass --update-code."
        )
    return RunState(folder, folder.history()), notes


def _freeze_again(folder: RunFolder, old_version: int, version: int) -> list[str]:
    program = snapshot.Snapshot(folder.code(old_version)).program
    preflight.parse_script(program.script)
    # Left by a resume that was killed: no attempt has run in it.
    shutil.rmtree(folder.code(version), ignore_errors=True)
    return snapshot.freeze(program, folder.code(version), folder.state_directory, folder.request.snapshot)
