"""Signals a process and all that it has started, and tells how one ended.

A tree is named by its leader, and holds every process in the session or the process group of that id: it
outlives the leader. Only the standard library is imported at the top, for the sake of ``campaigns/guard.py``.
"""

import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_KILL_PATIENCE = 5


def signal_trees(leaders: Collection[int], number: int) -> None:
    """Each member gets the signal once. The caller is spared."""
    # A leader outside a container is seen as 0, and kill() takes -0 and -1 for far more than one group.
    leaders = [leader for leader in leaders if leader > 1]
    members, own_group = live_members(leaders), os.getpgrp()
    # By group where possible, which also reaches a child that has just been forked.
    targets = {-group for group in (*leaders, *members.values()) if group != own_group}
    targets.update(pid for pid, group in members.items() if group == own_group and pid != os.getpid())
    # Leaders first, then by id: a shell that sees its child die goes on to its next command.
    for target in sorted(targets, key=lambda target: (abs(target) not in leaders, abs(target))):
        with suppress(OSError):  # It has ended, or is someone else's.
            os.kill(target, number)


def live_members(leaders: Collection[int]) -> dict[int, int]:
    """The process group of each. A session may have several: ``timeout``, for one, starts its own."""
    members = {}
    for pid in _all_pids():
        with suppress(OSError):  # It has just ended.
            group = os.getpgid(pid)
            if (group in leaders or os.getsid(pid) in leaders) and not _is_zombie(pid):
                members[pid] = group
    return members


def leaders_below(pid: int) -> set[int]:
    """Of the sessions that the process's descendants have started. Its own tree does not hold them."""
    import psutil

    sessions = set()
    with suppress(psutil.Error, OSError):  # It has ended.
        own = os.getsid(pid)
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(OSError):  # So has this one.
                sessions.add(os.getsid(descendant.pid))
        sessions.discard(own)
    return sessions


def adopt_orphans() -> None:
    """Then a process that leaves its parent, or its session, is still the caller's descendant."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants(patience: float) -> None:
    """Kill those of the caller that have not ended by themselves in that time."""
    import psutil

    deadline = time.monotonic() + patience
    while left := psutil.Process().children(recursive=True):
        if time.monotonic() > deadline + _KILL_PATIENCE:
            return  # oarsh is setuid, and cannot be signalled.
        for process in left if time.monotonic() >= deadline else ():
            with suppress(psutil.Error):  # It has ended, or is setuid.
                process.kill()
        psutil.wait_procs(left, timeout=0.2)


def _all_pids() -> list[int]:
    if os.path.exists("/proc/self/stat"):
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    with os.popen("ps -A -o pid=") as listing:
        return [int(line) for line in listing]


def _is_zombie(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].startswith(b" Z")
    except FileNotFoundError:
        return False


def shell_status(code: int) -> int:
    """A shell's form of ``subprocess``'s status, which is negative for a signal."""
    return code if code >= 0 else 128 - code


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"
