"""``submit`` and ``plan``."""

import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from dask_oarnight import text
from dask_oarnight.booking import chains
from dask_oarnight.booking.submission import LocalSubmission, open_finder
from dask_oarnight.checks import preflight, script_options
from dask_oarnight.cli.common import command, json_option, print_json, request_options, say, warn
from dask_oarnight.errors import NoRoom
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config
from dask_oarnight.sites import directory, dispatch
from dask_oarnight.sites.catalog import open_run
from dask_oarnight.tracking.state import RunState


@command(context_settings={"allow_interspersed_args": False})
@request_options()
@json_option
@click.argument("script", metavar="PROGRAM", type=click.Path())
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def submit(state: Path, as_json: bool, script: str, args: tuple[str, ...], **options: Any) -> None:
    """Book nodes for a script, in which a bare Client() finds them.

    PROGRAM may also be a shell script or any executable. Options come before it; what follows is its own.

    \b
    Examples:
      oarnight submit --nodes 8 experiment.py --seed 1
      oarnight submit --reservation weekend --nodes 4..16 --max-attempts 3 train.py
      oarnight submit --backend local --reservation now --wait experiment.py
    """
    source = click.get_current_context().get_parameter_source("state")
    given = options | {"state_directory": None if source is ParameterSource.DEFAULT else state}
    with chains.noting_refusal(state, options["name"] or Path(script).stem, options["dry_run"]):
        program = Program.of_script(script, args)
        keywords, notes = script_options.beneath(given, program)
        config_name = keywords.pop("config_name", None)
        submission = dispatch.apply(preflight.resolve(keywords, config_name), program)
        submission.notes += notes
        carry_out(submission, as_json)


def carry_out(submission: LocalSubmission | dispatch.RemoteSubmission, as_json: bool) -> None:
    request = submission.request
    if request.dry_run:
        preview = submission.preview()
        if as_json:
            print_json({**preview.window, "job_script": preview.job_script()})
        else:
            say(f"# Dry run: {preview.summary}\n{preview.job_script().rstrip()}")
        return
    run = submission.book()
    conclude(run, submission.receipt(run), request.wait, as_json)


def conclude(run: RunState, receipt: str, wait: bool, as_json: bool) -> None:
    click.echo(text.printable(receipt), err=as_json)
    code = 0
    if wait:
        from dask_oarnight.follow import follow_to_end

        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            code = follow_to_end(run.folder)
        run = open_run(run.folder).refresh()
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
    resolved, now = config.resolve(options | {"state_directory": state}), int(time.time())
    sites = dispatch.candidates(resolved.request)
    if len(sites) > 1 or any(map(directory.frontend, sites)):
        found, skipped = dispatch.outlooks({site: resolved.at_site(site).request for site in sites}, now, at)
        if not found:
            raise dispatch.nowhere(skipped)
    else:
        finder, notes = open_finder(
            (resolved.at_site(sites[0]) if sites else resolved).request, required=False
        )
        try:
            found, skipped = [finder.outlook(now, at, notes)], []
        except NoRoom:
            if not as_json:
                say("\n".join(finder.picture(finder.moment(now, at))))
            raise
    warn([*found[0]["notes"], *skipped])
    if as_json:
        print_json({key: value for key, value in found[0].items() if key not in ("notes", "lines")})
    else:
        say("\n\nOr else:\n".join("\n".join(outlook["lines"]) for outlook in found))
