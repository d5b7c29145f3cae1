"""What a site allows one job, and the window that fits. Slurm accepts a job that is beyond it, and never starts it.

Pure functions.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dask_oarnight import text
from dask_oarnight.backends.base import Window, reading
from dask_oarnight.backends.slurm import parsing
from dask_oarnight.errors import Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.durations import MINUTE

NODE, CPU, GPU, MEMORY = "node", "cpu", "gres/gpu", "mem"
_WALL, _PER_JOB, _PER_NODE = "MaxWall", "MaxTRESPerJob", "MaxTRESPerNode"
_MINUTES, _LEAST = "MaxTRESMinsPerJob", "MinTRESPerJob"
_OF_AN_ACCOUNT = (_WALL, _PER_JOB, _PER_NODE, _MINUTES, "GrpTRES")
_OF_A_QOS = (*_OF_AN_ACCOUNT, _LEAST, "MaxTRESPerUser", "MaxTRESPerAccount")
QOS_FORMAT = ",".join(("Name", "Flags", *_OF_A_QOS))
USER_FORMAT = ",".join(
    ("DefaultAccount", "Cluster", "Account", "Partition", "QOS", "DefaultQOS", *_OF_AN_ACCOUNT)
)
_OPTIONS = {NODE: "nodes", CPU: "cores", GPU: "gpus", MEMORY: "memory"}


@dataclass(frozen=True)
class Limit:
    """One setting, for one resource."""

    # Such as "QOS long".
    owner: str
    name: str
    resource: str
    # Seconds of walltime, or a number of the resource. Memory is in MiB.
    amount: int
    # As Slurm shows it.
    shown: str

    @property
    def is_least(self) -> bool:
        return self.name in (_LEAST, "MinNodes")

    def __str__(self) -> str:
        return f"{self.owner} has {self.shown}"


@dataclass(frozen=True)
class Qos:
    """A quality of service."""

    flags: list[str]
    limits: list[Limit]


@dataclass(frozen=True)
class Association:
    """The user's standing in one account."""

    is_default: bool
    account: str
    # Empty for all.
    partition: str
    default_qos: str
    limits: list[Limit]


@dataclass(frozen=True)
class Accounting:
    """What the database says. It is empty where there is none, or where it enforces nothing."""

    qualities: Mapping[str, Qos]
    associations: Sequence[Association]


def _amount(value: str) -> int:
    """Memory has a unit."""
    number, unit = value.rstrip("KMGTP"), value.lstrip("0123456789.") or "M"
    return int(float(number) * 1024.0 ** ("KMGTP".index(unit) - 1))


def _limits(owner: str, names: Sequence[str], cells: Sequence[str]) -> Iterator[Limit]:
    for name, cell in zip(names, cells, strict=True):
        if name == _WALL and cell:
            yield Limit(owner, name, "", parsing.time_limit(cell) or 0, f"{name}={cell}")
        for resource, value in re.findall(r"([^,=]+)=([^,]+)", cell):
            if resource in _OPTIONS:
                yield Limit(owner, name, resource, _amount(value), f"{name}={resource}={value}")


def accounting(qos_listing: str, user_listing: str, cluster: str) -> Accounting:
    """From ``sacctmgr``."""
    qualities, associations = {}, []
    with reading("sacctmgr", qos_listing):
        for name, flags, *cells in (line.split("|") for line in qos_listing.splitlines()):
            qualities[name] = Qos(flags.split(","), list(_limits(f"QOS {name}", _OF_A_QOS, cells)))
    with reading("sacctmgr", user_listing):
        for line in user_listing.splitlines():
            default, own_cluster, account, partition, allowed, qos, *cells = line.split("|")
            qos = qos or (allowed if allowed in qualities else "normal")
            limits = list(_limits(f"Account {account}", _OF_AN_ACCOUNT, cells))
            if own_cluster == cluster.lower():
                associations.append(Association(account == default, account, partition, qos, limits))
    return Accounting(qualities, associations)


def in_force(
    partition: parsing.Partition,
    settings: Mapping[str, str],
    known: Accounting | None,
    account: str | None,
    qos_name: str | None,
) -> list[Limit]:
    """Of each kind, Slurm heeds only the first that is set. ``known`` is None if the database would not tell."""
    own = [
        each
        for each in (known.associations if known else ())
        if (each.account == account.lower() if account else each.is_default)
        if each.partition in ("", partition.name)
    ]
    association = max(own, key=lambda each: each.partition, default=None)
    qualities, nothing = known.qualities if known else {}, Qos([], [])
    qos = qualities.get(qos_name or (association.default_qos if association else ""), nothing)
    of_partition = qualities.get(settings.get("QoS", ""), nothing)
    ranked = [qos, of_partition] if "OverPartQOS" in qos.flags else [of_partition, qos]
    first: dict[tuple[str, str], Limit] = {}
    for limit in (*ranked[0].limits, *ranked[1].limits, *(association.limits if association else ())):
        first.setdefault((limit.name, limit.resource), limit)
    # A QOS that we cannot read may lift any of the partition's.
    lifted = (
        ["PartitionTimeLimit", "PartitionMaxNodes", "PartitionMinNodes"] if qos_name and not known else []
    )
    return [*first.values(), *_of_partition(partition, settings, [*lifted, *qos.flags, *of_partition.flags])]


def _of_partition(
    partition: parsing.Partition, settings: Mapping[str, str], lifted: list[str]
) -> Iterator[Limit]:
    owner = f"Partition {partition.name}"
    if partition.limit and "PartitionTimeLimit" not in lifted:
        yield Limit(owner, _WALL, "", partition.limit, f"MaxTime={_typed(partition.limit)}:00")
    for name in ("MaxNodes", "MinNodes"):
        if settings.get(name, "").isdigit() and f"Partition{name}" not in lifted:
            yield Limit(owner, name, NODE, int(settings[name]), f"{name}={settings[name]}")


def _typed(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}"


def _other_way(limit: Limit) -> str:
    if limit.owner.startswith("Partition"):
        return "name another queue"
    return "name another QOS with job_extra_directives=['--qos=NAME']"


def _too_much(limit: Limit, asked: int) -> Refused:
    amount = f"{asked} MiB" if limit.resource == MEMORY else asked
    verb = "Raise" if limit.is_least else "Lower"
    options = _OPTIONS[limit.resource]
    options += " or nodes" if limit.resource != NODE and limit.name != _PER_NODE else ""
    return Refused(
        f"{limit}, and the job asks for {amount}, so Slurm would never start it. "
        f"{verb} {options}, or {_other_way(limit)}."
    )


def fit(window: Window, request: Request, share: Mapping[str, int], limits: Iterable[Limit]) -> Window:
    """``share`` is what the job is known to take of each node. What the user left open shrinks; the rest is refused."""
    least = request.nodes.least
    # The time that is allowed can depend on the nodes.
    for limit in sorted(limits, key=lambda limit: limit.name in (_WALL, _MINUTES)):
        each = share.get(limit.resource)
        if limit.name == _WALL:
            window = _within_time(window, request, limit, limit.amount)
        elif each is None:
            continue
        elif limit.is_least:
            if each * least < limit.amount:
                raise _too_much(limit, each * least)
        elif not each:
            continue
        elif limit.name == _MINUTES:
            window = _within_time(window, request, limit, limit.amount // (each * window.nodes) * MINUTE)
        elif (asked := each if limit.name == _PER_NODE else each * least) > limit.amount:
            raise _too_much(limit, asked)
        elif limit.name != _PER_NODE and (most := limit.amount // each) < window.nodes:
            note = f"{limit}, so the job asks for {text.count(most, 'node')} at most."
            window = replace(window, sizes=(most,), notes=(*window.notes, note))
    return window


def _within_time(window: Window, request: Request, limit: Limit, allowed: int) -> Window:
    if window.walltime <= allowed:
        return window
    if request.walltime or not allowed:
        raise Refused(
            f"{limit}: it allows {text.duration(allowed)}, not {text.duration(window.walltime)}. "
            f"Give walltime='{_typed(allowed)}' (max_attempts adds more jobs), or {_other_way(limit)}."
        )
    note = f"{limit}, so the job lasts {text.duration(allowed)} at most. max_attempts adds more jobs."
    return replace(window, end=window.start + allowed, notes=(*window.notes, note))


def smallest_job(limits: Iterable[Limit]) -> dict[str, int]:
    """What any job must ask for, by resource."""
    least: dict[str, int] = {}
    for limit in limits:
        if limit.is_least and limit.amount:
            least[limit.resource] = max(limit.amount, least.get(limit.resource, 0))
    return least
