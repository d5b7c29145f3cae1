"""Has other sites book their backlogs, and moves a run that still waits to one that has room."""

from pathlib import Path

from dask_oarnight.errors import OARNightError, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder, newest_first
from dask_oarnight.runs.states import Status
from dask_oarnight.sites import catalog, directory, dispatch, mirror
from dask_oarnight.tracking.state import RunState


def deploy(state_directory: Path, problems: list[str], restrict_to: str | None) -> list[RunState]:
    """Have each site book its backlog, then move what still waits to another of its sites."""
    mirrors = [folder for folder in reversed(newest_first(state_directory)) if folder.record.remote]
    waiting = [
        state.folder
        for state in catalog.refresh_all(mirrors, problems)
        if state.status is Status.QUEUED
        and restrict_to in (None, "INTERRUPTED" if state.history.previous else "QUEUED")
    ]
    for frontend in dict.fromkeys(map(mirror.frontend_of, waiting)):
        try:
            problems += frontend.ask("deploy", restrict_to=restrict_to)
        except OARNightError as error:
            problems.append(str(error))
    for state in catalog.refresh_all(waiting, []):
        if state.status is Status.QUEUED and not state.history.jobs:
            try:
                _move(state.folder)
            except OARNightError as error:
                problems.append(f"Run {state.folder.id} was not moved: {error}")
    reopened = [RunFolder(folder.path) for folder in waiting]
    return [RunState(folder, folder.history()) for folder in reopened]


def _move(folder: RunFolder) -> None:
    stored, old = files.read_json(folder.order), mirror.frontend_of(folder)
    others = {
        site: Request.from_json(request)
        for site, request in stored["requests"].items()
        if site != old.site and directory.frontend(site)
    }
    with folder.claim():
        if not others or not folder.shipment.exists():
            return
        for outlook in dispatch.outlooks(others, stored["order"]["asked"])[0]:
            new = directory.required_frontend(outlook["site"])
            try:
                answer = dispatch.offer(new, folder, folder.id, may_queue=False)
            except Refused:
                continue
            # Booked first and withdrawn second: whatever breaks in between, the run is not lost.
            withdrawn = False
            try:
                withdrawn = old.ask("withdraw", run_id=folder.id)
            finally:
                if withdrawn:
                    dispatch.settle_mirror(folder, new, answer)
                else:
                    new.ask("withdraw", run_id=folder.id, even_if_booked=True)
            return
