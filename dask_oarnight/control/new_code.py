"""Freezing a run's code again, for ``update`` and ``resume --update-code``."""

import os
import shutil
from dataclasses import dataclass

from dask_oarnight import text
from dask_oarnight.booking.receipt import record_mistakes
from dask_oarnight.checks import code_check, launch_checks, preflight
from dask_oarnight.errors import OARNightError, Refused
from dask_oarnight.freezing import frozen_data, snapshot
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs.events import Updated
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.runs.update_log import UpdateLog
from dask_oarnight.tracking.onlooker import backend_of
from dask_oarnight.tracking.refresh import refresh_status
from dask_oarnight.tracking.state import RunState, command_for


@dataclass(frozen=True)
class NewVersion:
    """It is in the run's folder, and nothing runs it until an event names it."""

    number: int
    mistakes: list[str]
    notes: list[str]


def current_program(folder: RunFolder, history: History) -> Program:
    return Snapshot(folder.code(history.code_version(history.current.number))).program


def freeze_again(
    folder: RunFolder, history: History, keep_results: bool, redefined: Program | None = None
) -> NewVersion:
    """Check today's code as a booking does, and freeze it. The caller holds the claim.

    ``redefined`` holds a new version of the run's function.
    """
    request, program = folder.request, redefined or current_program(folder, history)
    launch_checks.check_bytecode(program, request)
    notes = preflight.check_script(program, is_running=True)
    notes += launch_checks.check_python(request, backend_of(folder).has_foreign_nodes())
    notes += preflight.check_arguments(program, request)
    notes += _function_notes(program, is_redefined=bool(redefined))
    findings = code_check.check(program, request)
    number = 1 + max(int(name) for name in os.listdir(folder.code_versions) if name.isdigit())
    draft = StatePaths(folder.state_directory).hidden(folder.id, ".code").path
    shutil.rmtree(draft, ignore_errors=True)
    try:
        notes += snapshot.freeze(program, draft, folder.state_directory, request.snapshot, request.freeze)
        draft.rename(folder.code(number))
    except OSError as error:
        raise OARNightError(f"Cannot freeze the code in {folder}: {error}. The run is unchanged.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if _has_results(folder, history):
        loss = None if keep_results else results_at_stake(folder, history, program)
        notes.append(loss or "The results saved so far are kept.")
    if folder.uses_autosave and history.status is Status.COMPLETED:
        notes.append("autosave freed its values when the run completed, so its tasks run again.")
    return NewVersion(number, findings.mistakes, [*notes, *findings.notes])


def _function_notes(program: Program, is_redefined: bool) -> list[str]:
    function = program.function
    if not function or not function.is_copied:
        return []
    if is_redefined:
        return [f"{function.name}() is taken as it is now defined here. Its arguments stay.", *function.notes]
    way_out = (
        f"call Run.update() from {function.origin or 'there'}" if function.definition else "book it again"
    )
    return [
        f"Only files are frozen again: what {function.name}() takes from its notebook or script, "
        f"its own code included, STAYS AS BOOKED. To change that, {way_out}."
    ]


def _has_results(folder: RunFolder, history: History) -> bool:
    last = history.last_start(history.current.number)
    place = folder.results / str(last.results.get("folder")) if last else None
    return bool(place and (any(place.glob("*.index")) or any(place.glob("autosave/*.journal"))))


def results_at_stake(folder: RunFolder, history: History, program: Program | None = None) -> str | None:
    """What today's code would set aside, and how to keep it. The night decides by the same rules."""
    # Loaded only now, to keep "status" quick.
    from dask_oarnight.runs.past import Past
    from dask_oarnight.saving.dependencies import code_changes, conditions, modules
    from dask_oarnight.saving.dependencies.packages import PackageTable
    from dask_oarnight.saving.dependencies.stored import SharedLists

    last = history.last_start(history.current.number)
    if not last or not _has_results(folder, history):
        return None
    is_live = history.status in LIVE
    past = Past(lambda: history, history.current.number + (not is_live))
    ran = Snapshot(folder.code(version := history.code_run_by(last.attempt)))
    sound = ran.other_version(past.vouched_version(last.attempt, version) or version)
    preflight.parse_script(sound.program.script)
    today = [*sound.live_code(), *frozen_data.find(folder.request.freeze, folder.state_directory).files]
    program = program or current_program(folder, history)
    changed = code_changes.changes(sound, program, {path: path for path in today}, past)
    if folder.package_table(last.attempt).exists():
        lists = SharedLists(str(folder.results / str(last.results["folder"])))
        changed += modules.changed_packages(lists, PackageTable.read(ran.program.package_path))
    else:
        changed += [f"package {name}" for name in conditions.changed_packages(ran)]
    if not changed:
        return None
    own = [
        job
        for job in history.jobs
        if job.started and job.started.results.get("folder") == last.results["folder"]
    ]
    saved = sum(folder.task_counts(job.number).saved for job in own)
    return (
        f"The results saved so far ({saved:,}) are set aside and computed again, since this changed: "
        f"{text.some_of(changed)}. If they still hold, --keep-results keeps them."
    )


def check_updatable(state: RunState) -> None:
    folder, attempt = state.folder, state.history.current
    again = command_for(folder, "resume", "--update-code", folder.id)
    if state.status not in LIVE:
        raise Refused(
            f"Run {folder.id} is {state.status}, so it has no job to keep. To book today's code: {again}"
        )
    if attempt.cancelled:
        raise Refused(f"Run {folder.id} is being cancelled. To book today's code after that: {again}")
    if state.status is Status.RUNNING and not attempt.hold:
        raise _too_late(folder, state.history.code_run_by(attempt.number))


def _too_late(folder: RunFolder, version: int) -> Refused:
    cancel = command_for(folder, "cancel", folder.id)
    again = command_for(folder, "resume", "--update-code", folder.id)
    return Refused(
        f"Run {folder.id} has started with the old code, version {version}, and is not updated. "
        f"To stop it and book today's code: {cancel} && {again}"
    )


def update(
    folder: RunFolder, keep_results: bool, redefined: Program | None = None
) -> tuple[RunState, list[str]]:
    """Have the run's job run today's code. Returns the run's new state and what the user should know."""
    with folder.claim():
        state = refresh_status(folder)
        check_updatable(state)
        number = state.history.current.number
        version = freeze_again(folder, state.history, keep_results, redefined)
        order = Updated(attempt=number, code=version.number, keep_results=keep_results)
        if not UpdateLog(folder, number).offer(order):
            shutil.rmtree(folder.code(version.number), ignore_errors=True)
            if state.history.current.hold:
                again = command_for(folder, "resume", "--update-code", folder.id)
                raise Refused(f"The hold of run {folder.id} has just ended. To book today's code: {again}")
            raise _too_late(folder, state.history.code_version(number))
        journal = folder.journal("day")
        journal.record(order)
        record_mistakes(folder, journal, version.mistakes, number, version.number)
    state.reread()
    return state, version.notes
