"""What a run's events add up to. The status is derived here and stored nowhere."""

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

    @property
    def outcome(self) -> Event | None:
        """The supervisor's own word wins over what was concluded from outside."""
        events = self.events
        if "ended" in events or "vanished" in events:
            return events.get("verdict") or events["vanished"]
        return None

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
        if sent and self.status is Status.QUEUED and not (queued and queued["time"] >= sent["time"]):
            return sent
        return None


class History:
    def __init__(self, events: list[Event], max_attempts: int) -> None:
        by_number = {1: Attempt(1)}
        for event in events:
            number, kind = event["attempt"], event["event"]
            attempt = by_number.get(number) or by_number.setdefault(number, Attempt(number))
            if kind == "note":
                attempt.notes.append(event["text"])
            elif kind == "node":
                attempt.node_troubles.append(event)
            else:
                attempt.events[kind] = event
        self.attempts = [by_number[number] for number in sorted(by_number)]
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
