"""The layout of a run's folder, and of the state directory that holds the runs."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import tzinfo
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_oarnight import text
from dask_oarnight.errors import BadInput, DamagedRun
from dask_oarnight.planning.calendar import named_zone
from dask_oarnight.runs import calls, claims, files
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal, read_events

if TYPE_CHECKING:
    from dask_oarnight.options.request import Request

FORMAT = 1
# Holds the folder's path in every process of a running attempt.
RUN_VARIABLE = "OARNIGHT_RUN_DIRECTORY"
_RECORD_KEYS = {"id", "name", "experiment", "created", "backend", "site", "timezone", "max_attempts"}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        # Listing thousands of runs is dominated by pathlib, so the hot paths use strings.
        self._root = str(path)
        try:
            record = json.loads(files.read_bytes(f"{self._root}/run.json"))
            newer = record["format"] > FORMAT
            if not newer and (missing := _RECORD_KEYS - record.keys()):
                raise KeyError(*missing)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedRun(
                f"Cannot read {self._root}/run.json ({error!r}). Restore or delete that run."
            ) from None
        if newer:
            raise DamagedRun(
                f"{self._root} has format {record['format']}, and this release reads up to {FORMAT}. "
                "Upgrade dask-oarnight to open it."
            )
        self.record: dict[str, Any] = record
        self.id: str = record["id"]

    def __str__(self) -> str:
        return self._root

    @cached_property
    def path(self) -> Path:
        return Path(self._root)

    @property
    def state_directory(self) -> Path:
        return self.path.parent.parent

    @property
    def is_mirror(self) -> bool:
        """Whether the run itself is at another site."""
        return "remote" in self.record

    @property
    def zone(self) -> tzinfo:
        return named_zone(self.record["timezone"])

    @cached_property
    def request(self) -> "Request":
        from dask_oarnight.options.request import Request

        try:
            return Request.from_json(files.read_json(self.path / "request.json"))
        except KeyError:
            raise DamagedRun(f"Cannot read {self._root}/request.json. Submit the script again.") from None

    def history(self) -> History:
        try:
            return History(read_events(f"{self._root}/events"), self.record["max_attempts"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedRun(
                f"Cannot read {self._root}/events ({error!r}). Restore or delete that run."
            ) from None

    def journal(self, writer: str) -> Journal:
        return Journal(self.path / "events", writer)

    def claim(self, patience: float = 180) -> AbstractContextManager[None]:
        """Held by whoever books, cancels or resumes the run."""
        return claims.claim(self.path / "claims", patience)

    def is_claimed(self) -> bool:
        return claims.is_claimed(self.path / "claims")

    def code(self, version: int) -> Path:
        return self.path / "code" / str(version)

    def attempt(self, number: int) -> Path:
        return self.path / "attempts" / str(number)

    def logs(self, number: int) -> Path:
        return self.attempt(number) / "logs"

    def progress(self, number: int) -> dict[str, Any]:
        return files.read_json(f"{self._root}/attempts/{number}/progress.json")

    def task_counts(self, number: int) -> dict[str, int]:
        progress = self.progress(number)
        counts = {key: progress.get(key, 0) for key in ("total", "done", "failed", "saved", "reused")}
        # The scheduler's figures lag behind the workers' files, of which a mirror has no copy.
        if os.path.isdir(f"{self._root}/results"):
            if "reused" not in progress:  # The first release kept it elsewhere.
                counts["reused"] = files.read_json(self.attempt(number) / "metrics.json").get("reused", 0)
            for key, counted in self.result_counts(number).items():
                counts[key] = max(counts[key], counted)
        return counts

    def result_counts(self, number: int) -> dict[str, int]:
        """How many results the attempt saved, and how many it took from earlier ones."""
        return {
            "saved": calls.count_saved(self.results, number),
            "reused": calls.count_reused(self.calls(number)),
        }

    def calls(self, number: int) -> Path:
        return self.attempt(number) / "calls"

    def cut_short(self, number: int) -> Path:
        """Holds a mark for each process whose child was told to wrap up."""
        return self.attempt(number) / "cut-short"

    @property
    def launcher(self) -> Path:
        return self.path / "launch"

    @property
    def certificate(self) -> Path:
        return self.path / "tls.pem"

    @property
    def results(self) -> Path:
        return self.path / "results"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def campaign(self) -> Path:
        return self.path / "campaign"

    @property
    def report(self) -> Path:
        return self.path / "report.html"


def scan(state_directory: Path, damaged: list[str] | None = None) -> Iterator[RunFolder]:
    """Every readable run. What is wrong with the others is added to ``damaged``."""
    root = f"{state_directory}/runs"
    for name in os.listdir(root) if os.path.isdir(root) else ():
        if not name.startswith("."):
            try:
                yield RunFolder(f"{root}/{name}")
            except DamagedRun as error:
                if damaged is not None:
                    damaged.append(str(error))


def newest_first(state_directory: Path, damaged: list[str] | None = None) -> list[RunFolder]:
    return sorted(scan(state_directory, damaged), key=lambda run: run.record["created"], reverse=True)


def find(state_directory: Path, wanted: str) -> RunFolder:
    """The run with that id, name or unique prefix, or the ``last`` one."""
    if wanted.isalnum() and os.path.isdir(path := state_directory / "runs" / wanted):
        return RunFolder(path)
    runs = newest_first(state_directory)
    if named := [run for run in runs if wanted in ("last", run.record["name"])]:
        return named[0]
    matches = [run for run in runs if wanted and run.id.startswith(wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise BadInput(f"{wanted!r} could be {text.some_of(run.id for run in matches)}. Give more of the id.")
    hint = text.suggestion(wanted, {run.record["name"] for run in runs}) or " 'oarnight status' lists them."
    raise BadInput(f"There is no run {wanted!r} in {state_directory}.{hint}")
