"""Arguments and output that several commands share."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from dask_oarnight import text
from dask_oarnight.cli import verbose_option
from dask_oarnight.cli.help import GroupedHelp
from dask_oarnight.errors import OARNightError
from dask_oarnight.options import config
from dask_oarnight.options.request import OPTIONS
from dask_oarnight.runs import folder as folders
from dask_oarnight.runs.folder import RunFolder

Function = Callable[..., Any]

# In the context's meta: the words that named the runs.
TYPED_RUNS = "oarnight.runs"
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")


def command(**settings: Any) -> Callable[[Function], click.Command]:
    """A subcommand, which gets the state directory as ``state``."""

    def decorate(function: Function) -> click.Command:
        state_option = click.option(
            "--state-directory",
            "state",
            metavar="PATH",
            is_eager=True,
            callback=lambda context, parameter, value: config.state_directory(value),
            help=OPTIONS["state_directory"].metadata["help"],
        )
        made: click.Command = click.command(cls=GroupedHelp, **settings)(
            state_option(verbose_option(function))
        )
        return made

    return decorate


def complete_run(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    with suppress(OARNightError, OSError):  # Completion must print nothing else.
        runs = folders.newest_first(context.params.get("state") or config.state_directory())
        words = dict.fromkeys(["last", *(run.id for run in runs), *(run.record.name for run in runs)])
        return [word for word in words if word.startswith(start)]
    return []


def _find(context: click.Context, _: click.Parameter, wanted: Any) -> RunFolder | list[RunFolder] | None:
    if context.resilient_parsing:
        return None
    state: Path = context.params["state"]
    context.meta[TYPED_RUNS] = wanted
    return (
        folders.find(state, wanted)
        if isinstance(wanted, str)
        else [folders.find(state, word) for word in wanted]
    )


run_argument = click.argument("folder", metavar="RUN", callback=_find, shell_complete=complete_run)
runs_argument = click.argument(
    "chosen", metavar="[RUN]...", nargs=-1, callback=_find, shell_complete=complete_run
)


def request_options(
    *, without: Iterable[str] = (), only: Iterable[str] = OPTIONS, with_defaults: bool = True
) -> Callable[[Function], Function]:
    """A flag for each option. An absent flag gives None, which lets the configuration speak."""

    def decorate(function: Function) -> Function:
        for name in reversed([name for name in only if name not in (*without, "state_directory")]):
            option, flag = OPTIONS[name], name.replace("_", "-")
            settings: dict[str, Any] = {"help": option.metadata["help"]}
            if isinstance(option.default, bool):
                flag, settings["default"] = f"{flag}/--no-{flag}", None
            elif isinstance(option.default, tuple):
                settings |= {"multiple": True, "callback": lambda context, parameter, values: values or None}
                settings["help"] += " Repeatable."
            elif option.default is not None and with_defaults:
                settings["help"] += f"  [default: {option.default}]"
            if not with_defaults:
                settings["help"] = re.sub(r" Default: .*", "", settings["help"])
            function = click.option(f"--{flag}", name, **settings)(function)
        return function

    return decorate


def say(words: str = "") -> None:
    click.echo(text.printable(words))


def warn(problems: Iterable[str]) -> None:
    for problem in problems:
        click.echo(f"oarnight: {text.printable(problem)}", err=True)


def print_json(content: object) -> None:
    click.echo(json.dumps(content))
