"""Following a run as it goes: its log, a countdown, then progress bars."""

import codecs
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from dask_oarnight import text
from dask_oarnight.booking.what_next import WorkLeft, next_line
from dask_oarnight.errors import BackendDown
from dask_oarnight.run import Watcher
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.metrics import gpu_title
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.sites.catalog import open_run
from dask_oarnight.tracking.state import RunState

if TYPE_CHECKING:
    from rich.console import RenderableType

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_MOST_GPUS = 16


class LiveDisplay:
    """A panel at the bottom of a terminal. Anywhere else, it shows nothing."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        self.is_terminal = stream.isatty()
        console = Console(file=stream, force_jupyter=False)
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def __enter__(self) -> "LiveDisplay":
        if self.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, states: Sequence[RunState], heading: str = "") -> None:
        from rich.console import Group
        from rich.text import Text

        if self.is_terminal:
            parts = [part for state in states for part in _progress(state)]
            self._live.update(Group(*([Text.from_ansi(heading)] if heading else []), *parts), refresh=True)


def _progress(state: RunState) -> Iterator["RenderableType"]:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    attempt, now = state.history.current, time.time()
    if attempt.hold:
        clock = f"held for a fix, {text.duration(attempt.hold.until - now)} left"
    elif state.status is Status.RUNNING:
        clock = f"{text.duration((attempt.end or now) - now)} left"
    elif state.start and state.start > now:
        clock = f"starts in {text.duration(state.start - now)}"
    else:
        clock = "waiting to start" if state.status in LIVE else "ended"
    yield Text(text.printable(f"{state.folder.id} {state.folder.record.name}: {state.status}, {clock}"))
    if state.status is Status.RUNNING:
        grid = Table.grid(padding=(0, 1))
        progress = state.folder.progress(attempt.number)
        for kind, (done, total) in progress.kinds.items():
            grid.add_row(
                Text(f"  {text.printable(kind)[:24]}"),
                ProgressBar(total or 1, done, width=30),
                f"{done:,}/{total:,}",
            )
        # Where they do not all fit, the idlest matter most.
        shown = sorted(progress.gpus, key=lambda gpu: progress.gpus[gpu][0] or 0)[:_MOST_GPUS]
        for gpu in sorted(shown):
            use, memory = progress.gpus[gpu]
            grid.add_row(
                Text(f"  {text.printable(gpu_title(gpu))}"),
                ProgressBar(100, use or 0, width=30),
                f"{memory}% of memory" if use is None else f"{use}% busy, {memory}% of memory",
            )
        yield grid
        if len(progress.gpus) > len(shown):
            yield Text(f"  and {text.count(len(progress.gpus) - len(shown), 'busier GPU')}")


class Tails:
    """Reads what has been added to some logs."""

    def __init__(self, titles: bool = False) -> None:
        self._titles = titles
        self._positions: dict[Path, int] = {}
        self._decoders: dict[Path, codecs.IncrementalDecoder] = {}
        self._last: Path | None = None

    def news(self, paths: Iterable[Path]) -> Iterator[str]:
        for path in paths:
            decoder = self._decoders.setdefault(path, codecs.getincrementaldecoder("utf-8")("replace"))
            files.see_new_files(path.parent)
            try:
                with path.open("rb") as log:
                    log.seek(self._positions.get(path, 0))
                    while chunk := log.read(2**20):
                        self._positions[path] = log.tell()
                        if self._titles and self._last != path:
                            yield f"==> attempt {path.parts[-3]}: {path.name} <==\n"
                        self._last = path
                        yield decoder.decode(chunk)
            except FileNotFoundError:
                continue


def print_log(content: str) -> None:
    """A pipe gets the log as it is. A terminal gets no escape sequence from it."""
    if sys.stdout.isatty():
        content = "\r".join(map(text.printable, _COLOUR_CODE.sub("", content).split("\r")))
    sys.stdout.write(content)
    sys.stdout.flush()


class LogCopier:
    """Keeps a mirror's logs up to date, without asking its site more than every few seconds."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._copied: tuple[float, Status | None] = (0, None)

    def update(self, state: RunState) -> None:
        when, status = self._copied
        due = status is not state.status or (status is Status.RUNNING and time.monotonic() > when + 5)
        if due:
            try:
                open_run(state.folder).update_logs(self._pattern)
            except BackendDown as error:
                click.echo(text.printable(f"oarnight: These logs may be out of date. {error}"), err=True)
            self._copied = time.monotonic(), state.status


def follow(
    folder: RunFolder, logs: Callable[[RunState], Iterable[Path]], tails: Tails | None = None
) -> RunState:
    """Print the logs as they grow, until the run has ended."""
    watcher, tails, unfinished_line = Watcher(folder), tails or Tails(), ""
    hold = None
    with LiveDisplay(sys.stderr) as display:
        while True:
            state = watcher.poll()
            for news in tails.news(logs(state)):
                if display.is_terminal:
                    # The panel is redrawn over the current line, so only whole lines may be printed.
                    whole, newline, unfinished_line = (unfinished_line + news).rpartition("\n")
                    news = whole + newline
                    display.show([])
                print_log(news)
            if state.status not in LIVE:
                break
            if hold != (hold := state.history.current.hold) and hold:
                display.show([])
                click.echo(verdict(state), err=True)
            display.show([state])
            watcher.pause()
    print_log(unfinished_line)
    return state


def exit_status(state: RunState) -> int:
    return 0 if state.status is Status.COMPLETED else state.history.exit_code or 1


def verdict(state: RunState) -> str:
    folder, history = state.folder, state.history
    status = f"Run {folder.id} is {state.status}. {state.reason or ''}".strip()
    lines = (status, WorkLeft.of(folder, history.current), next_line(folder, history))
    return text.printable("\n".join(str(line) for line in lines if line))


def follow_to_end(folder: RunFolder) -> int:
    """Follow the script's log, and return the status to exit with."""
    copier = LogCopier("script.log")

    def script_logs(state: RunState) -> list[Path]:
        copier.update(state)
        return [folder.log(attempt.number, "script") for attempt in state.history.attempts]

    try:
        state = follow(folder, script_logs)
    except KeyboardInterrupt:
        click.echo(f"\nRun {folder.id} goes on. 'oarnight cancel {folder.id}' stops it.", err=True)
        return 130
    click.echo(verdict(state), err=True)
    return exit_status(state)
