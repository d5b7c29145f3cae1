"""One job of a run, as its events tell it."""

from dataclasses import dataclass, field, replace

from dask_oarnight.runs.events import (
    BORROWED,
    Alert,
    Booked,
    Cancelled,
    ClusterChosen,
    Ended,
    Event,
    Held,
    JobTerms,
    NodeFailed,
    Note,
    Outcome,
    Overruled,
    Queued,
    Restarted,
    Resumed,
    Staged,
    Started,
    Submitting,
    Updated,
    Vanished,
    Verdict,
    Withdrawn,
)
from dask_oarnight.runs.states import CUT_SHORT, STATES, Status

# The field that holds the latest event of each kind.
_LATEST: dict[type[Event], str] = {
    ClusterChosen: "cluster",
    Queued: "queued",
    Submitting: "submitting",
    Booked: "booked",
    Started: "started",
    Verdict: "verdict",
    Ended: "ended",
    Overruled: "overruled",
    Cancelled: "cancelled",
    Resumed: "resumed",
}
# The field that holds all events of each kind.
_ALL: dict[type[Event], str] = {
    NodeFailed: "node_troubles",
    Updated: "updates",
    Held: "holds",
    Restarted: "restarts",
    Alert: "alerts",
    Staged: "staged",
}


@dataclass
class Attempt:
    """Each field is the latest event of its kind, or all of them."""

    number: int
    cluster: ClusterChosen | None = None
    queued: Queued | None = None
    submitting: Submitting | None = None
    booked: Booked | None = None
    started: Started | None = None
    verdict: Verdict | None = None
    ended: Ended | None = None
    overruled: Overruled | None = None
    cancelled: Cancelled | None = None
    resumed: Resumed | None = None
    # What onlookers concluded, and the supervisor has not overruled.
    conclusions: list[Vanished] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    node_troubles: list[NodeFailed] = field(default_factory=list)
    updates: list[Updated] = field(default_factory=list)
    holds: list[Held] = field(default_factory=list)
    restarts: list[Restarted] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    staged: list[Staged] = field(default_factory=list)
    submissions: int = 0

    @classmethod
    def of(cls, number: int, events: list[Event]) -> "Attempt":
        attempt = cls(number)
        for event in events:
            if name := _LATEST.get(type(event)):
                setattr(attempt, name, event)
            elif name := _ALL.get(type(event)):
                getattr(attempt, name).append(event)
        if attempt.started and attempt.restarts:
            last = attempt.restarts[-1]
            attempt.started = replace(
                attempt.started, code=last.code, scheduler=last.scheduler, results=last.results
            )
        mistaken = attempt.overruled.conclusions if attempt.overruled else ()
        attempt.conclusions = [e for e in events if isinstance(e, Vanished) and e.time not in mistaken]
        attempt.notes = [event.text for event in events if isinstance(event, Note)]
        attempt.submissions = sum(isinstance(event, Submitting) for event in events)
        return attempt

    def has_lost_files(self, host: str) -> bool:
        """Of an attempt that is over: whether what that node had for ``stage_out`` may not have come home."""
        return bool(self.started and self.started.stages_out) and all(e.host != host for e in self.staged)

    @property
    def outcome(self) -> Outcome | None:
        """The supervisor's own word wins over what was concluded from outside."""
        if not self.conclusions:
            return self.verdict if self.ended else None
        conclusion = self.conclusions[-1]
        # Only afterwards may the batch system tell that the signal came from its user.
        was_deleted = conclusion.status is Status.CANCELLED
        if not self.verdict or (was_deleted and self.verdict.status is Status.INTERRUPTED):
            return conclusion
        if self.verdict.cause == "stage_out" and self.verdict.status is Status.INTERRUPTED and not self.ended:
            # The supervisor could not know what would cut the copying short.
            return replace(self.verdict, reason=f"{self.verdict.reason} {conclusion.reason or ''}".strip())
        return self.verdict

    @property
    def status(self) -> Status:
        reached = [Status.QUEUED]
        if self.booked:
            reached.append(Status.BOOKED)
        if self.started:
            reached.append(Status.RUNNING)
        if outcome := self.outcome:
            reached.append(
                Status.CANCELLED if self.cancelled and outcome.status in CUT_SHORT else outcome.status
            )
        return max(reached, key=STATES.__getitem__)

    @property
    def unfixed(self) -> Held | None:
        """The failure for which the nodes are or were held, if no new code has come since."""
        if not self.holds:
            return None
        versions = [update.code for update in self.updates] + [restart.code for restart in self.restarts]
        return self.holds[-1] if self.holds[-1].code >= max(versions, default=0) else None

    @property
    def hold(self) -> Held | None:
        """The same, only while the nodes are held."""
        return None if self.verdict or self.outcome else self.unfixed

    @property
    def reason(self) -> str | None:
        if outcome := self.outcome or self.hold:
            return outcome.reason
        return self.queued.reason if self.queued and not self.job else None

    @property
    def terms(self) -> JobTerms | None:
        """A job can start before its submitter has heard of it."""
        return self.booked or self.submitting

    @property
    def job(self) -> Started | Booked | None:
        """The job's id, start and end: as they turned out, or else as booked."""
        return self.started or self.booked

    @property
    def job_id(self) -> str | None:
        return self.job.job_id if self.job else None

    @property
    def is_borrowed(self) -> bool:
        return self.booked is not None and self.booked.booking == BORROWED

    @property
    def job_name(self) -> str | None:
        return self.terms.job_name if self.terms else None

    @property
    def hosts(self) -> list[str]:
        return list(self.started.hosts) if self.started else []

    @property
    def start(self) -> float | None:
        return self.job.start if self.job else None

    @property
    def end(self) -> float | None:
        if self.started and (outcome := self.outcome):
            return outcome.end or outcome.time
        return self.job.end if self.job else None

    @property
    def latest_end(self) -> float | None:
        """When the job can no longer be at work, if there is such a moment."""
        if self.started:
            return self.started.end
        if not self.terms or self.terms.site_night:
            return None
        return self.terms.end if self.terms.booking == "reserve" else self.terms.latest_end

    @property
    def unanswered(self) -> Submitting | None:
        """A submission whose answer was never recorded: its job may exist."""
        sent, queued = self.submitting, self.queued
        if not sent or self.status is not Status.QUEUED:
            return None
        is_answered = queued and queued.time >= sent.time and not queued.in_doubt
        return None if is_answered else sent


def without_withdrawn(events: list[Event]) -> list[Event]:
    """One attempt's events, less those of each job that was taken back before it ran."""
    withdrawn = {event.job_id for event in events if isinstance(event, Withdrawn)}
    if not withdrawn:
        return events
    withdrawn -= {event.job_id for event in events if isinstance(event, Started)}
    void_until = max((e.time for e in events if isinstance(e, Booked) and e.job_id in withdrawn), default=0)

    def is_void(event: Event) -> bool:
        if isinstance(event, Vanished):
            return event.job_id in withdrawn
        return isinstance(event, Withdrawn) or (
            isinstance(event, Queued | JobTerms) and event.time <= void_until
        )

    return [event for event in events if not is_void(event)]
