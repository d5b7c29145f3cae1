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

from dask_oarnight import text
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, prologue_errors
from dask_oarnight.runs.paths import RunPaths

_OF_THE_LOGIN = re.compile(
    r"SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY|ORIGINAL_COMMAND|USER_AUTH)|SUDO_(USER|UID|GID|COMMAND|HOME)"
    r"|GPG_(TTY|AGENT_INFO)|TMUX(_PANE)?|STY|TERM|(DBUS_SESSION|VSCODE|XDG_SESSION|SRUN|_?OARNIGHT)_.*"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|KRB5CCNAME|TMPDIR|DASK_SCHEDULER_ADDRESS"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|_|PWD|OLDPWD|SHLVL|SHELLOPTS|BASHOPTS"
)
# The variables of each batch system, after the one that tells its jobs.
_OF_A_JOB = {
    "OAR_JOB_ID": ("OAR_", "OARDO_"),
    "SLURM_JOB_ID": ("SLURM_", "SLURMD_"),
    "PBS_JOBID": ("PBS_",),
}
# Those that the launcher's shell is given. It keeps some names for itself.
_EXPORTABLE = re.compile(r"(?!(UID|EUID|PPID|IFS|OPTIND)$|(OAR|OARDO|SLURMD?|PBS)_)[A-Za-z_]\w*", re.ASCII)

# Dask's nannies give these to their workers, and only a new interpreter heeds them.
AGENT_DEFAULTS = {"PYTHONHASHSEED": "6640", "MALLOC_TRIM_THRESHOLD_": "65536"}

POINTER = "oarnight: The logs are in"

# It has no variable of its own: the user's environment may hold any name.
_LAUNCH = """\
# Usage: launch supervise ATTEMPT | agent ATTEMPT NODE | wake [TAG...]
case $1 in
supervise) {pointer}exec >>{run}/attempts/"$2"/logs/supervisor.log 2>&1 ;;
agent) exec >>{run}/attempts/"$2"/logs/node-"$3".log 2>&1 ;;
esac
unset BASH_ENV
. {run}/environment
umask {umask:03o}
oarnight_start() {{
    cd {directory} 2>/dev/null || {{ printf '%s\\n' {no_directory} >&2; exit 1; }}
    exec {shell} {run}/prologue "$@"
}}
# The interpreter that booked serves all but the agents, unless this host cannot run it.
oarnight_booker_runs() (cd {run} && {booker_runs})
case $1 in
supervise) shift; oarnight_booker_runs && oarnight_start {python} {night} supervise {run} "$@"
    oarnight_start {night_python} {night} supervise {run} "$@" ;;
wake) shift; oarnight_booker_runs && cd {run} && exec {python} {night} wake {run} "$@"
    oarnight_start {night_python} {night} wake {run} "$@" ;;
agent) shift; export {agent_defaults}
    oarnight_start {night_python} {night} agent {run} "$@" ;;
esac
"""

# Python puts its current folder first on sys.path, where the user's live modules must not be.
_PROLOGUE = """\
{functions}oarnight_prologue() {{
{trap}
{lines}
}}
oarnight_prologue
export OARNIGHT_DIRECTORY="$PWD"
cd {run} && exec "$@"
"""


def agent_defaults(request: Request) -> dict[str, str]:
    """What is measured, or is no task of Dask's, keeps the allocator that the user had."""
    if request.dask and not request.one_per_node:
        return AGENT_DEFAULTS
    return {"PYTHONHASHSEED": AGENT_DEFAULTS["PYTHONHASHSEED"]}


def command(launcher: Path, role: str, *arguments: object) -> list[str]:
    return ["/bin/sh", str(launcher), role, *map(str, arguments)]


def job_environment() -> dict[str, str]:
    """What the batch system gave this job, without what its run's launcher added."""
    return {
        name: value
        for name, value in os.environ.items()
        if describes_the_login(name, value) or name in ("HOME", "USER", "LOGNAME", "SHELL", "PATH")
    }


def describes_the_login(name: str, value: str) -> bool:
    """Or the host, or the job that it is in. ``HOST``, ``LINES`` and ``PBS_RATIO`` may well be the user's own."""
    if name in ("HOST", "HOSTNAME"):
        return value.partition(".")[0] == files.HOST.partition(".")[0]
    if name in ("COLUMNS", "LINES"):
        terminals = (os.get_terminal_size(descriptor) for descriptor in range(3) if os.isatty(descriptor))
        return any(value == str(getattr(size, name.lower())) for size in terminals)
    if name == "MAIL":
        return value.startswith(("/var/mail/", "/var/spool/mail/"))
    is_of_a_job = any(mark in os.environ and name.startswith(own) for mark, own in _OF_A_JOB.items())
    return is_of_a_job or bool(_OF_THE_LOGIN.fullmatch(name))


def prologue_shell(request: Request) -> list[str]:
    shell = request.shebang[2:].split()
    is_login_shell = any(re.fullmatch(r"--login|-[a-z]*l[a-z]*", word) for word in shell)
    return shell if request.job_script_prologue or is_login_shell else ["/bin/sh"]


def night_python(request: Request) -> str:
    """For people to read."""
    return os.path.expanduser(request.python) if request.python else sys.executable


def python_command(request: Request) -> list[str]:
    """The words that start the night's interpreter. As in dask-jobqueue, ``python`` may be a shell command."""
    if not request.python:
        return [sys.executable]
    path = os.path.expanduser(request.python)
    if os.path.lexists(path) or shlex.quote(path) == path:
        return [path]
    sets_variables = re.match(r"\s*\w+=", request.python)
    return ["/bin/sh", "-c", f'exec {"env " if sets_variables else ""}{request.python} "$@"', "python"]


def prologue(request: Request, run: Path, environment: Mapping[str, str]) -> str:
    functions, trap = "", ":"
    if any(word.endswith("bash") for word in prologue_shell(request)):
        trap = prologue_errors.TRAP
        # "module" is such a function, and plain sh drops them from the environment.
        for variable, body in environment.items():
            if match := re.fullmatch(r"BASH_FUNC_(\w+)(?:%%|\(\))", variable):
                functions += f"{match[1]} {body}\n"
    lines = "\n".join(request.job_script_prologue)
    return _PROLOGUE.format(functions=functions, trap=trap, lines=lines, run=shlex.quote(str(run)))


def stored_variables(run: RunPaths) -> dict[str, str]:
    """The environment of the booking."""
    words = shlex.split(os.fsdecode(files.read_bytes(run.environment)))
    exported = dict(word.split("=", 1) for word in words if "=" in word)
    return exported | files.read_json(run.odd_variables)


def write(
    draft: RunPaths, run: Path, request: Request, directory: str, variables: Mapping[str, str] = os.environ
) -> None:
    """Write, in ``draft``, the launcher of a run that will live at ``run``."""
    kept = {name: value for name, value in variables.items() if not describes_the_login(name, value)}
    if kept.get("PYTHONPATH"):
        entries = kept["PYTHONPATH"].split(os.pathsep)
        kept["PYTHONPATH"] = os.pathsep.join(os.path.normpath(os.path.join(directory, e)) for e in entries)
    os.umask(umask := os.umask(0o077))
    python = shlex.quote(sys.executable)
    # The user may have named a file for the job's output.
    pointer = shlex.quote(f"{POINTER} {RunPaths(run).attempts}")
    launch = _LAUNCH.format(
        run=shlex.quote(str(run)),
        umask=umask,
        pointer=f"printf '%s\\n' {pointer}; " if request.job_extra_directives else "",
        python=python,
        booker_runs=f"{python} -c 'import ssl, psutil, dask_oarnight' 2>/dev/null"
        if request.python
        else "true",
        night_python=shlex.join(python_command(request)),
        agent_defaults=" ".join(
            f'{name}="${{{name}-{value}}}"' for name, value in agent_defaults(request).items()
        ),
        night="-m dask_oarnight.night",
        directory=shlex.quote(directory),
        no_directory=shlex.quote(
            f"The working directory {text.printable(directory)} was moved or removed after the booking, "
            "or this node does not share it. Put it back and resume, or book again from its new place."
        ),
        shell=shlex.join(prologue_shell(request)),
    )
    # Only the user's code gets these. Those of a batch system would steer our own launch, and the job's win.
    odd = {name: value for name, value in kept.items() if not _EXPORTABLE.fullmatch(name)}
    exports = "".join(
        f"export {name}={shlex.quote(value)}\n" for name, value in kept.items() if name not in odd
    )
    files.publish_json(draft.odd_variables, odd)
    # PBS sets it, and a GPU worker would take that for the user's choice.
    reset = (
        "unset OMP_NUM_THREADS\n" if request.gpus or request.ranks_per_node or request.one_per_node else ""
    )
    files.publish(draft.environment, reset + exports)
    files.publish(draft.prologue, prologue(request, run, variables))
    files.publish(draft.launcher, launch)
