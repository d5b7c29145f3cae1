"""``dashboard``."""

from contextlib import suppress
from pathlib import Path

import click

from dask_oarnight.cli.common import command, run_argument, say
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.sites.catalog import open_run


@command()
@run_argument
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Local port. Default: any free one.")
@click.option("--print", "print_only", is_flag=True, help="Print a plain ssh tunnel to the node, and exit.")
def dashboard(state: Path, folder: RunFolder, port: int, print_only: bool) -> None:
    """Open a tunnel to the Dask dashboard of a running run, and print its link.

    The tunnel lasts until Ctrl-C or the end of the job.

    \b
    Example:
      oarnight dashboard last --port 8787
    """
    with suppress(KeyboardInterrupt):
        open_run(folder).serve_dashboard(port, print_only, say)
