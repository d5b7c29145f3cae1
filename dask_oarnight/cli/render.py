"""Runs as plain text. Laying out thousands of rows by hand is a hundred times faster than with rich."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import click

from dask_oarnight import text
from dask_oarnight.booking.what_next import WorkLeft, next_line
from dask_oarnight.planning.durations import DAY
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.sites.catalog import open_run
from dask_oarnight.tracking.state import RunState

_COLOURS = {
    Status.QUEUED: "yellow",
    Status.BOOKED: "cyan",
    Status.RUNNING: "blue",
    Status.COMPLETED: "green",
    Status.FAILED: "red",
    Status.INTERRUPTED: "magenta",
    Status.TIMED_OUT: "magenta",
}
_HEADER = ("RUN", "NAME", "EXPERIMENT", "STATUS", "SITE", "JOB", "START", "LEFT", "NODES", "TASKS")
_MOST_RETRIED = 3
_NAME, _EXPERIMENT, _STATUS, _SITE = 1, 2, 3, 4


def _compact(seconds: float) -> str:
    minutes = max(0, round(seconds)) // 60
    if minutes >= 48 * 60:
        return f"{minutes // 1440}d"
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}"
    return f"{minutes}m" if minutes else f"{max(seconds, 0):.0f}s"


def _row(state: RunState, now: float) -> list[str]:
    record, history, status = state.folder.record, state.history, state.status
    attempt = (
        history.current if history.current.job_id or status in LIVE else history.previous or history.current
    )
    start = state.start if status in LIVE else attempt.start
    left = tasks = nodes = "-"
    if attempt.job and attempt.terms:
        nodes = str(attempt.terms.nodes)
    if attempt.started:
        left = _compact(attempt.started.end - now) if status is Status.RUNNING else "-"
        left = f"held:{_compact(attempt.hold.until - now)}" if attempt.hold else left
        working = str(len(attempt.hosts) - len(attempt.node_troubles))
        nodes = working if nodes in (working, "-") else f"{working}/{nodes}"
        progress = state.folder.progress(attempt.number)
        tasks = f"{progress.done}/{progress.total}" if progress.total else "-"
    when = text.short_moment(start, state.folder.zone) if start else "-"
    names = map(text.printable, (record.name, record.experiment))
    return [
        record.id,
        *names,
        status.value,
        record.site,
        attempt.job_id or "-",
        when,
        left,
        nodes,
        tasks,
    ]


def table(states: Sequence[RunState], width: int | None, colour: bool) -> Iterator[str]:
    """``width`` is None for a pipe, which gets every column whole, and one line per run."""
    now = time.time()
    rows = [list(_HEADER), *(_row(state, now) for state in states)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if width:
        _squeeze(widths, width, rows[1:])
    arguments = _variants(states)
    room = width - sum(size + 1 for size in widths if size) if width else float("inf")
    last_column = ["ARGUMENTS", *arguments]
    has_column = any(arguments) and max(map(len, last_column)) <= room
    for state, row, words in zip([None, *states], rows, last_column, strict=True):
        cells = list(map(text.in_width, row, widths))
        if colour and state:
            cells[_STATUS] = click.style(cells[_STATUS], fg=_COLOURS.get(state.status))
        line = " ".join(cell for cell, size in zip(cells, widths, strict=True) if size)
        yield (f"{line} {words}" if has_column else line).rstrip()
        if width and state and words and not has_column:
            yield text.wrap(words, width, "  ")


def _arguments(folder: RunFolder, alike: Collection[str] = ()) -> str:
    """A function's are those that it was given, less the ``alike`` ones."""
    record = folder.record
    if not record.function:
        return text.on_one_line(text.shell_line(folder.arguments))
    shown = (name for name in record.parameters if name not in record.defaults and name not in alike)
    return text.on_one_line(
        " ".join(f"{name}={text.shortened(repr(record.parameters[name]), 60)}" for name in shown)
    )


def _variants(states: Sequence[RunState]) -> list[str]:
    """For each run, its arguments; and its directory, where runs of one name have several."""
    namesakes = defaultdict(list)
    for state in states:
        namesakes[state.folder.record.name].append(state.folder)
    variants = {}
    for folders in namesakes.values():
        first, *others = (folder.record.parameters for folder in folders)
        alike = {name for name in first if all(other.get(name) == first[name] for other in others)}
        is_spread = len({folder.working_directory for folder in folders}) > 1
        for folder in folders:
            place = f" (in {text.on_one_line(folder.working_directory)})" if is_spread else ""
            variants[folder.id] = ((_arguments(folder, alike) or _arguments(folder)) + place).lstrip()
    return [variants[state.folder.id] for state in states]


def _squeeze(widths: list[int], width: int, rows: list[list[str]]) -> None:
    """Drop the columns that say nothing new, then shorten the names."""
    idle = [_EXPERIMENT] if all(row[_NAME] == row[_EXPERIMENT] for row in rows) else []
    idle += [_SITE] if len({row[_SITE] for row in rows}) == 1 else []

    def excess() -> int:
        return sum(size + 1 for size in widths if size) - 1 - width

    for column in idle:
        widths[column] *= excess() <= 0
    while excess() > 0 and widths[longest := max((_NAME, _EXPERIMENT, _SITE), key=widths.__getitem__)] > 4:
        widths[longest] -= 1


def remarks(states: Sequence[RunState], width: int, most: int = 5) -> Iterator[str]:
    """Why the newest runs that need attention do. One that ended over a day ago no longer does."""
    for state in states:
        if state.status not in LIVE and state.history.last_activity < time.time() - DAY:
            continue
        reason = state.reason if state.status is not Status.CANCELLED else None
        if said := [words for words in (reason, *state.warnings) if words]:
            for words in said[:3]:
                yield text.wrap(f"{state.folder.id}: {words}", width)
            if reason and (command := next_line(state.folder, state.history)):
                yield text.printable(f"{state.folder.id}: {command}")
            if (most := most - 1) == 0:
                yield "'oarnight status RUN' tells each run's story."
                return


def tally(states: Sequence[RunState]) -> str:
    return ", ".join(
        f"{number} {status}" for status, number in Counter(state.status for state in states).items()
    )


def story(state: RunState, width: int) -> Iterator[str]:
    folder, history = state.folder, state.history
    record = folder.record
    yield text.wrap(f"Run {folder.id} ({record.name}) is {state.status}. {state.reason or ''}", width)
    asked = text.moment(record.created, folder.zone)
    yield text.wrap(f"Experiment {record.experiment}, submitted {asked} at {record.site}", width, "  ")
    if arguments := _arguments(folder):
        yield f"  Arguments: {arguments}"
    yield f"  Working directory: {text.on_one_line(folder.working_directory)}"
    if commit := folder.commit(history.code_run_by(history.decisive.number)):
        yield f"  Commit: {text.on_one_line(commit)}"
    if record.after:
        yield text.wrap(f"After: {', '.join(record.after)}", width, "  ")
    yield f"  {text.printable(str(folder))}"
    if record.campaign == "sweep":
        yield from (text.wrap(line, width, "  ") for line in open_run(folder).command_story(state))
    for attempt in history.jobs:
        yield ""
        yield from _attempt_story(state, attempt, width)
    for note in state.warnings:
        yield text.wrap(f"Warning: {note}", width)
    # On one line, however long, so that it can be pasted.
    if command := next_line(folder, history):
        yield from ("", text.printable(command))


def _attempt_story(state: RunState, attempt: Attempt, width: int) -> Iterator[str]:
    zone, start, end = state.folder.zone, attempt.start or 0, attempt.end or 0
    yield f"Attempt {attempt.number}: {attempt.status}, job {attempt.job_id}"
    if attempt.status is Status.BOOKED and attempt.booked:
        reserved = attempt.booked.booking == "reserve"
        verb = (
            "Starts" if reserved else "Predicted to start" if state.job and state.job.start else "Not before"
        )
        start = state.start or start
        lines = [f"{verb} {text.moment(start, zone)}, in {text.duration(start - time.time())}"]
        lines.append(
            f"{text.count(attempt.booked.nodes, 'node')} for {text.duration(end - (attempt.start or 0))}"
        )
    elif attempt.hosts:
        running = attempt.status is Status.RUNNING
        length = (
            f"{text.duration(end - time.time())} left" if running else f"ran for {text.duration(end - start)}"
        )
        lines = [f"Started {text.moment(start, zone)}, {length}"]
        lines.append(f"{text.count(len(attempt.hosts), 'node')}: {text.some_of(attempt.hosts, 8)}")
        counts = state.folder.task_counts(attempt.number)
        if counts.total:
            lines.append(f"Tasks: {counts.done:,} of {counts.total:,} done, {counts.failed:,} failed")
        retried = state.folder.progress(attempt.number).retried
        lines += (
            [f"Tried again on another node: {text.count(sum(retried.values()), 'error')}"] if retried else []
        )
        lines += [f"{number:,} x {error}" for error, number in islice(retried.items(), _MOST_RETRIED)]
        if counts.saved or counts.reused:
            lines.append(f"Results: {counts.saved:,} saved, {counts.reused:,} reused")
        autosave = state.folder.autosave_summary(attempt.number)
        if autosave.is_on:
            lines += [f"Autosave: {autosave.headline}", *autosave.explanations()]
        if work := WorkLeft.of(state.folder, attempt):
            lines.append(str(work))
    else:
        lines = ["It never started."]
    lines += _code_story(state, attempt)
    lines += [f"Node {node.host} was {node.trouble}: {node.reason}" for node in attempt.node_troubles[:20]]
    lines += [attempt.reason] if attempt.reason and attempt.reason != state.history.reason else []
    yield from (text.wrap(line, width, "  ") for line in lines)
    failure = attempt.unfixed or attempt.outcome
    for line in ((failure and failure.traceback) or "").splitlines()[-12:]:
        yield f"  | {text.printable(line)}"


def _code_story(state: RunState, attempt: Attempt) -> Iterator[str]:
    """Nothing, for a run whose code was frozen only once."""
    history, zone = state.history, state.folder.zone
    for hold in attempt.holds:
        if hold is not attempt.unfixed:
            yield f"Version {hold.code} of the code failed, and the nodes were held. {hold.reason}"
    if history.code_version(history.current.number) > 1:
        version = history.code_run_by(attempt.number)
        times = [order.time for order in history.orders(attempt.number) if order.code == version]
        yield f"Code: version {version}, frozen {text.moment(min(times, default=state.folder.record.created), zone)}"
