"""The supervisor's child processes, and their logs. asyncio's own would cost a thread each, and there is one per node."""

import asyncio
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_oarnight.night.common import logs
from dask_oarnight.night.common.logs import Copier, Spool
from dask_oarnight.runs import files
from dask_oarnight.runs.files import private_opener
from dask_oarnight.runs.folder import RunFolder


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


_SHARES = {"script": logs.SCRIPT_SHARE, "scheduler": logs.SCHEDULER_SHARE}
# Logs get at most this share of the room that is free as the attempt starts.
_OF_FREE_ROOM = 0.25


class ChildLogs:
    """``limit`` is for all of the attempt's logs. ``note`` is called from another thread."""

    def __init__(self, folder: RunFolder, attempt: int, scratch: str, note: Callable[[str], None]) -> None:
        self.limit = folder.request.log_limit
        with suppress(OSError):  # The option then decides alone.
            self.limit = min(self.limit, int(max(shutil.disk_usage(folder.path).free * _OF_FREE_ROOM, 10**5)))
        places = [os.path.dirname(scratch), "/tmp", "/dev/shm", str(folder.attempt(attempt))]
        self.script, self.scheduler = (
            Spool(_nameless_file(places), folder.log(attempt, name), self.limit * share, note)
            for name, share in _SHARES.items()
        )
        self.close = Copier(lambda: (self.script, self.scheduler)).close


def _nameless_file(places: list[str]) -> int:
    """In the first place that has room. It goes with the job, however that ends."""
    for place in places:
        if place is places[-1] or not files.lack_of_room(place):
            with suppress(OSError), tempfile.TemporaryFile(dir=place) as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                return os.dup(file.fileno())
    return os.open(os.devnull, os.O_RDWR)
