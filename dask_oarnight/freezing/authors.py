"""Who changed a frozen file since the booking: one of the user's runs, or else a person."""

import filecmp
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing import selection
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.freezing.write_log import FOLDER, MISSING_AT_START, PROGRAMS, read_mark, with_real_parent
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder, scan
from dask_oarnight.runs.past import TICK, Past
from dask_oarnight.runs.paths import RunPaths

# How far the file server's clock may be from a node's, in nanoseconds, before a history is read too early.
_SKEW = 2 * 10**9


class Author(NamedTuple):
    """A run, by its id."""

    run: str
    # Its mark; or a guess from what it was doing; or only that it was running at the time.
    evidence: Literal["mark", "guess", "time"] = "mark"


class ProgramRun(NamedTuple):
    """When a program whose writing is not seen was alive."""

    start: int
    end: float
    is_python: bool


def has_same_content(one: str, other: str) -> bool:
    filecmp.clear_cache()
    try:
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def programs(directory: Path) -> list[ProgramRun]:
    """Those of the attempt with that log."""
    found: dict[tuple[Path, str], ProgramRun] = {}
    for path in directory.glob(f"{PROGRAMS}*"):
        for line in path.read_text().splitlines():
            with suppress(ValueError, KeyError):  # A full disk has cut the line.
                token, event, moment = line.split()
                if event == "end":
                    found[path, token] = found[path, token]._replace(end=int(moment))
                else:
                    found[path, token] = ProgramRun(int(moment) - TICK, math.inf, event == "python")
    return list(found.values())


def is_marked(directory: Path, name: str, date: int | None = None) -> bool:
    """Whether that attempt was seen to change the file. With ``date``: to have left it with another."""
    files.see_new_files(directory)
    spellings = {name, with_real_parent(name), os.path.realpath(name)}
    return any(read_mark(directory, path) not in (None, str(date)) for path in spellings)


class _Work:
    """An attempt that had not ended at the booking."""

    def __init__(self, folder: RunFolder, past: Past, number: int) -> None:
        self.folder, self.number, self._past = folder, number, past
        self.log = folder.writes(number)

    def includes(self, date: int) -> bool:
        return self._past.attempt_at(date) == self.number

    def changed(self, name: str, date: int, exists: bool) -> bool:
        if is_marked(self.log, name, date if exists else None) and (not exists or self.includes(date)):
            return True
        # A file keeps its own date when its folder is moved.
        if exists and self._past.is_after_end(self.number, date):
            return False
        folders = {*Path(name).parents, *Path(os.path.realpath(name)).parents}
        return any(read_mark(self.log, str(folder)) == FOLDER for folder in folders)

    def may_have_written(self, name: str, date: int) -> bool:
        """By a means that leaves no mark."""
        if not self.includes(date):
            return self._is_prologues(name, date)
        directory = os.path.realpath(self.folder.record.directory)
        if not Path(name).is_relative_to(directory) and name not in self._frozen():
            return False
        # Compiled libraries write models and tables as JSON. Earlier releases kept no log.
        if selection.is_json_data(os.path.relpath(name, directory)) or not self.log.is_dir():
            return True
        return self.had_a_program(date) or self._is_prologues(name, date)

    def had_a_program(self, date: int) -> bool:
        return any(program.start <= date <= program.end for program in programs(self.log))

    def _frozen(self) -> dict[str, list[int] | None]:
        return Snapshot(self.folder.code(self._past.history.code_run_by(self.number))).copies

    def _is_prologues(self, name: str, date: int) -> bool:
        """The prologue runs before the attempt's recorded start."""
        terms = self._past.history.attempt(self.number).terms
        if not terms or date < int(terms.start) * 10**9 or self._past.is_after_end(self.number, date):
            return False
        return any(os.path.basename(name) in line for line in self.folder.request.job_script_prologue)


class Authors:
    """For a run whose code was frozen at ``booked_at``. Dates are those of files, in nanoseconds."""

    def __init__(self, run: RunPaths, attempt: int, booked_at: int) -> None:
        self._run, self._attempt, self._booked_at = run, attempt, booked_at
        self._others: list[_Work] = []
        self._others_read_at = 0

    def _work_of(self, folder: RunFolder, running: int = 0) -> list[_Work]:
        past = Past(folder.history, running)
        with suppress(DamagedRun):  # It has just been removed.
            return [_Work(folder, past, number) for number in past.ended_after(self._booked_at)]
        return []

    def _work(self, date: int) -> Iterator[_Work]:
        """This run's first. The other runs are read only when needed, since they may be thousands."""
        with suppress(DamagedRun):  # The file server may answer next time.
            yield from self._work_of(RunFolder(self._run.path), self._attempt)
        if date > self._others_read_at - _SKEW:
            self._others_read_at = time.time_ns()
            others = (run for run in scan(self._run.state_directory) if run.path != self._run.path)
            self._others = [work for run in others if not run.record.remote for work in self._work_of(run)]
        yield from self._others

    def likely_to_have_added(self, date: int) -> Author | None:
        at_work = [work for work in self._work(date) if work.includes(date)]
        for work in at_work:
            if work.had_a_program(date) or not work.log.is_dir():
                return Author(work.folder.id, "guess")
        return Author(at_work[0].folder.id, "time") if at_work else None

    def seen_to_change(self, name: str, date: int, exists: bool) -> Author | None:
        found = (work for work in self._work(date) if work.changed(name, date, exists))
        return next((Author(work.folder.id) for work in found), None)

    def likely_to_have_changed(self, name: str, date: int, exists: bool) -> Author | None:
        if not exists:
            log = self._run.writes(self._attempt)
            is_ours = programs(log) and not read_mark(log, name, MISSING_AT_START)
            return Author(self._run.path.name, "guess") if is_ours else None
        for work in self._work(date):
            with suppress(DamagedRun, OSError):  # It has just been removed.
                if work.may_have_written(name, date):
                    return Author(work.folder.id, "guess")
        return None
