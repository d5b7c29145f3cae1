"""``Run``: the user's handle on a run."""

import html
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_oarnight import text
from dask_oarnight.control.actions import Resumption
from dask_oarnight.control.revision import Revision
from dask_oarnight.errors import BadInput, JobAtStake, NoResult, WaitTimeout
from dask_oarnight.options import config
from dask_oarnight.runs import files
from dask_oarnight.runs import folder as folders
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.next_step import is_in_backlog
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.sites.catalog import open_run, refresh_all
from dask_oarnight.tracking.state import RunState
from dask_oarnight.transport.tls import dask_security

if TYPE_CHECKING:
    from distributed import Client

_notes_shown: set[str] = set()


class Watcher:
    """Follows a run by reading its folder often, and asking the batch system less and less often."""

    def __init__(self, folder: RunFolder) -> None:
        self._run = open_run(folder)
        self._state = self._run.refresh()
        self._since = self._asked = self._booked = time.monotonic()

    def poll(self) -> RunState:
        now = time.monotonic()
        if now - self._asked > min(2 + (now - self._since) / 20, self._run.longest_pause):
            self._asked, self._state = now, self._run.refresh()
        else:
            self._state.reread()
        # Someone is on the submitting host after all, so a waiting run need not depend on a trigger.
        if now - self._booked > 20 and is_in_backlog(self._state.history, time.time()):
            self._booked = now
            self._state = self._run.try_booking() or self._state
        return self._state

    def pause(self) -> None:
        time.sleep(min(0.1 + (time.monotonic() - self._since) / 200, 1))


class Run:
    """A booked script or function, over all of its attempts. Get one from ``OARNightCluster.book`` or ``Run.get``."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._control = folder, open_run(folder)

    @classmethod
    def get(cls, id_or_name: str) -> "Run":
        """The run with this id or unique prefix, the newest with this name, or the ``"last"`` one."""
        return cls(folders.find(config.state_directory(), id_or_name))

    @classmethod
    def all(cls, experiment: str | None = None, status: str | Iterable[str] | None = None) -> list["Run"]:
        """Every run, newest first; or only those of that experiment, or with that status or one of those."""
        runs = folders.newest_first(config.state_directory())
        runs = [run for run in runs if folders.is_of_experiment(run.record, experiment)]
        if status is not None:
            wanted = _statuses(status)
            runs = [
                state.folder for state in refresh_all(runs, [], may_write=False) if state.status in wanted
            ]
        return [cls(folder) for folder in runs]

    @classmethod
    def table(
        cls, runs: "Iterable[Run | str] | Run | str | None" = None, experiment: str | None = None
    ) -> list[dict[str, Any]]:
        """A dict for each run, or for each command of a sweep, as ``pandas.DataFrame`` takes them.

        ``runs`` are runs, ids or names. By default they are all, oldest first, with those that ``clean`` removed.
        """
        from dask_oarnight.report.table import Table
        from dask_oarnight.sites import results

        def source(run: Run | str) -> results.Source:
            if isinstance(run, Run):
                return results.find(run._folder.state_directory, run.id)
            if not isinstance(run, str):
                raise BadInput(f"table() takes runs, or their ids or names, not a {type(run).__name__}.")
            return results.find(config.state_directory(), run)

        problems: list[str] = []
        if runs is None:
            chosen = results.every_run(config.state_directory(), problems)
        else:
            chosen = list(map(source, [runs] if isinstance(runs, Run | str) else runs))
        rows = results.table_rows(chosen, experiment, problems)
        for problem in problems:
            warnings.warn(problem, stacklevel=2)
        return Table(rows).rows

    @property
    def id(self) -> str:
        """The run's id."""
        return self._folder.id

    @property
    def name(self) -> str:
        """The run's label."""
        return self._folder.record.name

    @property
    def experiment(self) -> str:
        """The label that groups it with other runs."""
        return self._folder.record.experiment

    @property
    def args(self) -> list[Any]:
        """The script's arguments, or the function's positional ones."""
        return list(self._arguments()[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        """The function's keyword arguments. A script has none."""
        return self._arguments()[1]

    def _arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        from dask_oarnight.freezing.functions import outcome

        if self._folder.record.function:
            return outcome.arguments(self._folder, self._control.import_roots())
        self._folder.reread()
        return self._folder.arguments, {}

    @property
    def recorded(self) -> dict[str, Any]:
        """What ``current_run().record()`` has kept so far, read afresh."""
        return self._control.recorded()

    @property
    def directory(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def status(self) -> Status:
        """The status, read afresh. It compares equal to its name, such as ``"COMPLETED"``."""
        return self._control.status()

    def wait(self, timeout: float | timedelta | None = None) -> Status:
        """Return the final status, after all attempts. Raise ``TimeoutError`` after ``timeout`` seconds."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        give_up = None if seconds is None else time.monotonic() + seconds
        watcher = Watcher(self._folder)
        while (status := watcher.poll().status) in LIVE:
            if give_up is not None and time.monotonic() >= give_up:
                raise WaitTimeout(
                    f"Run {self.id} is still {status} after {timeout} s. It goes on; wait again."
                )
            watcher.pause()
        return status

    def result(self, timeout: float | timedelta | None = None) -> Any:
        """Wait as ``wait`` does, then return the function's value, or raise its exception."""
        from dask_oarnight.freezing.functions import outcome

        if not self._folder.record.function:
            state = self._control.glance()
            raise NoResult(
                f"Run {self.id} is a script, and only a function has a value. Use wait() and logs(). "
                f"It is {state.status}. {state.reason or ''}".strip()
            )
        while True:
            self.wait(timeout)
            history = self._control.bring_outcome()
            if history.status not in LIVE:  # Else it has just been resumed.
                return outcome.read(self._folder, history, self._control.import_roots())

    def logs(self) -> str:
        """What the script printed, over all attempts."""
        self._control.update_logs("script.log")
        logs = [self._folder.log(attempt.number, "script") for attempt in self._folder.history().attempts]
        for log in logs:
            files.see_new_files(log.parent)
        return "".join(log.read_text("utf-8", "replace") for log in logs if log.exists())

    def cancel(self) -> None:
        """Stop the run, cleanly if it is running. Nothing is booked again."""
        self._control.cancel()

    def resume(self, walltime: object = None, nodes: object = None, memory: object = None) -> "Run":
        """Book a new attempt of this run, which reuses its saved results. A size holds for later attempts too."""
        self._control.resume(Resumption.sized(walltime, nodes, memory))
        return self

    def change(self, *, args: Iterable[object] | None = None, yes: bool = False, **options: Any) -> "Run":
        """Give other options, or a script other ``args``, to a run that is queued or booked. Prints a receipt.

        Where its job must be given up before another can be asked for, this raises, unless ``yes``.
        """
        try:
            show_receipt(*self._control.change(Revision.of(options, args), yes))
        except JobAtStake as error:
            raise JobAtStake(f"{error} Nothing has changed. To go ahead, pass yes=True.") from None
        return self

    def again(self, *, args: Iterable[object] | None = None, **options: Any) -> "Run":
        """Book a new run with this one's frozen code, options and arguments, apart from those that are given."""
        state, words = self._control.again(Revision.of(options, args))
        show_receipt(state, words)
        return Run(state.folder)

    def update(self, keep_results: bool = False) -> "Run":
        """Freeze the code again for a run that is queued, booked or held, and keep its job. Prints a receipt.

        A function of the notebook or the script is taken as this process defines it, if it does.
        """
        from dask_oarnight.freezing.functions import call

        if not keep_results and (loss := self._control.results_at_stake(for_update=True)):
            warnings.warn(loss.replace("--keep-results", "keep_results=True"), stacklevel=2)
        with call.redefined(self._control.program()) as redefined:
            print(self._control.update(keep_results, redefined)[1], flush=True)
        return self

    def connect(self) -> "Client":
        """A ``Client`` on the running cluster."""
        from distributed import Client

        return Client(self._control.live_cluster().scheduler, security=dask_security(self._folder))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.directory == self.directory

    def __hash__(self) -> int:
        return hash(self.directory)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (str(self.directory),)

    def __repr__(self) -> str:
        return f"<Run {self.id} {self._folder.record.name!r}: {self._control.glance().status}>"

    def _repr_html_(self) -> str:
        cells = "".join(
            f'<tr><th>{label}</th><td style="text-align:left;white-space:pre-wrap">{html.escape(value)}</td></tr>'
            for label, value in _summary(self._control.glance())
        )
        return f"<table><caption>Run {self.id}: {html.escape(self.name)}</caption>{cells}</table>"


def show_receipt(state: RunState, receipt: str) -> None:
    """A notebook gets one line, and then the warnings, and each note that it has not yet seen."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        print(receipt, flush=True)
        return
    (title, *rows), folder, job = receipt.splitlines(), state.folder, state.history.current.booked
    if job:
        window = f"{text.moment(job.start, folder.zone)} for {text.duration(job.end - job.start)}"
        print(f"{title}: job {job.job_id}, {text.count(job.nodes, 'node')}, {window}")
    else:
        print(f"{title}: {text.printable(' '.join((state.reason or '').split()))}")
    for row in rows:
        words = row.replace(folder.id, "")
        if row.startswith("WARNING") or (row.startswith("  Note") and words not in _notes_shown):
            _notes_shown.add(words)
            print(row)


def _statuses(given: str | Iterable[str]) -> set[Status]:
    names = [str(name).upper() for name in ([given] if isinstance(given, str) else given)]
    for name in set(names) - Status.__members__.keys():
        raise BadInput(f"status: there is no {name!r}. Choose among {', '.join(Status.__members__)}.")
    return set(map(Status, names))


def _reopen(directory: str) -> Run:
    """Stored arguments name this. At another site, the run that was a mirror is beside the one that asks."""
    if own := os.environ.get(folders.RUN_VARIABLE):
        beside = Path(own).with_name(Path(directory).name)
        directory = str(beside) if beside.exists() else directory
    return Run(RunFolder(directory))


def _summary(state: RunState) -> Iterator[tuple[str, str]]:
    folder, history = state.folder, state.history
    record, zone = folder.record, folder.zone
    yield "Status", f"{state.status} {state.reason or ''}"
    if record.remote:
        yield "Site", f"{record.site}, as last seen: .status asks again"
    if record.after:
        yield "After", ", ".join(record.after)
    for attempt in history.jobs:
        window = f"{text.moment(attempt.start or 0, zone)} to {text.moment(attempt.end or 0, zone)}"
        tasks = folder.task_counts(attempt.number)
        done = f", {tasks.done:,} of {text.count(tasks.total, 'task')} done" if tasks.total else ""
        yield f"Attempt {attempt.number}", f"job {attempt.job_id}, {attempt.status}, {window}{done}"
    if record.function:
        yield "Function", f"{record.function}(): .result() gives what it returns or raises"
    if (ending := history.decisive.outcome) and ending.traceback:
        yield "Traceback", ending.traceback
    yield from (("Warning", note) for note in state.warnings)
    yield "Folder", str(folder.path)
