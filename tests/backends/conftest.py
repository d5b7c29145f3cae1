import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from dask_oarnight.backends.base import Submission, Window
from dask_oarnight.options import config


class Commands:
    """The only commands on PATH. Each gives set answers, and notes how it was called."""

    def __init__(self, directory):
        self._directory, self._cases = directory, {}

    def answer(self, pattern, result=None, *, stdout="", stderr="", code=0):
        """``pattern`` is a command line, which may end in ``*``. The latest that matches wins."""
        result = result or subprocess.CompletedProcess([], code, stdout, stderr)
        name, _, arguments = pattern.partition(" ")
        match = shlex.quote(arguments.removesuffix("*")) + "*" * arguments.endswith("*")
        said = f"printf %s {shlex.quote(result.stdout)}; printf %s {shlex.quote(result.stderr)} >&2"
        self._cases[name] = f"{match}) {said}; exit {result.returncode};;\n{self._cases.get(name, '')}"
        path, log = self._directory / name, shlex.quote(str(self._directory / "calls"))
        path.write_text(
            f'#!/bin/sh\necho "{name} $*" >>{log}\ncase "$*" in\n{self._cases[name]}esac\n'
            'echo "unexpected: $*" >&2; exit 99\n'
        )
        path.chmod(0o755)

    @property
    def calls(self):
        path = self._directory / "calls"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def commands(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "PBS_"))]:
        monkeypatch.delenv(name)
    return Commands(tmp_path / "bin")


@pytest.fixture
def submission():
    """Builds a submission for ten hours from 2100-01-01 19:00 UTC."""

    def build(excluded=(), **options):
        request, start = config.resolve(options).request, 4102513200
        assert time.gmtime(start)[:4] == (2100, 1, 1, 19)
        end = start + (request.walltime or 36000)
        window = Window(start, end, (request.nodes.most,), "batch", end + 300, excluded=excluded)
        return Submission(
            "night.id.1", ["/bin/sh", "launch"], request, window, Path("/logs/batch.log"), ["wake"]
        )

    return build
