"""A run's folder, and the state directory that holds the runs."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import tzinfo
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from dask_oarnight import text
from dask_oarnight.errors import BadInput, DamagedRun
from dask_oarnight.planning.calendar import named_zone
from dask_oarnight.runs import calls, claims, files, hardware, typed_json
from dask_oarnight.runs.autosave_summary import AutosaveSummary
from dask_oarnight.runs.events import Event
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal, read_events
from dask_oarnight.runs.metrics import Progress, TaskCounts
from dask_oarnight.runs.paths import MANIFEST, RunPaths, StatePaths
from dask_oarnight.runs.record import FORMAT, RunRecord
from dask_oarnight.runs.states import Status

if TYPE_CHECKING:
    from dask_oarnight.options.request import Request

# Holds the folder's path in every process of a running attempt.
RUN_VARIABLE = "OARNIGHT_RUN_DIRECTORY"
# Set where modules are imported only to be looked at, so that none books as it is imported.
TRIAL_VARIABLE = "OARNIGHT_TRIAL_IMPORT"
_LONGEST_CHANGE = 400
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class RunFolder(RunPaths):
    """A run as it is stored. Nothing here asks the batch system."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.reread()

    def reread(self) -> None:
        """Take the record and the request as they are now."""
        vars(self).pop("request", None)
        try:
            stored = json.loads(files.read_bytes(f"{self}/run.json"))
            if stored["format"] > FORMAT:
                raise DamagedRun(
                    f"{self} has format {stored['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade dask-oarnight to open it."
                )
            self.record = typed_json.load(RunRecord, stored)
        except _UNREADABLE as error:
            raise DamagedRun(
                f"Cannot read {self.record_file} ({error!r}). Restore or delete that run."
            ) from None
        self.id = self.record.id

    @property
    def zone(self) -> tzinfo:
        return named_zone(self.record.timezone)

    @cached_property
    def request(self) -> "Request":
        from dask_oarnight.options.request import Request

        try:
            return Request.from_json(files.read_json(self.request_file))
        except KeyError:
            raise DamagedRun(f"Cannot read {self.request_file}. Submit the script again.") from None

    @property
    def arguments(self) -> list[str]:
        if self.record.arguments is not None:
            return self.record.arguments
        # Earlier releases kept them only with the code, or in a mirror's order.
        stored = files.read_json(self.code(1) / MANIFEST) or files.read_json(self.order).get("order", {})
        return list(stored.get("program", {}).get("argv", [])[1:])

    def parameters(self, version: int) -> dict[str, Any]:
        """A function's. A later version of its code may have other defaults, which are not known."""
        unknown = self.record.defaults if version > 1 else ()
        return {name: value for name, value in self.record.parameters.items() if name not in unknown}

    def commit(self, version: int) -> str | None:
        """Of that version of the code. It ends in ``-dirty`` if the repository had edits."""
        if version == 1 and self.record.commit is not None:
            return self.record.commit or None
        if self.record.remote:
            return files.read_json(self.provenance_file).get("commits", {}).get(str(version))  # type: ignore[no-any-return]
        return files.read_json(self.code(version) / MANIFEST).get("git")

    def hardware_of(self, number: int) -> dict[str, hardware.Hardware]:
        """Of that attempt's nodes."""
        if self.record.remote:
            return dict(files.read_json(self.provenance_file).get("hardware", {}).get(str(number), {}))
        return hardware.read(self, number)

    @property
    def working_directory(self) -> str:
        """For a mirror, the one on this machine, from which the site's was copied."""
        if self.record.remote:
            return re.sub(r".*?/work/[0-9a-f]{8}/root", "", self.record.directory, count=1)
        return self.record.directory

    def history(self, unrecorded: Iterable[Event] = ()) -> History:
        try:
            events = read_events(f"{self}/events")
        except _UNREADABLE as error:
            raise DamagedRun(f"Cannot read {self.events} ({error!r}). Restore or delete that run.") from None
        return History([*events, *unrecorded], self.record.max_attempts, self.record.created)

    def outcome_file(self, history: History) -> Path | None:
        """Where a function's value or error is: only the attempt and the code that decided the status count."""
        number = history.decisive.number
        by_status = {Status.COMPLETED: self.returned, Status.FAILED: self.raised}
        if not self.record.function or history.status not in by_status:
            return None
        return by_status[history.status](number, history.code_run_by(number))

    def journal(self, writer: str) -> Journal:
        return Journal(self.events, writer)

    def claim(self, patience: float = 180) -> AbstractContextManager[None]:
        """Held by whoever books, cancels or resumes the run."""
        return claims.claim(self.claims, patience)

    def await_change(self) -> None:
        """For a job that starts while ``change`` is at work: wait for its outcome, though not for ever."""
        files.see_new_files(self.path)
        give_up = time.monotonic() + _LONGEST_CHANGE
        with suppress(OSError):  # A job that starts runs.
            while claims.is_claimed(self.changing) and time.monotonic() < give_up:
                time.sleep(0.2)
        self.reread()

    def is_claimed(self) -> bool:
        return claims.is_claimed(self.claims)

    def progress(self, number: int) -> Progress:
        return typed_json.load(Progress, files.read_json(f"{self}/attempts/{number}/progress.json"))

    @property
    def uses_autosave(self) -> bool:
        """A campaign keeps its own account of what is done."""
        return self.request.autosave and not self.record.campaign

    def autosave_summary(self, number: int) -> AutosaveSummary:
        return typed_json.load(AutosaveSummary, files.read_json(f"{self}/attempts/{number}/autosave.json"))

    def task_counts(self, number: int) -> TaskCounts:
        progress = self.progress(number)
        counts = TaskCounts(progress.total, progress.done, progress.failed, progress.saved, progress.reused)
        # The scheduler's figures lag behind the workers' files, of which a mirror has no copy.
        if os.path.isdir(f"{self}/results"):
            saved, reused = self.result_counts(number)
            counts.saved = max(counts.saved, saved)
            # The first release kept it with the metrics.
            counts.reused = max(counts.reused, reused) or files.read_json(self.metrics(number)).get(
                "reused", 0
            )
        return counts

    def result_counts(self, number: int) -> tuple[int, int]:
        """How many results the attempt saved, and how many it took from earlier ones."""
        autosave = self.autosave_summary(number)
        # A checkpointed task is counted by both.
        saved = max(calls.count_saved(self.results, number), autosave.saved)
        return saved, calls.count_reused(self.calls(number)) + autosave.reused


def scan(state_directory: Path, damaged: list[str] | None = None) -> Iterator[RunFolder]:
    """Every readable run. What is wrong with the others is added to ``damaged``."""
    root = str(StatePaths(state_directory).runs)
    for name in os.listdir(root) if os.path.isdir(root) else ():
        if not name.startswith("."):
            try:
                yield RunFolder(f"{root}/{name}")
            except DamagedRun as error:
                if damaged is not None:
                    damaged.append(str(error))


def newest_first(state_directory: Path, damaged: list[str] | None = None) -> list[RunFolder]:
    return sorted(scan(state_directory, damaged), key=lambda run: run.record.created, reverse=True)


def own_runs(state_directory: Path, damaged: list[str] | None = None) -> list[RunFolder]:
    """Oldest first, without the mirrors of other sites' runs."""
    runs = [run for run in scan(state_directory, damaged) if not run.record.remote]
    return sorted(runs, key=lambda run: run.record.created)


def is_of_experiment(record: RunRecord, pattern: str | None) -> bool:
    """With no pattern, any run is."""
    return not pattern or pattern == record.experiment or fnmatchcase(record.experiment, pattern)


def find(state_directory: Path, wanted: str) -> RunFolder:
    """The run with that id, name or unique prefix, or the ``last`` one."""
    if wanted.isalnum() and os.path.isdir(path := StatePaths(state_directory).runs / wanted):
        return RunFolder(path)
    return choose(newest_first(state_directory), wanted, state_directory)


class _HasRecord(Protocol):
    record: RunRecord


_Run = TypeVar("_Run", bound=_HasRecord)


def choose(runs: Sequence[_Run], wanted: str, state_directory: Path) -> _Run:
    """As ``find``, among runs that are listed newest first."""
    if named := [run for run in runs if wanted in ("last", run.record.name)]:
        return named[0]
    matches = [run for run in runs if wanted and run.record.id.startswith(wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        ids = text.some_of(run.record.id for run in matches)
        raise BadInput(f"{wanted!r} could be {ids}. Give more of the id.")
    hint = text.suggestion(wanted, {run.record.name for run in runs}) or " 'oarnight status' lists them."
    raise BadInput(f"There is no run {wanted!r} in {state_directory}.{hint}")
