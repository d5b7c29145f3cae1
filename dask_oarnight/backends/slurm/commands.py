"""Builds the arguments of ``sbatch`` and ``srun``. Pure functions."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dask_oarnight.backends import queueing
from dask_oarnight.backends.base import (
    WARNING_SIGNAL,
    HeldJob,
    Submission,
    booked_cores,
    hook_name,
    split_directives,
)
from dask_oarnight.backends.queueing import Machine, Option
from dask_oarnight.backends.slurm import limits
from dask_oarnight.errors import BadInput, Complaints
from dask_oarnight.options.request import Request
from dask_oarnight.planning.durations import MINUTE

PREFIX = "#SBATCH"
# Slurm looks at the clock now and then, and signals up to this long before it was asked to.
WARNING_EARLINESS = MINUTE

LOG_OPTIONS = ("-o", "--output", "-e", "--error")
_LONG_NAMES = {
    "-A": "--account",
    "-C": "--constraint",
    "-D": "--chdir",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-W": "--wait",
    "-a": "--array",
    "-b": "--begin",
    "-c": "--cpus-per-task",
    "-e": "--error",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "-x": "--exclude",
}
_OURS = {
    **dict.fromkeys(("--begin", "--deadline"), "reservation"),
    **dict.fromkeys(("--time", "--time-min"), "walltime"),
    "--nodes": "nodes",
    **dict.fromkeys(("--ntasks", "--ntasks-per-node"), "ranks_per_node, or give it to srun in the script"),
    **dict.fromkeys(
        ("--gpus", "--gpus-per-node", "--gpus-per-task"), "gpus, with --gres=gpu:MODEL:N for a model"
    ),
    **dict.fromkeys(("--wrap", "--wait", "--test-only", "--export"), "plain sbatch"),
    **dict.fromkeys(("--clusters", "--cluster-constraint"), "a login node of that cluster, or site"),
    "--cpus-per-task": "cores",
    "--partition": "queue",
    "--job-name": "job_name",
    "--signal": "stop_margin",
    "--requeue": "max_attempts",
    "--array": "one booking per run",
    "--chdir": "the script's own working directory",
}
# By default a job gets the login node's limits on CPU time and memory, which are meant to stop long work.
_OWN_LIMITS = ("--propagate", "NONE")
# What a step is told of itself, and would pass on to the agents' steps.
_OF_THE_STEP = (
    *(
        "SLURM_NNODES",
        "SLURM_NPROCS",
        "SLURM_NTASKS",
        "SLURM_TASKS_PER_NODE",
        "SLURM_STEP_ID",
        "SLURM_STEPID",
    ),
    *("SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_CPU_BIND_VERBOSE"),
)
_MEMORY_BY_PART = {"--mem-per-cpu", "--mem-per-gpu"}
# What a site may demand of any job, however small.
_ADMISSION = ("--account", "--qos", "--constraint", "--wckey", "--licenses")


def _name(option: Option) -> str:
    return _LONG_NAMES.get(option[0], option[0])


def extras(request: Request) -> dict[str, Option]:
    """``job_extra_directives``, by the long name of each option."""
    options = split_directives(request.job_extra_directives, PREFIX)
    complaints = Complaints()
    for option in options:
        # sbatch takes any unambiguous start of a long option.
        if ours := next((name for name in _OURS if name.startswith(_name(option))), None):
            complaints.add(
                BadInput(f"job_extra_directives: {option[0]} would fight the booking. Use {_OURS[ours]}.")
            )
    complaints.raise_any()
    return {_name(option): option for option in options}


def _spelled(option: Option) -> Option:
    """An optional value, as in ``--exclusive=user``, counts only when it is attached."""
    return ("=".join(option),) if option[0].startswith("--") else option


def _minutes(seconds: int) -> str:
    minutes = max(math.ceil(seconds / MINUTE), 1)
    return f"{minutes // 60:02}:{minutes % 60:02}:00"


def _output(log: Path) -> list[Option]:
    # In this option "%" starts a pattern, and a backslash is dropped.
    path = "/dev/null" if "\\" in str(log) else str(log).replace("%", "%%")
    return [("--output", path), ("--open-mode", "append")]


def _timing(submission: Submission, now: float) -> list[Option]:
    """``uts`` is seconds since the epoch. Any other date is read in the caller's zone, clock changes and all."""
    window = submission.window
    options: list[Option] = [("--time", _minutes(window.walltime))]
    if shortest := queueing.shortest_walltime(submission):
        options.append(("--time-min", _minutes(shortest)))
    elif window.deadline:
        # With it, Slurm would not shorten a job to fit a gap. Without it, ``late_check`` ends the wait.
        options.append(("--deadline", f"uts{window.deadline}"))
    if window.start > now:
        options.append(("--begin", f"uts{window.start}"))
    return options


def has_one_thread_per_core(request: Request) -> bool:
    given = extras(request)
    return "nomultithread" in given.get("--hint", ()) or "1" in given.get("--threads-per-core", ())


def cores_asked(request: Request, machines: Sequence[Machine]) -> int | None:
    """None for whole nodes."""
    by_gpus = request.gpus and not request.one_per_node and queueing.cores_for_gpus(machines, request.gpus)
    return booked_cores(request) or by_gpus or None


def known_share(request: Request, machines: Sequence[Machine]) -> dict[str, int]:
    """The least that the job takes of each node, in the resources of ``limits``. What is unknown is left out."""
    given, cores = extras(request), cores_asked(request, machines)
    named = re.search(r"\bgpu(?::[^:,]*[^\d:,][^:,]*)?(?::(\d+))?", given.get("--gres", ("",))[-1])
    share = {limits.NODE: 1, limits.GPU: int(named[1] or 1) if named else request.gpus or 0}
    if "--cpus-per-gpu" not in given and (cores or machines):
        share[limits.CPU] = cores or min(machine.cores for machine in machines)
    if request.memory and not request.job_mem and not given.keys() & {"--mem", *_MEMORY_BY_PART}:
        share[limits.MEMORY] = math.ceil(request.memory / 2**20)
    return share


def _share(request: Request, given: dict[str, Option], machines: Sequence[Machine]) -> list[Option]:
    """What the job takes of each node."""
    cores = cores_asked(request, machines)
    options: list[Option] = []
    # Slurm refuses to be told the cores in two ways.
    if "--cpus-per-gpu" not in given:
        options.append(("--cpus-per-task", str(cores)) if cores else ("--exclusive",))
    if not given.keys() & _MEMORY_BY_PART:
        if request.job_mem:
            options.append(("--mem", request.job_mem))
        elif request.memory:
            options.append(("--mem", f"{math.ceil(request.memory / 2**20)}M"))
        elif not cores:
            options.append(("--mem", "0"))
    if request.gpus:
        options.append(("--gres", f"gpu:{request.gpus}"))
    return options


def _warning(submission: Submission) -> list[Option]:
    """The supervisor keeps its own clock, so the signal is timed not to beat it. It tells of a limit cut later."""
    walltime = submission.window.walltime
    if (queueing.shortest_walltime(submission) or walltime) < 2 * WARNING_EARLINESS:
        return []
    lead = min(max(submission.request.margin(walltime) - WARNING_EARLINESS, 1), 65535)
    return [("--signal", f"B:{WARNING_SIGNAL.name[3:]}@{lead}")]


def _charged_to(request: Request) -> list[Option]:
    return [
        (o, value) for o, value in (("--partition", request.queue), ("--account", request.project)) if value
    ]


def options(
    submission: Submission, excluded: Sequence[str], machines: Sequence[Machine], now: float
) -> list[Option]:
    request, window = submission.request, submission.window
    given, least = extras(request), request.nodes.least
    needed: list[Option] = [
        ("--job-name", submission.name),
        ("--nodes", f"{least}-{window.nodes}" if least < window.nodes else str(window.nodes)),
        *([("--ntasks-per-node", "1")] if cores_asked(request, machines) else []),
        *_timing(submission, now),
        ("--chdir", "/"),
        # When a node fails, the others go on. By default Slurm would start the whole job again.
        ("--no-kill",),
        ("--no-requeue",),
    ]
    optional = [
        *_share(request, given, machines),
        _OWN_LIMITS,
        *_charged_to(request),
        *_warning(submission),
        *_output(submission.log),
    ]
    if excluded:
        optional.append(("--exclude", ",".join(excluded)))
    if submission.mail:
        optional += [("--mail-user", submission.mail), ("--mail-type", "BEGIN,END,FAIL")]
    kept = [option for option in optional if queueing.not_skipped([_spelled(option)], PREFIX, request)]
    merged = {option[0]: option for option in kept}
    for name, option in given.items():
        # sbatch keeps only the last of each option, and these two are lists.
        if name in merged and (name == "--exclude" or (name == "--gres" and "gpu" not in option[-1])):
            option = (name, f"{merged[name][1]},{option[-1]}")
        merged[name] = option
    return [_spelled(option) for option in (*needed, *merged.values())]


def late_check(submission: Submission) -> Option | None:
    """For a job that Slurm does not hold to its window: when to look whether it still waits."""
    window, shortest = submission.window, queueing.shortest_walltime(submission)
    return ("--begin", f"uts{window.deadline - shortest + 1}") if window.deadline and shortest else None


def hook_options(submission: Submission, timing: Option, least: Mapping[str, int]) -> list[Option]:
    """``least`` is what the site demands of any job."""
    nodes = least.get(limits.NODE, 1)
    each = {resource: math.ceil(amount / nodes) for resource, amount in least.items()}
    sizes = {
        limits.CPU: ("--cpus-per-task", "{}"),
        limits.GPU: ("--gres", "gpu:{}"),
        limits.MEMORY: ("--mem", "{}M"),
    }
    options: list[Option] = [
        ("--job-name", hook_name(submission.name)),
        timing,
        ("--ntasks", str(nodes)),
        ("--nodes", str(nodes)),
        *(
            (name, form.format(each[resource]))
            for resource, (name, form) in sizes.items()
            if resource in each
        ),
        _OWN_LIMITS,
        ("--time", _minutes(queueing.HOOK_WALLTIME)),
        ("--chdir", "/"),
        *_charged_to(submission.request),
        *_output(submission.log.with_name("hook.log")),
        *(option for name, option in extras(submission.request).items() if name in _ADMISSION),
    ]
    return [_spelled(option) for option in options]


def step(node: str, command: Sequence[str], request: Request, variables: Iterable[str]) -> list[str]:
    """One step per node, so that each lives and dies alone. ``variables`` names those of the environment."""
    # srun takes options from these. A prologue sets them for the script's own steps, not for ours.
    unset = [word for name in variables if name.startswith("SRUN_") for word in ("-u", name)]
    # All that the job has on the node, without keeping it from the script's own steps.
    whole = queueing.not_skipped([("--mem=0",), ("--cpu-bind=none",)], PREFIX, request)
    return [
        *("env", *unset, "srun"),
        *("--nodes=1", "--ntasks=1", f"--nodelist={node}", "--overlap"),
        *queueing.arguments(whole),
        # The launcher builds the environment. A prologue that found its work half done might skip the rest.
        *("--export=NONE", "--mpi=none", "--chdir=/", "--quiet"),
        *command,
    ]


def entry(job: HeldJob, command: Sequence[str], variables: Iterable[str]) -> list[str]:
    """A step that enters a job from anywhere, and sees the whole of it, as a batch script would."""
    # The caller may be in this job, in another, or in one of their steps.
    callers = [name for name in variables if name.startswith("SLURM_") and not name.startswith("SLURM_CONF")]
    as_a_script = [
        "/usr/bin/env",
        *(word for name in _OF_THE_STEP for word in ("-u", name)),
        f"SLURM_JOB_NODELIST={','.join(job.hosts)}",
        f"SLURM_JOB_NUM_NODES={len(job.hosts)}",
        f"SLURM_JOB_CPUS_PER_NODE={','.join(map(str, job.cores))}",
    ]
    words = step(job.hosts[0], [*as_a_script, *command], Request(), variables)
    words.insert(words.index("srun") + 1, f"--jobid={job.id}")
    return ["env", *(word for name in callers for word in ("-u", name)), *words]
