"""From options and a program to a booked run, or to the preview of one."""

import os
import shutil
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dask_oarnight import __version__, backends, text
from dask_oarnight.backends.base import Backend, HeldJob
from dask_oarnight.booking import borrowing, chains, creation, sharing
from dask_oarnight.booking.booker import Booker, job_for
from dask_oarnight.booking.receipt import about_neighbours, receipt, record_mistakes
from dask_oarnight.booking.window_finder import WindowFinder, WindowSummary
from dask_oarnight.checks import code_check, dask_settings, launch_checks, preflight, programs
from dask_oarnight.errors import BackendDown, BadInput, OARNightError, Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config, variables
from dask_oarnight.options.request import Request, parse_option
from dask_oarnight.planning.reservation import spans
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.campaign_files import COMMANDS
from dask_oarnight.runs.events import Cancelled
from dask_oarnight.runs.folder import RUN_VARIABLE, TRIAL_VARIABLE, RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.record import RunRecord
from dask_oarnight.tracking.onlooker import Onlooker
from dask_oarnight.tracking.refresh import refresh_status
from dask_oarnight.tracking.state import RunState


@dataclass(frozen=True, repr=False)
class Preview:
    """What would be submitted."""

    window: WindowSummary
    job_header: str
    script: str
    summary: str

    def job_script(self) -> str:
        return self.script

    def __repr__(self) -> str:
        return f"<Dry run: {self.summary}>"


def refuse_inside_a_run() -> None:
    if RUN_VARIABLE in os.environ or TRIAL_VARIABLE in os.environ:
        raise Refused(
            "One script is one booking: a run cannot book another. Call book() from outside, with after= to chain them."
        )


def open_finder(request: Request, required: bool) -> tuple[WindowFinder, list[str]]:
    """A finder for the request as this site settles it, and what the user should know."""
    name = backends.around_job(request.job) or backends.detect(request.backend, required)
    finder = WindowFinder(request, name)
    backend = finder.backend
    if request.job:
        settled, notes = borrowing.fit(request, borrowing.usable_job(backend, request.job))
    else:
        settled, notes = backend.settle(request)
        notes = notes + backend.check(settled)
    if request.after:
        runs = chains.named_runs(finder.state_directory, request.after)
        notes += chains.check(runs, Onlooker(backend), settled.share_night)
        settled = replace(settled, after=tuple(run.id for run in runs))
    return finder if settled == request else WindowFinder(settled, name, backend), notes


def for_this_machine(resolved: config.Resolved) -> config.Resolved:
    """With what Dask's configuration says of this machine's batch system, and of its nodes' disks."""
    # A missing batch system is reported after the mistakes in the script and the options.
    with suppress(Refused):
        resolved = resolved.on_system(backends.detect(resolved.request.backend, not resolved.request.dry_run))
    temporary = config.dask_config().get("temporary-directory", None)
    if resolved.request.local_directory or not temporary:
        return resolved
    directory = parse_option("local_directory", temporary, "temporary-directory")
    note = "Taken from Dask's temporary-directory: local_directory."
    request = replace(resolved.request, local_directory=directory)
    return replace(resolved, request=request, notes=(*resolved.notes, note))


def _log_link(request: Request, run_id: str) -> Path | None:
    if not request.log_directory:
        return None
    directory, unset = variables.expand(request.log_directory)
    if unset:
        raise BadInput(f"log_directory: {unset[0]} is not set here. Export it, or write the path out.")
    return Path(os.path.expanduser(directory)) / f"oarnight-{run_id}"


class LocalSubmission:
    """A request that has passed every check that needs no booking."""

    def __init__(
        self,
        resolved: config.Resolved,
        program: Program,
        is_running: bool = False,
        campaign: creation.Campaign | None = None,
        run_id: str | None = None,
        asked: int | None = None,
    ) -> None:
        refuse_inside_a_run()
        self._program, self._campaign = program, campaign
        self._asked = asked or int(time.time())
        self.dask_settings = config.distributed_settings()
        if around := backends.around_job(resolved.request.job):
            resolved = replace(resolved, request=replace(resolved.request, backend=around))
        resolved = programs.settle(for_this_machine(resolved), program)
        self.notes = preflight.check_script(program, is_running)
        finder, notes = open_finder(preflight.check_request(resolved.request), not resolved.request.dry_run)
        self.finder, self.request = finder, (request := finder.request)
        self._held_job = borrowing.usable_job(finder.backend, request.job) if request.job else None
        self.notes += notes + launch_checks.check_python(request, finder.backend.has_foreign_nodes())
        launch_checks.check_bytecode(program, request)
        findings = code_check.check(program, request)
        preflight.check_size(findings.scaling, resolved)
        self.mistakes = findings.mistakes
        self.notes += [] if campaign or program.function else preflight.check_input()
        commands = campaign.files.get(COMMANDS, "") if campaign else ""
        self.notes += findings.notes + preflight.check_arguments(program, request, commands)
        self.notes += preflight.check_hold(request, campaign.kind if campaign else None)
        self._is_interface_ours = request.interface != resolved.request.interface
        self._when = finder.when(self._asked)
        if self._held_job:
            preflight.check_margin(request, int(self._held_job.end - time.time()))
        elif span := next(spans(self._when, request.walltime, finder.policy, self._asked), None):
            preflight.check_margin(request, span.shortest)
        self.notes += [*resolved.notes, *dask_settings.check(request, self.dask_settings)]
        if finder.backend.real_nodes and finder.state_directory.is_relative_to("/tmp"):
            self.notes.append(f"Nodes rarely share {finder.state_directory}. If not, set state_directory.")
        self._state, self.run_id = StatePaths(finder.state_directory), run_id or creation.new_id()
        _log_link(request, self.run_id)  # A dry run is refused too.

    def preview(self) -> Preview:
        finder, request = self.finder, self.finder.request
        if self._held_job:
            return self._preview_in(self._held_job)
        window = finder.find(self._when)
        job = job_for(
            finder, self._state.run(self.run_id), request.name or self._program.stem, 1, window, dry=True
        )
        header = finder.backend.header(job)
        remarks = [
            f"interpreter: {launcher.night_python(request)}",
            f"{'function' if self._program.function else 'script'}: {text.shell_line(self._program.argv)}",
        ]
        remarks += [
            f"prologue: {line}" for lines in request.job_script_prologue for line in lines.splitlines()
        ]
        remarks += [
            f"epilogue: {line}" for lines in request.job_script_epilogue for line in lines.splitlines()
        ]
        remarks += [f"note: {note}" for note in (*self.notes, *window.notes)]
        remarks += [f"warning: {mistake}" for mistake in self.mistakes]
        lines = [header, *(f"# {text.printable(' '.join(remark.splitlines()))}" for remark in remarks)]
        script = "\n".join([*lines, f"exec {text.shell_line(job.command)}", ""])
        summary = (
            f"{text.count(window.nodes, 'node')} from {text.moment(window.start, finder.zone)} to "
            f"{text.moment(window.end, finder.zone)} on {finder.backend.title} ({window.booking})"
        )
        return Preview(finder.describe(window), header, script, summary)

    def _preview_in(self, job: HeldJob) -> Preview:
        finder, window = self.finder, borrowing.window_of(job)
        command = launcher.command(self._state.run(self.run_id).launcher, "supervise", 1)
        script = f"exec {text.shell_line(finder.backend.into_job(job, command))}\n"
        summary = (
            f"{text.count(window.nodes, 'node')} of job {job.id}, until {text.moment(job.end, finder.zone)}"
        )
        return Preview(finder.describe(window), "", script, summary)

    def book(self, may_queue: bool = True) -> RunState:
        finder = self.finder
        request, stem = finder.request, self._program.stem
        record = RunRecord(
            written_by=__version__,
            id=self.run_id,
            name=request.name or stem,
            experiment=request.experiment or stem,
            created=time.time(),
            asked=self._asked,
            host=files.HOST,
            max_attempts=request.max_attempts,
            share_night=request.share_night,
            after=request.after,
            cluster=request.cluster or ",".join(name for name, _ in request.nodes.by_cluster) or None,
            backend=finder.backend.name,
            site=finder.site,
            timezone=finder.policy.calendar.timezone,
            directory=self._program.directory,
            arguments=self._program.argv[1:],
            function=stem if self._program.function else None,
            frontend=socket.getfqdn() if finder.backend.real_nodes else None,
            automatic_interface=self._is_interface_ours,
        )
        # "auto" is settled now: a node, or a later release, might settle it otherwise.
        policy = finder.policy.name if finder.request.policy == "auto" else finder.request.policy
        request = replace(finder.request, policy=policy)
        folder, notes = creation.create(
            self._state, record, request, self._program, self.dask_settings, self._campaign
        )
        self.notes += notes + book_new(folder, finder, self.mistakes, may_queue)
        return RunState(folder, folder.history())

    def receipt(self, state: RunState) -> str:
        return receipt(state, [*self.notes, *about_neighbours(state.folder)])


def book_new(
    folder: RunFolder, finder: WindowFinder, mistakes: Sequence[str] = (), may_queue: bool = True
) -> list[str]:
    """Book a run that has just been created, or else undo it. Returns what the user should know."""
    link = None
    try:
        _link_logs(folder, link := _log_link(folder.request, folder.id))
        with folder.claim():
            journal = folder.journal("day")
            record_mistakes(folder, journal, mistakes, attempt=1, version=1)
            (booker := Booker(folder, journal, finder)).book_now()
        notes = booker.notes + sharing.why_alone(folder)
        if not may_queue and not (attempt := folder.history().current).job_id:
            # If a job may exist, no other site must be asked.
            raise (BackendDown if attempt.unanswered else Refused)(f"It would have to wait. {attempt.reason}")
    except BaseException as error:
        _undo(folder, finder.backend, link, error)
        raise
    return notes


def _link_logs(folder: RunFolder, link: Path | None) -> None:
    if link:
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder.attempts)
        except OSError as error:
            raise BadInput(f"log_directory: cannot write in {link.parent}: {error.strerror}.") from None


def _undo(folder: RunFolder, backend: Backend, link: Path | None, cause: BaseException) -> None:
    """Leave nothing booked; or, if a job may exist, leave the folder through which it will be found."""
    attempt = folder.history().current
    if attempt.is_borrowed:
        folder.journal("day").record(Cancelled(attempt=1))  # Its supervisor finds that, and ends.
        return
    if not isinstance(cause, Refused | BadInput) and attempt.submitting:
        folder.journal("day").record(Cancelled(attempt=1))
        with suppress(OARNightError):  # A job that stays finds the cancellation.
            if job_id := refresh_status(folder).history.current.job_id:
                backend.cancel(job_id)
        if isinstance(cause, BackendDown):
            cause.args = (f"{cause} If the job appears after all, 'oarnight cancel {folder.id}' removes it.",)
        return
    shutil.rmtree(folder.path, ignore_errors=True)
    with suppress(OSError):  # The link may not have been made.
        if link:
            link.unlink()
