"""What can happen to a run. Each class is one kind of line in its journal, and part of the stored format."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Literal

from dask_oarnight.runs import typed_json
from dask_oarnight.runs.states import Status

# "reserve", "batch", "besteffort", "shared" for a job that was taken over from another run, or BORROWED.
Booking = str
# A job that the user holds, and that is not ours to end.
BORROWED = "borrowed"
# unreachable, unhealthy and faulty count against the node. The others may be our fault, or the environment's:
# not started (our launch failed), broken (no worker starts) and lost.
Trouble = Literal["unreachable", "unhealthy", "faulty", "not started", "broken", "lost"]

Cause = Literal["", "memory", "disk", "stall", "stage_out"]

_KINDS: dict[str, type["Event"]] = {}


@dataclass(kw_only=True)
class Event:
    """Something that happened to one attempt. Moments are in seconds since the epoch."""

    kind: ClassVar[str]
    attempt: int
    time: float = field(default_factory=lambda: time.time())

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind, _KINDS[kind] = kind, cls

    def to_json(self) -> dict[str, Any]:
        return {"event": self.kind, **asdict(self)}


def from_json(stored: Mapping[str, Any]) -> Event | None:
    """None for a kind that a later release has added."""
    kind = _KINDS.get(stored["event"])
    return typed_json.load(kind, stored) if kind else None


@dataclass(kw_only=True)
class ClusterChosen(Event, kind="cluster"):
    """The user booked or resumed the run on this cluster. None if it did not say which it is."""

    identity: str | None


@dataclass(kw_only=True)
class Queued(Event, kind="queued"):
    """The attempt waits in the backlog."""

    reason: str
    # Its window, and the start that was planned in it.
    not_before: float | None = None
    expires: float | None = None
    start: float | None = None
    # The end of that plan. A booker that comes later costs the run its window.
    end: float | None = None
    # When the site will take the job.
    opens: float = 0
    # The job that it waits to take over.
    behind: str | None = None
    # The predecessor that it waits for.
    awaits: str | None = None
    # After a passing failure: when to try again, and whether the last try may have left a job.
    retry_at: float | None = None
    in_doubt: bool = False
    refused_since: float | None = None


@dataclass(kw_only=True)
class JobTerms(Event):
    """What a job was asked for."""

    # Unique, so that the job can be found without its id.
    job_name: str
    start: float
    end: float
    nodes: int
    booking: Booking
    # For a job that is not reserved: the moment by which it must have ended, unless the site moves it.
    latest_end: float | None = None
    site_night: bool = False
    # Bad nodes that were left out.
    excluded: tuple[str, ...] = ()
    # Whether the batch system wakes the booker, and whether it sends the user's mail.
    hook: bool = False
    batch_mail: bool = False


@dataclass(kw_only=True)
class Submitting(JobTerms, kind="submitting"):
    """Written before the batch command runs: whatever kills the submitter, the job can be found."""

    def accepted(self, job_id: str) -> "Booked":
        return replace(Booked(**vars(self), job_id=job_id), time=time.time())


@dataclass(frozen=True)
class WholeJob:
    """A job as it was booked, however many runs have used it since."""

    owner: str
    start: float
    end: float
    nodes: int


@dataclass(kw_only=True)
class Booked(JobTerms, kind="booked"):
    """The batch system accepted the job, or another run handed its own over."""

    job_id: str
    shared: WholeJob | None = None
    only_hosts: tuple[str, ...] = ()


@dataclass(kw_only=True)
class Withdrawn(Event, kind="withdrawn"):
    """That job was taken back before it ran, as if it had never been booked."""

    job_id: str
    # If it was taken back because its window passed with no start: the end of that window.
    missed: float | None = None


@dataclass(kw_only=True)
class Started(Event, kind="started"):
    """The supervisor is at work."""

    job_id: str
    start: float
    end: float
    hosts: tuple[str, ...]
    control_node: str = ""
    # Addresses.
    supervisor: tuple[str, int] = ("", 0)
    scheduler: str = ""
    # The name of its folder of results, and a digest of each thing that they rest on.
    results: dict[str, int | str] = field(default_factory=dict)
    # A summary of the checkpoint directory.
    checkpoint: list[int] = field(default_factory=list)
    # What else the job was granted, such as subnets.
    details: dict[str, list[str]] = field(default_factory=dict)
    # The version of the code that it runs. Earlier releases did not say.
    code: int | None = None
    # Whether each node that brings its files home will be recorded.
    stages_out: bool = False


@dataclass(kw_only=True)
class Held(Event, kind="held"):
    """That version of the script has failed, and the nodes are kept for a fix."""

    code: int
    until: float
    reason: str
    exit_code: int | None = None
    traceback: str | None = None


@dataclass(kw_only=True)
class Restarted(Event, kind="restarted"):
    """After a hold, the script runs again in the same job. These fields replace those of ``Started``."""

    code: int
    scheduler: str
    results: dict[str, int | str]


@dataclass(kw_only=True)
class NodeFailed(Event, kind="node"):
    """A node was lost or retired."""

    host: str
    trouble: Trouble
    reason: str


@dataclass(kw_only=True)
class Staged(Event, kind="staged"):
    """All that ``stage_out`` names on that node is home."""

    host: str


@dataclass(kw_only=True)
class Note(Event, kind="note"):
    """A warning for the user."""

    text: str
    # The version of the code that it is about, if it lapses with the next.
    code: int | None = None


@dataclass(kw_only=True)
class Alert(Event, kind="alert"):
    """Something to notify the user of at once, while the job goes on."""

    topic: Literal["hold", "stall"]
    text: str


@dataclass(kw_only=True)
class Outcome(Event):
    """How an attempt ended."""

    status: Status
    reason: str | None = None
    exit_code: int | None = None
    traceback: str | None = None
    end: float | None = None
    # It had its time, and saved nothing that another attempt could use.
    stalled: bool = False
    # At a time-out: for how many seconds the oldest unfinished task had run.
    longest_task: float = 0
    # What the advice should be about, if it is neither time nor the code.
    cause: Cause = ""


@dataclass(kw_only=True)
class Verdict(Outcome, kind="verdict"):
    """The supervisor's own conclusion. It counts once the job has ended."""


@dataclass(kw_only=True)
class Ended(Event, kind="ended"):
    """The supervisor has finished tidying up."""

    # Whether the report was written whole.
    reported: bool = False


@dataclass(kw_only=True)
class Vanished(Outcome, kind="vanished"):
    """A conclusion drawn from outside. A verdict wins over it."""

    # The job that it is about, if any.
    job_id: str | None = None


@dataclass(kw_only=True)
class Overruled(Event, kind="overruled"):
    """The job is alive: the conclusions drawn at these times were mistaken."""

    conclusions: tuple[float, ...]


@dataclass(kw_only=True)
class Cancelled(Event, kind="cancelled"):
    """The user's order to stop for good."""


@dataclass(kw_only=True)
class Resumed(Event, kind="resumed"):
    """The user's order for one more attempt."""

    # The version of the frozen code.
    code: int
    keep_results: bool = False
    reservation: str | None = None
    # In a campaign: retry what failed.
    failed: bool = False
    # The options that were given a new value in ``request.json``.
    resized: tuple[str, ...] = ()


@dataclass(kw_only=True)
class Updated(Event, kind="updated"):
    """The user's order to run this version of the code in the job that the attempt has, or will have."""

    code: int
    keep_results: bool = False


@dataclass(kw_only=True)
class Changed(Event, kind="changed"):
    """The user gave these options other values than the script's or the booking's. ``request.json`` has them."""

    options: tuple[str, ...]
    # This attempt's new window, counted from now.
    reservation: str | None = None
