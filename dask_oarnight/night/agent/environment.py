"""The variables that workers need before they exist. They are forks of the agent, so it takes them itself."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dask_oarnight import backends
from dask_oarnight.backends.base import apply
from dask_oarnight.gpus import CORES, THREAD_POOLS, gpu_threads
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.launcher import AGENT_DEFAULTS, agent_defaults

_PREFIX = "distributed.nanny.pre-spawn-environ."
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
_NO_BINDING = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
# No library has read these yet. Any other may be one that only a new interpreter heeds.
_STILL_UNREAD = {*_ONE_THREAD, *THREAD_POOLS, CORES}


def dask_settings(folder: RunFolder) -> dict[str, object]:
    """Dask takes either spelling of a key."""
    return {
        key.replace("pre_spawn_environ", "pre-spawn-environ").replace(
            "processing_method", "processing-method"
        ): value
        for key, value in files.read_json(folder.dask_settings).items()
    }


def keep_launchers_here(folder: RunFolder, node: str, cores: int, scratch: Path) -> None:
    """``srun`` or ``mpiexec`` in a task, a command or a rank stays on this node, with that one's cores."""
    request, backend = folder.request, backends.load(folder.record.backend, folder.state_directory)
    if folder.record.task_size and not request.one_per_node:
        cores = folder.record.task_size[0]
    with suppress(OSError):  # The check of the scratch disk tells.
        apply(backend.for_tasks(node, max(cores // (request.ranks_per_node or 1), 1), scratch), os.environ)
    # Each of the node's tasks would bind its first rank to the same core.
    for name in () if request.one_per_node else _NO_BINDING:
        os.environ.setdefault(name, "none")


def prepare(
    folder: RunFolder, settings: Mapping[str, object], cores: int, for_observer: Mapping[str, str]
) -> None:
    """Set what a nanny would before it spawns a worker. If that comes too late, this process starts again."""
    chosen = {key.removeprefix(_PREFIX): value for key, value in settings.items() if key.startswith(_PREFIX)}
    # A nanny gives these precedence, unless the variable is already set, as it would be by the time it looks.
    for key, value in settings.items():
        name = key.removeprefix("distributed.nanny.environ.")
        if name != key and (name in chosen or name in AGENT_DEFAULTS or name in _STILL_UNREAD):
            chosen[name] = value
    defaults = agent_defaults(folder.request)
    if folder.request.one_per_node:
        threads = {CORES: str(cores)}
    else:
        threads = _ONE_THREAD | gpu_threads.variables(folder.request, cores, folder.record.task_size, chosen)
    before = dict(os.environ)
    for name, value in {**defaults, **threads, **chosen}.items():
        if os.environ.get(name) == defaults.get(name):
            os.environ.pop(name, None)
        if value is not None:
            os.environ.setdefault(name, str(value))
    os.environ.update(for_observer)
    changed = {name for name, _ in before.items() ^ os.environ.items()}
    if changed - _STILL_UNREAD:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    os.environ["PYTHONUNBUFFERED"] = "1"
