"""How many threads the libraries of a GPU worker start. It imports no Dask: NumPy reads them as it loads."""

import os
from collections.abc import Mapping, Sequence

from dask_oarnight.gpus import CORES, THREAD_POOLS
from dask_oarnight.options.request import Request


def cores_per_worker(request: Request, cores: int, task_size: Sequence[int] | None) -> int:
    """Its cards' share of the node's cores, unless a campaign's commands ask for a number."""
    task_cores, task_gpus = task_size or (1, 1)
    if task_cores > 1:
        return task_cores
    if request.job_cpu and request.cores:
        cores = request.cores
    return max(cores * task_gpus // ((request.gpus or 1) * request.workers_per_gpu), 1)


def variables(
    request: Request, cores: int, task_size: Sequence[int] | None, chosen: Mapping[str, object]
) -> dict[str, str]:
    """Defaults for the workers. ``chosen`` are the variables in the user's Dask settings."""
    if not request.gpus:
        return {}
    share = str(cores_per_worker(request, cores, task_size))
    # PyTorch and OpenBLAS prefer the other two, which would then override the user's number.
    own = str(os.environ.get("OMP_NUM_THREADS") or chosen.get("OMP_NUM_THREADS"))
    return dict.fromkeys(THREAD_POOLS, own if own.isdigit() else share) | {CORES: share}
