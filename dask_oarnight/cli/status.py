"""``status`` and ``watch``."""

import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from dask_oarnight import text
from dask_oarnight.cli import render
from dask_oarnight.cli.common import Function, command, json_option, print_json, runs_argument, warn
from dask_oarnight.runs.folder import RunFolder, is_of_experiment, newest_first
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.sites.catalog import open_run, refresh_all
from dask_oarnight.tracking.state import RunState

_GROUPS: dict[str, Callable[[RunState], str]] = {
    "experiment": lambda state: state.folder.record.experiment,
    "cluster": lambda state: _clusters(state) or "any cluster",
    "status": lambda state: state.status.value,
}


def _clusters(state: RunState) -> str:
    """The clusters asked for, or else those that the hosts' names tell."""
    seen = {text.cluster_of(host) for attempt in state.history.jobs for host in attempt.hosts}
    return str(state.folder.record.cluster or ",".join(sorted(seen)))


def _with_commands(state: RunState) -> object:
    is_sweep = state.folder.record.campaign == "sweep"
    commands = open_run(state.folder).command_counts(state) if is_sweep else None
    return state.to_json() | ({"commands": commands} if commands else {})


def _view_options(function: Function) -> Function:
    statuses = click.Choice([status.value for status in Status], case_sensitive=False)
    for option in (
        click.option("--group-by", type=click.Choice(list(_GROUPS)), help="One table for each."),
        click.option(
            "--status", "statuses", type=statuses, metavar="STATUS", multiple=True, help="Only such runs."
        ),
        click.option("--cluster", metavar="PATTERN", help="Only runs on this hardware cluster."),
        click.option(
            "--experiment", metavar="PATTERN", help="Only runs of this experiment; * matches any text."
        ),
        runs_argument,
    ):
        function = option(function)
    return function


@dataclass(frozen=True)
class _View:
    """Which runs to show, and how."""

    state: Path
    chosen: list[RunFolder]
    experiment: str | None
    cluster: str | None
    statuses: tuple[str, ...]
    group_by: str | None

    def select(self, problems: list[str]) -> list[RunState]:
        folders = sorted(self.chosen, key=lambda run: -run.record.created) or newest_first(
            self.state, problems
        )
        folders = [folder for folder in folders if is_of_experiment(folder.record, self.experiment)]
        return [
            state
            for state in refresh_all(folders, problems)
            if not self.statuses or state.status in self.statuses
            if not self.cluster
            or any(fnmatchcase(name, self.cluster) for name in _clusters(state).split(","))
        ]

    def lines(self, states: list[RunState], stories: bool) -> Iterator[str]:
        terminal, width = sys.stdout.isatty(), shutil.get_terminal_size().columns
        if not states:
            filtered = self.experiment or self.cluster or self.statuses
            yield (
                "No run matches."
                if filtered
                else f"No runs in {self.state}. Book one with 'oarnight submit'."
            )
        elif stories:
            for state in states:
                yield from (*render.story(state, width), "")
        else:
            groups = defaultdict(list)
            for state in states:
                groups[_GROUPS[self.group_by](state) if self.group_by else ""].append(state)
            colour = terminal and not os.environ.get("NO_COLOR")
            for title, members in groups.items():
                yield from [f"{text.printable(title)}: {render.tally(members)}"] if title else []
                yield from (
                    *render.table(members, width if terminal or "COLUMNS" in os.environ else None, colour),
                    "",
                )
            yield from render.remarks(states, width)


@command()
@_view_options
@json_option
def status(as_json: bool, **options: Any) -> None:
    """List the runs, newest first; or tell the story of each RUN.

    \b
    Examples:
      oarnight status
      oarnight status last
      oarnight status --group-by experiment --status failed --status timed_out
    """
    view = _View(**options)
    problems: list[str] = []
    states = view.select(problems)
    if as_json:
        print_json([_with_commands(state) for state in states])
    else:
        click.echo("\n".join(view.lines(states, stories=bool(view.chosen) and not view.group_by)).rstrip())
    warn(problems)
    warn(
        f"Run {state.folder.id} is on another cluster, {state.other_cluster}, so this is what its folder knows."
        for state in states
        if state.other_cluster
    )
    if view.chosen and not states and problems:
        sys.exit(1)


@command()
@_view_options
def watch(**options: Any) -> None:
    """Keep the list on screen, with countdowns and progress bars, until no run is live.

    \b
    Examples:
      oarnight watch
      oarnight watch --experiment 'grid*'
    """
    from dask_oarnight.follow import LiveDisplay

    view = _View(**options)
    shown, asked, began = None, -float("inf"), time.monotonic()
    problems: list[str] = []
    states: list[RunState] = []
    with LiveDisplay(sys.stdout) as display:
        while True:
            now = time.monotonic()
            if now - asked > min(2 + (now - began) / 10, 30):
                problems.clear()
                asked, states = now, view.select(problems)
            live = [state for state in states if state.status in LIVE]
            for state in live:
                state.reread()
            if not any(state.status in LIVE for state in live):
                break
            if display.is_terminal:
                recent = [state for state in states if state.status not in LIVE][:5]
                display.show(live, "\n".join([*view.lines(live + recent, stories=False), *problems]))
            elif shown != (shown := [(state.folder.id, state.status) for state in live]):
                click.echo("\n".join(view.lines(live, stories=False)))
                warn(problems)
            time.sleep(0.5)
    click.echo("\n".join(view.lines(states, stories=False)).rstrip())
    warn(problems)
