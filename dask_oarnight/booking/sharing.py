"""``share_night``: a waiting run takes over the nodes of one that has ended early."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from dask_oarnight.errors import DamagedRun
from dask_oarnight.options.request import Request
from dask_oarnight.planning.durations import HOUR, MINUTE
from dask_oarnight.planning.reservation import When
from dask_oarnight.runs.events import Booked, WholeJob
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.history import History
from dask_oarnight.runs.next_step import is_in_backlog
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking import predecessors
from dask_oarnight.tracking.predecessors import Predecessor

# What a job was granted, or is charged to, under these options cannot be checked afterwards.
_MUST_BE_EQUAL = ("queue", "project", "resource_spec", "job_types", "job_extra_directives", "subnets")
_MAY_BE_UNSAID = ("cluster", "properties")


def _sharers(folder: RunFolder) -> Iterator[tuple[RunFolder, History]]:
    """The other runs of this site that share, oldest first."""
    own_cluster = folder.history().cluster
    for other in own_runs(folder.state_directory):
        same_site = (other.record.backend, other.record.site) == (folder.record.backend, folder.record.site)
        if other.record.share_night and same_site and other.id != folder.id:
            with suppress(DamagedRun):  # It could not take a job over.
                history = other.history()
                if len({history.cluster, own_cluster} - {None}) < 2:
                    yield other, history


def _fits(guest: Request, owner: Request, nodes: int) -> bool:
    """Whether a job that was booked for ``owner`` has what ``guest`` asks for."""
    same_mix = guest.nodes.by_cluster == owner.nodes.by_cluster and nodes == owner.nodes.least
    return (
        all(getattr(guest, name) == getattr(owner, name) for name in _MUST_BE_EQUAL)
        and all(getattr(guest, name) in (None, getattr(owner, name)) for name in _MAY_BE_UNSAID)
        and (same_mix if guest.nodes.by_cluster else guest.nodes.least <= nodes)
        and (guest.gpus or 0) <= (owner.gpus or 0)
        and (guest.cores or float("inf")) <= (owner.cores or float("inf"))
        and (bool(owner.cores) or not owner.gpus or guest.gpus == owner.gpus)
        and (not guest.memory_per_core_property_name or guest.memory == owner.memory)
        and (guest.booking == "besteffort") == (owner.booking == "besteffort")
    )


def _whole_job(folder: RunFolder, booked: Booked) -> WholeJob:
    return booked.shared or WholeJob(folder.id, booked.start, booked.end, booked.nodes)


def _owner(folder: RunFolder, job: WholeJob) -> Request:
    return RunFolder(folder.path.with_name(job.owner)).request


def _needed(guest: Request, job: WholeJob) -> int:
    """A default walltime may shrink to half of the window."""
    return guest.walltime or int(job.end - job.start) // 2


def _waits_behind(history: History, job_id: str) -> bool:
    queued = history.current.queued
    return history.status is Status.QUEUED and queued is not None and queued.behind == job_id


def host_for(folder: RunFolder, when: When, awaited: Sequence[Predecessor]) -> Booked | None:
    """A live job that should have time left for this run, which then need not book one."""
    if not folder.request.share_night or (when.kind == "moment" and not when.relative):
        return None
    sharers = list(_sharers(folder))
    older = [(other, history) for other, history in sharers if other.record.created < folder.record.created]
    for other, history in sharers:
        booked = history.current.booked
        if not booked or history.status not in (Status.BOOKED, Status.RUNNING):
            continue
        if any(predecessor.job_id != booked.job_id for predecessor in awaited):
            continue
        with suppress(DamagedRun):  # Its job is then no place to wait.
            job = _whole_job(other, booked)
            ahead = sum(
                _needed(run.request, job) for run, theirs in older if _waits_behind(theirs, booked.job_id)
            )
            first = max(job.start, when.start, time.time()) + ahead
            in_time = first + _needed(folder.request, job) < job.end
            in_window = first < (when.end or float("inf")) and job.start <= (when.end or when.start + HOUR)
            if in_time and (in_window or awaited) and _fits(folder.request, _owner(other, job), job.nodes):
                return booked
    return None


def why_alone(folder: RunFolder) -> list[str]:
    """For the receipt of a run that has a job of its own, though another's is live and shared."""
    own = folder.history().current.booked if folder.record.share_night else None
    for other, history in _sharers(folder) if own else ():
        job = history.current.booked
        if own and job and history.status in (Status.BOOKED, Status.RUNNING) and job.start < own.end + HOUR:
            return [
                f"share_night: job {job.job_id}, of run {other.id}, has no time or room for this run, which has its own. "
                "Only a whole night or weekend is booked for longer than its first run's walltime."
            ]
    return []


def _is_due(history: History, now: float) -> bool:
    queued = history.current.queued
    return queued is not None and is_in_backlog(history, now) and (queued.not_before or now) <= now + MINUTE


def _is_free_to_start(guest: RunFolder, history: History, giver: RunFolder) -> bool:
    """The giver has its verdict, and has not yet ended."""
    verdict = giver.history().current.verdict
    completed = giver.id if verdict and verdict.status is Status.COMPLETED else None
    return all(other.id == completed for other in predecessors.awaited(guest, history, time.time()))


def hand_over(
    folder: RunFolder, booked: Booked, hosts: Sequence[str], job_end: float
) -> tuple[RunFolder, int] | None:
    """Give this job to the oldest waiting run that fits. Returns that run, and its attempt."""
    job = replace(_whole_job(folder, booked), end=job_end)
    for guest, history in _sharers(folder):
        if not _is_due(history, time.time()):
            continue
        with suppress(DamagedRun), guest.claim():  # The next run may be whole.
            history, request, now = guest.history(), guest.request, time.time()
            in_time = _is_due(history, now) and now + _needed(request, job) <= job_end
            if not in_time or not _fits(request, _owner(folder, job), len(hosts)):
                continue
            if not _is_free_to_start(guest, history, folder):
                continue
            number, chosen = history.current.number, tuple(hosts[: request.nodes.most])
            end = min(now + (request.walltime or job_end), job_end)
            turn = replace(
                booked, attempt=number, time=now, start=now, end=end, latest_end=end, booking="shared"
            )
            guest.logs(number).mkdir(mode=0o700, parents=True, exist_ok=True)
            guest.journal("supervisor").record(
                replace(
                    turn, nodes=len(chosen), only_hosts=chosen, shared=job, batch_mail=False, site_night=False
                )
            )
            return guest, number
    return None
