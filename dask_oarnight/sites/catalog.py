"""The user's runs at every site, each behind the same interface."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from dask_oarnight.booking.what_next import next_line
from dask_oarnight.control.interface import RunControl
from dask_oarnight.control.local_run import LocalRun
from dask_oarnight.errors import OARNightError
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.sites import mirror
from dask_oarnight.sites.remote_run import RemoteRun
from dask_oarnight.tracking.refresh import refresh_statuses
from dask_oarnight.tracking.state import RunState


def open_run(folder: RunFolder) -> RunControl:
    return RemoteRun(folder) if folder.record.remote else LocalRun(folder)


def refresh_all(folders: Iterable[RunFolder], problems: list[str], may_write: bool = True) -> list[RunState]:
    """The state of each readable run, with one question to each site that has a live one."""
    states = refresh_statuses(folders, problems, may_write)
    mirror.refresh_live(states, problems)
    return states


def cancel_all(folders: Sequence[RunFolder], problems: list[str]) -> Iterator[str]:
    """Yields what became of each run."""

    def cancel(folder: RunFolder) -> str:
        run = open_run(folder)
        try:
            verb = "is" if run.cancel() else "was already"
            state = run.refresh()
            return f"Run {folder.id} {verb} {state.status}. {next_line(folder, state.history) or ''}".strip()
        except OARNightError as error:
            problems.append(f"Run {folder.id}: {error}")
            return f"Run {folder.id} is not cancelled yet."

    # The backlog goes first: a job that ends would book it.
    queued = [folder for folder in folders if folder.history().status is Status.QUEUED]
    yield from map(cancel, queued)
    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(cancel, [folder for folder in folders if folder not in queued])
