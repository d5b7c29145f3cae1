"""Tunnels to a running job's dashboard. Each lasts until the job ends."""

import asyncio
import shlex
import socket
import subprocess
from collections.abc import Callable

from dask_oarnight.errors import Refused
from dask_oarnight.night.common.dashboard_access import DashboardAccess
from dask_oarnight.night.common.plan import LOOPBACK
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.sites.ssh import Frontend

_NEXT_HOP = "From your own machine"


def free_port(wanted: int = 0) -> int:
    with socket.create_server((LOOPBACK, wanted)) as probe:
        return int(probe.getsockname()[1])


def to_node(folder: RunFolder, job: Started, port: int, print_only: bool, say: Callable[[str], None]) -> None:
    access, frontend = DashboardAccess(job.supervisor, folder.certificate), folder.record.frontend
    try:
        found = asyncio.run(access.locate())
    except (OSError, asyncio.TimeoutError) as error:
        raise Refused(
            f"Cannot reach the control node, {job.control_node}: {error!r}. Try from the frontend."
        ) from None
    if not found:
        raise Refused(f"Run {folder.id} has no dashboard: scheduler_options turns it off.")
    far, path = found

    async def serve() -> None:
        server = await asyncio.start_server(access.carry, LOOPBACK, port)
        near = server.sockets[0].getsockname()[1]
        say(f"http://{LOOPBACK}:{near}{path}")
        if frontend:
            say(f"{_NEXT_HOP}, first run: ssh -N -L {near}:{LOOPBACK}:{near} {frontend}")
        await access.wait_for_end()
        say("The job is ending, and the tunnel with it.")

    if not print_only:
        asyncio.run(serve())
    elif frontend:
        say(f"ssh -N -L {port or far}:{LOOPBACK}:{far} -J {frontend} {job.control_node}")
        say(f"http://{LOOPBACK}:{port or far}{path}")
    else:
        say(f"http://{LOOPBACK}:{far}{path}")


def to_site(frontend: Frontend, run_id: str, port: int, print_only: bool, say: Callable[[str], None]) -> None:
    """Forward a local port to the site's own tunnel."""
    near, far = free_port(port), frontend.ask("free_port")
    # Not on the shared connection, where the forwarding would outlive this command.
    forward = ["-o", "ControlPath=none", "-o", "ExitOnForwardFailure=yes", "-L", f"{near}:{LOOPBACK}:{far}"]
    command = frontend.ssh(frontend.oarnight("dashboard", run_id, "--port", str(far)), *forward)
    if print_only:
        say(shlex.join(command))
        return
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as ssh:
        for line in ssh.stdout or ():
            if not line.startswith(_NEXT_HOP):
                say(line.rstrip().replace(f":{far}/", f":{near}/"))
    if ssh.returncode:
        raise Refused(f"The tunnel to {frontend.site} ended with status {ssh.returncode}.")
