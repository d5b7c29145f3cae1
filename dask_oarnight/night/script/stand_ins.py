"""What ``cluster.scheduler`` and ``cluster.workers`` hold: the real ones run in other processes."""

import asyncio
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from distributed.core import Status
from distributed.deploy.spec import ProcessInterface
from distributed.objects import SchedulerInfo

from dask_oarnight.night.context import Session
from dask_oarnight.night.script import attach
from dask_oarnight.transport.messages import Roster, Scale


class SchedulerStandIn(ProcessInterface):
    """Stands for the supervisor's scheduler, which this process neither starts nor stops."""

    def __init__(self, own: Session | None, identity: Callable[[], SchedulerInfo]) -> None:
        super().__init__()
        self._session, self.identity = own, identity
        self.address = own.plan.scheduler if own else None
        self.roster = Roster()

    async def start(self) -> None:
        if self._session:
            self.roster = await asyncio.to_thread(self._session.roster)
            # An earlier cluster object of this script may have scaled down.
            if self.roster.scaled:
                await asyncio.to_thread(self._session.tell, Scale(None, enforce=True))
                await attach.wait_for_workers(self._session, len(self.roster.workers), None)
        await super().start()

    @property
    def workers(self) -> dict[str, SimpleNamespace]:
        """By address: what each worker told the scheduler as it joined, such as ``name`` and ``nthreads``."""
        connected = dict(self.identity()["workers"])
        return {
            address: SimpleNamespace(**{**info, "address": address}) for address, info in connected.items()
        }

    @property
    def total_nthreads(self) -> int:
        return sum(worker.nthreads for worker in self.workers.values())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The scheduler runs in another process, so its {name!r} is not here. Use client.run_on_scheduler."
        )


class NodeJob(ProcessInterface):
    """A node with workers, where dask-jobqueue has a job. Closing it stops them; the node stays booked."""

    def __init__(self, name: str, job_id: str, stop_workers: Callable[[str], Awaitable[None]]) -> None:
        super().__init__()
        self.name, self.job_id, self._stop_workers = name, job_id, stop_workers
        self.status = Status.running

    async def close(self) -> None:
        await self._stop_workers(self.name)
        await super().close()
