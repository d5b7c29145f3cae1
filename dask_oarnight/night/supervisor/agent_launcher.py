"""Starts each node's agent, and tells a node that cannot be reached from a launch of ours that failed."""

import asyncio
import os
from collections.abc import Sequence

from dask_oarnight.backends.base import InsideJob
from dask_oarnight.night.supervisor.children import Child, Children
from dask_oarnight.night.supervisor.node_table import NodeState
from dask_oarnight.night.supervisor.server import SupervisorServer
from dask_oarnight.processes import how_it_ended
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.events import Trouble
from dask_oarnight.runs.folder import RunFolder

# Before each try. oarsh and srun fail in passing when their server is busy.
_PAUSES = (0, 1, 3)


class AgentLauncher:
    """Keeps the command that carries each agent."""

    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        backend: InsideJob,
        children: Children,
        server: SupervisorServer,
    ) -> None:
        self._folder, self._attempt, self._backend = folder, attempt, backend
        self._children, self._server = children, server
        self.agents: dict[str, Child] = {}

    async def launch(self, node: NodeState, local_command: Sequence[str] | None) -> None:
        """On another host, unless ``local_command`` is given."""
        own_log = self._folder.log(self._attempt, f"node-{node.name}")
        if local_command:
            command, log = local_command, own_log
        else:
            remote = launcher.command(self._folder.launcher, "agent", self._attempt, node.name)
            command = self._backend.on_node(node.name, remote, self._folder.request)
            # The node writes its own log, and NFS does not let two hosts append to one file.
            log = self._folder.log(self._attempt, f"launch-{node.name}")
        environment = (
            {**launcher.agent_defaults(self._folder.request), **os.environ} if local_command else None
        )
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            self.agents[node.name] = self._children.start(command, log, environment)
            code = await asyncio.shield(self.agents[node.name].exit)
            # An agent that had a link has its last messages still to be read, and the link's end tells the rest.
            if node.was_linked:
                return
        output = files.tail(log, 3)
        is_node_fault = not local_command and self._backend.is_node_fault(code, output)
        trouble: Trouble = "unreachable" if is_node_fault else "not started"
        files.see_new_files(own_log.parent)
        last_words = files.tail(own_log, 1) or output.rpartition("\n")[2]
        self._server.fail_node(node, trouble, f"its agent {how_it_ended(code)}: {last_words}")
