"""Reads the output of Slurm's commands, whose dates we ask for in seconds. Pure functions."""

import itertools
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass

from dask_oarnight.backends.base import Job, Node, OverLimit
from dask_oarnight.backends.queueing import Machine, words_of
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.runs.history import Status

# The name comes last, since it may hold anything.
QUEUE_FORMAT = "JobID:|,State:|,StartTime:|,EndTime:|,exit_code:|,Name:"
ACCOUNTING_FORMAT = "JobIDRaw,State,Start,End,ExitCode,JobName"
STOP_FORMAT = "State:|,Reason:|,PreemptTime:"
NODE_FORMAT = "%N|%P|%T|%c|%m|%l|%G"

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDINGS = {
    "CANCELLED": (Status.CANCELLED, "Job {} was cancelled with scancel."),
    "TIMEOUT": (Status.TIMED_OUT, "Slurm killed job {} at the end of its walltime."),
    "DEADLINE": (Status.TIMED_OUT, "Slurm found no room for job {} within its window."),
    "PREEMPTED": (Status.INTERRUPTED, "Job {} was pre-empted by another job."),
    "NODE_FAIL": (Status.INTERRUPTED, "Slurm ended job {} because a node failed."),
    "BOOT_FAIL": (Status.INTERRUPTED, "A node of job {} did not boot."),
    "REVOKED": (Status.INTERRUPTED, "Slurm revoked job {}."),
    "OUT_OF_MEMORY": (Status.INTERRUPTED, "Job {} ran out of memory."),
}
# Not a signal, though Slurm reports it as one.
_LAUNCH_FAILURE = 53
_OUT_OF_SERVICE = ("down", "drain", "fail", "future", "inval")
_UNREACHABLE = re.compile(
    r"Unable to contact|timed out|Zero Bytes|configuration source|configuration file|[Mm]unge|authentication"
)


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    # The longest walltime, if there is one.
    limit: int | None
    machines: list[Machine]
    # Those out of service too.
    names: list[str]


def accepted_job(result: subprocess.CompletedProcess[str], on_node: bool = False) -> str:
    if result.returncode == 0 and (match := re.search(r"^(\d+)(;\S+)?$", result.stdout, re.MULTILINE)):
        return match[1]
    words = words_of(result)
    if result.returncode <= 0 or _UNREACHABLE.search(words):
        raise BackendDown(f"sbatch failed: {words}")
    if re.search(r"MaxSubmit|GrpSubmit", words):
        raise OverLimit(f"Slurm refused the job: {words}")
    if on_node and "permission denied" in words:
        raise OverLimit(f"Slurm takes no job from a node ({words}). Run 'oarnight deploy' on the frontend.")
    raise Refused(f"Slurm refused the job: {words}")


def _rows(output: str, width: int) -> list[list[str]]:
    rows = (line.split("|", width - 1) for line in output.splitlines())
    return [[cell.strip() for cell in row] for row in rows if len(row) == width]


def _epoch(value: str) -> int | None:
    return int(value) if value.isdigit() and int(value) else None


def _job(job_id: str, state: str, start: str, end: str, code: int, signal: int, name: str) -> Job:
    if state in _ENDINGS:
        status, reason = _ENDINGS[state]
    elif state not in ("COMPLETED", "FAILED"):
        return Job(job_id, name, "waiting" if state in _WAITING else "running", _epoch(start), _epoch(end))
    elif signal == _LAUNCH_FAILURE:
        status, reason = Status.FAILED, "Slurm could not launch job {}."
    elif signal:
        status, reason = Status.INTERRUPTED, f"The supervisor of job {{}} was killed by signal {signal}."
    else:
        status, reason = Status.FAILED, f"Job {{}} exited with status {code} and left no account."
    return Job(job_id, name, "ended", _epoch(start), _epoch(end), False, status, reason.format(job_id))


def queued_jobs(output: str) -> dict[str, Job]:
    """``squeue`` gives the raw wait status."""
    return {
        job_id: _job(job_id, state, start, end, int(status) >> 8 & 0xFF, int(status) & 0x7F, name)
        for job_id, state, start, end, status, name in _rows(output, 6)
        if status.isdigit()
    }


def accounted_jobs(output: str) -> dict[str, Job]:
    """The jobs that have ended. The database can list one as running long after Slurm has lost it."""
    jobs = (
        _job(job_id, state.partition(" ")[0], start, end, int(match[1]), int(match[2]), name)
        for job_id, state, start, end, status, name in _rows(output, 6)
        if (match := re.fullmatch(r"(\d+):(\d+)", status))
    )
    return {job.id: job for job in jobs if job.phase == "ended"}


def was_cancelled(output: str) -> bool:
    """While a job's processes live, its state may not say why it ends. So the other causes are ruled out."""
    return any(
        state in ("COMPLETING", "CANCELLED") and reason == "None" and not _epoch(preempted)
        for state, reason, preempted in _rows(output, 3)
    )


def _limit(value: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", value)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def partitions(output: str) -> list[Partition]:
    rows = defaultdict(list)
    for node, partition, *facts in _rows(output, 7):
        rows[partition].append((node, *facts))
    return [
        Partition(
            partition.rstrip("*"),
            partition.endswith("*"),
            _limit(nodes[0][4]),
            [
                _machine(node, cores, memory, gres)
                for node, state, cores, memory, _, gres in nodes
                if not state.startswith(_OUT_OF_SERVICE)
            ],
            [node for node, *_ in nodes],
        )
        for partition, nodes in rows.items()
    ]


def _machine(name: str, cores: str, memory: str, gres: str) -> Machine:
    gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)(?=[(,]|$)", gres)))
    # A site that does not count memory leaves it at 1 MiB.
    megabytes = int(memory.rstrip("+"))
    return Machine(name, int(cores.rstrip("+")), megabytes * 2**20 if megabytes > 1 else None, gpus)


def host_names(expression: str) -> list[str]:
    """Expand a list such as ``gpu1,rack[1-2]n[08-10,12]``."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", expression):
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [_numbers(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    bounds = (part.split("-") for part in ranges.split(","))
    return [f"{n:0{len(ends[0])}}" for ends in bounds for n in range(int(ends[0]), int(ends[-1]) + 1)]


def granted_nodes(node_list: str, cores_per_node: str, details: str) -> list[Node]:
    """From two of the job's variables, and from ``scontrol -d show job``, which alone has each node's memory."""
    cores = [
        int(number)
        for number, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", cores_per_node)
        for _ in range(int(times or 1))
    ]
    memory = {
        host: int(megabytes) * 2**20
        for hosts, megabytes in re.findall(r"\sNodes=(\S+) CPU_IDs=\S* Mem=(\d+)", details)
        for host in host_names(hosts)
        if int(megabytes) > 1
    }
    return [Node(host, n, memory.get(host)) for host, n in zip(host_names(node_list), cores, strict=True)]


def end_of(details: str) -> int | None:
    match = re.search(r"\sEndTime=(\d+)\s", details)
    return int(match[1]) if match else None
