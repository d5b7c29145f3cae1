"""What the kernel tells of a lack of memory."""

import re
import resource
import signal
from contextlib import suppress

from dask_oarnight import text
from dask_oarnight.night.inspection import cgroups
from dask_oarnight.processes import shell_status
from dask_oarnight.runs import files


def _figure(path: str, name: str) -> int:
    with suppress(OSError):  # This is not Linux, or the process has ended.
        if found := re.search(rf"^{name}:?\s+(\d+)".encode(), files.read_bytes(path), re.MULTILINE):
            return int(found[1])
    return 0


def kills() -> int:
    """How many processes the kernel has killed on this node for lack of memory, its own or a cgroup's."""
    return _figure("/proc/vmstat", "oom_kill")


def kill_of_child(code: int, kills_before: int) -> str | None:
    """If the kernel killed that child of this process, what follows its name."""
    if shell_status(code) != 128 + signal.SIGKILL or kills() == kills_before:
        return None
    return killed_by_the_kernel(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def peak(pid: int) -> int:
    return 1024 * _figure(f"/proc/{pid}/status", "VmHWM")


def killed_by_the_kernel(peak: int) -> str:
    """What follows the name of the victim, which was in this process's cgroup."""
    total, limit = 1024 * _figure("/proc/meminfo", "MemTotal"), cgroups.memory_limit()
    bound = (
        f"the job's cgroup allows {text.size(limit)}" if limit < total else f"the node has {text.size(total)}"
    )
    return f"was killed by the kernel for lack of memory. It had reached {text.size(peak)}, and {bound}."
