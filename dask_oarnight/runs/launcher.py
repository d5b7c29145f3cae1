"""The run's launcher: a POSIX shell script that restores the afternoon's environment.

A booked job calls ``/bin/sh launch ROLE ...``, which calls ``python -m dask_oarnight.night ROLE RUN ...``.
Both are part of the stored format: a night booked before an upgrade must still start.
"""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from dask_oarnight.request import Request
from dask_oarnight.runs import files

_TIED_TO_LOGIN_OR_HOST = re.compile(
    r"(SSH|OAR|OARDO|OARNIGHT|SLURM|PBS|SUDO|DBUS|TMUX|VSCODE|XDG_SESSION|GPG)(_.*)?"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|KRB5CCNAME|MAIL|TERM|STY|COLUMNS|LINES"
    r"|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|TMPDIR|CUDA_VISIBLE_DEVICES|DASK_SCHEDULER_ADDRESS"
    r"|_|SHELLOPTS|BASHOPTS|UID|EUID|PPID|IFS|OPTIND"
)

_LAUNCH = """\
# Usage: launch supervise ATTEMPT | agent ATTEMPT NODE | wake [TAG...]
run={run}
role=$1; shift
case $role in
supervise) exec >>"$run/attempts/$1/logs/supervisor.log" 2>&1 ;;
agent) exec >>"$run/attempts/$1/logs/node-$2.log" 2>&1 ;;
esac
unset BASH_ENV
. "$run/environment"
umask {umask:03o}
python={python}
[ "$role" = agent ] && python={night_python}
[ "$role" = wake ] && cd "$run" && exec "$python" -m dask_oarnight.night wake "$run" "$@"
cd {directory} || exit 1
exec {shell} "$run/prologue" "$python" -m dask_oarnight.night "$role" "$run" "$@"
"""

# Python puts its current folder first on sys.path, where the user's live modules must not be.
_PROLOGUE = """\
{functions}oarnight_prologue() {{
:
{lines}
}}
oarnight_prologue
export OARNIGHT_DIRECTORY="$PWD"
cd {run} && exec "$@"
"""


def command(launcher: Path, role: str, *arguments: object) -> list[str]:
    return ["/bin/sh", str(launcher), role, *map(str, arguments)]


def job_environment() -> dict[str, str]:
    """What the batch system gave this job, without what its run's launcher added."""
    return {
        name: value
        for name, value in os.environ.items()
        if _TIED_TO_LOGIN_OR_HOST.fullmatch(name) or name in ("HOME", "USER", "LOGNAME", "SHELL", "PATH")
    }


def prologue_shell(request: Request) -> list[str]:
    return request.shebang[2:].split() if request.job_script_prologue else ["/bin/sh"]


def night_python(request: Request) -> str:
    return os.path.expanduser(request.python) if request.python else sys.executable


def prologue(request: Request, run: Path, environment: Mapping[str, str]) -> str:
    functions = ""
    if any(word.endswith("bash") for word in prologue_shell(request)):
        # "module" is such a function, and plain sh drops them from the environment.
        for variable, body in environment.items():
            if match := re.fullmatch(r"BASH_FUNC_(\w+)(?:%%|\(\))", variable):
                functions += f"{match[1]} {body}\n"
    lines = "\n".join(request.job_script_prologue)
    return _PROLOGUE.format(functions=functions, lines=lines, run=shlex.quote(str(run)))


def write(draft: Path, run: Path, request: Request, directory: str) -> None:
    """Write, in ``draft``, the launcher of a run that will live at ``run``."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not _TIED_TO_LOGIN_OR_HOST.fullmatch(name)
    }
    if kept.get("PYTHONPATH"):
        entries = kept["PYTHONPATH"].split(os.pathsep)
        kept["PYTHONPATH"] = os.pathsep.join(os.path.normpath(os.path.join(directory, e)) for e in entries)
    os.umask(umask := os.umask(0o077))
    launch = _LAUNCH.format(
        run=shlex.quote(str(run)),
        umask=umask,
        python=shlex.quote(sys.executable),
        night_python=shlex.quote(night_python(request)),
        directory=shlex.quote(directory),
        shell=shlex.join(prologue_shell(request)),
    )
    files.publish(draft / "environment", "".join(f"export {k}={shlex.quote(v)}\n" for k, v in kept.items()))
    files.publish(draft / "prologue", prologue(request, run, os.environ))
    files.publish(draft / "launch", launch)
