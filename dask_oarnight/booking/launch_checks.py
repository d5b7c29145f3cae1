"""Checks by day of what the launcher will run at night: the user's shell lines, and the interpreter."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from dask_oarnight.errors import BadInput
from dask_oarnight.request import Request
from dask_oarnight.runs import launcher


def check(request: Request) -> None:
    _check_shell(request)
    _check_python(request)


def _check_shell(request: Request) -> None:
    scripts = []
    if request.job_script_prologue:
        scripts.append(
            ("job_script_prologue", launcher.prologue_shell(request), launcher.prologue(request, Path(), {}))
        )
    if request.health_check:
        scripts.append(("health_check", ["/bin/sh"], request.health_check))
    for option, shell, script in scripts:
        with tempfile.NamedTemporaryFile("w", prefix=option) as file:
            file.write(script)
            file.flush()
            _must_succeed([*shell, "-n", file.name], f"{option} is not valid shell")


def _check_python(request: Request) -> None:
    # A prologue may be what makes the interpreter work, and is not ours to run on a frontend.
    if request.python and not request.job_script_prologue:
        if not os.path.isabs(python := launcher.night_python(request)) and (
            os.sep in python or not shutil.which(python)
        ):
            raise BadInput(f"python: {python!r} is not on PATH. Give the interpreter's absolute path.")
        command = [python, "-c", "import dask_oarnight, distributed"]
        _must_succeed(command, f"python: {python} needs dask-oarnight installed")


def _must_succeed(command: list[str], complaint: str) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd="/")
    except OSError as error:
        raise BadInput(f"{complaint}: {error}") from None
    if result.returncode:
        raise BadInput(f"{complaint}: {' '.join(result.stderr.splitlines()[-2:])}")
