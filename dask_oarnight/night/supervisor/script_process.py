"""The user's script, as the supervisor's child."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import processes
from dask_oarnight.night.common import memory
from dask_oarnight.night.common.logs import Spool
from dask_oarnight.night.supervisor import start_spacing
from dask_oarnight.night.supervisor.account import Verdict
from dask_oarnight.night.supervisor.children import Child, Children, settled
from dask_oarnight.processes import shell_status
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.script_error import ScriptError
from dask_oarnight.runs.states import Status


class ScriptProcess:
    """``started`` gets the process once its turn has come, which it may never do."""

    def __init__(self, folder: RunFolder, attempt: int, children: Children, log: Spool) -> None:
        self._folder, self._attempt, self._children = folder, attempt, children
        self._log, self._loop = log, asyncio.get_running_loop()
        with suppress(OSError):  # Only a script that ran before a hold has left one.
            folder.script_error(attempt).unlink()
        # What it sent instead of writing it.
        self.error: ScriptError | None = None
        self._memory_kills = memory.kills()
        self.started: asyncio.Future[Child] = self._loop.create_future()

    @property
    def has_succeeded(self) -> bool:
        exits = self._exits()
        return bool(exits) and exits[0].done() and exits[0].result() == 0

    def _exits(self) -> "list[asyncio.Future[int]]":
        return [self.started.result().exit] if self.started.done() else []

    async def start_in_turn(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        patience: float,
        is_too_late: Callable[[], bool],
        called: asyncio.Event,
    ) -> None:
        """``called`` is set when the script has got as far as its cluster, which ends its turn."""
        directory = os.environ["OARNIGHT_DIRECTORY"]
        async with start_spacing.turn(self._folder.state_directory, directory, self._loop.time() + patience):
            if is_too_late():
                return
            # A fixed seed keeps the order of sets, and so the tasks' arguments, the same in every attempt.
            environment = {"PYTHONHASHSEED": "6640", **os.environ, **variables, "PYTHONUNBUFFERED": "1"}
            self.started.set_result(self._children.start(command, self._log, environment, group=True))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(called.wait(), start_spacing.LONGEST_START)

    def log(self, words: str) -> None:
        """A line of our own among what the script printed."""
        with suppress(OSError):  # The disk may be full.
            os.write(self._log.source, f"oarnight: {words}\n".encode())

    async def wait(self, timeout: float) -> None:
        await settled(self._exits(), timeout)

    async def end(self, patience: float) -> None:
        if self.started.done():
            tree = [self.started.result().process.pid]
            processes.signal_trees(tree, signal.SIGTERM)
            await self.wait(patience)
            processes.signal_trees(tree, signal.SIGKILL)

    def failure(self, code: int) -> Verdict:
        """With a traceback, or the end of the log."""
        error, output = self.error or ScriptError.read(self._folder, self._attempt), self._log.last_lines(20)
        verdict = Verdict(
            Status.FAILED, f"The script {processes.how_it_ended(code)}.", shell_status(code), output
        )
        if error:
            return replace(
                verdict, reason=f"The script failed with {error.summary}", traceback=error.traceback or output
            )
        if killed := memory.kill_of_child(code, self._memory_kills):
            return replace(verdict, reason=f"The script {killed}", cause="memory")
        return verdict
