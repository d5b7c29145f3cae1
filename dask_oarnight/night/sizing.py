"""How a node's grant is divided among workers. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from dask.utils import format_bytes
from distributed.deploy.utils import nprocesses_nthreads

from dask_oarnight.request import Request

# What the control node keeps for the script and the scheduler.
_CONTROL_SHARE, _LARGEST_CONTROL_RESERVE = 0.25, 16 * 2**30


@dataclass(frozen=True)
class WorkerSize:
    threads: int
    memory: int
    gpu: str | None = None


def divide(
    request: Request,
    cores: int,
    memory: int,
    gpus: Sequence[str],
    is_control: bool,
    task_size: Sequence[int] | None = None,
) -> tuple[list[WorkerSize], list[str]]:
    """The node's workers, and where they fall short of the request.

    With ``task_size``, each task is a process with that many cores and GPUs, and a thread only waits for it.
    """
    notes = []
    if request.cores and request.cores > cores and not gpus:
        notes.append(f"cores={request.cores} is more than a node was granted: its workers use {cores}.")
    if request.memory and request.memory > memory:
        notes.append(
            f"memory={format_bytes(request.memory)} is more than a node has: the limit follows its {format_bytes(memory)}."
        )
    reserve = min(int(memory * _CONTROL_SHARE), _LARGEST_CONTROL_RESERVE) if is_control else 0
    memory = min(request.memory or memory, memory - reserve)
    task_cores, task_gpus = task_size or (1, 1)
    cores = cores if gpus else min(request.cores or cores, cores)
    if task_cores > cores:
        notes.append(f"A node has {cores} cores, not the {task_cores} of one command: it runs one at a time.")
    slots = max(cores // task_cores, 1)
    if gpus:
        shares = [",".join(gpus[i : i + task_gpus]) for i in range(0, len(gpus) - task_gpus + 1, task_gpus)]
        shares = shares[:slots] if task_cores > 1 else shares
        return [WorkerSize(1, memory // len(shares), share) for share in shares], notes
    processes = request.processes or (1 if task_size else nprocesses_nthreads(cores)[0])
    processes = min(processes, slots) if task_cores > 1 else processes
    if processes > cores:
        notes.append(f"processes={processes} is more than a node's {cores} cores: they share them.")
    base, spare = divmod(max(slots, processes), processes)
    return [WorkerSize(base + (index < spare), memory // processes) for index in range(processes)], notes
