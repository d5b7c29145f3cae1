"""Builds the arguments of ``oarsub``. Pure functions."""

import math
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone, tzinfo

from dask_oarnight import text
from dask_oarnight.backends.base import Submission, Window, booked_cores, split_directives
from dask_oarnight.errors import BadInput, Complaints
from dask_oarnight.options.request import Request
from dask_oarnight.planning.durations import DAY

_NODE_LEVELS = ("nodes", "node", "host", "network_address")
# OAR refuses anything else in -O, and passes a hook's words to a shell unquoted.
PLAIN_PATH = re.compile(r"[A-Za-z0-9_./-]+")
LOG_OPTIONS = ("-O", "--stdout", "-E", "--stderr")
_LONG_NAMES = {
    "-r": "--reservation",
    "-l": "--resource",
    "-p": "--property",
    "-t": "--type",
    "-n": "--name",
    "-d": "--directory",
    "-I": "--interactive",
    "-C": "--connect",
    "-S": "--scanscript",
}
_OURS = {
    "--reservation": "reservation",
    "--resource": "nodes, cores, gpus, resource_spec and walltime",
    "--name": "job_name",
    "--notify": "notify",
    "--checkpoint": "stop_margin",
    "--signal": "stop_margin",
    "--directory": "the script's own working directory",
    **dict.fromkeys(("--interactive", "--connect", "--scanscript", "--resubmit"), "plain oarsub"),
    **dict.fromkeys(("--array", "--array-param-file"), "one booking per run"),
}
# What we add to a job that a site may refuse. See ``fallbacks``.
GPU_FILTER, HOOK, DEADLINE, POSTPONE = "gpu", "notify", "deadline", "postpone"
# OAR runs the command of such a job on the frontend.
_ON_FRONTEND = {"deploy", "cosystem"}


@dataclass(frozen=True)
class Share:
    """What the job takes of each node."""

    levels: tuple[tuple[str, int], ...] = ()
    condition: str | None = None


@dataclass(frozen=True)
class Extras:
    """``job_extra_directives``, with filters and types taken out to be merged with ours."""

    conditions: tuple[str, ...]
    types: tuple[str, ...]
    options: tuple[tuple[str, ...], ...]


def node_share(request: Request) -> Share:
    if not request.resource_spec:
        if request.gpus and request.one_per_node:
            return Share((), f"gpu_count >= {request.gpus}")
        if request.gpus:
            return Share((("gpu", request.gpus),))
        cores = booked_cores(request)
        return Share((("core", cores),) if cores else ())
    spec = request.resource_spec
    match = re.fullmatch(r'\s*"?(?:\{(.*)\})?\s*/?((?:\w+=\d+/?)+)"?\s*', spec)
    if not match:
        raise BadInput(
            f"resource_spec: {spec!r} must describe one node's share, like '/nodes=1/core=4'. "
            "Give the length as walltime and the number of nodes as nodes."
        )
    levels = [(name, int(number)) for name, number in re.findall(r"(\w+)=(\d+)", match[2])]
    for position, (name, number) in enumerate(levels):
        if name in _NODE_LEVELS and (number != 1 or position):
            raise BadInput(
                f"resource_spec: {spec!r} must describe one node's share. Start it with {name}=1, "
                f"and give nodes={number}."
            )
    return Share(tuple(level for level in levels if level[0] not in _NODE_LEVELS), match[1])


def extras(request: Request) -> Extras:
    conditions, types, options = [], [], []
    complaints = Complaints()
    for directive in request.job_extra_directives:
        # dask-jobqueue's users write -p cluster='dahu', whose quotes belong to SQL, and -r DATE TIME unquoted.
        if bare := re.fullmatch(
            r"""\s*(-p|--property|-r|--reservation)[ =]\s*([^"'\s].*)""", directive, re.DOTALL
        ):
            directive = shlex.join(bare.groups())
        for option, *values in split_directives([directive], "#OAR "):
            name = _LONG_NAMES.get(option, option)
            if name in _OURS:
                complaints.add(
                    BadInput(f"job_extra_directives: {option} would fight the booking. Use {_OURS[name]}.")
                )
            elif name == "--property":
                conditions += values
            elif name == "--type":
                types += values
            else:
                options.append((option, *values))
    complaints.raise_any()
    return Extras(tuple(conditions), tuple(types), tuple(options))


def job_types(request: Request) -> list[str]:
    types = list(dict.fromkeys([*request.job_types, *extras(request).types]))
    if "noop" in _names(types):
        raise BadInput("The job type 'noop' runs no command. Leave it out.")
    return types


def _names(types: Sequence[str]) -> set[str]:
    return {job_type.partition("=")[0].strip() for job_type in types}


def runs_on_frontend(request: Request) -> bool:
    return not _ON_FRONTEND.isdisjoint(_names(job_types(request)))


def night_type(request: Request) -> str | None:
    """The user's own ``night`` or ``night=noretry``."""
    return next((name for name in job_types(request) if name.partition("=")[0] == "night"), None)


def has_short_form(condition: str) -> bool:
    """Whether it has a bare name, as in ``gros`` or ``cluster=gros``, which only admission rules can expand."""
    unquoted = re.sub(r"'[^']*'", "0", condition)
    terms = re.split(r"\b(?:and|or)\b", unquoted, flags=re.IGNORECASE)
    bare_term = any(
        re.fullmatch(r"[\s(]*(not\s+)?[A-Za-z][\w.-]*[\s)]*", term, re.IGNORECASE) for term in terms
    )
    return bare_term or bool(re.search(r"(=|<>|\b(?:in\s*\(|like\s))\s*[A-Za-z]", unquoted, re.IGNORECASE))


def own_filter(request: Request) -> str | None:
    """The conditions that the user wrote."""
    return _all_of([request.properties, node_share(request).condition, *extras(request).conditions])


def _literal(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def node_filter(
    request: Request, excluded: Collection[str] = (), avoided: Collection[str] = (), with_own: bool = True
) -> str | None:
    """One SQL condition: OAR keeps only the last ``-p``."""
    own = [request.properties, node_share(request).condition, *extras(request).conditions]
    conditions = own if with_own else []
    if request.cluster:
        conditions.append(f"cluster={_literal(request.cluster)}")
    # To OAR, the cores that have no GPU make one more GPU.
    has_gpu = "gpu_count > 0" if GPU_FILTER in avoided else "gpu IS NOT NULL"
    conditions += [has_gpu for level, _ in node_share(request).levels if level == "gpu"]
    per_core = request.memory_per_core_property_name
    if request.memory and request.cores and per_core not in (None, "not_applicable"):
        conditions.append(f"{per_core}>={math.ceil(request.memory / request.cores / 2**20)}")
    if excluded:
        conditions.append(f"network_address NOT IN ({', '.join(map(_literal, sorted(excluded)))})")
    return _all_of(conditions)


def _all_of(conditions: Sequence[str | None]) -> str | None:
    present = [condition for condition in conditions if condition]
    return present[0] if len(present) == 1 else " AND ".join(f"({c})" for c in present) or None


def job_filter(request: Request, excluded: Collection[str] = (), avoided: Collection[str] = ()) -> str | None:
    """``-p`` binds subnets too, which have no cluster, GPU or address: with them, it moves into ``-l``."""
    condition = node_filter(request, excluded, avoided)
    if request.subnets and "}" in (condition or ""):
        raise BadInput(f"With subnets, OAR cannot read the '}}' in {condition!r}. Rewrite it without.")
    return None if request.subnets else condition


def resources(request: Request, window: Window, avoided: Collection[str] = ()) -> str:
    share = "".join(f"/{name}={number}" for name, number in node_share(request).levels)
    common = node_filter(request, window.excluded, avoided) if request.subnets else None
    clusters: list[str | None] = [f"cluster={_literal(name)}" for name, _ in request.nodes.by_cluster]
    conditions = [_all_of([cluster, common]) for cluster in clusters or [None]]
    parts = [
        (f"{{{condition}}}" if condition else "") + f"/nodes={size}{share}"
        for condition, size in zip(conditions, window.sizes, strict=True)
    ]
    walltime = window.walltime
    if request.subnets:
        parts.insert(0, f"slash_22={request.subnets}")
    return f"{'+'.join(parts)},walltime={walltime // 3600}:{walltime // 60 % 60:02}:{walltime % 60:02}"


def date(epoch: float, zone: tzinfo) -> str:
    return f"{datetime.fromtimestamp(epoch, zone):%Y-%m-%d %H:%M:%S}"


def client_zone(start: int, site_zone: tzinfo) -> tzinfo:
    """OAR reads ``-r`` on the client's clock. When the clocks go back, only UTC can name the repeated hour."""
    local = datetime.fromtimestamp(start, site_zone)
    return (
        site_zone if local.replace(fold=0).utcoffset() == local.replace(fold=1).utcoffset() else timezone.utc
    )


def timing_types(submission: Submission, site_zone: tzinfo, now: float) -> list[str]:
    window = submission.window
    if window.booking == "reserve":
        return []
    if night_type(submission.request):
        # The site sets the dates. Only a later night needs ours.
        return [f"postpone={date(window.start, site_zone)}"] if window.start > now + DAY else []
    if window.site_night:
        return ["night"]
    types = ["besteffort"] if window.booking == "besteffort" else []
    if window.start > now:
        types.append(f"postpone={date(window.start, site_zone)}")
    if window.deadline and DEADLINE not in submission.avoided:
        types.append(f"deadline={date(window.deadline, site_zone)}")
        # A job that can no longer meet its deadline would wait for ever.
        types.append(f"expire={date(window.deadline - window.walltime, site_zone)}")
    return types


def warning_lead(submission: Submission) -> int:
    margin = submission.request.margin(submission.window.walltime)
    # OAR makes the job that pre-empts ours wait this long.
    return min(margin, 60) if submission.window.booking == "besteffort" else margin


def options(submission: Submission, site_zone: tzinfo, now: float) -> list[tuple[str, ...]]:
    request, window = submission.request, submission.window
    log = str(submission.log) if PLAIN_PATH.fullmatch(str(submission.log)) else "/dev/null"
    # OAR 3 knows only the long form of --name. A quote in -d would turn the node Suspected.
    needed: list[tuple[str, ...]] = [
        ("--name", submission.name),
        ("-l", resources(request, window, submission.avoided)),
        ("-d", "/"),
    ]
    if window.booking == "reserve":
        needed.append(("-r", date(window.start, client_zone(window.start, site_zone))))
    types = dict.fromkeys([*job_types(request), *timing_types(submission, site_zone, now)])
    needed += [("-t", job_type) for job_type in types]
    notify = f"mail:{submission.mail}" if submission.mail else None
    if submission.hook:
        notify = f"[RUNNING,END,ERROR]exec:{' '.join(submission.hook)}"
    needed += [("--notify", notify)] if notify else []
    optional = {
        "-q": request.queue,
        "--project": request.project,
        "-p": job_filter(request, window.excluded, submission.avoided),
        "-O": log,
        "-E": log,
        "--checkpoint": str(warning_lead(submission)),
    }
    kept = [
        (option, value)
        for option, value in optional.items()
        if value and not any(skip in f"#OAR {option} {value}" for skip in request.job_directives_skip)
    ]
    return [*needed, *kept, *extras(request).options]


def inline_script(submission: Submission) -> str:
    return "exec " + text.shell_line(submission.command)
