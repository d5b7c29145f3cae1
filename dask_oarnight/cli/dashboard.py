"""``dashboard``."""

import asyncio
from contextlib import suppress
from pathlib import Path

import click

from dask_oarnight.cli.common import command, run_argument, say
from dask_oarnight.errors import Refused
from dask_oarnight.night.common.link import Link
from dask_oarnight.night.common.plan import LOOPBACK
from dask_oarnight.run import live_cluster
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.sites import remote_runs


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
        if folder.is_mirror:
            for line in remote_runs.tunnel(folder, port, print_only):
                say(line)
        else:
            asyncio.run(_tunnel(folder, live_cluster(folder), port, print_only))


async def _tunnel(folder: RunFolder, job: Started, port: int, print_only: bool) -> None:
    """Through the supervisor's TLS port: oarsh forwards no ports, and plain ssh may not reach a shared node."""

    async def connect(op: str) -> Link:
        link = await asyncio.wait_for(Link.open(list(job.supervisor), folder.certificate), 20)
        link.send(op)
        return link

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.TimeoutError):
            await (await connect("dashboard")).splice(reader, writer)
        writer.close()

    try:
        remote = (await (await connect("roster")).receive() or {}).get("dashboard")
    except (OSError, asyncio.TimeoutError) as error:
        raise Refused(
            f"Cannot reach the control node, {job.control_node}: {error!r}. Try from the frontend."
        ) from None
    if not remote:
        raise Refused(f"Run {folder.id} has no dashboard: scheduler_options turns it off.")
    frontend = folder.record.frontend
    if print_only:
        port = port or remote["port"]
        if frontend:
            say(f"ssh -N -L {port}:{LOOPBACK}:{remote['port']} -J {frontend} {job.control_node}")
        say(f"http://{LOOPBACK}:{port if frontend else remote['port']}{remote['path']}")
        return
    server = await asyncio.start_server(carry, LOOPBACK, port)
    port = server.sockets[0].getsockname()[1]
    say(f"http://{LOOPBACK}:{port}{remote['path']}")
    if frontend:
        say(f"From your own machine, first run: ssh -N -L {port}:{LOOPBACK}:{port} {frontend}")
    # The supervisor closes this link, or speaks on it, when the job ends.
    await (await connect("listener")).receive()
    say("The job is ending, and the tunnel with it.")
