"""What the user reads before going home."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.booking import triggers
from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.observer import building
from dask_oarnight.runs import launcher
from dask_oarnight.runs.events import BORROWED, Note
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.journal import Journal
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import Status
from dask_oarnight.saving import need
from dask_oarnight.tracking import missed_nights
from dask_oarnight.tracking.onlooker import backend_of
from dask_oarnight.tracking.refresh import refresh_statuses
from dask_oarnight.tracking.state import RunState, command_for

_MOST_NEIGHBOURS = 3
_RESUMING = re.compile(rb"\bcheckpoint(ed|_directory)\b")
_EARLIEST = (
    "The job queues only from its start on. If this site has no rule about nights, reservation='earliest' "
    "gets it nodes sooner."
)
_BOOKINGS = {
    "shared": "taken over from another run",
    BORROWED: "which you hold: the run leaves it as it is",
    "reserve": "an advance reservation",
    "batch": "a batch job: the start is the earliest, not a reservation",
    "besteffort": "besteffort: it starts when nodes are idle, and may be pre-empted",
}


def record_mistakes(
    folder: RunFolder, journal: Journal, mistakes: Iterable[str], attempt: int, version: int
) -> None:
    """As warnings, which last until the code is frozen again."""
    # The command would not see a change in a notebook's cell.
    update = "Run.update()" if folder.record.function else command_for(folder, "update", folder.id)
    for mistake in mistakes:
        words = f"{mistake} After a fix: {update}"
        journal.record(Note(attempt=attempt, text=words, code=version))


def what_starts_again(folder: RunFolder) -> str:
    if folder.uses_autosave:
        return "Dask's tasks go on where they stopped; the script starts again from the top."
    if not folder.request.dask:
        return "The program starts again, and finds what it left in $OARNIGHT_CHECKPOINT_DIRECTORY."
    return f"Work that is not {'finished' if folder.record.campaign else 'checkpointed'} starts again."


def about_neighbours(folder: RunFolder) -> list[str]:
    """What has changed under the other runs that wait, and were booked from the same directory."""
    found = []
    for other in own_runs(folder.state_directory):
        if other.id != folder.id and other.record.directory == folder.record.directory:
            with suppress(DamagedRun):  # "status" says so.
                found += [
                    f"Run {other.id} waits. {words}" for words in RunState(other, other.history()).changes
                ]
    more = [f"'{command_for(folder, 'status')}' tells of the other runs that wait."]
    return found if len(found) <= _MOST_NEIGHBOURS else [*found[-_MOST_NEIGHBOURS:], *more]


def receipt(state: RunState, notes: Iterable[str] = ()) -> str:
    folder, attempt = state.folder, state.history.current
    job, zone, request = attempt.terms, folder.zone, folder.request
    warnings = [*attempt.notes, *_observer_warnings(state)]
    if attempt.job_id and job:
        rows = [
            ("Job", f"{attempt.job_id} ({backend_of(folder).title}), {_BOOKINGS[job.booking]}"),
            ("Start", text.moment(job.start, zone)),
            ("End", f"{text.moment(job.end, zone)} ({text.duration(job.end - job.start)})"),
            ("Nodes", str(request.nodes) if request.nodes.by_cluster else str(job.nodes)),
        ]
        if job.excluded:
            rows.append(("Left out", f"{text.some_of(job.excluded)} (see 'oarnight nodes')"))
        if _gains_by_starting_early(state):
            rows.append(("Hint", _EARLIEST))
        if job.site_night:
            rows.append(("Note", "If it finds no room tonight, the site moves it to a following night."))
    else:
        rows = [("Waiting", attempt.reason or "")]
        rows += [("Start", f"{text.moment(state.start, zone)}, if still free")] if state.start else []
        if waker := _who_will_book(state):
            rows.append(("Booked by", waker))
        else:
            warnings.append(
                f"NOTHING WILL BOOK THIS RUN: none of your jobs can do it in time. Run "
                f"'{command_for(folder, 'deploy')}' by hand or from cron before its window."
            )
    if folder.record.after:
        rows.append(("After", ", ".join(f"run {run_id}" for run_id in folder.record.after)))
    if request.max_attempts > attempt.number:
        rows.append(("Attempts", f"up to {request.max_attempts}. {what_starts_again(folder)}"))
        if not _can_resume(folder):
            rows.append(("Hint", "With autosave=True (--autosave), finished tasks are not computed again."))
        warnings += _continuation_warnings(state)
    if folder.record.function:
        rows.append(("Value", f"Run.get({folder.id!r}).result()"))
    rows += [
        ("Logs", str(folder.logs(attempt.number))),
        ("Follow", command_for(folder, "logs", "-f", folder.id)),
        ("Cancel", command_for(folder, "cancel", folder.id)),
        *(("Note", note) for note in notes),
    ]
    return _layout("Booked" if attempt.job_id else "Queued", folder, rows, warnings)


def _gains_by_starting_early(state: RunState) -> bool:
    folder = state.folder
    if folder.record.remote or folder.request.policy != "none" or backend_of(folder).reserves:
        return False
    return missed_nights.is_a_night(folder.request.reservation) and (state.start or 0) > time.time()


def update_receipt(state: RunState, notes: Iterable[str]) -> str:
    folder, attempt = state.folder, state.history.current
    if attempt.started:
        place = ("Job", f"{attempt.job_id}, which runs this version now")
    elif attempt.job_id:
        place = ("Job", f"{attempt.job_id}, unchanged: {text.moment(state.start or 0, folder.zone)}")
    else:
        place = ("Waiting", state.history.reason or "")
    rows = [
        ("Code", f"version {state.history.code_version(attempt.number)}, frozen now"),
        place,
        ("Follow", command_for(folder, "logs", "-f", folder.id)),
        *(("Note", note) for note in notes),
    ]
    return _layout("Updated", folder, rows, attempt.notes)


def _layout(verb: str, folder: RunFolder, rows: list[tuple[str, str]], warnings: list[str]) -> str:
    title = f"{verb} run {folder.id} ({folder.record.name})"
    lines = [title, *(f"  {label:<10}{value}" for label, value in rows), *(f"WARNING: {w}" for w in warnings)]
    return text.printable("\n".join(lines))


def _observer_warnings(state: RunState) -> list[str]:
    """The library is compiled now, since nodes may have no compiler."""
    folder, history = state.folder, state.history
    if folder.record.remote:
        return []
    snapshot = Snapshot(folder.code(history.code_version(history.current.number)))
    saves_results = need.saves_results(folder, snapshot)
    try:
        if saves_results or folder.request.freeze:
            building.ready(StatePaths(folder.state_directory).observer)
    except building.Unavailable as error:
        return [building.consequence(error, saves_results)]
    return []


def _can_resume(folder: RunFolder) -> bool:
    """Whether the run, or its code, names a means to go on where it stopped."""
    if folder.request.autosave or folder.record.campaign or not folder.request.dask:
        return True
    with suppress(OSError, DamagedRun):  # A hint too many does no harm.
        snapshot = Snapshot(folder.code(folder.history().code_version(folder.history().current.number)))
        paths = [snapshot.program.script, *snapshot.live_code()]
        sources = (Path(snapshot.frozen(path)) for path in paths if path.endswith(".py"))
        return any(_RESUMING.search(source.read_bytes()) for source in sources)
    return False


def _ssh_problem(folder: RunFolder) -> str | None:
    frontend = folder.record.frontend
    return triggers.ssh_problem(frontend) if frontend else None


def _who_will_book(state: RunState) -> str | None:
    queued = state.history.current.queued
    if not queued:
        return None
    if queued.behind:
        return f"the run that has job {queued.behind}, when it ends"
    if queued.awaits:
        return f"run {queued.awaits}, as it goes on"
    opens, expires = max(queued.opens, time.time()), min(queued.expires or math.inf, queued.end or math.inf)
    chances = [
        (moment, verb, other)
        for other in refresh_statuses(own_runs(state.folder.state_directory), [])
        if other.status in (Status.BOOKED, Status.RUNNING)
        if not other.other_cluster
        for moment, verb in ((other.history.current.start, "starts"), (other.history.current.end, "ends"))
        if moment and opens <= max(moment, time.time() if other.status is Status.BOOKED else 0) < expires
    ]
    ssh_works = None
    for moment, verb, other in sorted(chances, key=lambda chance: chance[0]):
        terms = other.history.current.terms
        hook = (terms and terms.hook) or backend_of(other.folder).nodes_submit
        if not hook and ssh_works is None:
            ssh_works = not _ssh_problem(state.folder)
        if hook or ssh_works:
            route = "the batch system's hook" if hook else "ssh"
            return f"run {other.folder.id} when it {verb} ({text.moment(moment, state.folder.zone)}), through {route}"
    return None


def _continuation_warnings(state: RunState) -> list[str]:
    folder = state.folder
    backend = backend_of(folder)
    if backend.hook_is_a_job:
        if backend.nodes_submit or not (problem := _ssh_problem(folder)):
            return []
        return [
            f"Unless this site lets nodes submit jobs, NOTHING WILL BOOK THE NEXT ATTEMPT: {problem} "
            f"Run '{command_for(folder, 'deploy')}' by hand or from cron."
        ]
    if triggers.batch_mail(folder.request, backend):
        why = "the job's one notification is taken by the mail"
    elif triggers.hook_command(backend, folder.launcher, create=False):
        return []
    else:
        why = backend.hook_problem(launcher.command(folder.launcher, "wake")) or ""
    deploy = f"Run '{command_for(folder, 'deploy')}' by hand or from cron."
    if problem := _ssh_problem(folder):
        return [f"NOTHING WILL BOOK THE NEXT ATTEMPT: {why}, and {problem} {deploy}"]
    return [f"A job killed without warning cannot book its next attempt, since {why}. {deploy}"]
