"""How a job gets the booker run on the submitting host, since nodes cannot submit."""

import hashlib
import shutil
from pathlib import Path

from dask_oarnight import config, text
from dask_oarnight.backends.base import Backend, call
from dask_oarnight.errors import BackendDown
from dask_oarnight.request import Request
from dask_oarnight.runs import files, launcher


def hook_command(backend: Backend, run_launcher: Path, create: bool = True) -> list[str] | None:
    """What the batch system should run at the job's start and end, if it can run anything."""
    direct = launcher.command(run_launcher, "wake")
    if not backend.hook_problem(direct):
        return direct
    # The state directory's path may be too fancy for the batch system, where the usual one is not.
    digest = hashlib.sha256(bytes(run_launcher)).hexdigest()[:16]
    alias = config.default_state_directory() / "hooks" / digest
    if backend.hook_problem(indirect := launcher.command(alias, "wake")):
        return None
    if create:
        alias.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.first_to_mark(alias, str(run_launcher))
    return indirect


def batch_mail(request: Request, backend: Backend) -> str | None:
    """The address for the batch system to write to. OAR takes one ``--notify``: a mail or our hook."""
    addresses = [target[5:] for target in request.notify if target.startswith("mail:")]
    if not addresses or not backend.real_nodes or (request.max_attempts > 1 and sendmail()):
        return None
    return ",".join(addresses)


def sendmail() -> str | None:
    return shutil.which("sendmail") or shutil.which("/usr/sbin/sendmail")


def over_ssh(host: str, command: list[str]) -> list[str]:
    return ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "--", host, text.shell_line(command)]


def ssh_problem(host: str) -> str | None:
    """Why a node could not log in here. It shares our keys, so trying from here is a fair test."""
    try:
        result = call(over_ssh(host, ["true"]), timeout=20)
    except BackendDown as error:
        return str(error)
    return f"'ssh {host}' fails: {' '.join(result.stderr.split())}" if result.returncode else None
