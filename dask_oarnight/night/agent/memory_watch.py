"""Tells when one of this node's workers was killed for its memory, and what it was running."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Callable

from dask_oarnight import text
from dask_oarnight.night.common import process
from dask_oarnight.night.inspection import memory, task_table
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link

_PERIOD = 0.5
# A nanny in another process cannot be overheard, but its worker may have been seen this close to its limit.
_NEAR_THE_LIMIT = 0.9
_NANNY_LOG = logging.getLogger("distributed.nanny.memory")


class MemoryWatch(logging.Filter):
    """``limit_of`` gives a worker's limit from its name."""

    def __init__(self, link: Link, limit_of: Callable[[str], int]) -> None:
        super().__init__()
        self._link, self._limit_of = link, limit_of
        self._peaks: dict[int, int] = {}
        self._condemned: set[int] = set()
        # Those that we end ourselves.
        self.spared: set[int] = set()
        # The count at each of the last looks: a victim takes a moment to go.
        self._kills = deque([memory.kills()], maxlen=4)
        _NANNY_LOG.addFilter(self)
        self._loop = asyncio.create_task(self._watch())

    def close(self) -> None:
        _NANNY_LOG.removeFilter(self)
        self._loop.cancel()

    def filter(self, record: logging.LogRecord) -> bool:
        """A nanny logs this just before it kills, while the peak can still be read."""
        if found := re.search(r"pid=(\d+)\) exceeded", record.getMessage()):
            pid = int(found[1])
            self._condemned.add(pid)
            self._peaks[pid] = memory.peak(pid)
        return True

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD)
            for words in await asyncio.to_thread(self._look):
                self._link.send(messages.OutOfMemory(words))

    def _look(self) -> list[str]:
        found, directory = [], process.worker_directory()
        for pid in task_table.pids(directory):
            if peak := memory.peak(pid):
                self._peaks[pid] = peak
            elif table := task_table.take_if_ended(directory, pid):
                found += self._examine(table)
        self._kills.append(memory.kills())
        return found

    def _examine(self, table: task_table.WorkerTasks) -> list[str]:
        peak, limit = self._peaks.pop(table.pid, 0), self._limit_of(table.worker)
        tasks = text.some_of([entry.label for entry in table.entries], 3)
        subject = f"A worker on {node_of(table.worker)}, running {f'task {tasks}' if tasks else 'no task'},"
        by_kernel = memory.kills() > self._kills[0] and table.pid not in self._condemned
        if table.pid in self.spared:
            return []
        if by_kernel:
            return [f"{subject} {memory.killed_by_the_kernel(peak)}"]
        if table.pid in self._condemned or (tasks and peak > _NEAR_THE_LIMIT * limit > 0):
            return [
                f"{subject} was killed by its nanny for its memory. "
                f"It had reached {text.size(peak)}, and its limit is {text.size(limit)}."
            ]
        return []
