"""The supervisor's part in ``stage_out``: a run is complete only once every node's files are home."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.errors import DamagedRun
from dask_oarnight.night.staging.placement import Placement
from dask_oarnight.night.staging.twins import Twins
from dask_oarnight.night.supervisor.account import Account, Ending
from dask_oarnight.night.supervisor.server import SupervisorServer
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status

_LEAD = "The script ended well, but stage_out is not whole"


class StageOut:
    """Without the option, it changes nothing."""

    def __init__(
        self, folder: RunFolder, number: int, account: Account, server: SupervisorServer, control_node: str
    ) -> None:
        self._folder, self._number, self._account = folder, number, account
        self._server, self._control_node = server, control_node
        self._placement = Placement(folder, number)
        self._errors: list[str] = []
        # What the batch system has said, if it is taking the job away.
        self.warning = ""

    def for_now(self, verdict: Ending) -> Ending:
        """What stands if the job is killed before ``conclude``."""
        if verdict.status is not Status.COMPLETED or not self._folder.request.stage_out:
            return verdict
        return Ending(Status.INTERRUPTED, f"{_LEAD}: the job was killed meanwhile.", cause="stage_out")

    async def prepare(self) -> None:
        try:
            if self._folder.request.stage_out:
                await asyncio.to_thread(self._placement.take_back)
        except OSError as error:
            self._errors.append(f"an earlier attempt's files cannot be moved ({error})")

    async def conclude(self, verdict: Ending, in_time: bool) -> Ending:
        await self._server.agents_gone()
        silent = self._silent_nodes()
        try:
            # While a node may still be copying, what is there cannot be judged.
            notes = await asyncio.to_thread(self._settle) if in_time else []
        except (OSError, DamagedRun) as error:
            notes = []
            self._errors.append(f"its files cannot be moved into place ({error})")
        nodes = text.some_of(silent, 20)
        lost = (
            f"stage_out: files of attempt {self._number} may be missing, since these nodes ended before they had "
            f"brought theirs home: {nodes}."
        )
        for words in (*notes, *([lost] if silent else self._server.node_table.unmatched_notes())):
            self._account.note(words)
        failures = [*self._server.node_table.undelivered, *self._errors]
        if verdict.status is not Status.COMPLETED or not (failures or silent):
            return verdict
        if failures:
            return Ending(Status.FAILED, f"{_LEAD}: {text.some_of(failures, 3)}.", cause="stage_out")
        if not in_time:
            return Ending(Status.TIMED_OUT, f"{_LEAD}: the window ended while {nodes} still copied.")
        reason = f"{_LEAD}: {nodes} was lost with its files. {self.warning}".strip()
        return Ending(Status.INTERRUPTED, reason, cause="stage_out")

    def _settle(self) -> list[str]:
        # Twins first: their lists name the places that the nodes delivered to.
        home = Path(os.environ["OARNIGHT_DIRECTORY"])
        return [*Twins(self._folder, home).settle(), *self._placement.settle(home)]

    def _silent_nodes(self) -> list[str]:
        silent = [node.name for node in self._server.node_table.silent(self._control_node)]
        with suppress(DamagedRun):  # They stay in doubt.
            if silent:
                # One that was cut off from us brings its files home by itself, and says so there.
                files.see_new_files(self._folder.events)
                return list(filter(self._folder.history().attempt(self._number).has_lost_files, silent))
        return silent
