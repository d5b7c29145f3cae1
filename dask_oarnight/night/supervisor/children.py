"""The supervisor's child processes. asyncio's own would cost a thread each, and there is one per node."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_oarnight.night.common.logs import Spool
from dask_oarnight.runs.files import private_opener


@dataclass(frozen=True)
class Child:
    """A process, and its exit status once it has one."""

    process: "subprocess.Popen[bytes]"
    exit: "asyncio.Future[int]"


class Children:
    """Starts processes, and reaps them on SIGCHLD."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._running: set[Child] = set()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        command: Sequence[str],
        log: Path | Spool,
        environment: Mapping[str, str] | None = None,
        group: bool = False,
    ) -> Child:
        """With ``group``, the child leads a process group, so that its own children can be ended too."""
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            output = os.dup(log.source) if isinstance(log, Spool) else private_opener(str(log), flags)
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
        child = Child(process, asyncio.get_running_loop().create_future())
        self._running.add(child)
        return child

    def _reap(self) -> None:
        for child in [child for child in self._running if child.process.poll() is not None]:
            self._running.remove(child)
            child.exit.set_result(child.process.returncode)

    def kill_all(self) -> None:
        for child in self._running:
            # oarsh is setuid, and cannot be signalled: it ends with its agent or with the job.
            with suppress(OSError):
                child.process.kill()


async def settled(futures: Iterable["asyncio.Future[Any]"], timeout: float) -> bool:
    """Wait for all of the futures, without cancelling any. Returns whether they finished in time."""
    pending = [future for future in futures if not future.done()]
    if pending:
        await asyncio.wait(pending, timeout=max(timeout, 0))
    return all(future.done() for future in pending)
