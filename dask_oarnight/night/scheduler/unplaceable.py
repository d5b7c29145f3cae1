"""Names the tasks that no worker can take, for which Dask would wait until morning."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status

from dask_oarnight import dask_internals, text
from dask_oarnight.night.inspection import task_table
from dask_oarnight.runs.worker_names import node_of

# How long a task waits before it is named; and how long if it asks for a node whose workers may yet come.
_PATIENCE, _PATIENCE_FOR_A_NODE = 3, 60
_MOST_EXAMINED, _MOST_TOLD = 1000, 3


class UnplaceableTasks(SchedulerPlugin):
    """``nodes`` are the job's. ``tell`` is called once for each thing that is lacking."""

    name = "oarnight-unplaceable"

    def __init__(self, scheduler: Scheduler, nodes: Collection[str], tell: Callable[[str], None]) -> None:
        self._scheduler, self._tell = scheduler, tell
        self._nodes = {node.partition(".")[0] for node in nodes}
        self._waiting_since: dict[Key, float] = {}
        self._last_departure = -float("inf")
        self._told: set[str] = set()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "no-worker":
            self._waiting_since[key] = time.monotonic()
        elif start == "no-worker":
            self._waiting_since.pop(key, None)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._last_departure = time.monotonic()

    async def watch(self) -> None:
        while len(self._told) < _MOST_TOLD:
            await asyncio.sleep(1)
            self.look(time.monotonic())

    def look(self, now: float) -> None:
        by_lack = defaultdict(list)
        for key, lack in self._unplaceable(now):
            by_lack[lack].append(task_table.label(key))
        news = [lack for lack in by_lack if lack not in self._told]
        self._told.update(news)
        sentences = [
            f"No worker can take {text.some_of(by_lack[lack], 3)}: {lack}" for lack in news[:_MOST_TOLD]
        ]
        if sentences:
            self._tell("\n".join(sentences))

    def _unplaceable(self, now: float) -> Iterator[tuple[Key, str]]:
        workers = list(self._scheduler.workers.values()) if self._waiting_since else []
        # A worker that is paused, or is being replaced, may be the one that is asked for.
        is_steady = workers and all(worker.status == Status.running for worker in workers)
        if not is_steady or now - self._last_departure < 3 * _PATIENCE:
            return
        absent = self._nodes - {node_of(worker.name).partition(".")[0] for worker in workers}
        for (key, since), _ in zip(self._waiting_since.items(), range(_MOST_EXAMINED), strict=False):
            task = self._scheduler.tasks.get(key)
            if not task or now - since < _PATIENCE:
                continue
            resources, places = dask_internals.demands(task)
            lacking = {
                name: amount
                for name, amount in resources.items()
                if all((worker.resources or {}).get(name, 0) < amount for worker in workers)
            }
            asked = {name for place in places for name in (place.partition(".")[0], node_of(place))}
            if resources and (lacking or not places):
                amounts = ", ".join(f"{name}={amount:g}" for name, amount in (lacking or resources).items())
                yield (
                    key,
                    f"none has the resources {amounts}. Workers get them from worker_extra_args='--resources ...'.",
                )
            elif places and (asked.isdisjoint(absent) or now - since > _PATIENCE_FOR_A_NODE):
                known = text.some_of(sorted(str(worker.name) for worker in workers), 4)
                yield key, f"workers={sorted(places)[:5]} names none that is there. The workers are {known}."
