"""``change``: other options or arguments for a run that waits. Its job goes only once another is in hand."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dask_oarnight import text
from dask_oarnight.backends.base import Busy, NotSent, OverLimit, Window
from dask_oarnight.booking import backlog, giving_back, strays, triggers
from dask_oarnight.booking.booker import Booker
from dask_oarnight.booking.window_finder import WindowFinder
from dask_oarnight.checks import preflight
from dask_oarnight.control.revision import Revised, Revision
from dask_oarnight.errors import BackendDown, BadInput, DamagedRun, JobAtStake, OARNightError, Refused
from dask_oarnight.runs import claims, files
from dask_oarnight.runs.events import Booked, Changed, Queued, Withdrawn
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.paths import MANIFEST
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.onlooker import Onlooker, backend_of, is_job_of
from dask_oarnight.tracking.refresh import refresh_status
from dask_oarnight.tracking.state import RunState, command_for

# These never reach the batch system, except by way of the hook or the mail. Any other option needs another job.
_FOR_THE_NIGHT = frozenset(
    """
    name experiment max_attempts notify processes workers_per_gpu security encryption protocol interface nanny
    autosave autosave_budget inputs hold_on_failure stall_warning task_timeout retry_elsewhere log_limit health_check
    stage_in stage_out job_script_prologue job_script_epilogue shebang python death_timeout local_directory
    shared_temp_directory worker_command worker_extra_args scheduler_options
    """.split()  # noqa: SIM905
)
_LOOKS_FOR_A_JOB = (3, 5, 10)


def change(folder: RunFolder, revision: Revision, may_give_up: bool = False) -> tuple[RunState, list[str]]:
    """Returns the run's new state and what the user should know. Raises ``JobAtStake`` unless ``may_give_up``."""
    if not revision.options and revision.arguments is None:
        raise BadInput("Say what to change: options such as --nodes 3, or the script's arguments after '--'.")
    # A job that starts from now on waits for the second claim, and then reads the folder afresh.
    with folder.claim(), claims.claim(folder.changing):
        folder.reread()
        problems: list[str] = []
        state = refresh_status(folder, problems)
        _check_waiting(state, revision, problems)
        notes = _Change(state, revision).carry_out(may_give_up)
    if folder.record.share_night:  # Other runs may have been waiting for its job.
        backlog.deploy(folder.state_directory, notes)
    else:
        notes += backlog.deploy_followers(folder)
    return RunState(folder, folder.history()), notes


def _check_waiting(state: RunState, revision: Revision, problems: list[str]) -> None:
    folder, attempt = state.folder, state.history.current
    again = command_for(folder, "again", folder.id)
    if state.status not in LIVE or attempt.cancelled:
        status = state.status if state.status not in LIVE else "being cancelled"
        raise Refused(
            f"Run {folder.id} is {status}, and only a run that waits can change. To book it anew: {again}"
        )
    Onlooker(backend_of(folder)).refuse_foreign(folder, state.history)
    has_begun = (state.job and state.job.phase != "waiting") or os.path.lexists(
        folder.taken_mark(attempt.number)
    )
    if state.status is Status.RUNNING or has_begun:
        raise Refused(
            f"Run {folder.id} has started, and is not changed. Cancel it, then book it anew: {again}"
        )
    if attempt.unanswered or (attempt.booked and not state.job):
        cause = " ".join(problems) or "Try again shortly."
        raise BackendDown(
            f"It is not known whether its job still waits, so run {folder.id} is not changed. {cause}"
        )
    if revision.arguments is not None and state.history.last_start(attempt.number):
        raise Refused(
            f"Run {folder.id} has already run with its arguments, and what it saved rests on them. "
            f"To book a new run with others: {again} -- ARGS"
        )


class _Change:
    """The caller holds the run's claims."""

    def __init__(self, state: RunState, revision: Revision) -> None:
        self._folder, self._attempt = (folder := state.folder), state.history.current
        self._revision, self._version = revision, state.history.code_version(self._attempt.number)
        self._new = Revised(folder, self._version, revision)
        self._backend = self._new.finder.backend
        # Apart, since the order may be taken back while a submission stays in doubt.
        self._order, self._journal = folder.journal("day"), folder.journal("day")
        if "reservation" in revision.options:
            self._new.finder.when(int(time.time()))
        if self._new.request.job and self._needs_new_job():
            raise BadInput(
                f"Run {folder.id} is to run in job {folder.request.job}. To book one, give a reservation."
            )

    def carry_out(self, may_give_up: bool) -> list[str]:
        old, notes = self._attempt.booked, self._new.notes
        if not self._needs_new_job():
            with self._trying():
                return [*notes, f"It keeps job {old.job_id}."] if old else notes
        if not old:
            with self._trying():
                return notes + self._book_waiting()
        try:
            with self._trying():
                return notes + self._book_beside(old)
        except JobAtStake:
            if not may_give_up:
                raise
        return notes + self._book_instead(old)

    def _needs_new_job(self) -> bool:
        request, job = self._new.request, self._attempt.booked
        if "reservation" in self._revision.options or not _FOR_THE_NIGHT.issuperset(self._new.differences):
            return True
        old = self._folder.request
        gains_hook = triggers.needs_hook(request, self._backend, self._attempt.number) > triggers.needs_hook(
            old, self._backend, self._attempt.number
        )
        other_mail = triggers.batch_mail(request, self._backend) != triggers.batch_mail(old, self._backend)
        return bool(job) and (gains_hook or other_mail)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """The folder has the change, and loses it if the block fails before a new job is recorded."""
        folder, options = self._folder, self._revision.options
        manifest = folder.code(self._version) / MANIFEST
        paths = (
            folder.record_file,
            folder.request_file,
            folder.launcher,
            folder.prologue,
            folder.environment,
        )
        before = {path: (path.read_bytes(), path.stat()) for path in (*paths, manifest) if path.exists()}
        try:
            self._new.store(folder, folder, self._version)
            self._order.record(
                Changed(
                    attempt=self._attempt.number,
                    options=tuple(options),
                    reservation=options.get("reservation"),
                )
            )
            folder.reread()
            yield
        except BaseException:
            if folder.history().current.booked in (None, self._attempt.booked):
                self._order.retract()
                for path, (content, stat) in before.items():
                    with files.publishing(path) as file:
                        file.write(content)
                    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
                folder.reread()
            raise

    def _book_waiting(self) -> list[str]:
        """For an attempt that has no job."""
        journal, now = self._folder.journal("day"), time.time()
        # In place of what was known of its former window.
        journal.record(Queued(attempt=self._attempt.number, reason="It has been changed.", retry_at=now))
        booker = Booker(self._folder, journal, self._new.finder)
        try:
            booker.book_now()
        except (Refused, BadInput):
            journal.retract()
            raise
        return booker.notes

    def _book_beside(self, old: Booked) -> list[str]:
        """Book the new job, then withdraw the old one."""
        booker, history = Booker(self._folder, self._journal, self._new.finder), self._folder.history()
        window = None
        try:
            self._backend.leaving = old.job_id
            window = booker.best_window(history)
            preflight.check_margin(self._new.request, window.walltime)
            booker.submit(history, window)
        except Refused as error:
            self._journal.retract()
            if window and (
                isinstance(error, OverLimit) or (isinstance(error, Busy) and _overlap(old, window))
            ):
                raise JobAtStake(self._stakes(old, window, error)) from None
            raise type(error)(
                f"{error} Run {self._folder.id} is unchanged, and keeps job {old.job_id}."
            ) from None
        except BackendDown as error:
            self._adopt(old, error)
            booker.attach_missing_hook()
        finally:
            self._backend.leaving = None
        self._journal.record(Withdrawn(attempt=old.attempt, job_id=old.job_id))
        try:
            strays.remove_withdrawn(self._folder, self._backend)
        except BackendDown as error:
            return [
                *booker.notes,
                f"Job {old.job_id} may still be listed, and ends as soon as it starts. {error}",
            ]
        return [*booker.notes, f"It gave job {old.job_id} back."]

    def _adopt(self, old: Booked, error: BackendDown) -> None:
        """Find the job of a submission that got no answer. If none shows, the old job stays the run's."""
        history = self._folder.history()
        attempt, unchanged = (
            history.current,
            f"Run {self._folder.id} is unchanged, and keeps job {old.job_id}.",
        )
        if (
            isinstance(error, NotSent)
            or not attempt.submitting
            or attempt.submitting == self._attempt.submitting
        ):
            self._journal.retract()
            raise BackendDown(f"{error} {unchanged}") from None
        known = {old.job_id, *history.withdrawn(attempt.number)}
        # The twin of an earlier submission would have other terms.
        for pause in _LOOKS_FOR_A_JOB if self._attempt.submissions <= 1 else ():
            time.sleep(pause)
            with suppress(BackendDown):  # It is asked again.
                for job in self._backend.own_jobs():
                    if is_job_of(attempt, job) and job.id not in known:
                        return self._journal.record(attempt.submitting.accepted(job.id))
        raise BackendDown(
            f"{error} {unchanged} If a second job named {old.job_name} appears, delete it. Only one of them can run."
        ) from None

    def _stakes(self, old: Booked, window: Window, error: Refused) -> str:
        finder = self._new.finder
        wanted = f"{text.count(window.nodes, 'node')} from {text.moment(window.start, finder.zone)}"
        if finder.availability.blind or window.booking != "reserve":
            outlook = f"Whether it will then get {wanted} is not known."
        else:
            outlook = (
                f"Without that job, the planning has room for {wanted}, but someone may take it in between."
            )
        return f"{error}\nRun {self._folder.id} must give up job {old.job_id} before it can ask for another. {outlook}"

    def _book_instead(self, old: Booked) -> list[str]:
        """Withdraw the old job, then book the new one; failing that, one like the old."""
        folder = self._folder
        with _backlog_held(folder):
            giving_back.give_back(self._journal, old, "It is being changed.", is_booked_at_once=True)
            try:
                strays.remove_withdrawn(folder, self._backend)
                with self._trying():
                    return [*self._book_waiting(), f"It gave job {old.job_id} back."]
            except OARNightError as error:
                finder = WindowFinder(folder.request, folder.record.backend, self._backend)
                Booker(folder, folder.journal("day"), finder).book_unattended()
                attempt = folder.history().current
                place = f"It waits in the backlog. {attempt.reason}"
                if attempt.booked:
                    place = f"It now has job {attempt.job_id}, from {text.moment(attempt.booked.start, finder.zone)}."
                kind = BackendDown if isinstance(error, BackendDown) else Refused
                raise kind(f"{error} Run {folder.id} keeps its former options. {place}") from None


def _overlap(old: Booked, window: Window) -> bool:
    """With the idle time that a batch system keeps between two jobs."""
    return old.start - 120 < window.end and window.start < old.end + 120


@contextmanager
def _backlog_held(folder: RunFolder) -> Iterator[None]:
    """The end of a job wakes a booker, which would give its place to a run that waits."""
    with ExitStack() as held:
        for other in own_runs(folder.state_directory):
            with suppress(DamagedRun, claims.Claimed):  # It cannot be booked, or already is being.
                if other.id != folder.id and other.history().status is Status.QUEUED:
                    held.enter_context(other.claim(patience=0))
        yield
