"""Kills a worker's commands if the worker dies, since Dask then starts them again elsewhere.

It runs as a bare script beside the worker, and reads "+SESSION" and "-SESSION" until its input closes.
"""

import os
import signal
import sys


def main() -> None:
    # A batch system may signal every process of the job. This one must go last.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # With -I -S, only the standard library is on the path.
    sys.path.append(os.path.normpath(f"{__file__}/../../.."))
    from dask_oarnight.processes import signal_trees

    sessions: set[int] = set()
    for line in sys.stdin:
        if line[0] == "+":
            sessions.add(int(line[1:]))
        else:
            sessions.discard(int(line[1:]))
    signal_trees(sessions, signal.SIGKILL)


if __name__ == "__main__":
    main()
