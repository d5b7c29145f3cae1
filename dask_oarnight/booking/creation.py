"""Freezes a request and a program into a new run folder."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from dask_oarnight.errors import OARNightError
from dask_oarnight.freezing import snapshot
from dask_oarnight.freezing.program import Program
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import RunPaths, StatePaths
from dask_oarnight.runs.record import RunRecord
from dask_oarnight.transport import tls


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
    state: StatePaths,
    record: RunRecord,
    request: Request,
    program: Program,
    dask_settings: Mapping[str, object],
    campaign: Campaign | None = None,
) -> tuple[RunFolder, list[str]]:
    """The new run, and what the user should know about it. It appears whole or not at all."""
    run = state.run(record.id)
    if campaign:
        record = replace(record, campaign=campaign.kind, task_size=campaign.task_size)
    with drafting(state, record.id) as draft:
        notes = snapshot.freeze(program, draft.code(1), run.state_directory, request.snapshot, request.freeze)
        record = replace(record, commit=snapshot.Snapshot(draft.code(1)).git or "")
        if program.function:
            record = replace(record, **files.read_json(program.call.parameters))
            with program.call.arguments.open("rb") as source, files.publishing(draft.arguments_file) as copy:
                shutil.copyfileobj(source, copy)
        launcher.write(draft, run.path, request, program.directory)
        files.publish_json(draft.request_file, request.to_json())
        files.publish_json(draft.dask_settings, dask_settings)
        for name, content in campaign.files.items() if campaign else ():
            draft.campaign.mkdir(mode=0o700, exist_ok=True)
            files.publish(draft.campaign / name, content)
        files.publish_json(draft.record_file, record.to_json())
    return RunFolder(run.path), notes


@contextmanager
def drafting(state: StatePaths, run_id: str) -> Iterator[RunPaths]:
    """A hidden folder with a run's secrets, to fill. It becomes the run if the block succeeds."""
    draft, run = state.hidden(run_id), state.run(run_id)
    try:
        run.state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for directory in (state.runs, draft.path, draft.events, draft.checkpoint, draft.results):
            directory.mkdir(mode=0o700, exist_ok=True)
        files.publish(draft.certificate, tls.new_certificate(run_id))
        files.publish(draft.dashboard_token, os.urandom(24).hex())
        yield draft
        draft.path.rename(run.path)
    except OSError as error:
        raise OARNightError(
            f"Cannot write the run in {run.state_directory}: {error}. Make room, or set state_directory."
        ) from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
