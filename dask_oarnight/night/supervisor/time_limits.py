"""When an attempt must end, how its last minutes are shared out, and what the batch system's signals mean."""

import math
import signal
import time
from dataclasses import dataclass

from dask_oarnight.backends.base import Allocation, InsideJob
from dask_oarnight.options.request import Request
from dask_oarnight.runs.events import BORROWED, Booked
from dask_oarnight.runs.states import Status


class TimeLimits:
    """``job_end`` is the job's, and ``end`` that of this run's turn in it. ``margin`` is for the clean stop."""

    def __init__(self, booked: Booked, allocation: Allocation, request: Request) -> None:
        self.job_end, self.end = _ends(booked, allocation, request)
        self.walltime = int(request.walltime or booked.end - booked.start)
        usual_margin = request.margin(self.walltime)
        self.margin = min(usual_margin, max(self.left(), 0) / 2)
        whole_job = booked.shared or booked
        lead = max(usual_margin, request.margin(int(whole_job.end - whole_job.start)))
        # When the batch system was asked to warn of the job's end.
        self.warning = self.job_end - lead

    def left(self) -> float:
        return self.end - time.time()


def _ends(booked: Booked, allocation: Allocation, request: Request) -> tuple[float, float]:
    if booked.shared:
        return booked.shared.end, booked.end
    if booked.booking == BORROWED:
        return booked.end, booked.end
    # A reservation that starts late keeps its end.
    fixed_end = booked.end if booked.booking == "reserve" else booked.latest_end
    if booked.site_night:  # The site may have moved it to a later night.
        fixed_end = None
    end = min(allocation.end or time.time() + booked.end - booked.start, fixed_end or float("inf"))
    return end, min(end, time.time() + request.walltime) if request.share_night and request.walltime else end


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
