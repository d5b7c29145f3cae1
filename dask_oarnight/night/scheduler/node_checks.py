"""Asks the nodes whether an error that does not look like the machine's was so after all."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from distributed import Scheduler

from dask_oarnight.night.common.plan import Plan
from dask_oarnight.options.request import Request
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages

# Longer than any one check may take.
_CHECK_PATIENCE, _PATH_PATIENCE = 200, 10
_MOST_ASKED = 3


class NodeChecks:
    """``send`` reaches the supervisor."""

    def __init__(
        self, scheduler: Scheduler, request: Request, plan: Plan, send: Callable[[messages.Message], None]
    ) -> None:
        self._scheduler, self._send = scheduler, send
        self._project = os.path.join(plan.directory, "")
        self.are_any = bool(request.health_check or request.gpus)
        self._under_way: dict[str, asyncio.Future[str]] = {}

    async def problem_of(self, node: str) -> str:
        """Empty if it passes. Failures that come together share one check."""
        if node not in self._under_way:
            self._under_way[node] = asyncio.get_running_loop().create_future()
            self._send(messages.CheckNode(node))
        with suppress(asyncio.TimeoutError):  # Its agent has gone, and the supervisor knows.
            return await asyncio.wait_for(asyncio.shield(self._under_way[node]), _CHECK_PATIENCE)
        return ""

    def hear(self, answer: messages.NodeChecked) -> None:
        if waiting := self._under_way.pop(answer.node, None):
            waiting.set_result(answer.problem)

    async def lacks_mount(self, address: str, node: str, path: str) -> bool:
        """Whether another node has the path, or this one lacks its whole folder, outside the project."""
        others = {node_of(worker.name): worker.address for worker in self._scheduler.workers.values()}
        others.pop(node, None)
        if await self._is_at(list(others.values())[:_MOST_ASKED], path):
            return True
        is_outside = os.path.isabs(path) and not path.startswith(self._project)
        return is_outside and not await self._is_at([address], os.path.dirname(path))

    async def _is_at(self, addresses: list[str], path: str) -> bool:
        question = messages.HasPath(path).to_json()
        with suppress(asyncio.TimeoutError):  # A mount that hangs is not there.
            asking = self._scheduler.broadcast(msg=question, workers=addresses, on_error="ignore")
            return any((await asyncio.wait_for(asking, _PATH_PATIENCE)).values())
        return False
