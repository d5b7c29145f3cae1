"""``ranks_per_node``: the agents run the script's copies, and the supervisor treats them as one."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import processes
from dask_oarnight.night.common.logs import Spool
from dask_oarnight.night.common.plan import of_rank
from dask_oarnight.night.supervisor.account import Ending
from dask_oarnight.night.supervisor.children import Children, settled
from dask_oarnight.night.supervisor.node_table import NodeState
from dask_oarnight.night.supervisor.script_process import ScriptProcess
from dask_oarnight.night.supervisor.server import SupervisorServer
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.transport import messages

# What the other ranks say when one has gone.
_SYMPTOM = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|remote process exited|DistNetworkError|DistStoreError|gloo.*Timed out",
    re.IGNORECASE,
)
# For the rank that failed first to end too.
_SPREAD = 1
# A node that is cut off is known for lost by then.
_CHECK_PATIENCE = 40


class RankGroup(ScriptProcess):
    """Start it once the nodes are at work. ``exit`` is 0 once all have ended well, and else the first failure's."""

    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        children: Children,
        log: Spool,
        server: SupervisorServer,
        version: int,
    ) -> None:
        super().__init__(folder, attempt, children, log)
        self._server, self._version, self._each = server, version, folder.request.ranks_per_node or 1
        self._nodes: list[NodeState] = []
        self._ended: dict[int, messages.RankEnded] = {}
        self._errors: dict[int, messages.ScriptFailed] = {}
        # In the order in which we heard of it.
        self._failed: dict[int, None] = {}
        self._all_ended: asyncio.Future[None] = self._loop.create_future()
        self._checks: dict[str, asyncio.Future[None]] = {}
        self._conclusion: asyncio.Task[None] | None = None

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._nodes = self._server.node_table.ready
        if not self._nodes:
            self.exit.set_result(1)
            return
        self._gathering = [*command, str(len(self._nodes) * self._each)], environment
        with suppress(OSError):  # It is there from before a hold.
            os.symlink("script.log", self._folder.log(self._attempt, "rank-0"))
        for position, node in enumerate(self._nodes):
            assert self._nodes[0].meeting_point
            order = messages.StartRanks(position, len(self._nodes), self._nodes[0].meeting_point)
            self._server.tell_agent(node, order)

    def _node_of(self, rank: int) -> NodeState:
        return self._nodes[rank // self._each]

    def _running(self) -> list[int]:
        return [rank for rank in range(len(self._nodes) * self._each) if rank not in self._ended]

    def hear(self, message: messages.Message) -> None:
        match message:
            case messages.ScriptFailed(rank=int(rank)) if not self.exit.done():
                self._errors[rank] = message
                self._failed.setdefault(rank)
            case messages.RankEnded(rank, code) if self._nodes:
                self._ended[rank] = message
                if code and not self.exit.done():
                    self._failed.setdefault(rank)
                self._changed(has_failed=bool(code))
            case messages.NodeChecked(name, problem) if name in self._checks:
                if problem:
                    self._server.fail_node(self._server.node_table.nodes[name], "unhealthy", problem)
                self._stop_waiting_for(name)
            case _:
                super().hear(message)

    def hear_of_failure(self, node: NodeState) -> None:
        self._stop_waiting_for(node.name)
        if any(self._node_of(rank) is node for rank in self._running()):
            self._changed(has_failed=True)

    def _stop_waiting_for(self, node: str) -> None:
        if check := self._checks.pop(node, None):
            check.set_result(None)

    def _changed(self, has_failed: bool) -> None:
        is_over = all(self._node_of(rank).trouble for rank in self._running())
        if is_over and not self._all_ended.done():
            self._all_ended.set_result(None)
        if not self._conclusion and (has_failed or is_over):
            self._conclusion = asyncio.create_task(self._conclude(has_failed))

    async def _conclude(self, has_failed: bool) -> None:
        if has_failed and not self.is_told_to_end:
            await settled([self._all_ended], _SPREAD)
            await self._check_nodes()
        self.exit.set_result(1 if has_failed else await self._gather())

    async def _check_nodes(self) -> None:
        """Ranks may notice a lost node before we do."""
        for node in self._nodes:
            if not node.trouble:
                self._checks[node.name] = self._loop.create_future()
                self._server.tell_agent(node, messages.CheckNode(node.name))
        await settled(list(self._checks.values()), _CHECK_PATIENCE)

    async def _gather(self) -> int:
        """A process of its own makes the list of a function's values, since that loads the user's code."""
        if not self._folder.record.function or self.is_told_to_end:
            return 0
        command, environment = self._gathering
        child = self._children.start(command, self._log, environment, group=True)
        self.pid = child.process.pid
        return await child.exit

    async def wait(self, timeout: float) -> None:
        await settled([self._all_ended] if self._nodes else [], timeout)
        if self._all_ended.done() and not self._failed and not self.is_told_to_end:
            await super().wait(timeout)

    def _signal(self, number: int) -> None:
        super()._signal(number)
        for node in self._nodes:
            self._server.tell_agent(node, messages.SignalRanks(number))

    def _is_symptom(self, rank: int) -> bool:
        error, ending = self._errors.get(rank), self._ended.get(rank)
        return bool(_SYMPTOM.search(error.summary if error else ending.last_lines if ending else ""))

    def failure(self, code: int) -> Ending:
        if self.pid:
            return super().failure(code)
        if not self._nodes:
            return Ending(Status.INTERRUPTED, "No node is left of those that were ready to start the ranks.")
        for node in self._nodes:
            if node.trouble:
                return Ending(
                    Status.INTERRUPTED,
                    f"The ranks have ended, since {node.name} is {node.trouble}: {node.reason}",
                )
        rank = min(self._failed, key=self._is_symptom)
        subject, ending = f"Rank {rank}, on {self._node_of(rank).name},", self._ended.get(rank)
        code, output = (ending.code, ending.last_lines) if ending else (1, "")
        verdict = Ending(
            Status.FAILED, f"{subject} {processes.how_it_ended(code)}.", processes.shell_status(code), output
        )
        if error := self._errors.get(rank):
            self._keep_error(rank)
            return replace(
                verdict, reason=f"{subject} failed with {error.summary}", traceback=error.traceback
            )
        if ending and ending.killed:
            return replace(verdict, reason=f"{subject} {ending.killed}", cause="memory")
        return verdict

    def _keep_error(self, rank: int) -> None:
        """As the function's, which ``result()`` raises."""
        raised = self._folder.raised(self._attempt, self._version)
        files.see_new_files(raised.parent)
        with suppress(OSError):  # It is a script, or its error could not be pickled.
            os.replace(of_rank(raised, rank), raised)
