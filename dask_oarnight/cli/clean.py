"""``clean``."""

import sys
import time
from pathlib import Path

import click

from dask_oarnight import text
from dask_oarnight.cli.common import command, runs_argument, say, warn
from dask_oarnight.control import removal
from dask_oarnight.errors import Refused
from dask_oarnight.planning.durations import DAY, parse_duration
from dask_oarnight.runs.folder import RunFolder, newest_first
from dask_oarnight.runs.states import LIVE
from dask_oarnight.sites.catalog import open_run, refresh_all


@command()
@runs_argument
@click.option(
    "--older-than",
    default="30 days",
    metavar="DURATION",
    show_default=True,
    help="Since the run ended. A bare number is in days.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
def clean(state: Path, chosen: list[RunFolder], older_than: str, yes: bool, dry_run: bool) -> None:
    """Remove old finished runs, or each RUN, with their logs and saved results.

    Files that a script wrote in the run's folder, such as its checkpoints, are moved to kept/ in the state
    directory. Each run keeps its rows in 'results'.

    \b
    Examples:
      oarnight clean
      oarnight clean --older-than 7d --yes
    """
    from dask.utils import format_bytes

    age = 0 if chosen or older_than.rstrip("smhd") == "0" else parse_duration(older_than, bare_unit=DAY)
    problems: list[str] = []
    runs = refresh_all(chosen or newest_first(state, problems), problems)
    warn(problems)
    if live := [run.folder.id for run in runs if run.status in LIVE and chosen]:
        raise Refused(f"Still live: {text.some_of(live)}. Cancel first, or wait.")
    old = removal.finished_before(runs, time.time() - age)
    awaited = removal.still_awaited(state)
    warn(f"Run {run.folder.id} stays: {awaited[run.folder.id]}." for run in old if run.folder.id in awaited)
    old = [run for run in old if run.folder.id not in awaited]
    for run in old:
        kept = removal.users_files(run.folder)
        keeping = f", keeping {text.count(len(kept), 'file')} that the script wrote" if kept else ""
        size = format_bytes(removal.size(run.folder, kept))
        say(f"{run.folder.id} {run.folder.record.name} {run.status}: {size}{keeping}")
    if not old:
        say("Nothing to remove.")
    elif not dry_run:
        if not yes and not sys.stdin.isatty():
            raise Refused("Nothing was removed. Pass --yes to remove these without being asked.")
        if yes or click.confirm(f"Remove {text.count(len(old), 'run')}?"):
            removed = 0
            for run in old:
                try:
                    places = open_run(run.folder).remove()
                except Refused as error:
                    warn([str(error)])
                    continue
                removed += 1
                if places:
                    say(f"The files of {run.folder.id} are in {' and '.join(places)}")
            say(f"Removed {text.count(removed, 'run')}.")
