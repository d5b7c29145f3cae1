"""What a supervisor has done outside its job: telling the user, and having the next job booked."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from dask_oarnight.backends.base import Backend
from dask_oarnight.booking import strays, triggers
from dask_oarnight.errors import DamagedRun
from dask_oarnight.night.supervisor.children import Child, Children, settled
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.next_step import is_in_backlog
from dask_oarnight.runs.states import Status

_BOOKER_PATIENCE = 420


class Rebooking:
    """Each runs in a process of its own, so that none can hang or harm the supervisor."""

    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        backend: Backend,
        children: Children,
        note: Callable[[str], None],
    ) -> None:
        self._folder, self._attempt, self._backend = folder, attempt, backend
        self._children, self._note = children, note
        self._notifiers: list[Child] = []

    async def at_start(self) -> None:
        self.notify()
        # Time for the batch system's hook to show that it works, and for the workers to start in peace.
        await asyncio.sleep(5)
        await self.wake_booker()

    async def at_end(self, job_goes_on: bool) -> None:
        self.notify()
        await self.wake_booker()
        history = self._folder.history()
        if history.status is not Status.QUEUED and not job_goes_on:
            triggers.drop_hooks(self._backend, history.attempts[: self._attempt][-2:])
        await settled([notifier.exit for notifier in self._notifiers], 60)

    def notify(self) -> None:
        if self._folder.request.notify:
            command = [sys.executable, "-m", "dask_oarnight.night", "notify", str(self._folder)]
            log = self._folder.log(self._attempt, "supervisor")
            self._notifiers.append(self._children.start([*command, str(self._attempt)], log))

    async def wake_booker(self) -> None:
        """Have the backlog booked, unless the batch system's hook is known to do it."""
        folder = self._folder
        frontend = folder.record.frontend
        if frontend is not None and await asyncio.to_thread(self._needs_booker):
            log = folder.log(self._attempt, "booker")
            for pause in (0, 2):  # ssh fails in passing too.
                await asyncio.sleep(pause)
                with suppress(OSError):  # The note below tells of it.
                    booker = self._children.start(triggers.wake_command(self._backend, folder), log)
                    if not await settled([booker.exit], _BOOKER_PATIENCE):
                        break
                    if booker.exit.result() == 0:
                        return
            self._note(
                f"Could not reach {frontend} to book what waits ({files.tail(log, 1)}). Run 'oarnight deploy'."
            )

    def _needs_booker(self) -> bool:
        attempt, history = self._folder.attempt(self._attempt), self._folder.history()
        if history.premature:
            return True
        files.see_new_files(attempt)
        if not self._backend.hook_is_a_job and os.path.lexists(self._folder.hook_mark(self._attempt)):
            return False
        return strays.are_possible(history) or self._has_backlog()

    def _has_backlog(self) -> bool:
        for other in own_runs(self._folder.state_directory):
            with suppress(DamagedRun):  # It cannot be booked either.
                history = other.history()
                may_move = bool(other.record.after) and history.status is Status.BOOKED
                if may_move or is_in_backlog(history, time.time()):
                    return True
        return False
