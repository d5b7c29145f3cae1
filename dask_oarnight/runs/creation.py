"""Freezes a request and a program into a new run folder."""

import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_oarnight import __version__
from dask_oarnight.errors import OARNightError
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, launcher, snapshot, tls
from dask_oarnight.runs.folder import FORMAT, RunFolder
from dask_oarnight.runs.program import Program


@dataclass(frozen=True)
class Campaign:
    """What a run needs when its script is one of ours, which works through a list or a queue."""

    kind: str
    # Cores and GPUs that each task takes.
    task_size: tuple[int, int]
    # Private files for the run's ``campaign`` folder, by name.
    files: Mapping[str, str]


def new_id() -> str:
    return os.urandom(4).hex()


def create(
    path: Path,
    request: Request,
    program: Program,
    details: dict[str, Any],
    dask_settings: dict[str, Any],
    campaign: Campaign | None = None,
) -> tuple[RunFolder, list[str]]:
    """The new run, and what the user should know about it. It appears whole or not at all."""
    draft, state_directory = path.with_name(f".{path.name}"), path.parent.parent
    record = {
        "format": FORMAT,
        "written_by": __version__,
        "id": path.name,
        "name": request.name or program.stem,
        "experiment": request.experiment or program.stem,
        "created": time.time(),
        "host": files.HOST,
        "max_attempts": request.max_attempts,
        "share_night": request.share_night,
        "cluster": request.cluster or ",".join(name for name, _ in request.nodes.by_cluster) or None,
        **details,
    }
    try:
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for directory in (path.parent, draft, draft / "events", draft / "checkpoint", draft / "results"):
            directory.mkdir(mode=0o700, exist_ok=True)
        notes = snapshot.freeze(program, draft / "code" / "1", state_directory, request.snapshot)
        launcher.write(draft, path, request, program.directory)
        files.publish(draft / "tls.pem", tls.new_certificate(path.name))
        files.publish(draft / "dashboard-token", os.urandom(24).hex())
        files.publish_json(draft / "request.json", request.to_json())
        files.publish_json(draft / "dask.json", dask_settings)
        if campaign:
            record |= {"campaign": campaign.kind, "task_size": campaign.task_size}
            (draft / "campaign").mkdir(mode=0o700)
            for name, content in campaign.files.items():
                files.publish(draft / "campaign" / name, content)
        files.publish_json(draft / "run.json", record)
        draft.rename(path)
    except OSError as error:
        raise OARNightError(
            f"Cannot write the run in {state_directory}: {error}. Make room, or set state_directory."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return RunFolder(path), notes
