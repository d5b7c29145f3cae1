"""What is known of a run at one moment."""

import time
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.base import Job
from dask_oarnight.options import config
from dask_oarnight.runs.events import Event, Note, Vanished
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking import missed_nights


def command_for(folder: RunFolder, *words: str) -> str:
    """A command to paste, with the state directory if a plain ``oarnight`` would not find it."""
    if folder.state_directory != config.state_directory():
        words += ("--state-directory", str(folder.state_directory))
    return text.shell_line(["oarnight", *words])


@dataclass
class RunState:
    """A run's history, with what the batch system has just added to it."""

    folder: RunFolder
    history: History
    # The batch system's view of the current job, while it lasts.
    job: Job | None = None
    # The cluster that booked the run, if it is known not to be this one.
    other_cluster: str | None = None
    may_write: bool = True
    # Conclusions that are not in the folder: it is only being read, or cannot be written.
    unrecorded: list[Event] = field(default_factory=list)

    @property
    def start(self) -> float | None:
        """When the latest job started, or is expected to."""
        if self.job and self.job.phase == "waiting" and self.job.start:
            return self.job.start
        attempt = self.history.current
        return attempt.start or (attempt.queued.start if attempt.queued else None)

    @property
    def status(self) -> Status:
        return self.history.status

    @property
    def reason(self) -> str | None:
        """Why the run is in its state. For a job that waits, the batch system tells."""
        is_waiting = self.status is Status.BOOKED and self.job and self.job.phase == "waiting"
        return self.history.reason or (self.job.reason if self.job and is_waiting else None) or None

    @cached_property
    def changes(self) -> list[str]:
        """What is no longer as it was booked, while the run waits."""
        if self.status not in (Status.QUEUED, Status.BOOKED):
            return []
        from dask_oarnight.freezing import changes

        return changes.while_waiting(
            self.folder, self.history, command_for(self.folder, "update", self.folder.id)
        )

    @property
    def warnings(self) -> list[str]:
        return [*self.history.notes, *(self.changes if self.status in LIVE else ()), *self._late_start()]

    def _late_start(self) -> list[str]:
        last_start = missed_nights.last_start(self.history.current)
        if not last_start or not self.job or self.job.phase != "waiting":
            return []
        expected = max(self.job.start or 0, time.time())
        if expected <= last_start:
            return []
        is_made_up = missed_nights.can_be_made_up(self.folder, self.history)
        outcome = (
            "the next window is booked, which uses up no attempt" if is_made_up else "the attempt is lost"
        )
        return [
            f"Its job is not expected to start before {text.moment(expected, self.folder.zone)}, which misses its "
            f"window. If that holds, {outcome}. Fewer nodes or a shorter walltime may start sooner."
        ]

    def reread(self) -> None:
        self.history = self.folder.history(self.unrecorded)

    def conclude(self, event: Event) -> None:
        try:
            if self.may_write:
                self.folder.journal("day").record(event)
            else:
                self.unrecorded.append(event)
        except OSError as error:
            cause = f"The run's folder cannot be written: {error.strerror}."
            if isinstance(event, Vanished):
                event.reason = f"{event.reason} {cause}"
            self.unrecorded += [event, Note(attempt=event.attempt, text=cause)]
        self.reread()

    def to_json(self) -> dict[str, Any]:
        folder, history, zone = self.folder, self.history, self.folder.zone
        hold = history.current.hold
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
                    "commit": folder.commit(history.code_run_by(attempt.number)),
                    "hardware": folder.hardware_of(attempt.number),
                    "tasks": asdict(folder.task_counts(attempt.number)),
                    "retried": folder.progress(attempt.number).retried,
                    **(attempt.started.details if attempt.started else {}),
                }
            )
        return {
            **{key: getattr(folder.record, key) for key in ("id", "name", "experiment", "site", "backend")},
            "status": history.status,
            "reason": self.reason,
            "exit_code": history.exit_code,
            "directory": str(folder),
            "working_directory": folder.working_directory,
            "commit": folder.commit(history.code_run_by(history.decisive.number)),
            "arguments": folder.arguments,
            "after": list(folder.record.after),
            "held_until": text.iso(hold.until if hold else None, zone),
            "attempts": attempts,
            "warnings": self.warnings,
        }
