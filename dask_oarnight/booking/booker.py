"""Turns a waiting attempt into a job. The caller holds the run's claim."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.base import Busy, OverLimit, Submission, Window
from dask_oarnight.booking import routes, sharing
from dask_oarnight.booking.scout import Scout
from dask_oarnight.errors import BackendDown, NoRoom, Refused
from dask_oarnight.planning.calendar import MORNING_MARGIN
from dask_oarnight.planning.durations import HOUR
from dask_oarnight.planning.reservation import When, parse_reservation
from dask_oarnight.runs import launcher
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History, Status
from dask_oarnight.runs.journal import Journal

_MOST_TRIES = 8


def job_name(label: str, run_id: str, attempt: int) -> str:
    """Unique, so that a job can be found without its id; plain, because OAR hands it to a shell."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-")[:60] or "oarnight"
    return f"{slug}.{run_id}.{attempt}"


def submission(
    scout: Scout, run: Path, label: str, attempt: int, window: Window, dry: bool = False
) -> Submission:
    request, run_launcher = scout.request, run / "launch"
    hooked = routes.needs_hook(request, scout.backend, attempt)
    return Submission(
        job_name(request.job_name or label, run.name, attempt),
        launcher.command(run_launcher, "supervise", attempt),
        request,
        window,
        run / "attempts" / str(attempt) / "logs" / "batch.log",
        routes.hook_command(scout.backend, run_launcher, create=not dry) if hooked else None,
        routes.batch_mail(request, scout.backend),
    )


class Booker:
    def __init__(self, folder: RunFolder, journal: Journal, scout: Scout | None = None) -> None:
        self._folder, self._journal = folder, journal
        self.scout = scout or Scout(folder.request, folder.record["backend"])

    def book_now(self) -> None:
        """For a user who is there to read a refusal."""
        history = self._folder.history()
        when = self._asked(history)
        if not self._wait_for_shared_job(history, when):
            self._place(history, when)

    def book_unattended(self) -> None:
        """For the backlog: a refusal goes into the run's account."""
        history = self._folder.history()
        when, number = self._asked(history), history.current.number
        if self._wait_for_shared_job(history, when):
            return
        if history.current.events.get("queued", {}).get("behind") and when.end:
            when = replace(when, or_later=True)
        try:
            self._place_late(history, when)
        except (NoRoom, BackendDown) as error:
            if not self._folder.history().current.unanswered:
                self._queue(history, str(error), self._expiry(when))
        except Refused as error:
            self._journal.record(
                "vanished", number, status=Status.FAILED, reason=f"It could not be booked. {error}"
            )

    def _place_late(self, history: History, when: When) -> None:
        """A moment that has passed, or has been taken while the run waited, becomes the earliest after it."""
        if when.kind != "moment":
            return self._place(history, when)
        if when.start > time.time():
            with suppress(NoRoom):
                return self._place(history, when)
        return self._place(history, When("earliest", when.start), self._expiry(when))

    def _wait_for_shared_job(self, history: History, when: When) -> bool:
        if host := sharing.host_for(self._folder, when):
            reason = f"It waits to take over job {host['job_id']}; if no time is left there, it books the next window."
            self._queue(history, reason, None, behind=host["job_id"])
        return bool(host)

    def _asked(self, history: History) -> When:
        """The window that the current attempt is meant for."""
        calendar, now = self.scout.policy.calendar, int(time.time())
        resumed = history.current.events.get("resumed", {})
        if resumed.get("reservation"):
            return parse_reservation(resumed["reservation"], int(resumed["time"]), calendar)
        first = parse_reservation(self._folder.request.reservation, self._folder.record["asked"], calendar)
        previous = history.previous
        if previous is None:
            return first
        # A job that was lost before its time is not made up for earlier.
        since = max(now, int(previous.start or 0))
        if first.kind not in ("night", "weekend"):
            return When("earliest", since)
        alike = "tonight" if first.kind == "night" else "weekend"
        when = self.scout.when(since, alike)
        # A fault should not waste the rest of its night, but a run that had its time waits for the next.
        if previous.status is Status.TIMED_OUT and not resumed and when.start <= (previous.start or 0):
            when = self.scout.when(when.end or since, alike)
        return replace(when, or_later=True)

    def _expiry(self, when: When) -> int | None:
        """When the window that the user named is over."""
        if when.or_later or when.relative or when.kind == "earliest":
            return None
        return when.end - MORNING_MARGIN if when.end else when.start + (self._folder.request.walltime or HOUR)

    def _queue(self, history: History, reason: str, expires: int | None, **details: Any) -> None:
        current = history.current
        if current.reason != reason or self._folder.history().current.unanswered:
            details.setdefault("not_before", self._asked(history).start)
            behind = current.events.get("queued", {}).get("behind")
            self._journal.record(
                "queued", current.number, reason=reason, expires=expires, **{"behind": behind} | details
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
                return self._submit(history, window)
            except OverLimit as error:
                opens = window.start - horizon if (horizon := self.scout.policy.horizon) else 0
                return self._queue(history, str(error), expires, start=window.start, opens=opens)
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
                raise NoRoom(f"{refused} {'' if self.scout.planning.blind else error}".strip()) from None
        raise NoRoom(
            f"{refused} That was the last of {_MOST_TRIES} windows tried. Ask for fewer nodes or later."
        )

    def _find(self, history: History, when: When, not_before: int, most: int | None) -> Window:
        request = self._folder.request
        if request.share_night and request.walltime and when.end:
            # The whole night is booked, for the runs that follow. This one is still held to its walltime.
            whole = Scout(
                replace(self.scout.request, walltime=None), self.scout.backend.name, self.scout.backend
            )
            with suppress(Refused):
                if (
                    window := whole.find(when, not_before=not_before, most=most)
                ).walltime >= request.walltime:
                    return window
        try:
            return self.scout.find(when, not_before=not_before, most=most)
        except Refused:
            if history.previous is None or not self.scout.bad_nodes():
                raise
        # To go on with a doubtful node, which is checked again, beats not going on.
        return self.scout.find(when, not_before=not_before, most=most, avoid_bad_nodes=False)

    def _check_limits(self, window: Window) -> None:
        policy, lead = self.scout.policy, window.start - time.time()
        if window.booking != "reserve" or lead <= policy.imminent:
            return
        if policy.horizon and lead > policy.horizon:
            raise OverLimit(f"The site takes reservations only {text.duration(policy.horizon)} ahead.")
        if policy.max_reservations is not None:
            soon = time.time() + policy.imminent
            jobs = self.scout.backend.own_jobs()
            held = sum(
                job.is_reservation and job.phase == "waiting" and (job.start or 0) > soon for job in jobs
            )
            if held >= policy.max_reservations:
                raise OverLimit(
                    f"You hold {text.count(held, 'waiting reservation')}, the most that the site allows."
                )

    def _submit(self, history: History, window: Window) -> None:
        folder, number = self._folder, history.current.number
        self._check_limits(window)
        folder.logs(number).mkdir(mode=0o700, parents=True, exist_ok=True)
        job = submission(self.scout, folder.path, folder.record["name"], number, window)
        details = {
            "job_name": job.name,
            "start": window.start,
            "end": window.end,
            "nodes": window.nodes,
            "booking": window.booking,
            "latest_end": window.deadline,
            "site_night": window.site_night,
            "excluded": window.excluded,
            "hook": bool(job.hook),
            "batch_mail": bool(job.mail),
        }
        # Written first: whatever kills this process, the job can be found by its name.
        self._journal.record("submitting", number, **details)
        try:
            job_id = self.scout.backend.submit(job)
        except Refused as error:
            if "queued" in history.current.events or history.previous:
                queued = history.current.events.get("queued", {})
                kept = {key: queued.get(key) for key in ("expires", "behind", "not_before")}
                self._journal.record("queued", number, reason=str(error), **kept)
            raise
        self._journal.record("booked", number, job_id=job_id, **details)
        try:
            if job.hook:
                self.scout.backend.attach_hook(job, job_id)
        except (Refused, BackendDown) as error:
            words = f"If job {job_id} is killed, nothing follows it until 'oarnight deploy'. {error}"
            self._journal.record("note", number, text=words)


def _next_guess(refused: Window, when: When) -> int:
    """With no hint from the batch system, try further and further from the first start asked for."""
    return refused.start + max(min(refused.walltime, HOUR), refused.start - max(when.start, int(time.time())))
