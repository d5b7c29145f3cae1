"""Between OAR's own forms and those of Grid'5000's API. Pure functions."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import timezone, tzinfo
from typing import Any

from dask_oarnight.backends.base import Job, Submission
from dask_oarnight.backends.oar import commands, parsing
from dask_oarnight.errors import BadInput
from dask_oarnight.options.request import Request
from dask_oarnight.planning.slots import Availability, NodeSchedule, OwnJob

Record = Mapping[str, Any]
_FIELDS = {
    "--name": "name",
    "-l": "resources",
    "-r": "reservation",
    "-q": "queue",
    "--project": "project",
    "-p": "properties",
    "-O": "stdout",
    "-E": "stderr",
    "--checkpoint": "checkpoint",
    "--notify": "notify",
}
_STATES = {state.lower(): state for state in parsing.STATES}


def check(request: Request) -> None:
    if unsupported := commands.extras(request).options:
        raise BadInput(
            f"job_extra_directives: Grid'5000's API would drop {unsupported[0][0]}. Use backend='oar'."
        )
    # The server puts these between double quotes in a shell command.
    for value in (commands.node_filter(request), request.project, *commands.job_types(request)):
        if value and re.search(r'[^ -~]|["$`\\]', value):
            raise BadInput(
                f"Grid'5000's API cannot carry {value!r} unchanged. Use backend='oar' on the frontend."
            )


def script(command: Sequence[str]) -> str:
    """In ASCII, and without "/~/": the server would mangle anything else."""

    def word(plain: str) -> str:
        if commands.PLAIN_PATH.fullmatch(plain):
            return plain
        octets = "".join(f"\\{octet:03o}" for octet in plain.encode(errors="surrogateescape"))
        return f"\"$(printf '{octets}')\""

    return f"#!/bin/sh\nexec {' '.join(map(word, command))}\n"


def job_request(submission: Submission, zone: tzinfo, now: float) -> dict[str, Any]:
    if (
        submission.window.booking == "reserve"
        and commands.client_zone(submission.window.start, zone) is timezone.utc
    ):
        raise BadInput(
            "Grid'5000's API cannot name the hour that repeats when the clocks go back. Pick another."
        )
    options = commands.options(submission, zone, now)
    body: dict[str, Any] = {_FIELDS[option]: value for option, value in options if option in _FIELDS}
    body |= {
        "types": [value for option, value in options if option == "-t"],
        "command": script(submission.command),
    }
    # The server leaves a copy of the script there; by default, in the home directory.
    if commands.PLAIN_PATH.fullmatch(str(submission.log)):
        body["directory"] = str(submission.log.parent)
    return body


def job(record: Record) -> Job:
    state = _STATES.get(record["state"].lower().replace("_", ""), record["state"])
    as_oar = {
        **record,
        "state": state,
        "start_time": record.get("started_at"),
        "scheduled_start": record.get("scheduled_at"),
        "stop_time": record.get("stopped_at"),
        # No field says so, but only a reservation has a start while it waits.
        "reservation": "Scheduled" if state == "Waiting" and record.get("started_at") else None,
    }
    return parsing.job(str(record["uid"]), as_oar)


def availability(
    status: Record,
    descriptions: Mapping[str, Sequence[Record]],
    request: Request,
    excluded: Collection[str],
    user: str,
    leaving: str | None = None,
) -> Availability:
    """The status does not say which cores a job holds, so any job makes its node busy."""
    described = {node["uid"]: (cluster, node) for cluster, nodes in descriptions.items() for node in nodes}
    hosts, blind = [], None
    own: dict[int, OwnJob] = {}
    cluster_cores: Counter[str] = Counter()
    for name, state in sorted(status["nodes"].items()):
        if name.partition(".")[0] not in described:
            continue
        cluster, node = described[name.partition(".")[0]]
        cores, gpus = node["architecture"]["nb_cores"], len(node.get("gpu_devices") or ())
        cluster_cores[cluster] += cores
        if "reservations" not in state:
            blind = "Grid'5000's API hides bookings from anonymous users; see ~/.python-grid5000.yaml"
        bookings = []
        for booked in state.get("reservations", ()):
            start = booked.get("started_at") or booked.get("scheduled_at")
            is_weak = "besteffort" in (*booked.get("types", ()), booked.get("queue"))
            if start and not is_weak and str(booked.get("uid")) != leaving:
                bookings.append((start, start + booked["walltime"]))
                if booked.get("user") == user and booked.get("queue") == "default":
                    held = own.setdefault(
                        booked["uid"], OwnJob(*bookings[-1], booked["submitted_at"], Counter())
                    )
                    held.cores_by_cluster[cluster] += cores
        fits = cores >= (request.cores or 0) and gpus >= (request.gpus or 0)
        fits &= parsing.allows_walltime(node.get("supported_job_types", {}), request.walltime)
        if fits and state["hard"] != "dead" and name not in excluded:
            share = cores * request.gpus / gpus if request.gpus else request.cores or cores
            hosts.append(NodeSchedule(name, cluster, [bookings], share))
    gaps = (parsing.GAP_BEFORE, parsing.GAP_AFTER, parsing.SHORTEST_GAP)
    return Availability(hosts, 1, *gaps, cluster_cores, list(own.values()), blind)
