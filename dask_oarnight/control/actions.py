"""Cancelling and resuming a run."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from dask_oarnight import text
from dask_oarnight.booking import backlog, borrowing, chains, strays, triggers
from dask_oarnight.booking.booker import Booker
from dask_oarnight.booking.receipt import record_mistakes
from dask_oarnight.booking.window_finder import WindowFinder
from dask_oarnight.control import new_code, revision
from dask_oarnight.errors import BackendDown, BadInput, Refused
from dask_oarnight.options.request import Request, parse_option
from dask_oarnight.runs import claims, files
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.events import Cancelled, Resumed, Vanished
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.onlooker import Onlooker, backend_of, is_job_of
from dask_oarnight.tracking.refresh import refresh_status
from dask_oarnight.tracking.state import RunState, command_for

# How long a cancelled job has to stop cleanly, and how long the batch system has to remove a job.
_CLEAN_STOP, _REMOVAL = 90, 60
_DELETIONS = 4


@dataclass(frozen=True)
class Resumption:
    """The options of ``oarnight resume``. A site takes them under these names."""

    update_code: bool = False
    keep_results: bool = False
    reservation: str | None = None
    failed: bool = False
    # The size of the next attempts, in the options' own syntax.
    walltime: str | None = None
    nodes: str | None = None
    memory: str | None = None

    @classmethod
    def sized(cls, walltime: object, nodes: object, memory: object) -> "Resumption":
        """From values in any form that the options take. Raises ``BadInput``."""
        wish = cls()
        if walltime is not None:
            wish = replace(wish, walltime=f"{parse_option('walltime', walltime)}s")
        if nodes is not None:
            wish = replace(wish, nodes=str(parse_option("nodes", nodes)))
        if memory is not None:
            wish = replace(wish, memory=str(parse_option("memory", memory)))
        return wish

    @property
    def sizes(self) -> dict[str, str]:
        """Those that were given, by option."""
        given = {"walltime": self.walltime, "nodes": self.nodes, "memory": self.memory}
        return {name: value for name, value in given.items() if value}


def _eventually(condition: Callable[[], object], timeout: float) -> bool:
    give_up, pause = time.monotonic() + timeout, 0.5
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(pause := min(pause * 1.3, 2))
    return True


def cancel(folder: RunFolder) -> bool:
    """Stop the run for good. Returns whether there was anything to stop."""
    onlooker = Onlooker(backend_of(folder))
    with folder.claim():
        state = refresh_status(folder)
        attempt, was_live = state.history.current, state.status in LIVE
        if was_live and not state.job:
            onlooker.refuse_foreign(folder, state.history)
        if was_live:
            journal = folder.journal("day")
            journal.record(Cancelled(attempt=attempt.number))
            if not attempt.job_id:
                reason = "Cancelled by the user."
                journal.record(Vanished(attempt=attempt.number, status=Status.CANCELLED, reason=reason))
    try:
        if attempt.is_borrowed:
            _leave_job(folder, attempt)
            return was_live
        return _remove_jobs(folder, onlooker, state) or was_live
    finally:
        backlog.deploy_followers(folder)


def _leave_job(folder: RunFolder, attempt: Attempt) -> None:
    """The supervisor finds the cancellation in the run's folder. The job is the user's, and gets no signal."""

    def is_gone() -> bool:
        is_over = refresh_status(folder).history.attempt(attempt.number).status not in LIVE
        return is_over and not claims.is_claimed(folder.presence(attempt.number))

    if attempt.status in LIVE and not _eventually(is_gone, _CLEAN_STOP + _REMOVAL):
        raise BackendDown(
            f"Run {folder.id} has not confirmed that it has left job {attempt.job_id}. It will if it is still there."
        )


def _remove_jobs(folder: RunFolder, onlooker: Onlooker, state: RunState) -> bool:
    """Returns whether there were any."""
    attempt = state.history.current
    triggers.drop_hooks(onlooker.backend, state.history.attempts[-2:])
    job_ids = [attempt.job_id] if attempt.job_id and attempt.status in LIVE else []
    if attempt.submissions and not attempt.job_id:
        job_ids = [job.id for job in onlooker.backend.own_jobs() if is_job_of(attempt, job)]
    for job_id in job_ids:
        _Removal(onlooker, attempt, job_id, onlooker.is_own(state.history)).carry_out()
    refresh_status(folder)
    with suppress(BackendDown), folder.claim():  # One that stays ends as soon as it starts.
        strays.remove(folder, onlooker.backend)
    return bool(job_ids)


class _Removal:
    """Ends one job, and never another that has its number."""

    def __init__(self, onlooker: Onlooker, attempt: Attempt, job_id: str, is_own_cluster: bool) -> None:
        self._backend, self._attempt, self._job_id = onlooker.backend, attempt, job_id
        self._is_own_cluster = self._may_signal = is_own_cluster
        self._doubt = ""

    def carry_out(self) -> None:
        if self._is_gone() or self._stop_cleanly():
            return
        for _ in range(_DELETIONS):
            with suppress(BackendDown):  # What the batch system lists decides.
                if self._may_signal:
                    self._backend.cancel(self._job_id)
            if _eventually(self._is_gone, _REMOVAL / _DELETIONS):
                return
        raise BackendDown(
            f"{self._backend.title} has not confirmed that job {self._job_id} is gone. If it is there, it ends by "
            f"itself when it sees the cancellation. {self._doubt}".strip()
        )

    def _stop_cleanly(self) -> bool:
        if self._attempt.status is not Status.RUNNING:
            return False
        # The supervisor also finds the cancellation in the run's folder.
        with suppress(BackendDown):
            if self._may_signal:
                self._backend.ask_to_stop(self._job_id)
        return _eventually(self._is_gone, _CLEAN_STOP)

    def _is_gone(self) -> bool:
        self._may_signal = self._is_own_cluster
        try:
            job = self._backend.query([self._job_id])[self._job_id]
        except BackendDown as error:
            self._doubt = str(error)
            return False
        self._may_signal = is_job_of(self._attempt, job) or (self._is_own_cluster and not job.name)
        return job.phase == "ended" or not self._may_signal


def check_resumable(state: RunState, update_code: bool) -> None:
    history, run_id = state.history, state.folder.id
    waits_to_go_on = state.status is Status.QUEUED and history.previous and not history.current.unanswered
    if state.status in LIVE and not waits_to_go_on:
        words = f"Run {run_id} is {state.status}. Wait for it to end, or cancel it first."
        if state.status is not Status.RUNNING or history.current.hold:
            words += f" To run today's code in the same job: {command_for(state.folder, 'update', run_id)}"
        raise Refused(words)
    if state.status is Status.COMPLETED and not update_code:
        raise Refused(f"Run {run_id} has completed. Submit its script again, or pass --update-code.")


def resume(folder: RunFolder, wish: Resumption) -> tuple[RunState, list[str]]:
    """Book one more attempt. Returns the run's new state and what the user should know."""
    with folder.claim():
        state, journal = refresh_status(folder), folder.journal("day")
        history = state.history
        check_resumable(state, wish.update_code)
        chains.check_resumable(folder, history)
        finder, notes = _resized(folder, wish)
        if wish.reservation:
            finder.when(int(time.time()), wish.reservation)
        number = history.current.number + (state.status is not Status.QUEUED)
        new = new_code.freeze_again(folder, history, wish.keep_results) if wish.update_code else None
        version = new.number if new else history.code_version(number)
        # The user has vouched for the results under the code that is still to run, and not under any newer.
        earlier = [
            order for order in history.orders(number) if (order.attempt, order.code) == (number, version)
        ]
        order = Resumed(
            attempt=number,
            code=version,
            keep_results=wish.keep_results or any(order.keep_results for order in earlier),
            reservation=wish.reservation,
            failed=wish.failed or history.failures_count_from == number > 1,
            resized=tuple(wish.sizes),
        )
        before = folder.request
        try:
            _store_request(folder, finder.request)
            journal.record(order)
            if new:
                record_mistakes(folder, journal, new.mistakes, number, version)
                notes += ["Today's code is frozen.", *new.notes]
            (booker := Booker(folder, journal, finder)).book_now()
            notes += booker.notes
        except (Refused, BadInput):
            journal.retract()
            _store_request(folder, before)
            if new:
                shutil.rmtree(folder.code(version), ignore_errors=True)
            raise
    notes += backlog.deploy_followers(folder)
    if not new and history.current.status is Status.FAILED and folder.request.snapshot:
        notes.append(
            f"This runs the code frozen on {text.moment(folder.record.created, folder.zone)} or at the last "
            f"update. After a bug fix: {command_for(folder, 'update', folder.id)}"
        )
    return RunState(folder, folder.history()), notes


def _resized(folder: RunFolder, wish: Resumption) -> tuple[WindowFinder, list[str]]:
    """A finder for the run's request with its new size, and what the user should know."""
    sizes = {name: parse_option(name, value) for name, value in wish.sizes.items()}
    request, notes = revision.with_options(folder.request, sizes)
    if wish.reservation:
        request = replace(request, job=None)
    elif request.job:
        _check_job(folder, request.job)
    finder = WindowFinder(request, folder.record.backend)
    return finder, notes + (finder.backend.check(request) if wish.sizes else [])


def _check_job(folder: RunFolder, job_id: str) -> None:
    backend = backend_of(folder)
    Onlooker(backend).refuse_foreign(folder, folder.history())
    try:
        borrowing.usable_job(backend, job_id)
    except Refused:
        command = command_for(folder, "resume", "--reservation", "tonight", folder.id)
        raise Refused(f"Run {folder.id} was in job {job_id}, which is over. To book one: {command}") from None


def _store_request(folder: RunFolder, request: Request) -> None:
    if request != folder.request:
        # Options that a later release has stored stay.
        files.publish_json(folder.request_file, files.read_json(folder.request_file) | request.to_json())
        folder.request = request
