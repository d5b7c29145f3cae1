"""Brings runs up to date with the batch system, for jobs that could not speak for themselves.

Nothing final follows from a failed command, an answer that cannot be read, or another cluster's answer.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends import base
from dask_oarnight.backends.base import Job
from dask_oarnight.errors import DamagedRun, OARNightError
from dask_oarnight.runs import files
from dask_oarnight.runs.claims import Claimed
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import LIVE, Attempt, History, Status
from dask_oarnight.tracking.observer import Observer, is_job_of
from dask_oarnight.tracking.observer import backend_of as backend_of
from dask_oarnight.tracking.state import RunState as RunState


def refresh_status(folder: RunFolder, problems: list[str] | None = None) -> RunState:
    state = RunState(folder, folder.history())
    reconcile([state], problems if problems is not None else [])
    return state


def read_status(folder: RunFolder) -> RunState:
    """As ``look``, but nothing is written. A run at another site is shown as it was last seen."""
    state = RunState(folder, folder.history(), may_write=False)
    if not folder.is_mirror:
        reconcile([state], [])
    return state


def refresh_statuses(folders: Iterable[RunFolder], problems: list[str]) -> list[RunState]:
    """The state of each readable run. Whatever could not be read or asked is added to ``problems``."""
    states = []
    for folder in folders:
        try:
            states.append(RunState(folder, folder.history()))
        except DamagedRun as error:
            problems.append(str(error))
    reconcile(states, problems)
    return states


def reconcile(states: Iterable[RunState], problems: list[str]) -> None:
    """One query per site, and none if no run is live."""
    by_site: defaultdict[tuple[str, str, bool], list[RunState]] = defaultdict(list)
    for state in states:
        if state.status in LIVE:
            record = state.folder.record
            by_site[record["site"], record["backend"], state.folder.is_mirror].append(state)
    for live in by_site.values():
        try:
            if live[0].folder.is_mirror:
                _refresh_mirrors(live)
            else:
                _reconcile(Observer(backend_of(live[0].folder)), live, problems)
        except OARNightError as error:
            problems.append(f"The batch system did not answer, so this is what the run folders know. {error}")
        except OSError as error:
            problems.append(f"A run's folder could not be brought up to date: {error}")


def _refresh_mirrors(states: list[RunState]) -> None:
    from dask_oarnight.sites import mirror

    for state, job in zip(states, mirror.refresh([state.folder for state in states]), strict=True):
        state.history, state.job = state.folder.history(), job


def _reconcile(observer: Observer, states: list[RunState], problems: list[str]) -> None:
    if unanswered := [state for state in states if state.history.current.unanswered]:
        own_jobs = observer.backend.own_jobs()
        for state in unanswered:
            adopt(state, own_jobs)
    with_jobs = [state for state in states if state.history.current.job_id]
    for state, job in zip(with_jobs, observer.jobs([state.history for state in with_jobs]), strict=True):
        if job.phase == "ended":
            _close(state, job)
        elif job.phase != "unknown":
            state.job = job
        elif observer.is_foreign(state.history):
            state.other_cluster = state.history.cluster
        else:
            words = f"{observer.backend.title} did not answer about job {job.id}, so this is what its folder knows."
            problems.append(f"{words} {job.reason}".strip())
    for state in states:
        if _why_it_expired(state) and not observer.is_foreign(state.history):
            _expire(state)


def adopt(state: RunState, own_jobs: Iterable[Job]) -> None:
    """Find, by its name, the job of a submission that got no answer."""
    attempt = state.history.current
    job = next((job for job in own_jobs if is_job_of(attempt, job)), None)
    if job and attempt.unanswered:
        details = {
            key: item for key, item in attempt.unanswered.items() if key not in ("time", "event", "attempt")
        }
        state.conclude("booked", attempt.number, job_id=job.id, **details)


def next_try(attempt: Attempt) -> float:
    """When the attempt may be submitted again. A command that got no answer may yet create its job."""
    sent, queued = attempt.unanswered, attempt.events.get("queued", {})
    if not sent:
        return 0
    if queued.get("in_doubt") and queued["time"] >= sent["time"]:
        return float(queued["retry_at"])
    return float(sent["time"] + base.COMMAND_TIMEOUT)


def is_in_backlog(history: History) -> bool:
    """Whether a booker should take the run. A first submission that never got as far as the queue is not."""
    attempt = history.current
    return (
        history.status is Status.QUEUED
        and ("queued" in attempt.events or history.previous is not None)
        and time.time() >= next_try(attempt)
    )


def _why_it_expired(state: RunState) -> str | None:
    history, now = state.history, time.time()
    queued = history.current.events.get("queued", {})
    if history.status is not Status.QUEUED:
        return None
    if now >= (queued.get("expires") or now + 1):
        passed = text.moment(queued["expires"], state.folder.zone)
        return f"Its window passed, at {passed}, before it was booked. {queued['reason']}"
    given_up = max(next_try(history.current), state.folder.record["created"] + base.COMMAND_TIMEOUT)
    if not queued and not history.previous and now > given_up:
        return "The submitting process died before it had booked a job. Submit again, or resume."
    return None


def _expire(state: RunState) -> None:
    """Unless a booker is at work on it."""
    if not state.may_write:
        if not state.folder.is_claimed():
            _fail_expired(state)
        return
    with suppress(Claimed), state.folder.claim(patience=0):
        _fail_expired(state)


def _fail_expired(state: RunState) -> None:
    state.reread()
    if reason := _why_it_expired(state):
        state.conclude("vanished", state.history.current.number, status=Status.FAILED, reason=reason)


def _close(state: RunState, job: Job) -> None:
    from dask_oarnight.runs import progress_check
    from dask_oarnight.runs.snapshot import Snapshot

    # The supervisor may have had its say while we were asking.
    state.reread()
    folder, attempt = state.folder, state.history.current
    if attempt.job_id != job.id or attempt.outcome:
        return
    details: dict[str, Any] = {"status": job.status, "reason": job.reason, "end": job.end}
    if "cancelled" in attempt.events:
        details |= {"status": Status.CANCELLED, "reason": "Cancelled by the user."}
    elif job.status is Status.FAILED:
        details |= _launch_failure(folder, attempt, job)
    if started := attempt.events.get("started"):
        timed_out = job.status is Status.TIMED_OUT
        details["stalled"] = timed_out and progress_check.is_stalled(
            folder, attempt.number, started["checkpoint"]
        )
        if folder.request.stage_out:
            lost = f"stage_out: files of attempt {attempt.number} may be missing, since its job was killed."
            state.conclude("note", attempt.number, text=lost)
        with suppress(DamagedRun):
            snapshot = Snapshot(folder.code(state.history.code_version(attempt.number)))
            for note in progress_check.closing_notes(folder, attempt.number, snapshot):
                state.conclude("note", attempt.number, text=note)
    state.conclude("vanished", attempt.number, **details)


def _launch_failure(folder: RunFolder, attempt: Attempt, job: Job) -> dict[str, str]:
    logs = folder.logs(attempt.number)
    files.see_new_files(logs)
    if output := files.tail(logs / "supervisor.log", 15) or files.tail(logs / "batch.log", 15):
        return {"reason": f"{job.reason} Its last words: {output.splitlines()[-1]}", "traceback": output}
    if not (logs / "supervisor.log").exists():
        return {
            "reason": f"{job.reason} The node never ran {folder.launcher}: is that folder shared with it?"
        }
    return {}
