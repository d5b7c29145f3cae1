"""How a node's grant is divided among workers, and how many workers make a given size. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dask.utils import format_bytes, parse_bytes
from distributed.deploy.utils import nprocesses_nthreads

from dask_oarnight.gpus import Gpu
from dask_oarnight.options.request import Request
from dask_oarnight.runs.worker_names import node_of

# What the control node keeps for the script and the scheduler.
_CONTROL_SHARE, _LARGEST_CONTROL_RESERVE = 0.25, 16 * 2**30


@dataclass(frozen=True)
class WorkerSize:
    """One worker's threads, memory limit and GPUs."""

    threads: int
    memory: int
    gpus: tuple[Gpu, ...] = ()


def divide(
    request: Request,
    cores: int,
    memory: int,
    gpus: Sequence[Gpu],
    is_control: bool,
    task_size: Sequence[int] | None = None,
) -> tuple[list[WorkerSize], list[str]]:
    """The node's workers, and where they fall short of the request.

    With ``task_size``, each task is a process with that many cores and GPUs, and a thread only waits for it.
    """
    notes = []
    if request.job_cpu and request.cores:
        # The user booked one number on purpose, and wants threads for another.
        cores = request.cores
    elif request.cores and request.cores > cores and not gpus:
        notes.append(f"cores={request.cores} is more than a node was granted: its workers use {cores}.")
    if request.memory and request.memory > memory:
        notes.append(
            f"memory={format_bytes(request.memory)} is more than a node has: the limit follows its {format_bytes(memory)}."
        )
    reserve = min(int(memory * _CONTROL_SHARE), _LARGEST_CONTROL_RESERVE) if is_control else 0
    memory = min(request.memory or memory, memory - reserve)
    if request.one_per_node:
        return [WorkerSize(1, memory, tuple(gpus))], notes
    task_cores, task_gpus = task_size or (1, 1)
    cores = cores if gpus else min(request.cores or cores, cores)
    if task_cores > cores:
        notes.append(f"A node has {cores} cores, not the {task_cores} of one command: it runs one at a time.")
    slots = max(cores // task_cores, 1)
    if gpus:
        shares = _share_out(gpus, task_gpus, request.workers_per_gpu)
        if request.workers_per_gpu > 1 and any(gpu.is_exclusive for gpu in gpus):
            notes.append("A GPU in exclusive mode takes one process: it has one worker, not workers_per_gpu.")
        shares = shares[:slots] if task_cores > 1 else shares
        return [WorkerSize(1, memory // len(shares), share) for share in shares], notes
    processes = request.processes or (1 if task_size else nprocesses_nthreads(cores)[0])
    processes = min(processes, slots) if task_cores > 1 else processes
    if processes > cores:
        notes.append(f"processes={processes} is more than a node's {cores} cores: they share them.")
    base, spare = divmod(max(slots, processes), processes)
    threads = [base + 1 if index < spare else base for index in range(processes)]
    return [WorkerSize(number, memory // processes) for number in threads], notes


def _share_out(gpus: Sequence[Gpu], each: int, workers_per_gpu: int) -> list[tuple[Gpu, ...]]:
    """Each worker's cards. Every card has a worker before any has two, for when only some are started."""
    groups = [tuple(gpus[start : start + each]) for start in range(0, len(gpus) - each + 1, each)]
    shareable = [group for group in groups if not any(gpu.is_exclusive for gpu in group)]
    return groups + shareable * (workers_per_gpu - 1)


@dataclass(frozen=True)
class Target:
    """What ``scale`` or ``adapt`` asks for, in any of its units. A job is a node."""

    workers: float | None = None
    jobs: int | None = None
    memory: str | None = None
    cores: int | None = None


def workers_for(target: Target, order: Sequence[str], granted: Mapping[str, Sequence[int]]) -> int | None:
    """How many workers, taken in that order, reach the target; None if all of them fall short."""
    wanted = (target.workers or 0, target.jobs or 0, target.cores or 0, parse_bytes(target.memory or 0))
    nodes: set[str] = set()
    threads = memory = 0
    for number, name in enumerate([*order, ""]):
        whole_nodes = len(nodes - {node_of(name)})
        reached = (number, whole_nodes, threads, memory)
        if all(have >= want for have, want in zip(reached, wanted, strict=True)):
            return number
        if name:
            nodes.add(node_of(name))
            threads, memory = threads + granted[name][0], memory + granted[name][1]
    return None
