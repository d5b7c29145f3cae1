"""A run at another site has a mirror here: a run folder with copies of its events, progress and logs.

Everything that reads a run reads the mirror unchanged. Everything that acts on it goes to the site.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from dask_oarnight.backends.base import Job
from dask_oarnight.freezing.program import Program
from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs.events import Vanished
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.journal import read_lines
from dask_oarnight.runs.paths import RunPaths
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.sites.protocol import Picture
from dask_oarnight.sites.ssh import Frontend
from dask_oarnight.tracking.refresh import noting_failure
from dask_oarnight.tracking.state import RunState

_MOST_LOG_BYTES = 2**23


def frontend_of(folder: RunFolder) -> Frontend:
    assert folder.record.remote
    return Frontend(**vars(folder.record.remote.frontend))


def program_of(folder: RunFolder) -> Program:
    program = Program.from_json(files.read_json(folder.order)["order"]["program"])
    return replace(program, script=str(folder.outline)) if program.function else program


def picture(folder: RunFolder, job: Job | None, logs: dict[str, int] | None, pattern: str) -> Picture:
    """At the site: what the mirror needs. ``logs`` says how much of each log it already has."""
    history, news, room = folder.history(), {}, _MOST_LOG_BYTES
    for path in folder.all_logs(pattern) if logs is not None else ():
        name = str(path.relative_to(folder.path))
        with path.open("rb") as log:
            log.seek((logs or {}).get(name, 0))
            chunk = log.read(room)
        news[name] = base64.b64encode(chunk).decode()
        room -= len(chunk)
    newest = history.code_version(history.current.number)
    return Picture(
        events=read_lines(str(folder.events)),
        progress={str(job.number): files.read_json(folder.progress_file(job.number)) for job in history.jobs},
        autosave={str(job.number): asdict(folder.autosave_summary(job.number)) for job in history.jobs},
        provenance={
            "commits": {version: folder.commit(version) for version in range(1, newest + 1)},
            "hardware": {job.number: folder.hardware_of(job.number) for job in history.jobs},
        },
        job=asdict(job) if job else None,
        logs=news,
        more=room == 0,
    )


def absorb(paths: RunPaths, seen: Picture) -> None:
    paths.events.mkdir(exist_ok=True)
    files.publish(paths.mirrored_events, "".join(json.dumps(event) + "\n" for event in seen["events"]))
    files.publish_json(paths.provenance_file, seen["provenance"])
    for number, progress in seen["progress"].items():
        paths.attempt(int(number)).mkdir(parents=True, exist_ok=True)
        files.publish_json(paths.progress_file(int(number)), progress)
        summary = seen["autosave"].get(number)
        if summary and summary["is_on"]:
            files.publish_json(paths.autosave_summary_file(int(number)), summary)


def refresh_live(states: Iterable[RunState], problems: list[str]) -> None:
    """Bring up to date those of these runs that are live at other sites."""
    by_site: defaultdict[Frontend, list[RunState]] = defaultdict(list)
    for state in states:
        if state.folder.record.remote and state.status in LIVE:
            by_site[frontend_of(state.folder)].append(state)
    for live in by_site.values():
        with noting_failure(problems):
            for state, job in zip(live, refresh([state.folder for state in live]), strict=True):
                state.history, state.job = state.folder.history(), job


def refresh(folders: Sequence[RunFolder], logs: str | None = None) -> list[Job | None]:
    """Bring the mirrors of one site up to date, in one exchange; with a pattern, those logs too."""
    while True:
        sizes = list(map(_log_sizes, folders))
        known = {folder.id: size if logs else None for folder, size in zip(folders, sizes, strict=True)}
        pictures: dict[str, Picture] = frontend_of(folders[0]).ask("look", runs=known, pattern=logs or "")
        for folder, size in zip(folders, sizes, strict=True):
            if seen := pictures.get(folder.id):
                absorb(folder, seen)
                _extend_logs(folder, seen["logs"], size)
            elif not (attempt := folder.history().current).outcome:
                reason = f"Its folder is gone from {folder.record.site}."
                folder.journal("day").record(
                    Vanished(attempt=attempt.number, status=Status.FAILED, reason=reason)
                )
        if not any(seen["more"] for seen in pictures.values()):
            jobs = {
                run_id: typed_json.load(Job, seen["job"]) for run_id, seen in pictures.items() if seen["job"]
            }
            return [jobs.get(folder.id) for folder in folders]


def _log_sizes(folder: RunFolder) -> dict[str, int]:
    return {str(path.relative_to(folder.path)): path.stat().st_size for path in folder.all_logs("*.log")}


def _extend_logs(folder: RunFolder, news: dict[str, str], sizes: dict[str, int]) -> None:
    for name, content in news.items():
        _, number, _, file_name = name.split("/")
        (directory := folder.logs(int(number))).mkdir(parents=True, exist_ok=True)
        (directory / file_name).touch(0o600)
        # At the offset that was asked for, in case another command is doing the same.
        with open(directory / file_name, "r+b") as log:
            log.seek(sizes.get(name, 0))
            log.write(base64.b64decode(content))
