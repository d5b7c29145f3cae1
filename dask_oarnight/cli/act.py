"""``cancel``, ``resume``, ``update``, ``change``, ``again``, ``deploy`` and ``nodes``."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from dask_oarnight import text
from dask_oarnight.booking import backlog
from dask_oarnight.cli.common import (
    TYPED_RUNS,
    command,
    json_option,
    print_json,
    request_options,
    run_argument,
    runs_argument,
    say,
    warn,
)
from dask_oarnight.control.actions import Resumption
from dask_oarnight.control.interface import RunControl
from dask_oarnight.control.revision import FIXED, Revision
from dask_oarnight.errors import BadInput, JobAtStake, Refused
from dask_oarnight.planning.calendar import named_zone
from dask_oarnight.planning.durations import parse_duration
from dask_oarnight.runs.bad_nodes import BadNodes
from dask_oarnight.runs.folder import RunFolder, newest_first
from dask_oarnight.runs.states import CUT_SHORT, LIVE, Status
from dask_oarnight.sites import spreading
from dask_oarnight.sites.catalog import cancel_all, open_run, refresh_all
from dask_oarnight.tracking.state import RunState, command_for

_keep_option = click.option(
    "--keep-results", is_flag=True, help="Reuse saved results although code or packages changed."
)


@command()
@runs_argument
@click.option("--experiment", metavar="NAME", help="Every live run of this experiment.")
@click.option("--all", "everything", is_flag=True, help="Every live run.")
@json_option
def cancel(
    state: Path, chosen: list[RunFolder], experiment: str | None, everything: bool, as_json: bool
) -> None:
    """Stop runs for good. A running job stops cleanly, and nothing is booked again.

    \b
    Examples:
      oarnight cancel last
      oarnight cancel --experiment grid-search
    """
    if bool(chosen) + bool(experiment) + everything != 1:
        raise BadInput("Say what to cancel, in one way: RUN..., --experiment NAME or --all.")
    problems: list[str] = []
    if not chosen:
        runs = [run for run in newest_first(state) if everything or run.record.experiment == experiment]
        if experiment and not runs:
            raise BadInput(
                f"There is no experiment {experiment!r}. 'oarnight status --group-by experiment' lists them."
            )
        live = [run.folder for run in refresh_all(runs, []) if run.status in LIVE]
        chosen = [folder for folder in live if open_run(folder).is_within_reach()]
        warn(
            f"Run {folder.id} is on another cluster, and is left alone."
            for folder in live
            if folder not in chosen
        )
    outcomes = list(cancel_all(chosen, problems))
    if as_json:
        print_json([run.to_json() for run in refresh_all(chosen, [])])
    else:
        say("\n".join(outcomes) or "No run is live.")
    warn(_namesakes(state, click.get_current_context().meta[TYPED_RUNS]))
    warn(problems)
    sys.exit(1 if problems else 0)


def _namesakes(state: Path, names: Iterable[str]) -> Iterator[str]:
    """A name stands for the newest run alone."""
    for name in names:
        named = [run for run in newest_first(state) if run.record.name == name]
        if others := [run.folder.id for run in refresh_all(named[1:], []) if run.status in LIVE]:
            lead = f"{text.count(len(others), 'other run')} named {name!r} {'is' if len(others) == 1 else 'are'} still live"
            yield f"{lead}. To cancel: {command_for(named[0], 'cancel', *others)}"


@command()
@run_argument
@click.option("--update-code", is_flag=True, help="Freeze today's code, after a bug fix.")
@_keep_option
@click.option("--failed", is_flag=True, help="In a sweep or a Sacred queue, also retry what failed.")
@click.option("--reservation", help="When. Default: the next window like the first one.")
@click.option("--walltime", help="How long each attempt is from now on.")
@click.option("--nodes", "size", help="How many nodes each attempt has from now on.")
@click.option("--memory", help="Memory for the workers of one node from now on.")
@json_option
def resume(
    state: Path,
    folder: RunFolder,
    update_code: bool,
    keep_results: bool,
    failed: bool,
    reservation: str | None,
    walltime: str | None,
    size: str | None,
    memory: str | None,
    as_json: bool,
) -> None:
    """Book one more attempt of a run. Work that is not checkpointed starts again.

    \b
    Examples:
      oarnight resume last
      oarnight resume --update-code --keep-results experiment
      oarnight resume --walltime 12:00 --nodes 16 last
    """
    wish = replace(
        Resumption.sized(walltime, size, memory),
        update_code=update_code,
        keep_results=keep_results,
        failed=failed,
        reservation=reservation,
    )
    control = open_run(folder)
    if folder.record.campaign == "sweep" and not failed:
        control.check_commands_left()
    elif failed and not folder.record.campaign:
        raise BadInput(f"Run {folder.id} is a script, not a sweep or a Sacred queue. Leave --failed out.")
    if update_code and not keep_results:
        _warn_of_loss(control, for_update=False)
    _show(*control.resume(wish), as_json)


@command()
@run_argument
@_keep_option
@json_option
def update(state: Path, folder: RunFolder, keep_results: bool, as_json: bool) -> None:
    """Freeze the code again for a run that is queued, booked or held. It keeps its job.

    \b
    Examples:
      oarnight update last
      oarnight update --keep-results experiment
    """
    control = open_run(folder)
    if not keep_results:
        _warn_of_loss(control, for_update=True)
    _show(*control.update(keep_results), as_json)


_script_arguments = click.argument("args", metavar="[-- ARGS...]", nargs=-1, type=click.UNPROCESSED)


@command()
@run_argument
@request_options(without=FIXED, with_defaults=False)
@click.option(
    "-y", "--yes", is_flag=True, help="If the job must be given up before another is booked, do not ask."
)
@json_option
@_script_arguments
def change(
    state: Path, folder: RunFolder, yes: bool, as_json: bool, args: tuple[str, ...], **options: Any
) -> None:
    """Give other options or arguments to a run that is queued or booked. It keeps its id.

    Its job goes only once the new one is booked. Where the site forbids holding both, you are asked first.

    \b
    Examples:
      oarnight change last --nodes 3
      oarnight change last --reservation '2027-01-05 night' -- --lr 0.01
    """
    control, revision = open_run(folder), Revision.of(options, args or None)
    try:
        _show(*control.change(revision, yes), as_json)
    except JobAtStake as stakes:
        warn([str(stakes)])
        if not _agrees("Give it up?"):
            raise Refused("Nothing has changed. To go ahead without being asked, pass --yes.") from None
        _show(*control.change(revision, may_give_up=True), as_json)


def _agrees(question: str) -> bool:
    """On stderr, which keeps stdout for JSON. The end of the input means no."""
    click.echo(f"{question} [y/N] ", nl=not sys.stdin.isatty(), err=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@command()
@run_argument
@request_options(without=FIXED.keys() - {"wait"}, with_defaults=False)
@json_option
@_script_arguments
def again(
    state: Path, folder: RunFolder, wait: bool | None, as_json: bool, args: tuple[str, ...], **options: Any
) -> None:
    """Book a new run with RUN's frozen code, options and arguments, apart from those that are given.

    \b
    Examples:
      oarnight again last
      oarnight again experiment --nodes 16 -- --seed 2
    """
    from dask_oarnight.cli.book import conclude

    conclude(*open_run(folder).again(Revision.of(options, args or None)), bool(wait), as_json)


def _warn_of_loss(control: RunControl, for_update: bool) -> None:
    if loss := control.results_at_stake(for_update):
        warn([loss])
        # A held run starts again at once, so this is the last moment to add the flag.
        if control.folder.history().current.hold and sys.stdin.isatty() and sys.stderr.isatty():
            click.confirm("Go on without them?", abort=True, err=True)


def _show(run: RunState, words: str, as_json: bool) -> None:
    click.echo(text.printable(words), err=as_json)
    if as_json:
        print_json(run.to_json())


@command()
@click.option(
    "--restrict-to",
    type=click.Choice(["QUEUED", "INTERRUPTED"], case_sensitive=False),
    help="Only runs that never started, or only runs to continue.",
)
@json_option
def deploy(state: Path, restrict_to: str | None, as_json: bool) -> None:
    """Book what waits in the backlog. Jobs do this as they start and end; so can cron.

    \b
    Example, in a crontab:
      0 * * * * ~/venv/bin/oarnight deploy
    """
    problems: list[str] = []
    tried = backlog.deploy(state, problems, restrict_to)
    tried += spreading.deploy(state, problems, restrict_to)
    if as_json:
        print_json([run.to_json() for run in tried])
    else:
        for run in tried:
            where = f"{run.folder.record.site}, {text.moment(run.start or 0, run.folder.zone)}"
            booked = f"Job {run.history.current.job_id} starts at {where}."
            say(f"Run {run.folder.id} is {run.status}. {run.history.reason or booked}")
        if not tried:
            spent = [run.folder.id for run in refresh_all(newest_first(state), []) if run.status in CUT_SHORT]
            hint = f" With no attempt left, for 'oarnight resume': {text.some_of(spent)}." if spent else ""
            say(f"Nothing waits to be booked.{hint}")
    warn(problems)
    sys.exit(1 if problems or any(run.status is Status.FAILED for run in tried) else 0)


@command()
@click.argument("action", type=click.Choice(["list", "add", "clear"]), default="list")
@click.argument("hosts", nargs=-1)
@click.option("--reason", default="added by hand", help="With add: why.")
@click.option(
    "--for", "lifetime", default="7 days", metavar="DURATION", show_default=True, help="With add: how long."
)
@json_option
def nodes(
    state: Path, action: str, hosts: tuple[str, ...], reason: str, lifetime: str, as_json: bool
) -> None:
    """List, add or clear the bad nodes that bookings leave out.

    \b
    Examples:
      oarnight nodes
      oarnight nodes add gros-14.nancy.grid5000.fr --for 2d --reason 'slow disk'
      oarnight nodes clear
    """
    bad_nodes = BadNodes(state)
    if action == "add" and not hosts:
        raise BadInput("Name the hosts to add, as the batch system names them.")
    if action == "add":
        for host in hosts:
            bad_nodes.add(host, reason, parse_duration(lifetime))
    elif action == "clear":
        for host in hosts or [node.host for node in bad_nodes.current()]:
            bad_nodes.clear(host)
    listed, zone = bad_nodes.current(), named_zone(None)
    if as_json:
        print_json(
            [{"host": n.host, "reason": n.reason, "expires": text.iso(n.expires, zone)} for n in listed]
        )
    else:
        say(
            "\n".join(f"{n.host}, until {text.moment(n.expires, zone)}: {n.reason}" for n in listed)
            or "No node is left out."
        )
