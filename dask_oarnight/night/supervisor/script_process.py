"""The user's script, as the supervisor's child."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import processes
from dask_oarnight.backends.base import Variables, apply
from dask_oarnight.night.common import memory, messages
from dask_oarnight.night.common.logs import Spool
from dask_oarnight.night.supervisor import start_spacing
from dask_oarnight.night.supervisor.account import Verdict
from dask_oarnight.night.supervisor.children import Children, settled
from dask_oarnight.night.supervisor.node_table import NodeState
from dask_oarnight.processes import shell_status
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.script_error import ScriptError
from dask_oarnight.runs.states import Status


class ScriptProcess:
    """``started`` is done once its turn has come, which it may never do. ``exit`` then gets its status."""

    def __init__(self, folder: RunFolder, attempt: int, children: Children, log: Spool) -> None:
        self._folder, self._attempt, self._children = folder, attempt, children
        self._log, self._loop = log, asyncio.get_running_loop()
        with suppress(OSError):  # Only a script that ran before a hold has left one.
            folder.script_error(attempt).unlink()
        # What it sent instead of writing it.
        self._error: ScriptError | None = None
        self._memory_kills = memory.kills()
        self.started: asyncio.Future[None] = self._loop.create_future()
        self.exit: asyncio.Future[int] = self._loop.create_future()
        self.pid: int | None = None
        self.is_told_to_end = False

    @property
    def has_succeeded(self) -> bool:
        return self.exit.done() and self.exit.result() == 0

    def hear(self, message: messages.Message) -> None:
        if isinstance(message, messages.ScriptFailed):
            self._error = ScriptError(message.summary, message.traceback)

    def hear_of_failure(self, node: NodeState) -> None:
        """A script deals with that itself."""

    async def start_in_turn(
        self,
        command: Sequence[str],
        changes: Variables,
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
            environment = {"PYTHONHASHSEED": "6640", **os.environ, "PYTHONUNBUFFERED": "1"}
            apply(changes, environment)
            self._start(command, environment)
            self.started.set_result(None)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(called.wait(), start_spacing.LONGEST_START)

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        child = self._children.start(command, self._log, environment, group=True)
        self.pid, self.exit = child.process.pid, child.exit

    def log(self, words: str) -> None:
        """A line of our own among what the script printed."""
        with suppress(OSError):  # The disk may be full.
            os.write(self._log.source, f"oarnight: {words}\n".encode())

    async def wait(self, timeout: float) -> None:
        give_up = self._loop.time() + timeout
        await settled([self.exit] if self.started.done() else [], timeout)
        # A shell dies of SIGTERM at once, while its children may be saving their state.
        waits_for_all = self.is_told_to_end and not self._folder.request.dask
        while (
            waits_for_all and self.pid and processes.live_members([self.pid]) and self._loop.time() < give_up
        ):
            await asyncio.sleep(0.1)

    def _signal(self, number: int) -> None:
        if self.pid:
            processes.signal_trees([self.pid], number)

    def tell_to_end(self) -> None:
        if not self.is_told_to_end:
            self.is_told_to_end = True
            self._signal(signal.SIGTERM)

    async def end(self, patience: float) -> None:
        self.tell_to_end()
        await self.wait(patience)
        self._signal(signal.SIGKILL)

    def failure(self, code: int) -> Verdict:
        """With a traceback, or the end of the log."""
        error, output = self._error or ScriptError.read(self._folder, self._attempt), self._log.last_lines(20)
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
