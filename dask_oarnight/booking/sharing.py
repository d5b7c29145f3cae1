"""``share_night``: a waiting run takes over the nodes of one that has ended early."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from dask_oarnight.errors import DamagedRun
from dask_oarnight.options.request import Request
from dask_oarnight.planning.reservation import When
from dask_oarnight.runs.folder import RunFolder, newest_first
from dask_oarnight.runs.history import History, Status
from dask_oarnight.runs.journal import Event
from dask_oarnight.tracking.refresh import is_in_backlog

# What a job was granted, or is charged to, under these options cannot be checked afterwards.
_MUST_BE_EQUAL = ("queue", "project", "resource_spec", "job_types", "job_extra_directives", "subnets")
_MAY_BE_UNSAID = ("cluster", "properties")


def _sharers(folder: RunFolder) -> Iterator[tuple[RunFolder, History]]:
    """The other runs of this site that share, oldest first."""
    own_cluster = folder.history().cluster
    for other in reversed(newest_first(folder.state_directory)):
        same_site = all(other.record[key] == folder.record[key] for key in ("backend", "site"))
        if other.record.get("share_night") and same_site and other.id != folder.id and not other.is_mirror:
            with suppress(DamagedRun):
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


def _whole_job(folder: RunFolder, booked: Event) -> dict[str, Any]:
    """The job as it was booked, however many runs have used it since."""
    whole = {"owner": folder.id, "start": booked["start"], "end": booked["end"], "nodes": booked["nodes"]}
    return dict(booked.get("shared") or whole)


def _owner(folder: RunFolder, job: dict[str, Any]) -> Request:
    return RunFolder(folder.path.with_name(job["owner"])).request


def _needed(guest: Request, job: dict[str, Any]) -> int:
    """A default walltime may shrink to half of the window."""
    return guest.walltime or int(job["end"] - job["start"]) // 2


def host_for(folder: RunFolder, when: When) -> Event | None:
    """A live job that should have time left for this run, which then need not book one."""
    if not folder.request.share_night or (when.kind == "moment" and not when.relative):
        return None
    sharers = list(_sharers(folder))
    for other, history in sharers:
        booked = history.current.events.get("booked")
        if not booked or history.status not in (Status.BOOKED, Status.RUNNING):
            continue
        with suppress(DamagedRun):
            job = _whole_job(other, booked)
            ahead = sum(
                _needed(waiting.request, job)
                for waiting, theirs in sharers
                if theirs.status is Status.QUEUED and waiting.record["created"] < folder.record["created"]
                if theirs.current.events.get("queued", {}).get("behind") == booked["job_id"]
            )
            first = max(job["start"], when.start, time.time()) + ahead
            in_time = first + _needed(folder.request, job) < job["end"] and first < (when.end or float("inf"))
            if (
                in_time
                and job["start"] <= (when.end or when.start + 3600)
                and _fits(folder.request, _owner(other, job), job["nodes"])
            ):
                return booked
    return None


def hand_over(
    folder: RunFolder, booked: Event, hosts: Sequence[str], job_end: float
) -> tuple[RunFolder, int] | None:
    """Give this job to the oldest waiting run that fits. Returns that run, and its attempt."""
    job = _whole_job(folder, booked) | {"end": job_end}
    for guest, history in _sharers(folder):
        if not is_in_backlog(history):
            continue
        with suppress(DamagedRun), guest.claim():
            history, request, now = guest.history(), guest.request, time.time()
            queued, number = history.current.events.get("queued", {}), history.current.number
            due = (queued.get("not_before") or now) <= now + 60 and now < (
                queued.get("expires") or float("inf")
            )
            in_time = due and now + _needed(request, job) <= job_end
            if (
                is_in_backlog(history)
                and queued
                and in_time
                and _fits(request, _owner(folder, job), len(hosts))
            ):
                end = min(now + (request.walltime or job_end), job_end)
                chosen = list(hosts[: request.nodes.most])
                details = {
                    key: booked[key] for key in ("job_id", "job_name", "hook", "excluded", "site_night")
                }
                details |= {
                    "start": now,
                    "end": end,
                    "latest_end": end,
                    "nodes": len(chosen),
                    "only_hosts": chosen,
                }
                guest.logs(number).mkdir(mode=0o700, parents=True, exist_ok=True)
                guest.journal("supervisor").record(
                    "booked", number, booking="shared", batch_mail=False, shared=job, **details
                )
                return guest, number
    return None
