import itertools
import linecache
import sys
import textwrap
import types
from contextlib import suppress

import pytest

from dask_oarnight import OARNightCluster
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.script.function import call_function
from dask_oarnight.runs.folder import RunFolder


class Notebook:
    """Cells that run in this process, on a simulated cluster."""

    def __init__(self, cluster, monkeypatch, directory):
        self.cluster, self.directory, self._monkeypatch = cluster, directory, monkeypatch
        self.options = {"backend": "slurm", "reservation": "now", "walltime": "1h", "max_attempts": 1}
        self.options["state_directory"] = cluster.state
        self._numbers = itertools.count(1)
        self.restart()

    def restart(self):
        self._monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))

    def __call__(self, source):
        path, source = f"<cell {next(self._numbers)}>", textwrap.dedent(source)
        self._monkeypatch.setitem(linecache.cache, path, (len(source), None, source.splitlines(True), path))
        exec(compile(source, path, "exec"), vars(sys.modules["__main__"]))

    def __getitem__(self, expression):
        return eval(expression, vars(sys.modules["__main__"]))

    def book(self, function, args="()", kwargs=None, **options):
        return OARNightCluster.book(self[function], self[args], kwargs, **self.options | options)

    def night(self, run, status=None):
        """Call the function as the run's job would, and end the attempt."""
        folder, (job,) = RunFolder(self.cluster.state / "runs" / run.id), self.cluster.system.live()
        self.cluster.start(folder, job)
        history, outcome = folder.history(), "FAILED"
        number = history.current.number
        version = history.code_version(number)
        with self._monkeypatch.context() as patch, suppress(Exception):
            patch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
            call_function(folder, number, version, Snapshot(folder.code(version)).program.call, None)
            outcome = "COMPLETED"
        self.cluster.end(folder, job, status or outcome)
        return run


@pytest.fixture
def notebook(simulated_slurm, monkeypatch, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    libraries = [entry for entry in sys.path if entry.startswith((sys.prefix, sys.base_prefix))]
    monkeypatch.setattr(sys, "path", [str(project), *libraries])
    yield Notebook(simulated_slurm, monkeypatch, project)
    for name, module in sys.modules.copy().items():
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
