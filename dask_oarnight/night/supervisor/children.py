"""The supervisor's child processes. asyncio's own would cost a thread each, and there is one per node."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dask_oarnight.runs.files import private_opener


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process
        self.exit: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def signal(self, number: int, group: bool = False) -> None:
        # oarsh is setuid, and cannot be signalled: it ends with its agent or with the job.
        with suppress(OSError):
            if group:
                os.killpg(self.process.pid, number)
            else:
                self.process.send_signal(number)


class Children:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._running: set[Child] = set()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        command: Sequence[str],
        log: Path,
        environment: Mapping[str, str] | None = None,
        group: bool = False,
    ) -> Child:
        """With ``group``, the child leads a process group, so that its own children can be ended too."""
        try:
            output = private_opener(str(log), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        except OSError:
            output = os.open(os.devnull, os.O_WRONLY)
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._directory,
                env=environment,
                preexec_fn=os.setpgrp if group else None,
            )
        finally:
            os.close(output)
        self._running.add(child := Child(process))
        return child

    def _reap(self) -> None:
        for child in [child for child in self._running if child.process.poll() is not None]:
            self._running.remove(child)
            child.exit.set_result(child.process.returncode)

    def kill_all(self) -> None:
        for child in self._running:
            child.signal(signal.SIGKILL)


async def settled(futures: Iterable["asyncio.Future[Any]"], timeout: float) -> bool:
    """Wait for all of the futures, without cancelling any. Returns whether they finished in time."""
    pending = [future for future in futures if not future.done()]
    return not pending or not (await asyncio.wait(pending, timeout=max(timeout, 0)))[1]


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (", perhaps for lack of memory" if -code == signal.SIGKILL else "")
