"""The checks that a node passes before it gets work."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

_CHECK_TIMEOUT = 120


class Unhealthy(Exception):
    pass


def check_scratch(scratch: Path, is_new: bool) -> None:
    try:
        scratch.mkdir(mode=0o700, parents=True, exist_ok=not is_new)
        with tempfile.TemporaryFile(dir=scratch) as probe:
            probe.write(bytes(2**16))
            probe.flush()
    except OSError as error:
        raise Unhealthy(f"its scratch, {scratch.parent}, cannot be written: {error.strerror}") from None


def working_gpus(wanted: int) -> list[str]:
    """The values of ``CUDA_VISIBLE_DEVICES`` for the node's workers."""
    listed = re.findall(r"^GPU (\d+):", _output("nvidia-smi", ["nvidia-smi", "-L"]), re.MULTILINE)
    # Some batch systems hide other jobs' GPUs; some name ours.
    named = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if (found := min(len(listed), len(named or listed))) < wanted:
        raise Unhealthy(f"only {found} of its {wanted} GPUs answer")
    return (named or listed)[:wanted]


def run_health_check(command: str, directory: str, node: str) -> None:
    # On the shell's input, where other users of the node cannot read it.
    _output("its health_check", ["/bin/sh"], f"{{ {command}\n}} </dev/null", directory, OARNIGHT_NODE=node)


def _output(
    what: str, command: list[str], given: str = "", directory: str | None = None, **variables: str
) -> str:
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
            check.communicate(given.encode(), _CHECK_TIMEOUT)
        except OSError as error:
            raise Unhealthy(f"{what} cannot run: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            os.killpg(check.pid, signal.SIGKILL)
            raise Unhealthy(f"{what} gave no answer in {_CHECK_TIMEOUT} s") from None
        log.seek(0)
        output = log.read().strip()
    if check.returncode:
        raise Unhealthy(f"{what} exited with status {check.returncode}: {output[-300:]}".removesuffix(": "))
    return output
