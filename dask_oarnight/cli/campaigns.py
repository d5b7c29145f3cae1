"""``sweep`` and ``sacred``."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from dask_oarnight import backends, text
from dask_oarnight.booking.creation import Campaign
from dask_oarnight.booking.submission import LocalSubmission
from dask_oarnight.campaigns import databases, day, ledger, unfolding
from dask_oarnight.campaigns.command_file import read_commands
from dask_oarnight.campaigns.databases import Document
from dask_oarnight.campaigns.sacred_queue import UNDER_WAY, WAITING, Queue
from dask_oarnight.campaigns.unfolding import Command, Template
from dask_oarnight.cli.book import carry_out
from dask_oarnight.cli.common import Function, command, json_option, print_json, request_options, say, warn
from dask_oarnight.errors import BadInput, Refused
from dask_oarnight.options import config
from dask_oarnight.runs.folder import scan
from dask_oarnight.sites import dispatch
from dask_oarnight.sites.catalog import refresh_all

# Variables with this prefix are left out of a run's frozen environment.
_MONGO_VARIABLE = "OARNIGHT_MONGO"
_LOOPBACK = ("localhost", "127.", "[::1]")


def _packing_options(function: Function) -> Function:
    whole = click.IntRange(min=1)
    gpus = click.option("--gpus-per-command", type=whole, metavar="N", help="Default: 1, with --gpus.")
    cores = click.option("--cores-per-command", type=whole, metavar="N", default=1, help="Default: 1.")
    return cores(gpus(function))


def _preview(
    submission: LocalSubmission | dispatch.RemoteSubmission,
    as_json: bool,
    key: str,
    items: Sequence[Any],
    lines: str,
) -> None:
    """Only the list goes to stdout, so that it can be counted, or saved and edited."""
    preview = submission.preview()
    if as_json:
        print_json({**preview.window, "job_script": preview.job_script(), key: items})
    else:
        say(lines)
        warn([f"Dry run: {preview.summary}.", *submission.notes])


def _from_file(path: str, unfold: bool, repeat: int, notes: list[str]) -> list[Command]:
    try:
        with open(sys.stdin.fileno() if path == "-" else os.path.expanduser(path), "rb") as file:
            lines = read_commands(file, "The input" if path == "-" else path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    if not unfold:
        if any("{UID}" in line and unfolding.UID.search(line) for _, line in lines):
            notes.append("{UID} in the file stays as it is. Pass --unfold, or write $OARNIGHT_UID.")
        unfolding.check_number(len(lines) * repeat)
        return unfolding.identify(line for _ in range(repeat) for _, line in lines)
    templates = []
    for number, line in lines:
        try:
            templates.append(Template([line]))
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
    notes += unfolding.notes(templates)
    return unfolding.unfold(templates, repeat)


@command(context_settings={"allow_interspersed_args": False})
@click.option("--file", "path", metavar="PATH", help="One shell command on each line; - for standard input.")
@click.option("--unfold", is_flag=True, help="Unfold brackets and {UID} in the file's lines too.")
@click.option(
    "--repeat",
    type=click.IntRange(min=1),
    metavar="N",
    default=1,
    help="Run all the commands N times, round after round. $OARNIGHT_REPEAT counts from 1.",
)
@_packing_options
@request_options()
@json_option
@click.argument("words", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def sweep(
    state: Path,
    as_json: bool,
    path: str | None,
    unfold: bool,
    repeat: int,
    cores_per_command: int,
    gpus_per_command: int | None,
    words: tuple[str, ...],
    **options: Any,
) -> None:
    """Book nodes for many shell commands. One that has finished never runs again.

    In COMMAND, [a b c] unfolds to each value, and [1:10] or [0:100:5] to a range without its end. Several
    brackets give every combination, and {UID} is a stable id. --dry-run lists the commands.

    \b
    Examples:
      oarnight sweep --nodes 4 -- python train.py --lr '[0.1 0.01]' --seed '[0:10]'
      oarnight sweep -- 'simulate [1:100] | gzip > {UID}.gz'
      oarnight sweep --file commands.txt --cores-per-command 4 --max-attempts 3
    """
    if (path is not None) == any(word.strip() for word in words):
        raise BadInput("Give the commands in one way: after '--', or with --file.")
    notes: list[str] = []
    if path is None:
        notes += unfolding.notes(templates := [Template(words)])
        commands = unfolding.unfold(templates, repeat)
    else:
        commands = _from_file(path, unfold, repeat, notes)
    resolved = config.resolve(options | {"state_directory": state})
    resolved, code = day.freeze_programs(resolved, (line for _, line in commands))
    resolved, task_size = day.pack(resolved, cores_per_command, gpus_per_command)
    day.check_syntax(resolved.request, commands[0].line if words else ":")
    attachments = {} if resolved.request.dry_run else ledger.stored(commands)
    attachments |= {"repeat": str(repeat)} if repeat > 1 else {}
    with day.driver(resolved.request, "sweep", words or ["--file", str(path)], code) as program:
        made = dispatch.apply(resolved, program, campaign=Campaign("sweep", task_size, attachments))
        size = text.count(len(commands), "command")
        is_any_frozen = code or resolved.request.freeze
        live = "Other files than the frozen ones" if is_any_frozen else "The files that they use"
        made.notes += [f"{size}, frozen now. {live} are read as they are at night.", *notes]
        if resolved.request.dry_run:
            items = [{"uid": uid, "command": line} for uid, line in commands] if as_json else []
            _preview(made, as_json, "commands", items, "\n".join(line for _, line in commands))
        else:
            carry_out(made, as_json)


def _experiment_folders(entries: Sequence[Document], notes: list[str]) -> list[str]:
    experiments = (entry.get("experiment", {}) for entry in entries)
    places = {(str(found.get("base_dir")), str(found.get("mainfile"))) for found in experiments}
    present = {place for place in places if os.path.isfile(os.path.join(*place))}
    missing = text.some_of(sorted(os.path.join(*place) for place in places - present), 3)
    if not present:
        raise Refused(f"The entries' code is not on this machine: {missing}. Queue them from here.")
    if missing:
        notes.append(f"Entries whose code is not on this machine will fail: {missing}. See --experiment.")
    return sorted({os.path.realpath(folder) for folder, _ in present})


@command(context_settings={"allow_extra_args": True})
@click.option(
    "--mongo",
    "addresses",
    metavar="URL",
    multiple=True,
    envvar=_MONGO_VARIABLE,
    help=f"mongodb://HOST/DATABASE or HOST:PORT:DATABASE. Repeatable. With a password, prefer ${_MONGO_VARIABLE}.",
)
@click.option("--database", "names", metavar="NAME", multiple=True, help="Instead of the URL's. Repeatable.")
@click.option("--restrict-to", type=click.Choice(WAITING, case_sensitive=False), help="Only such entries.")
@click.option(
    "--experiment",
    "experiments",
    metavar="PATTERN",
    multiple=True,
    help="Only this Sacred experiment; * matches any text. Repeatable. It also labels the run.",
)
@_packing_options
@request_options(without=("experiment",))
@json_option
def sacred(
    state: Path,
    as_json: bool,
    addresses: tuple[str, ...],
    names: tuple[str, ...],
    restrict_to: str | None,
    experiments: tuple[str, ...],
    cores_per_command: int,
    gpus_per_command: int | None,
    **options: Any,
) -> None:
    """Book nodes for the QUEUED and INTERRUPTED runs of Sacred databases, highest priority first.

    \b
    Examples:
      oarnight sacred --mongo db.example.org:27017:sacred --nodes 4 --max-attempts 3
      OARNIGHT_MONGO=$(cat ~/.mongo-url) oarnight sacred --experiment 'mnist*' --gpus 2
    """
    # click's own complaint would repeat the stray word, which may be an address.
    if click.get_current_context().args or not addresses:
        raise BadInput(f"Give each database's address after --mongo, or in {_MONGO_VARIABLE}.")
    if not find_spec("pymongo"):
        raise Refused("This needs pymongo. Install this package with its [sacred] extra.")
    label = ",".join(experiments) or None
    resolved = config.resolve(options | {"state_directory": state, "experiment": label})
    resolved, task_size = day.pack(resolved, cores_per_command, gpus_per_command)
    request = resolved.request
    statuses = [restrict_to] if restrict_to else WAITING
    queue = Queue(databases.parse(addresses, names), statuses, experiments, os.getcwd())
    # Entries may be held by a run that has ended at another site.
    refresh_all((run for run in scan(state) if run.record.campaign == "sacred"), [])
    if not request.dry_run:
        queue.recover(state)
    elif stuck := sum(
        database.runs.count_documents(query | {"status": {"$in": UNDER_WAY}})
        for database, query in queue.abandoned(state)
    ):
        warn(
            [f"Not listed: {stuck} that a dead job left RUNNING, and that a booking would make INTERRUPTED."]
        )
    waiting, where = queue.waiting(), text.some_of(map(str, queue.databases))
    if not waiting:
        words = f"Nothing is {' or '.join(queue.statuses)} in {where}{f' for {label}' if label else ''}"
        click.echo(text.printable(f"{words}, so nothing is booked."), err=as_json)
        if as_json:
            print_json(None)
        return
    if not (find_spec("sacred") or request.python or request.job_script_prologue or request.site):
        raise Refused(f"Sacred is not installed for {sys.executable}. Install it, or pass --python.")
    notes = [f"{len(waiting):,} waiting in {where}. Entries queued later are taken too."]
    code = _experiment_folders([document for _, document in waiting], notes)
    with day.driver(request, "sacred", [*map(str, queue.databases)], code) as program:
        made = dispatch.apply(resolved, program, campaign=Campaign("sacred", task_size, queue.stored()))
        made.notes += notes
        on_loopback = any(database.hosts.startswith(_LOOPBACK) for database in queue.databases)
        if on_loopback and not backends.stays_here(request.backend):
            made.notes.append("On a node, a loopback address is that node. Name the database's host instead.")
        if request.dry_run:
            items = [
                {
                    "database": str(entry.database),
                    "id": entry.id,
                    "experiment": document.get("experiment", {}).get("name"),
                    "status": document["status"],
                    "priority": document["priority"],
                }
                for entry, document in waiting
            ]
            _preview(
                made, as_json, "entries", items, "\n".join(" ".join(map(str, i.values())) for i in items)
            )
        else:
            carry_out(made, as_json)
