"""``logs``, ``wait`` and ``report``."""

import json
import sys
from pathlib import Path

import click

from dask_oarnight import follow, text
from dask_oarnight.cli.common import command, json_option, print_json, run_argument, say, warn
from dask_oarnight.errors import BadInput
from dask_oarnight.planning.durations import parse_duration
from dask_oarnight.run import Run
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import log_tail
from dask_oarnight.runs.states import LIVE
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.sites.catalog import open_run
from dask_oarnight.tracking.state import RunState


@command()
@run_argument
@click.option("-f", "--follow", "keep_on", is_flag=True, help="Keep printing until the run ends.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt.")
@click.option("--node", metavar="HOST", help="That node's agent and workers, instead of the script.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="That rank's output. Default: the first's.")
@click.option("--all", "everything", is_flag=True, help="Every process: supervisor, scheduler, nodes.")
@json_option
def logs(
    state: Path,
    folder: RunFolder,
    keep_on: bool,
    attempt: int | None,
    node: str | None,
    rank: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    """Print what the script printed, or the logs of the other processes.

    \b
    Examples:
      oarnight logs -f last
      oarnight logs --attempt 2 --node gros-14 experiment
    """
    run = open_run(folder).refresh()
    if attempt and attempt > run.history.current.number:
        raise BadInput(f"Run {folder.id} has only {text.count(run.history.current.number, 'attempt')}.")
    hosts = dict.fromkeys(host for job in run.history.jobs for host in job.hosts)
    if node and hosts and not any(_is_node(host, node) for host in hosts):
        raise BadInput(f"Run {folder.id} had no node {node!r}. It had {text.some_of(hosts, 20)}.")

    if rank is not None and not folder.request.ranks_per_node:
        raise BadInput(f"Run {folder.id} has no ranks. Leave --rank out.")

    own = f"rank-{rank}.log" if rank else "script.log"
    copier = follow.LogCopier("*.log" if node or everything else own)

    def paths(current: RunState) -> list[Path]:
        copier.update(current)
        numbers = [attempt] if attempt else [each.number for each in current.history.attempts]
        found = [path for number in numbers for path in sorted(folder.logs(number).glob("*.log"))]
        found = [path for path in found if not path.is_symlink()]
        if node:
            found = [path for path in found if _is_node(_host_of(path), node)]
        elif not everything:
            found = [path for path in found if path.name == own]
        # A log at its limit has its end beside it, until its process ends in an orderly way.
        is_final = not keep_on or current.status not in LIVE
        return [
            each
            for path in found
            for each in (path, log_tail(path))
            if each == path or (is_final and each.exists())
        ]

    tails = follow.Tails(titles=bool(node or everything))
    if as_json:
        run = follow.follow(folder, lambda _: []) if keep_on else run
        _print_as_json(paths(run))
    elif keep_on:
        click.echo(follow.verdict(follow.follow(folder, paths, tails)), err=True)
    else:
        for news in tails.news(paths(run)):
            follow.print_log(news)
        if not paths(run):
            warn([f"There is no such log; --all shows what there is. {follow.verdict(run)}"])


def _print_as_json(paths: list[Path]) -> None:
    """Piece by piece, since a log may be larger than the frontend's memory."""
    write = sys.stdout.write
    write("{")
    for position, path in enumerate(paths):
        write(f'{", " if position else ""}{json.dumps(f"{path.parts[-3]}/{path.name}")}: "')
        for piece in follow.Tails().news([path]):
            write(json.dumps(piece)[1:-1])
        write('"')
    write("}\n")


def _host_of(log: Path) -> str:
    role, _, name = log.stem.partition("-")
    return node_of(name) if role == "worker" else name


def _is_node(host: str, wanted: str) -> bool:
    return wanted in (host, host.partition(".")[0])


@command()
@run_argument
@click.option(
    "--timeout", metavar="DURATION", help="Give up after this long (seconds, or like 2h), with status 1."
)
@json_option
def wait(state: Path, folder: RunFolder, timeout: str | None, as_json: bool) -> None:
    """Wait for the run's last attempt to end, and exit with the script's status.

    \b
    Example:
      oarnight wait last && python plot.py
    """
    if timeout:
        Run(folder).wait(parse_duration(timeout, bare_unit=1))
    run = follow.follow(folder, lambda _: [])
    if as_json:
        print_json(run.to_json())
    else:
        click.echo(follow.verdict(run))
    sys.exit(follow.exit_status(run))


@command()
@run_argument
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write it there instead."
)
@json_option
def report(state: Path, folder: RunFolder, output: Path | None, as_json: bool) -> None:
    """Write the run's report, one HTML file that works offline, and print its path.

    \b
    Example:
      oarnight report last -o morning.html
    """
    problems: list[str] = []
    page = open_run(folder).report(problems)
    target = output or folder.report
    if target.exists() and not target.is_file():
        target.write_text(page)
    else:
        files.publish(target, page)
    warn(problems)
    if as_json:
        print_json({"report": str(target.absolute())})
    else:
        say(str(target))
