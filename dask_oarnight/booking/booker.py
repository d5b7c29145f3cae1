"""Turns a waiting attempt into a job. The caller holds the run's claim."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends import base
from dask_oarnight.backends.base import (
    Busy,
    CommandTimeout,
    Fallback,
    Job,
    NotSent,
    OverLimit,
    Submission,
    TooManyReservations,
    Window,
)
from dask_oarnight.booking import borrowing, giving_back, sharing, strays, triggers
from dask_oarnight.booking.window_finder import WindowFinder
from dask_oarnight.errors import BackendDown, NoRoom, Refused
from dask_oarnight.planning.calendar import MORNING_MARGIN
from dask_oarnight.planning.durations import HOUR
from dask_oarnight.planning.reservation import When, parse_reservation
from dask_oarnight.runs import launcher
from dask_oarnight.runs.events import (
    Changed,
    ClusterChosen,
    Note,
    Queued,
    Resumed,
    Submitting,
    Vanished,
    Withdrawn,
)
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal, set_room_aside
from dask_oarnight.runs.next_step import next_try
from dask_oarnight.runs.paths import RunPaths
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking import predecessors
from dask_oarnight.tracking.onlooker import Onlooker
from dask_oarnight.tracking.refresh import adopt
from dask_oarnight.tracking.state import RunState

_MOST_TRIES = 8
# After a passing failure by day: how many times to try while the user waits, and for how long.
_TRIES_BY_DAY, _PATIENCE_BY_DAY = 3, 120
# A submission that has exited with no verdict may still be on its way to the server for this long.
_IN_FLIGHT = 3
# A site may refuse for a while what it took before: a queue is closed, an account is being renewed.
_LASTING_REFUSAL = HOUR
# After giving this many jobs back, a run books no more until its predecessors have completed.
_MOST_MOVES = 8


def job_name(label: str, run_id: str, attempt: int) -> str:
    """Unique, so that a job can be found without its id; plain, because OAR hands it to a shell."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-")[:60] or "oarnight"
    return f"{slug}.{run_id}.{attempt}"


def job_for(
    finder: WindowFinder, run: RunPaths, label: str, attempt: int, window: Window, dry: bool = False
) -> Submission:
    request = finder.request
    hooked = triggers.needs_hook(request, finder.backend, attempt)
    return Submission(
        job_name(request.job_name or label, run.path.name, attempt),
        launcher.command(run.launcher, "supervise", attempt),
        request,
        window,
        run.log(attempt, "batch"),
        triggers.hook_command(finder.backend, run.launcher, create=not dry) if hooked else None,
        triggers.batch_mail(request, finder.backend),
    )


class Booker:
    """Finds the current attempt a window and submits its job, or leaves it queued with the reason."""

    def __init__(self, folder: RunFolder, journal: Journal, finder: WindowFinder | None = None) -> None:
        self._folder, self._journal = folder, journal
        # For the receipt.
        self.notes: list[str] = []
        self.finder = finder or WindowFinder(folder.request, folder.record.backend)

    def book_now(self) -> None:
        """For a user who is there to read a refusal. The run belongs to this cluster from now on."""
        backend = self.finder.backend
        identity = Onlooker(backend).identity or Onlooker(backend).identity
        self._journal.record(ClusterChosen(attempt=self._folder.history().current.number, identity=identity))
        history = self._folder.history()
        when = self.asked(history)
        if self._waits_for_others(history, when):
            return
        if self._folder.request.job:
            borrowing.start(self._folder, self._journal, backend, history.current.number)
            return
        give_up = time.monotonic() + _PATIENCE_BY_DAY
        for _ in range(_TRIES_BY_DAY):
            try:
                self._place(self._folder.history(), when)
                return
            except BackendDown as error:
                if not identity and self._own_jobs(give_up) is None:
                    raise  # No passing failure: nothing works here, and the user is there to mend it.
                self._queue_after_failure(history, error, when)
            time.sleep(max(next_try(self._folder.history().current) - time.time(), 0))
            if not self._needs_another_try(give_up) or time.monotonic() > give_up:
                return

    def _own_jobs(self, give_up: float) -> list[Job] | None:
        """None if the batch system still does not answer after a few tries."""
        for pause in range(_TRIES_BY_DAY):
            time.sleep(pause)
            try:
                return self.finder.backend.own_jobs()
            except BackendDown:
                if time.monotonic() > give_up:
                    break
        return None

    def _needs_another_try(self, give_up: float) -> bool:
        """Only once the batch system has said that the last one left no job."""
        state = RunState(self._folder, self._folder.history())
        if state.history.current.unanswered:
            own_jobs = self._own_jobs(give_up)
            if own_jobs is None:
                return False
            adopt(state, own_jobs)
            self.attach_missing_hook()
        return state.status is Status.QUEUED

    def book_unattended(self) -> None:
        """For the backlog: a refusal goes into the run's account."""
        history = self._folder.history()
        when, queued = self.asked(history), history.current.queued
        if queued and queued.behind and when.end:
            when = replace(when, or_later=True)
        try:
            # A run settles down to await another only once the jobs that it gave back are gone.
            if not self._folder.request.job and not (queued and queued.awaits):
                strays.remove_withdrawn(self._folder, self.finder.backend)
            if self._waits_for_others(history, when):
                return
            if self._folder.request.job:
                borrowing.start(self._folder, self._journal, self.finder.backend, history.current.number)
            else:
                self._place_late(history, when)
        except NoRoom as error:
            self._queue(history, str(error), self._expiry(when))
        except BackendDown as error:
            self._queue_after_failure(history, error, when)
        except Refused as error:
            reason = f"It could not be booked. {error}"
            since = (queued and queued.refused_since) or time.time()
            if time.time() - since < _LASTING_REFUSAL and not self._folder.request.job:
                self._queue(history, reason, self._expiry(when), refused_since=since, retry_at=time.time())
            else:
                self._journal.record(
                    Vanished(attempt=history.current.number, status=Status.FAILED, reason=reason)
                )

    def _queue_after_failure(self, history: History, error: BackendDown, when: When) -> None:
        in_doubt = bool(self._folder.history().current.unanswered) and not isinstance(error, NotSent)
        wait = base.COMMAND_TIMEOUT if isinstance(error, CommandTimeout) else _IN_FLIGHT
        retry_at = time.time() + (wait if in_doubt else 0)
        self._queue(history, str(error), self._expiry(when), in_doubt=in_doubt, retry_at=retry_at)

    def _place_late(self, history: History, when: When) -> None:
        """A moment that has passed, or has been taken while the run waited, becomes the earliest after it."""
        if when.kind != "moment":
            return self._place(history, when)
        if when.start > time.time():
            with suppress(NoRoom):  # Then it takes the next window.
                return self._place(history, when)
        return self._place(history, When("earliest", when.start), self._expiry(when))

    def best_window(self, history: History) -> Window:
        """By the planning alone. Raises ``Refused``."""
        return self._find(history, self.asked(history), 0, None)

    def _waits_for_others(self, history: History, when: When) -> bool:
        """Queue the attempt if it is to take over another run's job, or cannot yet tell when it may start."""
        awaited = predecessors.awaited(self._folder, history, time.time())
        if host := sharing.host_for(self._folder, when, awaited):
            reason = f"It waits to take over job {host.job_id}; if no time is left there, it books the next window."
            self._queue(history, reason, None, behind=host.job_id)
            return True
        may_book_ahead = (
            not self._folder.request.job and len(history.withdrawn(history.current.number)) < _MOST_MOVES
        )
        if not awaited or (may_book_ahead and awaited[0].stage <= predecessors.Stage.BOOKED):
            return False
        self._queue(history, awaited[0].reason, None, behind=None, awaits=awaited[0].id)
        return True

    def asked(self, history: History) -> When:
        """The window that the current attempt is meant for. One that passed with no start is followed by the next."""
        own = [event for event in history.events if event.attempt == history.current.number]
        orders = [
            event
            for event in own
            if isinstance(event, Resumed) or (isinstance(event, Changed) and event.reservation)
        ]
        now, since = int(time.time()), orders[-1].time if orders else 0
        if orders and orders[-1].reservation:
            when = parse_reservation(orders[-1].reservation, int(since), self.finder.policy.calendar)
        else:
            when = self._first_choice(history)
        missed = [e.missed for e in own if isinstance(e, Withdrawn) and e.missed and e.time > since]
        if not missed:
            return when
        if when.kind not in ("night", "weekend"):
            return When("earliest", now)
        alike = "tonight" if when.kind == "night" else "weekend"
        return replace(self.finder.when(max(now, int(max(missed))), alike), or_later=True)

    def _first_choice(self, history: History) -> When:
        calendar, now = self.finder.policy.calendar, int(time.time())
        resumed = history.current.resumed
        first = parse_reservation(self._folder.request.reservation, self._folder.record.asked, calendar)
        previous = history.previous
        if previous is None:
            return first
        # A job that was lost before its time is not made up for earlier.
        since = max(now, int(previous.start or 0))
        if first.kind not in ("night", "weekend"):
            return When("earliest", since)
        alike = "tonight" if first.kind == "night" else "weekend"
        when = self.finder.when(since, alike)
        # A fault should not waste the rest of its night, but a run that had its time waits for the next.
        if previous.status is Status.TIMED_OUT and not resumed and when.start <= (previous.start or 0):
            when = self.finder.when(when.end or since, alike)
        return replace(when, or_later=True)

    def _expiry(self, when: When) -> int | None:
        """When the window that the user named is over."""
        if when.or_later or when.relative or when.kind == "earliest" or self._folder.record.after:
            return None
        return when.end - MORNING_MARGIN if when.end else when.start + (self._folder.request.walltime or HOUR)

    def _queue(self, history: History, reason: str, expires: int | None, **details: Any) -> None:
        """``details`` are other fields of ``Queued``. A reason that has not changed is not recorded again."""
        current = history.current
        if current.reason == reason and self._folder.history().current == current:
            return
        details.setdefault("behind", current.queued.behind if current.queued else None)
        start = self.asked(history).start
        self._journal.record(
            Queued(attempt=current.number, reason=reason, not_before=start, expires=expires, **details)
        )

    def _place(self, history: History, when: When, expires: int | None = None) -> None:
        """Ask for the best window, and follow the batch system's verdict if it knows better."""
        expires = expires or self._expiry(when)
        not_before, most, refused = 0, None, None
        window = self._find(history, when, not_before, most)
        for _ in range(_MOST_TRIES):
            if expires and window.start >= expires:
                raise NoRoom("The nodes are not free before the end of the window that was asked for.")
            try:
                return self._submit_before_later_ones(history, window)
            except OverLimit as error:
                opens = window.start - horizon if (horizon := self.finder.policy.horizon) else 0
                return self._queue(
                    history, str(error), expires, start=window.start, end=window.end, opens=opens
                )
            except Busy as error:
                refused, tried = error, window
            try:
                window = self._find(history, when, not_before, most)
                if window.sizes == tried.sizes and window.start <= max(tried.start, time.time()):
                    # The planning does not show what is in the way.
                    least = self._folder.request.nodes.least
                    if window.nodes > least:
                        most = max(least, window.nodes // 2)
                    else:
                        not_before = refused.could_start or _next_guess(tried, when)
                    window = self._find(history, when, not_before, most)
            except NoRoom as error:
                raise NoRoom(f"{refused} {'' if self.finder.availability.blind else error}".strip()) from None
        raise NoRoom(
            f"{refused} That was the last of {_MOST_TRIES} windows tried. Ask for fewer nodes or later."
        )

    def _find(self, history: History, when: When, not_before: int, most: int | None) -> Window:
        request = self._folder.request
        if request.share_night and request.walltime and when.end:
            # The whole night is booked, for the runs that follow. This one is still held to its walltime.
            whole = WindowFinder(
                replace(self.finder.request, walltime=None), self.finder.backend.name, self.finder.backend
            )
            with suppress(Refused):  # Then it books only its own walltime.
                window = whole.find(when, not_before=not_before, most=most)
                if window.walltime >= request.walltime:
                    return window
        try:
            return self.finder.find(when, not_before=not_before, most=most)
        except Refused:
            if history.previous is None or not self.finder.bad_nodes():
                raise
        # To go on with a doubtful node, which is checked again, beats not going on.
        return self.finder.find(when, not_before=not_before, most=most, avoid_bad_nodes=False)

    def _check_limits(self, window: Window) -> None:
        policy, lead = self.finder.policy, window.start - time.time()
        if window.booking != "reserve" or lead <= policy.imminent:
            return
        if policy.horizon and lead > policy.horizon:
            raise OverLimit(f"The site takes reservations only {text.duration(policy.horizon)} ahead.")
        if policy.max_reservations is not None:
            soon = time.time() + policy.imminent
            jobs = self.finder.backend.own_jobs()
            held = sum(
                job.is_reservation and job.phase == "waiting" and (job.start or 0) > soon for job in jobs
            )
            if held >= policy.max_reservations:
                raise TooManyReservations(
                    f"You hold {text.count(held, 'waiting reservation')}, the most that the site allows."
                )

    def _submit_before_later_ones(self, history: History, window: Window) -> None:
        """The nearest window keeps the reservation: none of the later jobs could book it in time."""
        folder = self._folder
        try:
            return self.submit(history, window)
        except TooManyReservations as error:
            refusal = error
        job = job_for(self.finder, folder, folder.record.name, history.current.number, window, dry=True)
        if not job.hook and triggers.ssh_problem(str(folder.record.frontend)):
            raise refusal  # Nothing would book the other run again.
        with giving_back.room_for(folder, window.start, self.finder.backend) as other:
            if not other:
                raise refusal
            try:
                self.submit(history, window)
            except Refused:
                Booker(other, other.journal("day")).book_unattended()
                raise
        self.notes.append(
            f"Run {other.id} gave up its later reservation for this one, which books it again as it starts."
        )
        return None

    def submit(self, history: History, window: Window) -> None:
        """That window and no other."""
        folder, number = self._folder, history.current.number
        self._check_limits(window)
        folder.logs(number).mkdir(mode=0o700, parents=True, exist_ok=True)
        job = job_for(self.finder, folder, folder.record.name, number, window)
        set_room_aside(folder.journal_reserve(number))
        try:
            return self._send(history, Fallback(job, ()))
        except (NoRoom, OverLimit):
            raise
        except Refused as error:
            refusal = error
        for fallback in self.finder.backend.fallbacks(job, refusal):
            try:
                self._check_limits(fallback.submission.window)
                return self._send(history, fallback)
            except (NoRoom, OverLimit):
                raise
            except Refused as error:
                base.logger.debug("%s", error)
        if self.finder.backend.accepts_later(job, refusal):
            raise OverLimit(f"It can only be submitted once its window has opened. {refusal}")
        raise refusal

    def _send(self, history: History, choice: Fallback) -> None:
        job, number = choice.submission, history.current.number
        window = job.window
        sent = Submitting(
            attempt=number,
            job_name=job.name,
            start=window.start,
            end=window.end,
            nodes=window.nodes,
            booking=window.booking,
            latest_end=window.deadline,
            site_night=window.site_night,
            excluded=window.excluded,
            hook=bool(job.hook),
            batch_mail=bool(job.mail),
        )
        self._journal.record(sent)
        try:
            job_id = self.finder.backend.submit(job)
        except Refused as error:
            # That submission has had its answer.
            if history.current.queued or history.previous:
                queued = history.current.queued or Queued(attempt=number, reason="")
                self._journal.record(replace(queued, time=time.time(), reason=str(error), in_doubt=False))
            raise
        self._journal.record(sent.accepted(job_id))
        self.notes += window.notes
        for note in choice.notes:
            self._journal.record(Note(attempt=number, text=note))
        self._attach_hook(job, job_id, number)

    def attach_missing_hook(self) -> None:
        """For a job that was found by its name: its submitter never got that far."""
        attempt, folder = self._folder.history().current, self._folder
        terms = attempt.terms
        if attempt.job_id and terms and terms.hook:
            window = Window(int(terms.start), int(terms.end), (terms.nodes,), terms.booking)
            job = job_for(self.finder, folder, folder.record.name, attempt.number, window)
            self._attach_hook(job, attempt.job_id, attempt.number)

    def _attach_hook(self, job: Submission, job_id: str, number: int) -> None:
        if not job.hook:
            return
        # Two hooks do no harm, so a passing failure is simply tried again.
        for pause in (0, 2, 10):
            time.sleep(pause)
            try:
                self.finder.backend.attach_hook(job, job_id)
                return
            except (Refused, BackendDown) as error:
                failure = error
            if isinstance(failure, Refused):
                break
        words = f"If job {job_id} is killed, nothing follows it until 'oarnight deploy'. {failure}"
        self._journal.record(Note(attempt=number, text=words))


def _next_guess(refused: Window, when: When) -> int:
    """With no hint from the batch system, try further and further from the first start asked for."""
    return refused.start + max(min(refused.walltime, HOUR), refused.start - max(when.start, int(time.time())))
