"""The git commit that a program is booked from."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from dask_oarnight.freezing.executables import is_installed
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.selection import project_root
from dask_oarnight.runs.paths import BROUGHT_COMMIT, StatePaths

_EDITED = "-dirty"


def _git(program: Program, state_directory: Path, *arguments: str) -> str | None:
    # A function's outline and a campaign's driver are ours, and lie outside the project.
    is_ours = program.function or Path(program.script).is_relative_to(
        StatePaths(state_directory.resolve()).drivers
    )
    is_a_tool = not program.is_python and is_installed(program.script)
    root = project_root(program.directory if is_ours or is_a_tool else os.path.dirname(program.script))
    if root:
        with suppress(OSError, subprocess.SubprocessError):  # No git, or no repository.
            return subprocess.run(
                ["git", "-C", root, *arguments],
                input="",
                capture_output=True,
                text=True,
                check=True,
                timeout=5,
            ).stdout.strip()
    return None


def _brought_commit(program: Program, state_directory: Path) -> Path | None:
    """At a site, a program from the user's machine has no repository, but a file that names its commit."""
    work = re.escape(str(StatePaths(state_directory).work.resolve()))
    root = re.match(rf"{work}/[^/]+/root", program.directory)
    return Path(root[0], BROUGHT_COMMIT) if root else None


def of_program(program: Program, state_directory: Path) -> str | None:
    """As it is now. It ends in ``-dirty`` if a tracked file has edits."""
    if brought := _brought_commit(program, state_directory):
        return (brought.exists() and brought.read_text()) or None
    return _git(program, state_directory, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")


def moved_to(program: Program, state_directory: Path, booked: str | None) -> str | None:
    """The repository's commit, if it is no longer the booked one."""
    if not booked or _brought_commit(program, state_directory):
        return None
    head = _git(program, state_directory, "rev-parse", "HEAD")
    return None if head == booked.removesuffix(_EDITED) else head


def short(commit: str) -> str:
    return commit[:10] + (_EDITED if commit.endswith(_EDITED) else "")
