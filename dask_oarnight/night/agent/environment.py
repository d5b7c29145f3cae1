"""The variables that workers need before they exist. They are forks of the agent, so it takes them itself."""

import os
import sys
from collections.abc import Mapping

from dask_oarnight.night.agent import gpu_threads
from dask_oarnight.night.common.gpus import CORES, THREAD_POOLS
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.launcher import AGENT_DEFAULTS

_PREFIX = "distributed.nanny.pre-spawn-environ."
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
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
    for_gpus = gpu_threads.variables(folder.request, cores, folder.record.task_size, chosen)
    before = dict(os.environ)
    for name, value in {**AGENT_DEFAULTS, **_ONE_THREAD, **for_gpus, **chosen}.items():
        if os.environ.get(name) == AGENT_DEFAULTS.get(name):
            os.environ.pop(name, None)
        if value is not None:
            os.environ.setdefault(name, str(value))
    os.environ.update(for_observer)
    changed = {name for name, _ in before.items() ^ os.environ.items()}
    if changed - _STILL_UNREAD:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    os.environ["PYTHONUNBUFFERED"] = "1"
