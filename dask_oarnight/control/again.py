"""``again``: a new run with another's frozen code, environment, options and arguments."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import __version__
from dask_oarnight.booking import chains, creation, submission
from dask_oarnight.booking.window_finder import WindowFinder
from dask_oarnight.control.revision import Revised, Revision
from dask_oarnight.errors import BadInput, DamagedRun
from dask_oarnight.freezing import commits, snapshot
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs import files
from dask_oarnight.runs.events import Changed
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import RunPaths, StatePaths
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking.onlooker import Onlooker, backend_of
from dask_oarnight.tracking.state import RunState


def again(old: RunFolder, revision: Revision, run_id: str | None = None) -> tuple[RunState, list[str]]:
    """Returns the new run's state and what the user should know. Nothing that the old run saved is reused."""
    submission.refuse_inside_a_run()
    old = RunFolder(old.path)
    history, onlooker = old.history(), Onlooker(backend_of(old))
    onlooker.refuse_foreign(old, history)
    version = history.code_version(history.current.number)
    code, awaited = Snapshot(old.code(version)), _unfinished_predecessors(old)
    notes = chains.check(awaited, onlooker, old.request.share_night)
    old.request = replace(old.request, job=None, after=tuple(run.id for run in awaited))
    revision = _in_time(old, revision, notes)
    new, now = Revised(old, version, revision), time.time()
    new.finder.when(int(now))
    commit = commits.of_program(code.program, old.state_directory) if code.is_live else code.git
    new.record = replace(
        new.record,
        id=run_id or creation.new_id(),
        written_by=__version__,
        created=now,
        asked=int(now),
        host=files.HOST,
        after=new.request.after,
        commit=commit or "",
        parameters=old.parameters(version),
    )
    paths = StatePaths(old.state_directory)
    run = paths.run(new.record.id)
    with creation.drafting(paths, new.record.id) as draft:
        _copy(old, version, draft, new.record.id)
        snapshot.amend(draft.code(1), git=commit)
        new.store(draft, run, 1)
    folder = RunFolder(run.path)
    changed = {name for event in history.events if isinstance(event, Changed) for name in event.options}
    if changed := changed | history.resized | revision.options.keys():
        folder.journal("day").record(Changed(attempt=1, options=tuple(sorted(changed))))
    notes += new.notes + submission.book_new(folder, new.finder)
    if not code.is_live:
        notes.insert(0, f"It runs the frozen code of run {old.id}, and reuses none of its results.")
    elif not old.record.campaign:
        notes.insert(0, f"The code of run {old.id} was not frozen, so the night runs it as it is then.")
    return RunState(folder, folder.history()), notes


def _unfinished_predecessors(old: RunFolder) -> list[RunFolder]:
    """Those that completed may have been removed since."""
    found = []
    for run_id in old.record.after:
        with suppress(DamagedRun):  # It has been removed.
            other = RunFolder(old.path.with_name(run_id))
            found += [other] if other.history().status is not Status.COMPLETED else []
    return found


def _in_time(old: RunFolder, revision: Revision, notes: list[str]) -> Revision:
    """A date that has passed gives way to the next window of its kind."""
    if "reservation" in revision.options:
        return revision
    try:
        WindowFinder(old.request, old.record.backend).when(int(time.time()))
    except BadInput:
        reservation = "tonight" if old.request.reservation.lower().endswith("night") else "earliest"
        notes.append(f"{old.request.reservation!r} has passed, so the reservation is {reservation!r}.")
        return replace(revision, options=revision.options | {"reservation": reservation})
    return revision


def _copy(old: RunFolder, version: int, draft: RunPaths, run_id: str) -> None:
    # Dates are kept: the night tells by them what has changed since the freezing.
    shutil.copytree(old.code(version), draft.code(1), symlinks=True)
    for output in list(Snapshot(draft.code(1)).written_files()):
        os.unlink(output)
    settled = (old.request_file, old.dask_settings, old.arguments_file, old.environment, old.odd_variables)
    for path in filter(os.path.isfile, (*settled, *old.campaign.glob("*"))):
        target = draft.path / path.relative_to(old.path)
        target.parent.mkdir(mode=0o700, exist_ok=True)
        shutil.copy(path, target)
    for path in (old.launcher, old.prologue):
        script = os.fsdecode(path.read_bytes()).replace(f"/runs/{old.id}", f"/runs/{run_id}")
        files.publish(draft.path / path.name, script)
