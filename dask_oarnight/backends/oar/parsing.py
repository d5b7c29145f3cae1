"""Reads the output of OAR 2.5.9 to 2.6, and 3. Pure functions."""

import json
import os
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import Any

from dask_oarnight.backends import held_jobs
from dask_oarnight.backends.base import (
    Busy,
    HeldJob,
    Job,
    Node,
    OverLimit,
    TooManyReservations,
    Unreadable,
    clock_seconds,
)
from dask_oarnight.backends.oar.commands import Share
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.planning.slots import Availability, NodeSchedule, OwnJob, Range
from dask_oarnight.runs.states import Status

Record = Mapping[str, Any]

# SCHEDULER_JOB_SECURITY_TIME and SCHEDULER_GANTT_HOLE_MINIMUM_TIME, as shipped. Users cannot read them.
GAP_BEFORE, GAP_AFTER, SHORTEST_GAP = 60, 61, 360
PLANNING_KEYS = {"state", "start_time", "walltime", "resource_id", "submission_time"}
_ENDED = ("Terminated", "Error")
_WAITING = ("Waiting", "Hold", "toAckReservation")
_RUNNING = ("toLaunch", "Launching", "Running", "Suspended", "Resuming", "Finishing", "toError")
STATES = (*_WAITING, *_RUNNING, *_ENDED)
# OAR runs nothing on the nodes of such jobs.
_CLOSED_TYPES = {"deploy", "cosystem", "noop"}
_UNREACHABLE = re.compile(r"connect to (the )?(database|OAR)|executive|connection (refused|timed out)", re.I)
# How oarsub words a verdict of its own, in one version or another.
_VERDICT = re.compile(
    r"ADMISSION RULE\] (?!Set default|Modify resource)|\[ERROR\]|\bERROR ?:|^# Error:|/!\\|OAR_JOB_ID=-"
    r"|Bad resource request|not enough resources|[Aa]dmission rule|Unknown option|cannot create",
    re.MULTILINE,
)
_CHATTER = re.compile(r"OAR_JOB_ID=|waiting (for )?(validation|approval)|Modify resource description|INFO:")
_ROUTINE_EVENTS = re.compile(
    r"SWITCH_INTO|CHECKPOINT|REDUCE|NOTIFICATION|SEND_KILL|FRAG_JOB|SIG|RESUBMIT|PRIORITY"
)


def parse_json(output: str) -> Any:
    """OAR 2 prints nothing for no match, and OAR 3 may add colours."""
    return json.loads(re.sub(r"\x1b\[[0-9;]*m", "", output).strip() or "{}", strict=False)


def version(output: str) -> str:
    if match := re.search(r"OAR version ?: *(\d\S*)", output):
        return match[1]
    raise Unreadable("oarstat -V", output)


def words_of(result: subprocess.CompletedProcess[str]) -> str:
    lines = (line.strip("# ") for line in f"{result.stdout}\n{result.stderr}".splitlines())
    return " ".join(" ".join(line for line in lines if not _CHATTER.search(line)).split())[:1000]


def accepted_job(result: subprocess.CompletedProcess[str], site_zone: tzinfo) -> str:
    """The id of the job. A refused reservation has an id too, and on OAR 3 even exits with 0."""
    words = words_of(result)
    job_id = re.search(r"^OAR_JOB_ID=(\d+)", result.stdout, re.MULTILINE)
    rejected = re.search(r"not valid --> KO|reservation is REJECTED", words)
    if job_id and not rejected and result.returncode == 0:
        return job_id[1]
    message = f"OAR refused the job: {words or f'oarsub exited with status {result.returncode}'}"
    if rejected and "too old" not in words:
        raise Busy(message, suggested_start(words, site_zone))
    if "cannot have more than" in words:
        raise (TooManyReservations if "reservation" in words else OverLimit)(message)
    said = f"{result.stdout}\n{result.stderr}"
    if rejected or (result.returncode > 0 and _VERDICT.search(said) and not _UNREACHABLE.search(words)):
        raise Refused(message)
    # The job may exist.
    raise BackendDown(f"oarsub failed: {words or 'it printed nothing'} (status {result.returncode})")


def suggested_start(words: str, site_zone: tzinfo) -> int | None:
    match = re.search(r"could run at (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)", words)
    return int(datetime.fromisoformat(match[1]).replace(tzinfo=site_zone).timestamp()) if match else None


def _first(record: Record, *keys: str) -> int | None:
    return next((int(record[key]) for key in keys if record.get(key) not in (None, 0, "0", "")), None)


def _owner(record: Record) -> str | None:
    """The key depends on the version, and on the site's choice of output format."""
    return record.get("owner") or record.get("user") or record.get("job_user")


def _queue(record: Record) -> str | None:
    return record.get("queue_name") or record.get("queue")


def job(job_id: str, record: Record) -> Job:
    state, name = record["state"], record.get("name")
    start = _first(record, "startTime", "start_time", "scheduledStart", "scheduled_start")
    if state in _ENDED:
        status, reason = _verdict(job_id, record)
        end = _first(record, "stopTime", "stop_time")
        if "will never run (expire=" in str(record.get("message")):
            reason = f"OAR found no room for job {job_id} within its window."
            return Job(job_id, name, "ended", start, end, False, Status.TIMED_OUT, reason, found_no_room=True)
        return Job(job_id, name, "ended", start, end, False, status, reason)
    if state not in _WAITING and state not in _RUNNING:
        return Job(job_id, name, "unknown", reason=f"Its state, {state!r}, is new to dask-oarnight.")
    end = start + clock_seconds(record["walltime"]) if start and record.get("walltime") else None
    reserved = record.get("reservation") not in (None, "None")
    reason = (
        "OAR will not start it as it is: it is held ('oarresume' releases it)." if state == "Hold" else ""
    )
    return Job(
        job_id, name, "waiting" if state in _WAITING else "running", start, end, reserved, reason=reason
    )


def held_job(job_id: str, record: Record) -> HeldJob:
    state, listed = record["state"], job(job_id, record)
    phase = listed.phase if state == "Running" or listed.phase != "running" else "unknown"
    held_jobs.check(job_id, _owner(record), state, "waiting" if state in ("toLaunch", "Launching") else phase)
    for kind in sorted({kind.partition("=")[0] for kind in record.get("types") or ()} & _CLOSED_TYPES):
        raise Refused(
            f"job: {job_id} is of type {kind}, so oarsh cannot reach its nodes. Name an ordinary job, or leave job out."
        )
    hosts = record.get("assigned_network_address") or record["network_address"]
    if not listed.end:
        raise ValueError(job_id)
    return HeldJob(job_id, tuple(dict.fromkeys(filter(None, hosts))), listed.end)


def _verdict(job_id: str, record: Record) -> tuple[Status, str]:
    events = {
        event["type"]: str(event.get("description", "")).strip() for event in record.get("events") or ()
    }
    deleter = re.search(r"User (\S+) requested", events.get("FRAG_JOB_REQUEST", ""))
    trouble = "; ".join(
        f"{kind}: {words}" for kind, words in events.items() if not _ROUTINE_EVENTS.search(kind)
    )
    if record["state"] == "Terminated" and record.get("exit_code") is not None:
        code = int(record["exit_code"])
        signal_number = os.WTERMSIG(code) or max(code // 256 - 128, 0)
        if signal_number:
            return Status.INTERRUPTED, f"The supervisor of job {job_id} was killed by signal {signal_number}."
        return Status.FAILED, f"Job {job_id} exited with status {code // 256} and left no account."
    if "WALLTIME" in events:
        return Status.TIMED_OUT, f"OAR killed job {job_id} at the end of its walltime."
    if "BESTEFFORT_KILL" in events:
        return Status.INTERRUPTED, f"Besteffort job {job_id} was pre-empted by another job."
    if deleter and deleter[1] == (_owner(record) or deleter[1]):
        return Status.CANCELLED, f"Job {job_id} was deleted with oardel by {deleter[1]}."
    if events.keys() & {"WORKING_DIRECTORY", "OUTPUT_FILES", "USER_SHELL"}:
        return Status.FAILED, f"OAR could not launch job {job_id} ({trouble})."
    if record["state"] == "Terminated" and not trouble and not deleter:
        return (
            Status.INTERRUPTED,
            f"Job {job_id} has no exit status: OAR's executor was killed, or its node lost.",
        )
    cause = (
        trouble or (f"deleted by {deleter[1]}" if deleter else record.get("message")) or "no event says why"
    )
    return Status.INTERRUPTED, f"OAR ended job {job_id} ({cause})."


def resource_table(output: Any) -> dict[int, Record]:
    records = output.values() if isinstance(output, dict) else output
    return {int(record.get("resource_id") or record["id"]): record for record in records}


def allows_walltime(resource: Record, walltime: int | None) -> bool:
    """Grid'5000 gives some nodes a limit, in seconds. 0 is none."""
    return not 0 < int(resource.get("max_walltime") or 0) < (walltime or 0)


def _is_usable(resource: Record) -> bool:
    return resource["state"] != "Dead" and "YES" not in (resource.get("drain"), resource.get("maintenance"))


def availability(
    resources: Mapping[int, Record],
    jobs: Iterable[Record],
    matching: Collection[int],
    share: Share,
    user: str,
    blind: str | None = None,
) -> Availability:
    cores = {number: r for number, r in resources.items() if r.get("type", "default") == "default"}
    level = share.levels[-1][0] if share.levels else "network_address"
    if cores and not any(level in resource for resource in cores.values()):
        raise Refused(f"The nodes of this site have no {level!r} to book. Check gpus and resource_spec.")
    part_of = {
        number: (resource["network_address"], resource[level])
        for number, resource in cores.items()
        if number in matching and _is_usable(resource) and resource.get(level) not in (None, "")
    }
    bookings: dict[tuple[str, Any], list[Range]] = {part: [] for part in part_of.values()}
    own_jobs = []
    for record in jobs:
        if record["state"] in _ENDED or "besteffort" in (*record.get("types", ()), _queue(record)):
            continue
        start, held = int(record["start_time"]), set(map(int, record["resource_id"]))
        end = start + clock_seconds(record["walltime"])
        for part in {part_of[number] for number in held if number in part_of}:
            bookings[part].append((start, end))
        if _owner(record) == user and _queue(record) == "default":
            by_cluster = Counter(_cluster(cores[number]) for number in held if number in cores)
            own_jobs.append(OwnJob(start, end, int(record["submission_time"]), by_cluster))

    parts: defaultdict[str, list[list[Range]]] = defaultdict(list)
    for (host, _), booked in bookings.items():
        parts[host].append(booked)
    sizes = Counter(host for host, _ in part_of.values())
    clusters = {resource["network_address"]: _cluster(resource) for resource in cores.values()}
    needed = 1
    for _, number in share.levels:
        needed *= number
    return Availability(
        [
            NodeSchedule(host, clusters[host], parts[host], sizes[host] / len(parts[host]))
            for host in sorted(parts)
        ],
        needed,
        GAP_BEFORE,
        GAP_AFTER,
        SHORTEST_GAP,
        Counter(map(_cluster, cores.values())),
        own_jobs,
        blind,
    )


def _cluster(resource: Record) -> str:
    return str(resource.get("cluster") or "")


def granted_nodes(node_file: str, properties_file: str) -> list[Node]:
    """Both files have one line per core."""
    memory: Counter[str] = Counter()
    for line in properties_file.splitlines():
        properties = dict(re.findall(r"(\w+) = '(.*?)'(?= ,| ?$)", line))
        megabytes = properties.get("memcore") or properties.get("mem_core") or ""
        if megabytes.isdigit():
            memory[properties.get("network_address") or properties.get("host", "")] += int(megabytes) * 2**20
    return [Node(host, cores, memory[host] or None) for host, cores in Counter(node_file.split()).items()]
