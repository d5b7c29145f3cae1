"""Gathers the table's rows: from this site's runs, from other sites, and from what ``clean`` has kept."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dask_oarnight.errors import BadInput, OARNightError
from dask_oarnight.report import rows
from dask_oarnight.report.rows import Row
from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs import folder as folders
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import RunPaths, StatePaths
from dask_oarnight.runs.record import RunRecord
from dask_oarnight.sites import mirror
from dask_oarnight.sites.ssh import Frontend
from dask_oarnight.tracking.refresh import refresh_statuses


@dataclass
class RemovedRun:
    """What ``clean`` has left of a run."""

    record: RunRecord
    paths: RunPaths

    def rows(self) -> list[Row]:
        return list(files.read_json(self.paths.rows_file).get("rows", ()))


Source = RunFolder | RemovedRun


def _removed(place: Path) -> RemovedRun | None:
    """None for a run that an earlier release removed."""
    paths = RunPaths(place)
    with suppress(TypeError):
        return RemovedRun(typed_json.load(RunRecord, files.read_json(paths.record_file)), paths)
    return None


def every_run(state_directory: Path, problems: list[str]) -> list[Source]:
    """Oldest first."""
    kept = StatePaths(state_directory).kept
    removed = filter(None, map(_removed, kept.iterdir() if kept.is_dir() else ()))
    runs: list[Source] = [*removed, *folders.scan(state_directory, problems)]
    return sorted({run.record.id: run for run in runs}.values(), key=lambda run: run.record.created)


def find(state_directory: Path, wanted: str) -> Source:
    """As ``folders.find``, but it may have been removed."""
    paths = StatePaths(state_directory)
    if wanted.isalnum() and os.path.isdir(paths.runs / wanted):
        return RunFolder(paths.runs / wanted)
    if wanted.isalnum() and (removed := _removed(paths.kept / wanted)):
        return removed
    with suppress(BadInput):  # A run that is still there comes first, as in every other command.
        return folders.find(state_directory, wanted)
    return folders.choose(every_run(state_directory, [])[::-1], wanted, state_directory)


def gather(runs: Sequence[Source], problems: list[str]) -> dict[str, list[Row]]:
    """By run, in their order. One question goes to each site, and no run of this one is written to."""
    found = {run.record.id: run.rows() if isinstance(run, RemovedRun) else [] for run in runs}
    present = [run for run in runs if isinstance(run, RunFolder)]
    for state in refresh_statuses(
        (run for run in present if not run.record.remote), problems, may_write=False
    ):
        found[state.folder.id] = rows.of_run(state.folder, state.history, problems)
    by_site: defaultdict[Frontend, list[RunFolder]] = defaultdict(list)
    for run in present:
        if run.record.remote:
            by_site[mirror.frontend_of(run)].append(run)
    with ThreadPoolExecutor() as pool:
        for answer in pool.map(lambda mirrors: _from_site(mirrors, problems), by_site.values()):
            found |= answer
    return found


def _ask_site(mirrors: Sequence[RunFolder], problems: list[str]) -> dict[str, list[Row]]:
    answer = mirror.frontend_of(mirrors[0]).ask("rows", run_ids=[run.id for run in mirrors])
    problems += answer["problems"]
    return dict(answer["rows"])


def _as_last_seen(run: RunFolder) -> list[Row]:
    return files.read_json(run.rows_file).get("rows") or rows.of_run(run, run.history(), [])


def _from_site(mirrors: Sequence[RunFolder], problems: list[str]) -> dict[str, list[Row]]:
    found = {}
    try:
        found = _ask_site(mirrors, problems)
    except OARNightError as error:
        problems.append(
            f"The rows of {mirrors[0].record.site} are as last seen, and may lack values. {error}"
        )
    for run in mirrors:
        if run.id in found:
            with suppress(OSError):  # The copy serves only while the site is out of reach.
                files.publish_json(run.rows_file, {"rows": found[run.id]})
    return {run.id: found.get(run.id) or _as_last_seen(run) for run in mirrors}


def final_rows(run: RunFolder) -> list[Row]:
    """Of a mirror that is about to go. Raises ``BackendDown``, rather than keep stale rows for good."""
    return _ask_site([run], []).get(run.id) or _as_last_seen(run)


def table_rows(runs: Sequence[Source], experiment: str | None, problems: list[str]) -> list[Row]:
    chosen = [run for run in runs if folders.is_of_experiment(run.record, experiment)]
    return [row for own in gather(chosen, problems).values() for row in own]
