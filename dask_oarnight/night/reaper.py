"""In a job that the user holds, does for the supervisor or an agent what the job's end would do for ours.

It stands above that process, ends whatever is left when it has gone, and shows onlookers that the attempt is alive.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NoReturn

from dask_oarnight import backends, processes
from dask_oarnight.errors import OARNightError
from dask_oarnight.runs import claims
from dask_oarnight.runs.folder import RunFolder

_MARK = "OARNIGHT_HAS_REAPER"
# For an agent whose supervisor was killed: to tidy up, and to bring files home.
_TIDYING, _STAGING = 5, 300


def is_needed(folder: RunFolder, role: str) -> bool:
    return role in ("supervise", "agent") and _MARK not in os.environ and bool(folder.request.job)


def reap(folder: RunFolder, role: str, number: int) -> NoReturn:
    """Run this same command again, as a child."""
    if role == "agent":
        sys.exit(_run_below(0))
    detaches = not backends.load(folder.record.backend, folder.state_directory).ends_what_is_left
    if detaches:
        _detach(folder, number)
    request = folder.request
    with claims.claim(folder.presence(number), patience=0):
        code = _run_below(_STAGING if request.stage_out or request.job_script_epilogue else _TIDYING)
        if detaches:  # What the prologue started is no longer below us.
            processes.signal_trees({os.getsid(0)}, signal.SIGKILL)
    _account_for_a_kill(folder, number)
    sys.exit(code)


def _detach(folder: RunFolder, number: int) -> None:
    """Let the command that brought us here return, so that nothing of ours stays on the frontend."""
    folder.presence(number).mkdir(exist_ok=True)
    signal.signal(signal.SIGHUP, lambda *_: None)
    if os.fork():
        os._exit(0)


def _run_below(patience: float) -> int:
    """``patience`` is for what outlives a child that was killed."""
    processes.adopt_orphans()
    child = subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=os.environ | {_MARK: "1"})
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: os.kill(child.pid, received))
    while (ended := os.wait())[0] != child.pid:
        continue
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    processes.end_descendants(patience if child.returncode < 0 else 0)
    return processes.shell_status(child.returncode)


def _account_for_a_kill(folder: RunFolder, number: int) -> None:
    from dask_oarnight.booking.backlog import tell_from_node
    from dask_oarnight.tracking.refresh import refresh_status

    with suppress(OARNightError, OSError):  # The next onlooker does it.
        if not folder.history().attempt(number).ended:
            refresh_status(folder)
            tell_from_node(folder, number)
