"""Kills a worker's commands if the worker dies, since Dask then starts them again elsewhere.

It runs as a bare script beside the worker, and reads "+SESSION" and "-SESSION" until its input closes.
"""

import os
import signal
import sys
from collections.abc import Collection


def groups_in(sessions: Collection[int]) -> set[int]:
    """The process groups that still have a live member. ``timeout``, for one, starts its own."""
    if not os.path.exists("/proc/self/stat"):
        return {session for session in sessions if send([session], 0)}
    groups = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.getsid(int(pid)) in sessions:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    state, _, group = file.read().rpartition(b")")[2].split()[:3]
                if state != b"Z":
                    groups.add(int(group))
        except (OSError, ValueError):
            continue
    return groups


def send(groups: Collection[int], number: int) -> bool:
    """Returns whether any of the groups was there."""
    reached = False
    for group in groups:
        try:
            os.killpg(group, number)
        except OSError:
            continue
        reached = True
    return reached


def main() -> None:
    # A batch system may signal every process of the job. This one must go last.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    sessions: set[int] = set()
    for line in sys.stdin:
        (sessions.add if line[0] == "+" else sessions.discard)(int(line[1:]))
    send(sessions, signal.SIGKILL)
    send(groups_in(sessions), signal.SIGKILL)


if __name__ == "__main__":
    main()
