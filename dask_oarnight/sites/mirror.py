"""A run at another site has a mirror here: a run folder with copies of its events, progress and logs.

Everything that reads a run reads the mirror unchanged. Everything that acts on it goes to the site.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dask_oarnight.backends.base import Job
from dask_oarnight.runs import files
from dask_oarnight.runs.events import Vanished
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.journal import read_lines
from dask_oarnight.runs.states import Status
from dask_oarnight.sites.ssh import Frontend

_MOST_LOG_BYTES = 2**23


def frontend_of(folder: RunFolder) -> Frontend:
    assert folder.record.remote
    return Frontend(**vars(folder.record.remote.frontend))


def picture(folder: RunFolder, job: Job | None, logs: dict[str, int] | None, pattern: str) -> dict[str, Any]:
    """At the site: what the mirror needs. ``logs`` says how much of each log it already has."""
    history, news, room = folder.history(), {}, _MOST_LOG_BYTES
    for path in sorted(folder.path.glob(f"attempts/*/logs/{pattern}")) if logs is not None else ():
        name = str(path.relative_to(folder.path))
        with path.open("rb") as log:
            log.seek((logs or {}).get(name, 0))
            news[name] = base64.b64encode(chunk := log.read(room)).decode()
        room -= len(chunk)
    return {
        "events": read_lines(str(folder.events)),
        "progress": {
            attempt.number: files.read_json(folder.progress_file(attempt.number)) for attempt in history.jobs
        },
        "job": asdict(job) if job else None,
        "logs": news,
        "more": room == 0,
    }


def absorb(path: Path, seen: dict[str, Any]) -> None:
    (path / "events").mkdir(exist_ok=True)
    files.publish(
        path / "events" / "mirror.jsonl", "".join(json.dumps(event) + "\n" for event in seen["events"])
    )
    for number, progress in seen["progress"].items():
        (directory := path / "attempts" / str(int(number))).mkdir(parents=True, exist_ok=True)
        files.publish_json(directory / "progress.json", progress)


def refresh(folders: Sequence[RunFolder], logs: str | None = None) -> list[Job | None]:
    """Bring the mirrors of one site up to date, in one exchange; with a pattern, those logs too."""
    while True:
        sizes = [
            {
                str(path.relative_to(f.path)): path.stat().st_size
                for path in f.path.glob("attempts/*/logs/*.log")
            }
            for f in folders
        ]
        known = {folder.id: size if logs else None for folder, size in zip(folders, sizes, strict=True)}
        pictures = frontend_of(folders[0]).ask("look", runs=known, pattern=logs or "")
        for folder, size in zip(folders, sizes, strict=True):
            if seen := pictures.get(folder.id):
                absorb(folder.path, seen)
                _extend_logs(folder, seen["logs"], size)
            elif not (attempt := folder.history().current).outcome:
                reason = f"Its folder is gone from {folder.record.site}."
                folder.journal("day").record(
                    Vanished(attempt=attempt.number, status=Status.FAILED, reason=reason)
                )
        if not any(seen["more"] for seen in pictures.values()):
            jobs = (pictures.get(folder.id, {}).get("job") for folder in folders)
            return [Job(**job) if job else None for job in jobs]


def resume(folder: RunFolder, code: Path | None = None, **options: Any) -> str:
    """Returns the site's receipt."""
    answer = frontend_of(folder).ask("resume", send=code, run_id=folder.id, **options)
    absorb(folder.path, answer["picture"])
    return str(answer["receipt"])


def _extend_logs(folder: RunFolder, news: dict[str, str], sizes: dict[str, int]) -> None:
    for name, content in news.items():
        _, number, _, file_name = name.split("/")
        (directory := folder.logs(int(number))).mkdir(parents=True, exist_ok=True)
        (directory / file_name).touch(0o600)
        # At the offset that was asked for, in case another command is doing the same.
        with open(directory / file_name, "r+b") as log:
            log.seek(sizes.get(name, 0))
            log.write(base64.b64decode(content))
