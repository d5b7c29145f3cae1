"""Reads the output of Slurm's commands, whose dates we ask for in seconds. Pure functions."""

import hashlib
import itertools
import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from dask_oarnight.backends import held_jobs
from dask_oarnight.backends.base import HeldJob, Job, Node, OverLimit, StopCause, Unreadable, reading
from dask_oarnight.backends.queueing import Machine, words_of
from dask_oarnight.backends.slurm import waiting
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.runs.states import Status

# The name comes last, since it may hold anything.
QUEUE_FORMAT = "JobID:|,State: ,Reason:|,StartTime:|,EndTime:|,exit_code:|,Name:"
ACCOUNTING_FORMAT = "JobIDRaw,State,Start,End,ExitCode,JobName"
STOP_FORMAT = "State:|,Reason:|,PreemptTime:"
NODE_FORMAT = "%N|%P|%T|%c|%m|%l|%G"

Row = TypeVar("Row")

_WAITING = (
    *("PENDING", "EXPEDITING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"),
    *("RESV_DEL_HOLD", "SPECIAL_EXIT"),
)
_RUNNING = (
    *("RUNNING", "COMPLETING", "CONFIGURING", "RESIZING"),
    *("SIGNALING", "STAGE_OUT", "STOPPED", "SUSPENDED"),
)
_NO_TIME = ("N/A", "NONE", "None", "Unknown", "UNLIMITED", "NOT_SET")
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
# Stands for the end of a job that has no time limit.
_YEAR = 365 * 24 * 3600
_OUT_OF_SERVICE = ("down", "drain", "fail", "future", "inval")
_UNREACHABLE = re.compile(
    r"Unable to contact|timed out|Zero Bytes|configuration source|configuration file|[Mm]unge|authentication"
    r"|temporarily|try again|[Cc]onnect|Unexpected message|standby mode|I/O error|Required node not available"
)
_NODE_UNREACHABLE = re.compile(
    r"Communication connection failure|Connection refused|[Nn]ode failure|Socket timed out.*on node|is not responding"
)


@dataclass(frozen=True)
class Partition:
    """One partition, as sinfo lists it."""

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
    # Only sbatch's own verdict is a refusal. After anything else, the job may exist.
    if result.returncode <= 0 or _UNREACHABLE.search(words) or "sbatch: " not in words:
        raise BackendDown(f"sbatch failed: {words}")
    if re.search(r"MaxSubmit|GrpSubmit", words):
        raise OverLimit(f"Slurm refused the job: {words}")
    if on_node and "permission denied" in words:
        raise OverLimit(f"Slurm takes no job from a node ({words}). Run 'oarnight deploy' on the frontend.")
    raise Refused(f"Slurm refused the job: {words}")


def _rows(command: str, output: str, width: int, parse: Callable[..., Row]) -> list[Row]:
    """``parse`` gets each line's cells. A line that it cannot take is an error."""
    rows = []
    for line in filter(str.strip, output.split("\n")):
        with reading(command, line):
            rows.append(parse(*(cell.strip() for cell in line.split("|", width - 1))))
    return rows


def _epoch(value: str) -> int | None:
    return None if value in _NO_TIME else int(value) or None


def _exit(status: str) -> tuple[int, int]:
    """The code and the signal. squeue gives a raw wait status before 23.02, and nothing if there is none."""
    if ":" in status:
        code, signal = status.split(":")
        return int(code), int(signal)
    raw = int(status or 0)
    return raw >> 8 & 0xFF, raw & 0x7F


def _job(job_id: str, state: str, start: str, end: str, exit_status: str, name: str) -> Job:
    if not re.fullmatch(r"\d+\S*", job_id):
        raise ValueError(job_id)
    # After the state, squeue gives its reason, and sacct who cancelled the job.
    state, _, why = state.partition(" ")
    code, signal = _exit(exit_status)
    if state in _WAITING:
        return Job(job_id, name, "waiting", _epoch(start), _epoch(end), reason=waiting.in_words(why))
    if state in _RUNNING:
        return Job(job_id, name, "running", _epoch(start), _epoch(end))
    if state in _ENDINGS:
        status, reason = _ENDINGS[state]
    elif state not in ("COMPLETED", "FAILED"):
        return Job(job_id, name, "unknown", reason=f"Its state, {state!r}, is new to dask-oarnight.")
    elif signal == _LAUNCH_FAILURE:
        status, reason = Status.FAILED, "Slurm could not launch job {}."
    elif signal:
        status, reason = Status.INTERRUPTED, f"The supervisor of job {{}} was killed by signal {signal}."
    else:
        status, reason = Status.FAILED, f"Job {{}} exited with status {code} and left no account."
    ended = Job(job_id, name, "ended", _epoch(start), _epoch(end), False, status, reason.format(job_id))
    return replace(ended, found_no_room=state == "DEADLINE")


def jobs(command: str, output: str) -> dict[str, Job]:
    """From ``squeue`` or ``sacct``."""
    return {job.id: job for job in _rows(command, output, 6, _job)}


def is_forgotten(result: subprocess.CompletedProcess[str]) -> bool:
    """Whether ``scontrol show job`` says that the controller has no such job."""
    return result.returncode == 1 and "Invalid job id specified" in result.stderr + result.stdout


def stop_cause(output: str) -> StopCause | None:
    """While a job's processes live, its state may not say why it ends. So a deletion is what is left."""

    def cause(state: str, reason: str, preempted: str) -> StopCause | None:
        if _epoch(preempted):
            return "pre-empted"
        if state == "NODE_FAIL":
            return "node failed"
        return "deleted" if state in ("COMPLETING", "CANCELLED") and reason == "None" else None

    return next(iter(_rows("squeue", output, 3, cause)), None)


def is_node_fault(srun_output: str) -> bool:
    return bool(_NODE_UNREACHABLE.search(srun_output)) and "slurm controller" not in srun_output


def version(output: str) -> str:
    if match := re.search(r"^slurm\S* (\d+\.\S+)", output, re.MULTILINE):
        return match[1]
    raise Unreadable("sbatch --version", output)


def configuration_settings(configuration: str) -> dict[str, str]:
    """From ``scontrol show config``."""
    return dict(re.findall(r"^(\S+) *= (.*?) *$", configuration, re.MULTILINE))


def records(listing: str) -> list[dict[str, str]]:
    """From ``scontrol --oneliner show``. A value with spaces is cut at the first."""
    found = (dict(re.findall(r"(?:^| )(\w+)=(\S*)", line)) for line in listing.splitlines())
    return [record for record in found if record]


def usable_cores(node: Mapping[str, str], one_thread_each: bool) -> int:
    """What a job can have of a node in ``scontrol show node``, which may keep some cores for its system."""
    threads = int(node["ThreadsPerCore"])
    usable = int(node.get("CPUEfctv") or int(node["CPUTot"]) - int(node.get("CoreSpecCount", 0)) * threads)
    # A site may count cores, not threads, as its CPUs.
    counts_threads = int(node["CPUTot"]) > int(node["Sockets"]) * int(node["CoresPerSocket"])
    return usable // threads if one_thread_each and counts_threads else usable


def identity(configuration: str) -> str:
    """The name is not enough: every default installation is called "cluster"."""
    settings = configuration_settings(configuration)
    with reading("scontrol show config", configuration):
        name = settings["ClusterName"]
    controller = f"{settings.get('SlurmctldHost[0]')} {settings.get('StateSaveLocation')}"
    return f"{name} ({hashlib.sha256(controller.encode()).hexdigest()[:6]})"


def time_limit(value: str) -> int | None:
    if value in ("infinite", "n/a"):
        return None
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", value)
    if not match:
        raise ValueError(value)
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def partitions(output: str) -> list[Partition]:
    found: dict[str, Partition] = {}

    def add_node(node: str, marked: str, state: str, cores: str, memory: str, limit: str, gres: str) -> None:
        name = marked.rstrip("*")
        partition = found.setdefault(name, Partition(name, marked != name, time_limit(limit), [], []))
        partition.names.append(node)
        if not state.startswith(_OUT_OF_SERVICE):
            partition.machines.append(_machine(node, cores, memory, gres))

    _rows("sinfo", output, 7, add_node)
    if not found:
        raise Unreadable("sinfo", output)
    return list(found.values())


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


def held_job(details: str, now: float) -> HeldJob:
    """From ``scontrol -d show job``."""
    job_ids = re.findall(r"^JobId=(\d+)", details, re.MULTILINE)
    if len(job_ids) > 1:
        raise Refused(f"job: that id stands for several jobs. Give one of them, such as {job_ids[0]}.")
    with reading("scontrol show job", details):
        (owner,), (state,) = (
            re.findall(rf"^ +{key}=([^\s(]+)", details, re.MULTILINE) for key in ("UserId", "JobState")
        )
        is_coming = state in (*_WAITING, "CONFIGURING")
        held_jobs.check(
            job_ids[0], owner, state, "running" if state == "RUNNING" else "waiting" if is_coming else "ended"
        )
        cores = {
            host: len(_numbers(cpus))
            for hosts, cpus in re.findall(r"\sNodes=(\S+) CPU_IDs=(\S+)", details)
            for host in host_names(hosts)
        }
        if not cores:
            raise ValueError(details)
    return HeldJob(job_ids[0], tuple(cores), end_of(details) or now + _YEAR, tuple(cores.values()))
