"""The limits that bind this process: the lowest from its own cgroup up, in version 1 or 2. Dask reads only the root's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _levels(controller: str) -> Iterator[Path]:
    with suppress(OSError):  # This is not Linux.
        for line in _OWN.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = _MOUNTS / controller if controllers else _MOUNTS
                yield from (Path(f"{mount}{level}") for level in (Path(group), *Path(group).parents))


def _numbers(level: Path, *names: str) -> list[int]:
    """Empty if there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (level / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def memory_limit() -> float:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (limit for level in _levels("memory") for name in names for limit in _numbers(level, name))
    return min(limits, default=math.inf)


def usable_cores(granted: int) -> int:
    for level in _levels("cpu"):
        if quota := _numbers(level, "cpu.max") or _numbers(level, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            granted = min(granted, math.ceil(quota[0] / quota[1]))
    return granted
