"""What a run's events add up to. The status is derived here and stored nowhere."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum

from dask_oarnight.runs.journal import Event


class Status(str, Enum):
    QUEUED = "QUEUED"
    BOOKED = "BOOKED"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    INTERRUPTED = "INTERRUPTED"
    TIMED_OUT = "TIMED_OUT"
    CANCELLED = "CANCELLED"

    def __str__(self) -> str:
        return self.value


LIVE = frozenset({Status.QUEUED, Status.BOOKED, Status.RUNNING})
CUT_SHORT = frozenset({Status.INTERRUPTED, Status.TIMED_OUT})


@dataclass
class Attempt:
    """One job of a run. Hosts' clocks differ, so the kinds of event present decide, never their order."""

    number: int
    # The latest event of each kind.
    events: dict[str, Event] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    node_troubles: list[Event] = field(default_factory=list)
    # What observers concluded, and its supervisor has not overruled.
    conclusions: list[Event] = field(default_factory=list)
    submissions: int = 0

    def add(self, event: Event) -> None:
        kind = event["event"]
        if kind == "note":
            self.notes.append(event["text"])
        elif kind == "node":
            self.node_troubles.append(event)
        else:
            self.events[kind] = event
        if kind == "vanished":
            self.conclusions.append(event)
        self.submissions += kind == "submitting"

    def overrule(self, times: Collection[float]) -> None:
        """Drop the conclusions drawn at those times: the job was alive after all."""
        self.conclusions = [event for event in self.conclusions if event["time"] not in times]
        self.events.pop("vanished", None)
        if self.conclusions:
            self.events["vanished"] = self.conclusions[-1]

    def withdraw(self, job_id: str) -> None:
        """Forget the booking of a job that was taken back before it ran."""
        booked = self.events.get("booked")
        if not booked or booked["job_id"] != job_id or "started" in self.events:
            return
        for kind in ("queued", "submitting", "booked"):
            if kind in self.events and self.events[kind]["time"] <= booked["time"]:
                del self.events[kind]
        self.overrule([event["time"] for event in self.conclusions])

    @property
    def outcome(self) -> Event | None:
        """The supervisor's own word wins over what was concluded from outside."""
        verdict, conclusion = self.events.get("verdict"), self.events.get("vanished")
        if not conclusion:
            return verdict if "ended" in self.events else None
        # Only afterwards may the batch system tell that the signal came from its user.
        if verdict and (verdict["status"], conclusion["status"]) != (Status.INTERRUPTED, Status.CANCELLED):
            return verdict
        return conclusion

    @property
    def status(self) -> Status:
        if outcome := self.outcome:
            status = Status(outcome["status"])
            return Status.CANCELLED if status in CUT_SHORT and "cancelled" in self.events else status
        if "started" in self.events:
            return Status.RUNNING
        return Status.BOOKED if "booked" in self.events else Status.QUEUED

    @property
    def reason(self) -> str | None:
        waiting = self.events.get("queued") if self.status is Status.QUEUED else None
        return (self.outcome or waiting or {}).get("reason")

    @property
    def job(self) -> Event:
        """The job's id, start, end and size: as they turned out, or else as booked."""
        return self.events.get("booked", {}) | self.events.get("started", {})

    @property
    def job_id(self) -> str | None:
        return self.job.get("job_id")

    @property
    def job_name(self) -> str | None:
        return (self.events.get("booked") or self.events.get("submitting") or {}).get("job_name")

    @property
    def latest_end(self) -> float | None:
        """When the job can no longer be at work, if there is such a moment."""
        job = self.events.get("submitting", {}) | self.job
        if "started" in self.events or job.get("booking") == "reserve":
            return float(job["end"])
        # The site moves such a job to a later night.
        return None if job.get("site_night") else job.get("latest_end")

    @property
    def hosts(self) -> list[str]:
        return list(self.job.get("hosts", ()))

    @property
    def start(self) -> float | None:
        return self.job.get("start")

    @property
    def end(self) -> float | None:
        if "started" in self.events and (outcome := self.outcome):
            return float(outcome.get("end") or outcome["time"])
        return self.job.get("end")

    @property
    def unanswered(self) -> Event | None:
        """A submission whose answer was never recorded: its job may exist."""
        sent, queued = self.events.get("submitting"), self.events.get("queued")
        if not sent or self.status is not Status.QUEUED:
            return None
        is_answered = queued and queued["time"] >= sent["time"] and not queued.get("in_doubt")
        return None if is_answered else sent


def _attempts(events: list[Event]) -> list[Attempt]:
    by_number = {1: Attempt(1)}
    corrections = []
    for event in events:
        number = event["attempt"]
        attempt = by_number.get(number) or by_number.setdefault(number, Attempt(number))
        attempt.add(event)
        if event["event"] in ("overruled", "withdrawn"):
            corrections.append((attempt, event))
    for attempt, event in corrections:
        if event["event"] == "overruled":
            attempt.overrule(event["conclusions"])
        else:
            attempt.withdraw(event["job_id"])
    return [
        attempt for number, attempt in sorted(by_number.items()) if attempt.events.keys() != {"withdrawn"}
    ]


class History:
    """A run's attempts, and what they add up to."""

    def __init__(self, events: list[Event], max_attempts: int) -> None:
        self.attempts = _attempts(events)
        # Attempts that were booked to follow a job which then turned out to be alive.
        self.premature: list[Attempt] = []
        for position, attempt in enumerate(self.attempts[:-1], 1):
            if (
                "overruled" in attempt.events
                and attempt.status in LIVE
                and not self.is_replaced(attempt.number)
            ):
                self.attempts, self.premature = self.attempts[:position], self.attempts[position:]
                break
        last = self.attempts[-1]
        self.stalled = last.status in CUT_SHORT and bool((last.outcome or {}).get("stalled"))
        if last.status in CUT_SHORT and last.number < max_attempts and not self.stalled:
            self.attempts.append(Attempt(last.number + 1))
        self.current = self.attempts[-1]
        self.previous = self.attempts[-2] if len(self.attempts) > 1 else None
        # NFS can show a job's last words after another host has concluded that it died without any.
        self.superfluous = self._is_superfluous()
        self._decisive = self.previous if self.previous and self.superfluous else self.current
        self.status = self._decisive.status

    def is_replaced(self, number: int) -> bool:
        """Whether a later attempt has taken that one's place."""
        later = (attempt for attempt in self.attempts if attempt.number > number)
        return any(attempt.events.keys() & {"started", "resumed", "cancelled"} for attempt in later)

    @property
    def cluster(self) -> str | None:
        """The identity of the cluster that the user last booked on, if it told."""
        homes = [attempt.events["cluster"] for attempt in self.attempts if "cluster" in attempt.events]
        return homes[-1]["identity"] if homes else None

    def _is_superfluous(self) -> bool:
        """Whether the current attempt continues one that turned out to need no continuing."""
        return bool(self.previous and self.previous.status not in CUT_SHORT | LIVE) and (
            "resumed" not in self.current.events
        )

    @property
    def reason(self) -> str | None:
        reason = self._decisive.reason
        if self.status is Status.QUEUED and not reason and self.previous:
            return (
                f"Attempt {self.previous.number} ended as {self.previous.status}; the next is not booked yet."
            )
        if self.stalled:
            return f"{reason} This attempt saved nothing new, so the run does not continue by itself."
        return reason

    @property
    def exit_code(self) -> int | None:
        return (self._decisive.outcome or {}).get("exit_code")

    @property
    def jobs(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.job_id]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for attempt in self.attempts for note in attempt.notes))

    def code_version(self, number: int) -> int:
        resumes = (a.events["resumed"] for a in self.attempts if a.number <= number and "resumed" in a.events)
        return max((int(event["code"]) for event in resumes), default=1)

    @property
    def failures_count_from(self) -> int:
        """The latest attempt that was asked to retry what had failed in a campaign."""
        return max((a.number for a in self.attempts if a.events.get("resumed", {}).get("failed")), default=1)

    def attempt(self, number: int) -> Attempt:
        return next((attempt for attempt in self.attempts if attempt.number == number), Attempt(number))
