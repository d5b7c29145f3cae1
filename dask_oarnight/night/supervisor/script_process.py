"""The user's script, as the supervisor's child."""

import asyncio
import hashlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dask_oarnight import processes
from dask_oarnight.backends.base import Variables, apply
from dask_oarnight.night.common.logs import Spool
from dask_oarnight.night.inspection import memory
from dask_oarnight.night.supervisor.account import Ending
from dask_oarnight.night.supervisor.children import Children, settled
from dask_oarnight.night.supervisor.node_table import NodeState
from dask_oarnight.processes import shell_status
from dask_oarnight.runs import claims
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.script_error import ScriptError
from dask_oarnight.runs.states import Status
from dask_oarnight.transport import messages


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
        async with turn(self._folder.state_directory, directory, self._loop.time() + patience):
            if is_too_late():
                return
            # A fixed seed keeps the order of sets, and so the tasks' arguments, the same in every attempt.
            environment = {"PYTHONHASHSEED": "6640", **os.environ, "PYTHONUNBUFFERED": "1"}
            apply(changes, environment)
            self._start(command, environment)
            self.started.set_result(None)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(called.wait(), LONGEST_START)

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

    def failure(self, code: int) -> Ending:
        """With a traceback, or the end of the log."""
        error, output = self._error or ScriptError.read(self._folder, self._attempt), self._log.last_lines(20)
        verdict = Ending(
            Status.FAILED, f"The script {processes.how_it_ended(code)}.", shell_status(code), output
        )
        if error:
            return replace(
                verdict, reason=f"The script failed with {error.summary}", traceback=error.traceback or output
            )
        if killed := memory.kill_of_child(code, self._memory_kills):
            return replace(verdict, reason=f"The script {killed}", cause="memory")
        return verdict


# A script reads the clock once its imports are done. One that has not called its cluster gets this long.
LONGEST_START = 10
# More than a second, since the nodes' clocks differ a little.
_GAP = 1.5
_LIFETIME = 3 * LONGEST_START


@asynccontextmanager
async def turn(state_directory: Path, working_directory: str, give_up: float) -> AsyncIterator[None]:
    """No other run starts its script there until a moment after this block. ``give_up`` is on the loop's clock."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(working_directory))).hexdigest()[:16]
    place = StatePaths(state_directory).starts / digest
    async with AsyncExitStack() as held:
        with suppress(OSError):  # A full disk must not keep the script from starting.
            place.parent.mkdir(mode=0o700, exist_ok=True)
            while asyncio.get_running_loop().time() < give_up:
                with suppress(claims.Claimed):  # Another script is starting.
                    held.enter_context(claims.claim(place, patience=0, lifetime=_LIFETIME))
                    break
                await asyncio.sleep(0.2)
        yield
        await asyncio.sleep(_GAP)
