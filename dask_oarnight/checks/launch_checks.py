"""Checks by day of what the launcher will run at night: the user's shell lines, and the interpreter."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.program import Program
from dask_oarnight.functions.rebuilding import PYTHON
from dask_oarnight.options.request import Request
from dask_oarnight.runs import launcher

# It loads no compiled module, which may be for another architecture.
_FINDS_PACKAGES = """
import importlib.util, sys
missing = [name for name in ("dask_oarnight", "distributed") if not importlib.util.find_spec(name)]
sys.exit(f"it finds no {missing[0]}" if missing else 0)
"""
_NAMES_ITSELF = "import sys; print(sys.implementation.name, '%d.%d' % sys.version_info[:2])"
_TEMPORARY_ENVIRONMENT = re.compile(r"/builds-v\d+/\.tmp\w+$")
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


def check_shell(request: Request) -> None:
    scripts = []
    if request.job_script_prologue:
        scripts.append(
            ("job_script_prologue", launcher.prologue_shell(request), launcher.prologue(request, Path(), {}))
        )
    if request.job_script_epilogue:
        scripts.append(
            ("job_script_epilogue", request.shebang[2:].split(), "\n".join(request.job_script_epilogue))
        )
    if request.python and len(launcher.python_command(request)) > 1:
        scripts.append(("python", ["/bin/sh"], request.python))
    if request.health_check:
        scripts.append(("health_check", ["/bin/sh"], request.health_check))
    for option, shell, script in scripts:
        with tempfile.NamedTemporaryFile("w", prefix=option) as file:
            file.write(script)
            file.flush()
            _must_succeed([*shell, "-n", file.name], f"{option} is not valid shell")


def check_shell_script(shell: str, path: str) -> list[str]:
    """A script can change the shell's syntax as it runs, or end before data that follows it."""
    try:
        _must_succeed([shell, "-n", path], f"{path} is not valid shell")
    except BadInput as error:
        if re.search(
            rb"\bshopt +-s|\bsetopt |\balias |^exit\b.*\n+[^\n]", Path(path).read_bytes(), re.MULTILINE
        ):
            return [str(error)]
        raise
    return []


def check_python(request: Request, nodes_are_foreign: bool) -> list[str]:
    """Refuse an interpreter that is known not to work. Returns what could not be checked."""
    if not request.python and _TEMPORARY_ENVIRONMENT.search(sys.prefix):
        raise BadInput(
            f"This interpreter, {sys.executable}, is temporary: 'uv run --with' removes it when the command ends. "
            "Add the package to a lasting environment, with 'uv add' or 'uv pip install', and book from there."
        )
    # A prologue may be what makes the interpreter work, and is not ours to run on a frontend.
    if not request.python or request.job_script_prologue:
        return []
    words = launcher.python_command(request)
    python = words[0]
    if not os.path.isabs(python) and (os.sep in python or not shutil.which(python)):
        raise BadInput(f"python: {python!r} is not on PATH. Give the interpreter's absolute path.")
    if os.path.isabs(python) and not os.path.lexists(python):
        raise BadInput(f"python: {python}: No such file. Check its path.")
    unchecked = [
        f"python: {request.python} is not for this host, so it was not checked. 'oarnight verify' tries it."
    ]
    if nodes_are_foreign:
        return unchecked
    command = ["/bin/sh", "-c", 'exec "$@"', "python", *words, "-c", _FINDS_PACKAGES]
    result = _run(command)
    complaint = " ".join(result.stderr.splitlines()[-2:])
    # A file that is there and is "not found" lacks its loader, as one for another architecture does.
    lacks_loader = result.returncode == _NOT_FOUND and len(words) == 1
    cannot_run_here = lacks_loader or result.returncode in (_CANNOT_EXECUTE, -signal.SIGILL)
    if (cannot_run_here and "Permission denied" not in complaint) or "exec format error" in complaint.lower():
        return [f"{unchecked[0]} Here: {complaint}"]
    if result.returncode:
        raise BadInput(f"python: {request.python} needs dask-oarnight installed: {complaint}")
    return []


def check_bytecode(program: Program, request: Request) -> None:
    """Refuse a function whose copied code the night's interpreter is known not to run."""
    needed = program.function and program.function.python
    night = _python_at_night(request) if needed else None
    if night and night != needed:
        raise BadInput(
            f"{program.stem}() or its arguments hold code of {needed}, and the night runs {night}. "
            "Use the same version for both, or move the function and its classes to a module."
        )


def _python_at_night(request: Request) -> str | None:
    if not request.python:
        return PYTHON
    if request.job_script_prologue:
        return None
    command = [*launcher.python_command(request), "-c", _NAMES_ITSELF]
    try:
        result = _run(command)
    except OSError:
        return None
    return None if result.returncode else result.stdout.strip().rpartition("\n")[2]


def _run(command: list[str]) -> "subprocess.CompletedProcess[str]":
    """With an input of its own: the booking's may be a loop's list."""
    return subprocess.run(command, input="", capture_output=True, text=True, errors="replace", cwd="/")


def _must_succeed(command: list[str], complaint: str) -> None:
    try:
        result = _run(command)
    except OSError as error:
        raise BadInput(f"{complaint}: {error}") from None
    if result.returncode:
        raise BadInput(f"{complaint}: {' '.join(result.stderr.splitlines()[-2:])}")
