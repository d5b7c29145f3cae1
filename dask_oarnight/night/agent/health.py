"""The commands around a node's work: the checks that it passes first, and the user's epilogue."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from dask_oarnight import processes
from dask_oarnight.errors import OARNightError
from dask_oarnight.machine_faults import Unhealthy
from dask_oarnight.night.common.plan import interface_address
from dask_oarnight.options.request import Request

_CHECK_TIMEOUT = 120
_PROBE_TIMEOUT = 5
_LONGEST_OUTPUT = 20_000


def check_scratch(scratch: Path, is_new: bool) -> None:
    try:
        scratch.mkdir(mode=0o700, parents=True, exist_ok=not is_new)
        with tempfile.TemporaryFile(dir=scratch) as probe:
            probe.write(bytes(2**16))
            probe.flush()
    except OSError as error:
        raise Unhealthy(f"its scratch, {scratch.parent}, cannot be written: {error.strerror}") from None


def reaches(interface: str, probe: tuple[str, int]) -> bool:
    """Whether the control node answers over that interface."""
    try:
        source = (interface_address(interface), 0)
        socket.create_connection(probe, _PROBE_TIMEOUT, source).close()
    except (OARNightError, OSError):
        return False
    return True


def run_health_check(command: str, directory: str, node: str) -> None:
    # On the shell's input, where other users of the node cannot read it.
    _output(
        "its health_check", ["/bin/sh"], f"{{ {command}\n}} </dev/null", directory, None, OARNIGHT_NODE=node
    )


def run_epilogue(request: Request, directory: str, node: str, timeout: int) -> list[str]:
    """Returns what the user should know."""
    script = "\n".join(["{ :", *request.job_script_epilogue, "} </dev/null"])
    shell = request.shebang[2:].split()
    try:
        output = _output("job_script_epilogue", shell, script, directory, timeout, OARNIGHT_NODE=node)
    except Unhealthy as error:
        return [f"On {node}, {error}"]
    with suppress(OSError):  # A full disk loses only the log.
        cut = f"oarnight: Only the last {_LONGEST_OUTPUT:,} characters of the epilogue's output are kept.\n"
        print(cut * (len(output) > _LONGEST_OUTPUT) + output[-_LONGEST_OUTPUT:], flush=True)
    return []


def _output(
    what: str,
    command: list[str],
    given: str = "",
    directory: str | None = None,
    timeout: float | None = None,
    **variables: str,
) -> str:
    timeout = timeout or _CHECK_TIMEOUT
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            check = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=directory,
                env=os.environ | variables,
                start_new_session=True,
            )
            check.communicate(given.encode(), timeout)
        except OSError as error:
            raise Unhealthy(f"{what} cannot run: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            processes.signal_trees([check.pid], signal.SIGKILL)
            raise Unhealthy(f"{what} gave no answer in {timeout} s") from None
        log.seek(0)
        output = log.read().strip()
    if check.returncode:
        raise Unhealthy(f"{what} exited with status {check.returncode}: {output[-300:]}".removesuffix(": "))
    return output
