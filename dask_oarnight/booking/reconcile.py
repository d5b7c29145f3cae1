"""Brings runs up to date with the batch system, for jobs that could not speak for themselves."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dask_oarnight import backends, text
from dask_oarnight.backends.base import Backend, Job
from dask_oarnight.errors import DamagedRun, OARNightError
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import LIVE, Attempt, History, Status

# oarsub outlives a killed caller, and may need this long to create the job.
_SUBMISSION_GRACE = 60


@dataclass
class RunState:
    folder: RunFolder
    history: History
    # The batch system's view of the current job, while it lasts.
    job: Job | None = None

    @property
    def start(self) -> float | None:
        """When the latest job started, or is expected to."""
        if self.job and self.job.phase == "waiting" and self.job.start:
            return self.job.start
        attempt = self.history.current
        return attempt.start or attempt.events.get("queued", {}).get("start")

    @property
    def status(self) -> Status:
        return self.history.status

    def record(self, event: str, **details: Any) -> None:
        self.folder.journal("day").record(event, self.history.current.number, **details)
        self.history = self.folder.history()

    def to_json(self) -> dict[str, Any]:
        folder, history, zone = self.folder, self.history, self.folder.zone
        attempts = []
        for attempt in history.jobs:
            start, end = attempt.start, attempt.end
            if attempt.status is Status.BOOKED and start and end and self.start:
                start, end = self.start, end - start + self.start
            attempts.append(
                {
                    "job_id": attempt.job_id,
                    "status": attempt.status,
                    "start": text.iso(start, zone),
                    "end": text.iso(end, zone),
                    "nodes": attempt.hosts,
                    "tasks": folder.task_counts(attempt.number),
                    **attempt.job.get("details", {}),
                }
            )
        return {
            **{key: folder.record[key] for key in ("id", "name", "experiment", "site", "backend")},
            "status": history.status,
            "reason": history.reason,
            "exit_code": history.exit_code,
            "directory": str(folder),
            "attempts": attempts,
            "warnings": history.notes,
        }


def backend_of(folder: RunFolder) -> Backend:
    backend = backends.load(folder.record["backend"], folder.state_directory)
    backend.named_site = folder.record["site"]
    return backend


def look(folder: RunFolder, problems: list[str] | None = None) -> RunState:
    state = RunState(folder, folder.history())
    reconcile([state], problems if problems is not None else [])
    return state


def survey(folders: Iterable[RunFolder], problems: list[str]) -> list[RunState]:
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
                _reconcile(backend_of(live[0].folder), live, problems)
        except OARNightError as error:
            problems.append(f"The batch system did not answer, so this is what the run folders know. {error}")
        except OSError as error:
            problems.append(f"A run's folder could not be brought up to date: {error}")


def _refresh_mirrors(states: list[RunState]) -> None:
    from dask_oarnight.booking import mirror

    for state, job in zip(states, mirror.refresh([state.folder for state in states]), strict=True):
        state.history, state.job = state.folder.history(), job


def _reconcile(backend: Backend, states: list[RunState], problems: list[str]) -> None:
    if unanswered := [state for state in states if state.history.current.unanswered]:
        by_name = {job.name: job for job in backend.own_jobs()}
        for state in unanswered:
            _adopt(state, by_name)
    with_jobs = [(job_id, state) for state in states if (job_id := state.history.current.job_id)]
    jobs = backend.query({job_id for job_id, _ in with_jobs}) if with_jobs else {}
    for job_id, state in with_jobs:
        attempt = state.history.current
        # OAR 2 answers a failed query as if the job did not exist. To believe it would cancel the night.
        expected = time.time() < (attempt.end or 0) and "cancelled" not in attempt.events
        if job_id not in jobs and expected and backend.remembers_jobs:
            problems.append(
                f"{backend.title} did not answer about job {job_id}, so this is what its folder knows."
            )
            continue
        job = jobs.get(job_id) or Job(
            job_id, None, "ended", reason=f"{backend.title} no longer knows job {job_id}."
        )
        if job.phase == "ended":
            _close(state, job)
        else:
            state.job = job
    for state in states:
        if state.status is Status.QUEUED and not state.folder.is_claimed():
            _expire(state)


def _adopt(state: RunState, by_name: dict[str | None, Job]) -> None:
    sent = state.history.current.unanswered or {}
    if job := by_name.get(sent["job_name"]):
        details = {key: value for key, value in sent.items() if key not in ("time", "event", "attempt")}
        state.record("booked", job_id=job.id, **details)


def is_in_backlog(history: History) -> bool:
    """Whether a booker should take the run. A first submission that never got as far as the queue is not."""
    attempt = history.current
    sent = attempt.unanswered
    return (
        history.status is Status.QUEUED
        and ("queued" in attempt.events or history.previous is not None)
        and not (sent and time.time() < sent["time"] + _SUBMISSION_GRACE)
    )


def _expire(state: RunState) -> None:
    state.history = history = state.folder.history()
    attempt, now = history.current, time.time()
    queued = attempt.events.get("queued", {})
    if history.status is not Status.QUEUED:
        return
    if now >= (queued.get("expires") or now + 1):
        reason = f"Its window passed, at {text.moment(queued['expires'], state.folder.zone)}, before it was booked."
        state.record("vanished", status=Status.FAILED, reason=f"{reason} {queued['reason']}")
    elif not queued and not history.previous:
        since = attempt.unanswered["time"] if attempt.unanswered else state.folder.record["created"]
        if now > since + _SUBMISSION_GRACE:
            reason = "The submitting process died before it had booked a job. Submit again, or resume."
            state.record("vanished", status=Status.FAILED, reason=reason)


def _close(state: RunState, job: Job) -> None:
    from dask_oarnight.runs import aftermath
    from dask_oarnight.runs.snapshot import Snapshot

    # The supervisor may have had its say while we were asking.
    folder = state.folder
    state.history = folder.history()
    attempt = state.history.current
    if attempt.job_id != job.id or attempt.outcome:
        return
    details: dict[str, Any] = {"status": job.status, "reason": job.reason, "end": job.end}
    if "cancelled" in attempt.events:
        details |= {"status": Status.CANCELLED, "reason": "Cancelled by the user."}
    elif job.status is Status.FAILED:
        details |= _launch_failure(folder, attempt, job)
    if started := attempt.events.get("started"):
        details["stalled"] = aftermath.is_stalled(folder, attempt.number, started["checkpoint"])
        with suppress(DamagedRun):
            snapshot = Snapshot(folder.code(state.history.code_version(attempt.number)))
            for note in aftermath.closing_notes(folder, attempt.number, snapshot):
                state.record("note", text=note)
    state.record("vanished", **details)


def _launch_failure(folder: RunFolder, attempt: Attempt, job: Job) -> dict[str, str]:
    logs = folder.logs(attempt.number)
    if output := files.tail(logs / "supervisor.log", 15) or files.tail(logs / "batch.log", 15):
        return {"reason": f"{job.reason} Its last words: {output.splitlines()[-1]}", "traceback": output}
    if not (logs / "supervisor.log").exists():
        return {
            "reason": f"{job.reason} The node never ran {folder.launcher}: is that folder shared with it?"
        }
    return {}
