"""What serves one attempt, from its start to its last process."""

import asyncio
import time
from dataclasses import replace

from dask_oarnight.backends.base import Allocation, Backend
from dask_oarnight.night.common import plan
from dask_oarnight.night.supervisor import admission
from dask_oarnight.night.supervisor.account import Account
from dask_oarnight.night.supervisor.agent_launcher import AgentLauncher
from dask_oarnight.night.supervisor.causes import Causes
from dask_oarnight.night.supervisor.children import ChildLogs, Children
from dask_oarnight.night.supervisor.hangs import Hangs
from dask_oarnight.night.supervisor.node_table import NodeTable
from dask_oarnight.night.supervisor.rebooking import Rebooking
from dask_oarnight.night.supervisor.script_process import ScriptProcess
from dask_oarnight.night.supervisor.server import Owner, SupervisorServer
from dask_oarnight.night.supervisor.stage_out import StageOut
from dask_oarnight.night.supervisor.time_limits import TimeLimits
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.tracking import progress_check


class Parts:
    """The supervisor, the clean stop and the wind-up work with these in turn."""

    def __init__(
        self, owner: Owner, folder: RunFolder, number: int, backend: Backend, allocation: Allocation
    ) -> None:
        self.folder, self.number, self.backend, self.allocation = folder, number, backend, allocation
        attempt = folder.history().attempt(number)
        self.account = account = Account(folder, number)
        admission.overrule(account.journal, attempt)
        # A job can start before its submitter has heard of it.
        booked = attempt.booked or (attempt.submitting and attempt.submitting.accepted(allocation.job_id))
        assert booked
        self.booked = replace(booked, job_id=allocation.job_id)
        self.limits = TimeLimits(self.booked, allocation, folder.request)
        self.scratch = plan.scratch_path(folder.request, folder.id)
        self.first_checkpoint = progress_check.checkpoint_state(folder)

        self.children = Children(folder.path)
        self.rebooking = Rebooking(folder, number, backend, self.children, account.note)
        self.hangs = Hangs(folder, number, account, self.rebooking.notify)
        self.causes = Causes(folder, number, account)
        node_table = NodeTable(node.name for node in allocation.nodes)
        self.server = SupervisorServer(owner, folder, node_table, (allocation.end or 0) - time.time())
        self.agent_launcher = AgentLauncher(folder, number, backend, self.children, self.server)
        self.stage_out = StageOut(folder, number, account, self.server, allocation.here)
        self._loop = asyncio.get_running_loop()
        self.logs = ChildLogs(folder, number, self.scratch, self._note_from_a_thread)
        # Another takes its place for ranks, and after a hold.
        self.script = self.new_script()

    def _note_from_a_thread(self, words: str) -> None:
        self._loop.call_soon_threadsafe(self.account.note, words)

    def new_script(self) -> ScriptProcess:
        return ScriptProcess(self.folder, self.number, self.children, self.logs.script)
