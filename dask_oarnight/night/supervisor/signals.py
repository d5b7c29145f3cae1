"""What a signal from the batch system means."""

import math
import signal
import time
from dataclasses import dataclass

from dask_oarnight.backends.base import InsideJob
from dask_oarnight.night.supervisor.time_limits import TimeLimits
from dask_oarnight.runs.events import Booked
from dask_oarnight.runs.states import Status


@dataclass(frozen=True)
class Meaning:
    """How the attempt ends, and when the batch system is likely to kill the job."""

    status: Status
    reason: str
    kill: float


def meaning(number: int, backend: InsideJob, booked: Booked, limits: TimeLimits) -> Meaning:
    is_final = number == signal.SIGTERM
    kill = time.time() + backend.kill_delay if is_final else math.inf
    if time.time() >= limits.warning - backend.warning_earliness:
        return Meaning(Status.TIMED_OUT, "The window came to its end.", kill)
    cause = backend.why_stopped(booked.job_id) if is_final else None
    lead = f"The job was told to stop ({signal.Signals(number).name})"
    if cause == "deleted":
        return Meaning(Status.CANCELLED, f"The job was deleted from {backend.title}.", kill)
    if cause == "node failed":
        return Meaning(Status.INTERRUPTED, f"{lead}: a node failed.", kill)
    if cause == "pre-empted" or booked.booking == "besteffort":
        return Meaning(
            Status.INTERRUPTED, f"{lead}: it is being pre-empted.", max(kill, backend.end_of_grace())
        )
    return Meaning(Status.INTERRUPTED, f"{lead} before its end. {backend.title} did not say why.", kill)
