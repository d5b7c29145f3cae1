"""Builds the arguments of ``qsub`` and ``msub``. Pure functions."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Literal

from dask_oarnight.backends import queueing
from dask_oarnight.backends.base import Submission, booked_cores, hook_name, split_directives
from dask_oarnight.backends.queueing import Option
from dask_oarnight.errors import BadInput, Complaints
from dask_oarnight.options.request import Request

# "pro" is OpenPBS too, and "moab" is Torque behind Moab.
Dialect = Literal["pro", "torque", "moab"]

PREFIX = "#PBS"
LOG_OPTIONS = ("-o", "-e")
_OURS = {
    "-a": "reservation",
    "-N": "job_name",
    "-q": "queue",
    "-r": "max_attempts",
    **dict.fromkeys(("-J", "-t"), "one booking per run"),
    **dict.fromkeys(("-I", "-z", "--"), "plain qsub"),
}
_OUR_RESOURCES = {
    **dict.fromkeys(("select", "nodes", "ncpus", "procs"), "nodes, cores and resource_spec"),
    **dict.fromkeys(("walltime", "min_walltime", "max_walltime"), "walltime"),
}
# What a site may demand of any job, however small.
_ADMISSION = re.compile(r"-[AP] |-W group_list=|-l (qos|storage|filesystems|partition)=")


def extras(request: Request) -> list[Option]:
    options = split_directives(request.job_extra_directives, PREFIX)
    complaints = Complaints()
    for option in options:
        ours = _OURS.get(option[0])
        for resource in option[-1].split(",") if option[0] == "-l" else ():
            ours = ours or _OUR_RESOURCES.get(resource.partition("=")[0])
        if ours:
            complaints.add(
                BadInput(f"job_extra_directives: {' '.join(option)} would fight the booking. Use {ours}.")
            )
    complaints.raise_any()
    return options


def node_spec(request: Request) -> dict[str, str]:
    """The parts of ``resource_spec``, by name: ``{"model": "model=bro"}``."""
    if not (spec := request.resource_spec):
        return {}
    share = re.sub(r"^(select|nodes)=1(:|$)", "", spec.strip())
    parts = {part.partition("=")[0]: part for part in share.split(":") if part}
    plain = all(re.fullmatch(r"[A-Za-z][\w.-]*(=[\w.-]+)?", part, re.ASCII) for part in parts.values())
    if not plain or parts.keys() & {"select", "nodes", "walltime", "mpiprocs"}:
        raise BadInput(
            f"resource_spec: {spec!r} must describe one node's share, like 'select=1:ncpus=24:model=bro' or "
            "'nodes=1:ppn=8:bigmem', without mpiprocs. Give the length as walltime and the number as nodes."
        )
    return parts


def takes_whole_nodes(request: Request) -> bool:
    is_part = booked_cores(request) or request.gpus or node_spec(request).keys() & {"ncpus", "ppn"}
    return request.one_per_node or not is_part


def leaves_memory_open(request: Request) -> bool:
    is_given = any("mem=" in words for words in (request.resource_spec or "", *request.job_extra_directives))
    is_skipped = any(skip.strip("-=") == "mem" for skip in request.job_directives_skip)
    return not (request.memory or is_given or is_skipped)


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _resources(submission: Submission, dialect: Dialect, cores: int, hosts: Sequence[str]) -> list[str]:
    request, nodes = submission.request, submission.window.nodes
    megabytes = math.ceil((request.memory or 0) / 2**20)
    # PBS sets OMP_NUM_THREADS to ncpus, though each of Dask's threads has one core.
    ours = (
        {"ncpus": cores, "ompthreads": 1, "mem": megabytes and f"{megabytes}mb", "ngpus": request.gpus}
        if dialect == "pro"
        else {"ppn": cores, "gpus": request.gpus}
    )
    parts = {name: f"{name}={value}" for name, value in ours.items() if value} | node_spec(request)
    share = ":".join(parts.values())
    if dialect == "pro":
        chunks = [f"1:host={host}:{share}" for host in hosts] or [f"{nodes}:{share}"]
        return [f"select={'+'.join(chunks)}"]
    chunks = [f"{host}:{share}" for host in hosts] or [f"{nodes}:{share}"]
    # Torque counts memory over the whole job.
    return [f"nodes={'+'.join(chunks)}", *([f"mem={megabytes * nodes}mb"] if megabytes else [])]


def _output(log: Path) -> list[Option]:
    # PBS reads a colon as the end of a host's name, and hands the path to a copy command.
    return [("-j", "oe"), ("-o", str(log) if re.fullmatch(r"[\w./-]+", str(log), re.ASCII) else "/dev/null")]


def _charged_to(request: Request) -> list[Option]:
    return [(option, value) for option, value in (("-q", request.queue), ("-A", request.project)) if value]


def options(
    submission: Submission, dialect: Dialect, cores: int, hosts: Sequence[str], zone: tzinfo, now: float
) -> list[Option]:
    """``hosts`` names the nodes to take, if not any will do. ``zone`` is the one that ``-a`` is read in."""
    request, window = submission.request, submission.window
    given = extras(request)
    limits = [*_resources(submission, dialect, cores, hosts), f"walltime={_clock(window.walltime)}"]
    needed: list[Option] = [("-N", submission.name), *(("-l", limit) for limit in limits), ("-r", "n")]
    if window.start > now:
        needed.append(("-a", f"{datetime.fromtimestamp(window.start, zone):%Y%m%d%H%M.%S}"))
    optional = [*_charged_to(request), *_output(submission.log)]
    if dialect == "pro" and not any(option[0] == "-l" and "place=" in option[-1] for option in given):
        optional.append(("-l", "place=scatter:excl" if takes_whole_nodes(request) else "place=scatter"))
    if dialect == "pro" and (shortest := queueing.shortest_walltime(submission)):
        optional.append(("-l", f"min_walltime={_clock(shortest)},max_walltime={_clock(window.walltime)}"))
    if submission.mail:
        optional += [("-M", submission.mail), ("-m", "abe")]
    return [*needed, *queueing.not_skipped(optional, PREFIX, request), *given]


def hook_options(submission: Submission, dialect: Dialect, job_id: str) -> list[Option]:
    return [
        ("-N", hook_name(submission.name)),
        ("-l" if dialect == "moab" else "-W", f"depend=afterany:{job_id}"),
        ("-l", "select=1:ncpus=1" if dialect == "pro" else "nodes=1:ppn=1"),
        ("-l", f"walltime={_clock(queueing.HOOK_WALLTIME)}"),
        ("-m", "n"),
        *_charged_to(submission.request),
        *_output(submission.log.with_name("hook.log")),
        *(option for option in extras(submission.request) if _ADMISSION.match(" ".join(option))),
    ]
