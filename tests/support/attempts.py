"""Attempts of a run with no job and no Dask: a real run folder, whose calls are made in this process."""

import json
import shutil
import site
import textwrap
import time
from dataclasses import asdict
from functools import cache, partial

from dask_oarnight import observer
from dask_oarnight.freezing import view
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import freeze
from dask_oarnight.night.staging.patterns import is_named
from dask_oarnight.runs import events
from dask_oarnight.runs.calls import CallLog
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.past import Past
from dask_oarnight.runs.states import Status
from dask_oarnight.saving.checkpointed import Saver
from dask_oarnight.saving.dependencies import variables, watching
from dask_oarnight.saving.dependencies.observation import Witness
from dask_oarnight.saving.dependencies.packages import PackageTable
from dask_oarnight.saving.dependencies.places import Places
from dask_oarnight.tracking import progress_check
from support.site import TICK_OVER


def script(source, **variables):
    """The globals of a script, as a task would bring them."""
    namespace = {"__name__": "__main__", **variables}
    exec(textwrap.dedent(source), namespace)
    return namespace


@cache
def _packages():
    return json.dumps(asdict(PackageTable.read(site.getsitepackages())))


class Attempts:
    """The first attempt is running once this exists."""

    def __init__(self, root):
        assert observer.library, "These tests need a C compiler."
        self.root, self.home = root, root / "project"
        path = root / "state/runs/run"
        for directory in (self.home, path / "events", path / "results", path / "code/1/tree"):
            directory.mkdir(parents=True)
        labels = dict.fromkeys(["id", "name", "experiment", "created", "backend", "site", "timezone"], "run")
        (path / "run.json").write_text(json.dumps(labels | {"created": 0, "format": 1, "max_attempts": 1}))
        (path / "results" / progress_check.CHECKPOINTED_MARK).touch()
        self.folder = RunFolder(path)
        (root / "packages.json").write_text(_packages())
        self.script = self.home / "script.py"
        self.journal = self.folder.journal("test")
        self.number, self.notes, self.stage_out, self.is_cut_short = 0, [], [], False
        self.start()

    def freeze(self, monkeypatch):
        """The script, as an earlier release ran it: its results know ``__file__`` by the copy."""
        shutil.rmtree(self.folder.code(1))
        freeze(Program.of_script(self.script), self.folder.code(1), self.folder.state_directory, copy=True)
        seen = view.View(str(self.folder), 1, former_tree=str(self.folder.code(1) / "tree"))
        monkeypatch.setattr(view, "current", seen)
        return seen

    def note(self, words):
        self.notes.append(words)

    def may_be_partial(self, seconds, has_children):
        return self.is_cut_short

    def gpu_error(self):
        return None

    def pass_time(self):
        """Until a file written now gets a date that is clearly later than all that came before."""
        probe, later = self.root / "clock", time.time_ns() + int(TICK_OVER * 1e9)
        while probe.touch() or probe.stat().st_ctime_ns <= later:
            time.sleep(0.005)

    def start(self, grounds=None):
        self.pass_time()
        self.number += 1
        self.scratch = self.root / f"scratch-{self.number}"
        self.scratch.mkdir()
        self.folder.attempt(self.number).mkdir(parents=True)
        grounds = grounds or {"folder": "saved", "code": 1}
        self.journal.record(
            events.Started(
                attempt=self.number, job_id="1", start=time.time(), end=0, hosts=(), results=grounds
            )
        )
        self.new_process()

    def new_process(self):
        places = self.places = Places(
            run=str(self.folder.path),
            code=str(self.folder.code(1)),
            script=str(self.script),
            checkpoint=str(self.folder.checkpoint),
            results=str(self.folder.results / "saved"),
            package_table=str(self.root / "packages.json"),
            home=str(self.home),
            scratch=str(self.scratch),
            is_staged_out=partial(is_named, patterns=self.stage_out) if self.stage_out else None,
        )
        past, log = Past(self.folder.history, self.number), CallLog(self.folder.calls(self.number))
        # The variables that a test sets are the script's.
        variables.follow(is_worker=False)
        watching.begin()
        watching.take_outside()
        self.witness = Witness(places, past, is_worker=True)
        self.saver = Saver(self, self.witness, log)

    def end(self):
        self.journal.record(events.Verdict(attempt=self.number, status=Status("TIMED_OUT")))
        self.journal.record(events.Ended(attempt=self.number))
        self.pass_time()

    def next(self, by_day=lambda: None):
        self.end()
        by_day()
        self.start()

    def call(self, function, *args, **kwargs):
        return self.saver.call(function, args, kwargs)

    def reuses(self, function, *args):
        """Makes the call, and tells whether it took an earlier attempt's result."""
        before = self.saver.log.reused
        self.result = self.call(function, *args)
        return self.saver.log.reused > before
