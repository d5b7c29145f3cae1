"""Removes a finished run, and keeps what the user's script wrote in it."""

import mmap
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dask_oarnight.errors import DamagedRun, Refused
from dask_oarnight.freezing import changes
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder, scan
from dask_oarnight.runs.paths import RunPaths, StatePaths
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.onlooker import backend_of
from dask_oarnight.tracking.state import RunState


def _files(top: Path) -> Iterator[Path]:
    if top.is_symlink() or not top.is_dir():
        yield top
    else:
        for entry in top.iterdir():
            yield from _files(entry)


def users_files(folder: RunFolder) -> set[Path]:
    written = {
        Path(path) for code in folder.code_versions.glob("*") for path in Snapshot(code).written_files()
    }
    return written | beside_ours(folder) | _value(folder)


def _value(folder: RunFolder) -> set[Path]:
    history = folder.history()
    path = folder.outcome_file(history) if history.status is Status.COMPLETED else None
    return {path} if path and path.exists() else set()


def beside_ours(folder: RunFolder) -> set[Path]:
    return {
        path
        for entry in folder.path.iterdir()
        if entry.name not in folder.own_names()
        for path in _files(entry)
    }


def size(folder: RunFolder, without: Collection[Path]) -> int:
    return sum(path.lstat().st_size for path in _files(folder.path) if path not in without)


def still_awaited(state_directory: Path) -> dict[str, str]:
    """The runs that a live one needs, each with the reason."""
    awaited: dict[str, str] = {}
    for run in scan(state_directory):
        with suppress(DamagedRun, OSError, ValueError):  # It cannot start anyway.
            if (history := run.history()).status in LIVE:
                awaited |= dict.fromkeys(run.record.after, f"run {run.id} follows it")
                if not run.record.remote:
                    awaited |= dict.fromkeys(
                        _runs_held_by(run), f"run {run.id} has it in its function or arguments"
                    )
                    writers = changes.writers(run, history) - awaited.keys()
                    awaited |= dict.fromkeys(writers, f"run {run.id} is to read a file that it wrote")
    return awaited


def _runs_held_by(run: RunFolder) -> set[str]:
    """A ``Run`` is pickled as its folder's path."""
    found = set()
    for path in (
        [run.arguments_file, *run.code_versions.glob("*/call/*.pickle")] if run.record.function else ()
    ):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            found |= {run_id.decode() for run_id in re.findall(rb"/runs/([0-9a-f]{8})", content)}
    return found


def finished_before(runs: Iterable[RunState], moment: float) -> list[RunState]:
    return [run for run in runs if run.status not in LIVE and run.history.last_activity <= moment]


def remove(folder: RunFolder, rows: Callable[[], object] = list) -> list[str]:
    """Remove a run of this site. Returns where the user's files went, if there were any."""
    jobs = folder.history().jobs
    places = remove_folder(folder, rows)
    for attempt in jobs:
        backend_of(folder).forget(str(attempt.job_id))
    return places


def remove_folder(folder: RunFolder, rows: Callable[[], object]) -> list[str]:
    """``rows`` gives the run's part of the table. It is called once the run is sure to be over, and may refuse."""
    kept = RunPaths(StatePaths(folder.state_directory).kept / folder.id)
    doomed = StatePaths(folder.state_directory).hidden(folder.id, ".removed").path
    with folder.claim():
        if folder.history().status in LIVE:
            raise Refused(f"Run {folder.id} has just been resumed, and stays.")
        own_rows = rows()
        is_followed = any(folder.id in run.record.after for run in scan(folder.state_directory))
        if is_followed and folder.history().status is Status.COMPLETED:
            completed = StatePaths(folder.state_directory).completed
            completed.mkdir(mode=0o700, exist_ok=True)
            (completed / folder.id).touch()
        theirs = users_files(folder)
        try:
            _keep_rows(kept, folder, own_rows)
        except OSError as error:
            if not files.is_lack_of_room(error):
                raise
            # A full disk is the usual reason to clean, and these were to go anyway.
            for path in {*_files(folder.results), *folder.all_logs("*")} - theirs:
                path.unlink(missing_ok=True)
            _keep_rows(kept, folder, own_rows)
        if theirs:
            kept.path.parent.mkdir(mode=0o700, exist_ok=True)
        for path in theirs:
            target = kept.path / path.relative_to(folder.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        folder.path.rename(doomed)
    shutil.rmtree(doomed)
    return [str(kept)] if theirs else []


def _keep_rows(kept: RunPaths, folder: RunFolder, rows: object) -> None:
    if not rows:  # A run of our own, such as a probe.
        return
    for directory in (kept.path.parent, kept.path):
        directory.mkdir(mode=0o700, exist_ok=True)
    files.publish_json(kept.rows_file, {"rows": rows})
    files.publish_json(kept.record_file, folder.record.to_json())
