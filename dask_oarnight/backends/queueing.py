"""What batch systems have in common when users can only queue: Slurm and PBS."""

import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from dask_oarnight import text
from dask_oarnight.backends.base import Backend, Submission, booked_cores
from dask_oarnight.errors import BackendDown, Complaints, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.slots import Availability, NodeSchedule

Option = tuple[str, ...]

HOOK_WALLTIME = 10 * 60


@dataclass(frozen=True)
class Machine:
    """A node in service."""

    name: str
    cores: int
    memory: int | None = None
    gpus: int = 0
    idle: bool = True

    def suits(self, request: Request) -> bool:
        return (
            self.cores >= (booked_cores(request) or 1)
            and self.gpus >= (request.gpus or 0)
            and (self.memory is None or bool(request.job_mem) or self.memory >= (request.memory or 0))
        )


class QueueingBackend(Backend):
    """What Slurm and PBS share: jobs wait in a queue, and users make no reservations."""

    reserves = False
    hook_is_a_job = True

    def hook_problem(self, hook: Sequence[str]) -> str | None:
        return None

    def _what_only_oar_has(self, request: Request, way_to_select: str) -> Complaints:
        complaints = Complaints()
        if request.booking in ("reserve", "besteffort"):
            complaints.add(
                Refused(
                    f"booking={request.booking!r} is not available on {self.title}. Leave booking out for a batch "
                    "job that is held to its window, and name the site's pre-emptible queue, if any, with queue."
                )
            )
        per_core = request.memory_per_core_property_name not in (None, "not_applicable")
        unavailable = {
            "cluster": (request.cluster, way_to_select),
            "nodes by cluster": (request.nodes.by_cluster, f"Give nodes as a number. {way_to_select}"),
            "properties": (request.properties, way_to_select),
            "job_types": (request.job_types, "Leave it out, or use job_extra_directives."),
            "subnets": (request.subnets, "Leave it out."),
            "memory_per_core_property_name": (per_core, "Leave it out: memory is enough."),
        }
        for option, (given, way_out) in unavailable.items():
            if given:
                complaints.add(Refused(f"{self.title} cannot honour {option}, which is for OAR. {way_out}"))
        return complaints

    def _availability(self, machines: Iterable[Machine], excluded: Collection[str]) -> Availability:
        """Other jobs' limits say little about when they will end, so no node is taken to be booked."""
        usable = without(machines, excluded)
        return Availability(
            [NodeSchedule(machine.name, "", [[]], machine.cores) for machine in usable],
            cluster_cores={"": sum(machine.cores for machine in usable)},
            blind=f"{self.title} does not say when nodes will be free",
        )


def suitable(machines: Sequence[Machine], request: Request) -> list[Machine]:
    """Slurm and PBS may accept a job that no node can run, and keep it for ever."""
    found = [machine for machine in machines if machine.suits(request)]
    if machines and not found:
        asked = _size(booked_cores(request) or 1, request.gpus or 0, request.memory)
        sizes = sorted({(m.cores, m.gpus, m.memory or 0) for m in machines}, reverse=True)
        raise Refused(
            f"No node in service has {asked}. They have {' or '.join(_size(*size) for size in sizes[:4])}. "
            "Lower cores, gpus or memory, or name another queue."
        )
    return found


def cores_for_gpus(machines: Iterable[Machine], gpus: int) -> int:
    """The cores that go with that many GPUs, on the node that has the fewest for each."""
    shares = (machine.cores * gpus // machine.gpus for machine in machines if machine.gpus >= gpus)
    return max(min(shares, default=gpus), 1)


def _size(cores: int, gpus: int, memory: int | None) -> str:
    parts = [
        text.count(cores, "core"),
        gpus and text.count(gpus, "GPU"),
        memory and f"{memory / 2**30:.1f} GiB",
    ]
    return ", ".join(str(part) for part in parts if part)


def short_name(host: str) -> str:
    return host.partition(".")[0]


def without(machines: Iterable[Machine], excluded: Collection[str]) -> list[Machine]:
    unwanted = set(map(short_name, excluded))
    return [machine for machine in machines if short_name(machine.name) not in unwanted]


def shortest_walltime(submission: Submission) -> int | None:
    """How far the batch system may shorten the job to fit it in. A walltime that the user gave stays."""
    return None if submission.request.walltime else submission.window.walltime // 2


def hook_script(submission: Submission, job_id: str) -> str:
    return "exec " + text.shell_line([*(submission.hook or ()), job_id, submission.name, "END"])


def output_notes(given: Iterable[Option], names: Collection[str]) -> list[str]:
    return [
        f"{option[-1]} gets the batch system's own messages, and the place of the run's logs."
        for option in given
        if option[0] in names
    ][:1]


def not_skipped(options: Iterable[Option], prefix: str, request: Request) -> list[Option]:
    skips = request.job_directives_skip
    return [option for option in options if not any(skip in " ".join((prefix, *option)) for skip in skips)]


def header(options: Iterable[Option], prefix: str) -> str:
    return "\n".join(f"{prefix} {text.shell_line(option)}" for option in options)


def arguments(options: Iterable[Option]) -> list[str]:
    return [word for option in options for word in option]


def words_of(result: subprocess.CompletedProcess[str]) -> str:
    """The command's own complaint on one line, without the usage text that may follow it."""
    said = (result.stderr.strip() or result.stdout).partition("\nusage:")[0]
    lines = dict.fromkeys(line.strip() for line in said.splitlines())
    return " ".join(" ".join(lines).split())[:1000] or f"it exited with status {result.returncode}"


def failure(result: subprocess.CompletedProcess[str]) -> BackendDown:
    return BackendDown(f"{result.args[0]} failed: {words_of(result)}")
