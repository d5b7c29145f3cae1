"""A tunnel to the dashboard of a job at another site. It lasts until the job ends."""

import shlex
import socket
import subprocess
from collections.abc import Callable

from dask_oarnight.control.dashboard import NEXT_HOP
from dask_oarnight.errors import Refused
from dask_oarnight.night.common.plan import LOOPBACK
from dask_oarnight.sites.ssh import Frontend


def free_port(wanted: int = 0) -> int:
    with socket.create_server((LOOPBACK, wanted)) as probe:
        return int(probe.getsockname()[1])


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
            if not line.startswith(NEXT_HOP):
                say(line.rstrip().replace(f":{far}/", f":{near}/"))
    if ssh.returncode:
        raise Refused(f"The tunnel to {frontend.site} ended with status {ssh.returncode}.")
