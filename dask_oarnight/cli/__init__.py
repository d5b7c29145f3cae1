"""The ``oarnight`` command. Each subcommand loads only what it needs."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from dask_oarnight import __version__, text
from dask_oarnight.errors import BadInput, OARNightError

_COMMANDS = {
    "submit": "book",
    "plan": "book",
    "status": "status",
    "watch": "status",
    "results": "results",
    "logs": "look",
    "wait": "look",
    "report": "look",
    "dashboard": "dashboard",
    "cancel": "act",
    "resume": "act",
    "update": "act",
    "change": "act",
    "again": "act",
    "deploy": "act",
    "clean": "clean",
    "nodes": "act",
    "sweep": "campaigns",
    "sacred": "campaigns",
    "doctor": "checks",
    "verify": "checks",
    "setup": "sites",
    "fetch": "sites",
}


class _Commands(click.Group):
    """Imports a subcommand only when it is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}.{text.suggestion(cmd_name, _COMMANDS)}")
        command: click.Command = getattr(import_module(f"{__name__}.{_COMMANDS[cmd_name]}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            raise _with_hint(error) from None
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
        except (OARNightError, OSError) as error:
            click.echo(f"oarnight: {text.printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, BadInput) else 1)


def _with_hint(error: click.NoSuchOption) -> click.UsageError:
    """A command that takes the booking's options also knows what other tools call them."""
    from dask_oarnight.options.request import OPTIONS, hint_for

    flags = (
        {flag for parameter in error.ctx.command.params for flag in parameter.opts} if error.ctx else set()
    )
    name = error.option_name.lstrip("-").replace("-", "_")
    is_misspelt = any(flag.lstrip("-").replace("-", "_") not in OPTIONS for flag in error.possibilities or ())
    if "--max-attempts" not in flags or is_misspelt:
        return error
    hint = hint_for(name)
    for option in OPTIONS:
        hint = hint.replace(f"'{option}'", f"'--{option.replace('_', '-')}'")
    return click.UsageError(f"No such option: {error.option_name}.{hint}", error.ctx)


def show_batch_commands(context: click.Context, _: click.Parameter, verbose: bool) -> None:
    if verbose:
        import logging

        logger = logging.getLogger("dask_oarnight")
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.DEBUG)


verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=show_batch_commands,
    help="Show every batch command and its answer.",
)


@click.group("oarnight", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="oarnight")
@verbose_option
def main() -> None:
    """Book a night on a cluster for a Dask script, and read the results in the morning.

    RUN is a run's id, a unique prefix of it, its name, or 'last'.

    \b
    Examples:
      oarnight submit --nodes 8 experiment.py
      oarnight status
      oarnight results
      oarnight report last

    \b
    Shell completion (for zsh or fish, change the shell's name):
      eval "$(_OARNIGHT_COMPLETE=bash_source oarnight)"
    """
