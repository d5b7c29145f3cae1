"""``submit`` and ``plan``."""

import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from dask_oarnight import backends, config, text
from dask_oarnight.backends.base import Window
from dask_oarnight.booking import preflight
from dask_oarnight.booking.receipt import receipt
from dask_oarnight.booking.scout import Scout
from dask_oarnight.booking.submit import Application
from dask_oarnight.cli.common import command, json_option, print_json, request_options, say, warn
from dask_oarnight.errors import BadInput, NoRoom
from dask_oarnight.planning.calendar import MORNING_MARGIN, ONE_DAY
from dask_oarnight.planning.reservation import parse_reservation
from dask_oarnight.planning.slots import Demand, Search
from dask_oarnight.runs.program import Program

_NIGHTS_SHOWN, _BAR = 7, 28


def _window_json(window: Window, scout: Scout) -> dict[str, Any]:
    return {
        "start": text.iso(window.start, scout.zone),
        "end": text.iso(window.end, scout.zone),
        "nodes": window.nodes,
        "site": scout.backend.site(),
        "booking": window.booking,
    }


@command(context_settings={"allow_interspersed_args": False})
@request_options()
@json_option
@click.argument("script", type=click.Path())
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def submit(state: Path, as_json: bool, script: str, args: tuple[str, ...], **options: Any) -> None:
    """Book nodes for a script, in which a bare Client() finds them.

    Options come before SCRIPT; what follows it is the script's own.

    \b
    Examples:
      oarnight submit --nodes 8 experiment.py --seed 1
      oarnight submit --reservation weekend --nodes 4..16 --max-attempts 3 train.py
      oarnight submit --backend local --reservation now --wait experiment.py
    """
    resolved = config.resolve(options | {"state_directory": state})
    carry_out(Application(resolved, Program.of_script(script, args)), as_json)


def carry_out(application: Application, as_json: bool) -> None:
    request = application.scout.request
    if request.dry_run:
        preview = application.preview()
        if as_json:
            print_json(_window_json(preview.window, preview.scout) | {"job_script": preview.job_script()})
        else:
            say(f"# Dry run: {preview.summary}\n{preview.job_script().rstrip()}")
        return
    run = application.book()
    click.echo(receipt(run, application.notes), err=as_json)
    code = 0
    if request.wait:
        from dask_oarnight.booking.reconcile import look
        from dask_oarnight.cli.follow import follow_to_end

        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            code = follow_to_end(run.folder)
        run = look(run.folder)
    if as_json:
        print_json(run.to_json())
    sys.exit(code)


@command()
@request_options()
@click.option("--at", metavar="MOMENT", help="Plan as if the request were made then.")
@json_option
def plan(state: Path, as_json: bool, at: str | None, **options: Any) -> None:
    """Show the window that would be booked, and the free nodes of the coming nights.

    \b
    Examples:
      oarnight plan --nodes 16 --cluster gros
      oarnight plan --reservation earliest --nodes max --walltime 6:00
      oarnight plan --policy grid5000 --at '2027-05-06 15:00' --reservation weekend
    """
    request = preflight.check_request(config.resolve(options | {"state_directory": state}).request)
    scout = Scout(request, backends.detect(request.backend, required=False))
    notes = scout.backend.check(request)
    now = int(time.time())
    if at:
        try:
            now = parse_reservation(at, now, scout.policy.calendar).start
        except BadInput as error:
            raise BadInput(f"--at: {error}") from None
    try:
        window = scout.find(scout.when(now), now if at else None)
    except NoRoom:
        if not as_json:
            say("\n".join(_free_nodes(scout, now)))
        raise
    if scout.planning.blind:
        notes.append(f"Whether the nodes are free then is not known: {scout.planning.blind}")
    warn(notes)
    if as_json:
        print_json(_window_json(window, scout))
        return
    say(f"Start    {text.moment(window.start, scout.zone)}")
    say(f"End      {text.moment(window.end, scout.zone)} ({text.duration(window.walltime)})")
    say(f"Nodes    {window.nodes} at {scout.backend.site()}")
    say(f"Booking  {window.booking}, under policy {scout.policy.name}")
    if scout.backend.real_nodes and not scout.planning.blind:
        say("\n".join(_free_nodes(scout, now)))


def _free_nodes(scout: Scout, now: int) -> Iterator[str]:
    calendar = scout.policy.calendar
    clusters = sorted({host.cluster for host in scout.planning.hosts})
    search = Search(scout.planning, [Demand(cluster, 0, None) for cluster in clusters])
    rows: list[list[str]] = [[] for _ in clusters]
    for offset in range(_NIGHTS_SHOWN):
        day = calendar.tonight(now) + offset * ONE_DAY
        start, end = max(calendar.night(day).start, now), calendar.night(day).end - MORNING_MARGIN
        step = (end - start) // _BAR
        slices = [search.free_hosts(start + i * step, start + (i + 1) * step) for i in range(_BAR)]
        for index, (all_night, total) in enumerate(
            zip(search.free_hosts(start, end), search.capacity(), strict=True)
        ):
            bar = "".join(_shade(len(free[index]), total) for free in slices)
            rows[index].append(f"  {day:%a %m-%d}  |{bar}|  {len(all_night)} of {total} free all night")
    yield f"\nFree nodes, {calendar.day_end:%H:%M} to {calendar.day_start:%H:%M} ('#' all, '+' most, '.' some, ' ' none)"
    for cluster, lines in zip(clusters, rows, strict=True):
        yield cluster or "nodes"
        yield from lines


def _shade(free: int, total: int) -> str:
    return " " if not free else "#" if free == total else "+" if 2 * free >= total else "."
