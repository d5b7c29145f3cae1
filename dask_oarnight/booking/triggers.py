"""How a job gets the booker run: by the batch system's hook, over ssh, or on its own node."""

import hashlib
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.backends.base import Backend, call
from dask_oarnight.errors import BackendDown, OARNightError
from dask_oarnight.options import config
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.tracking import missed_nights


def hook_command(backend: Backend, run_launcher: Path, create: bool = True) -> list[str] | None:
    """What the batch system should run at the job's start and end, if it can run anything."""
    direct = launcher.command(run_launcher, "wake")
    if not backend.hook_problem(direct):
        return direct
    # The state directory's path may be too fancy for the batch system, where the usual one is not.
    digest = hashlib.sha256(bytes(run_launcher)).hexdigest()[:16]
    alias = StatePaths(config.default_state_directory()).hooks / digest
    if backend.hook_problem(indirect := launcher.command(alias, "wake")):
        return None
    if create:
        alias.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.first_to_mark(alias, str(run_launcher))
    return indirect


def needs_hook(request: Request, backend: Backend, attempt: int) -> bool:
    """A hook that is a job costs a place in the queue, so it needs a next job to book or news to send."""
    if not backend.hook_is_a_job:
        return not batch_mail(request, backend)
    has_news = any(not target.startswith("mail:") for target in request.notify)
    return attempt < request.max_attempts or has_news or missed_nights.is_a_night(request.reservation)


def drop_hooks(backend: Backend, attempts: Sequence[Attempt]) -> None:
    """Withdraw hooks that have nothing left to do. One that stays finds that out, and ends."""
    for attempt in attempts:
        if attempt.submitting and attempt.submitting.hook:
            with suppress(OARNightError):  # A hook that stays finds nothing to do.
                backend.drop_hook(attempt.submitting.job_name)


def wake_command(backend: Backend, folder: RunFolder) -> list[str]:
    """What a supervisor runs to have the backlog booked."""
    direct = launcher.command(folder.launcher, "wake")
    # A run that was started from inside its job may have no frontend but this node.
    is_here = backend.hook_is_a_job or (folder.request.job and folder.record.frontend == socket.getfqdn())
    return direct if is_here else over_ssh(str(folder.record.frontend), direct)


def hand_to_frontend(backend: Backend, folder: RunFolder, arguments: Sequence[str]) -> bool:
    """On a node that may not be allowed to submit, wake the booker over ssh. Returns whether that was done."""
    if backend.nodes_submit or not backend.in_job():
        return False
    command = over_ssh(str(folder.record.frontend), launcher.command(folder.launcher, "wake", *arguments))
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL).returncode == 0
    except OSError as error:
        print(f"Cannot run ssh: {error.strerror}.", file=sys.stderr)
        return False


def batch_mail(request: Request, backend: Backend) -> str | None:
    """The address for the batch system to write to. OAR takes one ``--notify``: a mail or our hook."""
    addresses = [target[5:] for target in request.notify if target.startswith("mail:")]
    if not addresses or not backend.real_nodes:
        return None
    if request.max_attempts > 1 and not backend.hook_is_a_job and sendmail():
        return None
    return ",".join(addresses)


def sendmail() -> str | None:
    return shutil.which("sendmail") or shutil.which("/usr/sbin/sendmail")


def over_ssh(host: str, command: list[str]) -> list[str]:
    return ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "--", host, text.shell_line(command)]


def ssh_problem(host: str) -> str | None:
    """Why a node could not log in here. It shares our keys, so trying from here is a fair test."""
    try:
        result = call(over_ssh(host, ["true"]), patience=1 / 3)
    except BackendDown as error:
        return str(error)
    return f"'ssh {host}' fails: {' '.join(result.stderr.split())}" if result.returncode else None
