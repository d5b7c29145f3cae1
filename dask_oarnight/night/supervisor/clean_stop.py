"""The last minutes of an attempt that is told to stop: the script and its tasks get their share, to save what they have."""

import math
import signal
import time

from dask_oarnight.night.supervisor import time_limits
from dask_oarnight.night.supervisor.parts import Parts
from dask_oarnight.runs.states import Status

_LONGEST_CANCEL = 60
_SAME_WARNING = 5


class CleanStop:
    """What follows the script's turn is for bringing files home, the report and the next booking."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._last_warnings: dict[int, float] = {}
        self._kill = math.inf

    def hear_warning(self, number: int) -> time_limits.Meaning | None:
        """Each of the job's processes may tell of the same signal, and each question to the batch system costs."""
        parts = self._parts
        if number == signal.SIGTERM:  # Slurm and PBS will soon kill the agents.
            parts.server.ignore_node_failures()
        if time.monotonic() - self._last_warnings.get(number, -math.inf) <= _SAME_WARNING:
            return None
        self._last_warnings[number] = time.monotonic()
        meant = time_limits.meaning(number, parts.backend, parts.booked, parts.limits)
        self._kill = min(self._kill, meant.kill)
        return meant

    async def give_time(self, status: Status) -> None:
        """Returns when the script has ended, or has had its turn."""
        parts, request, server = self._parts, self._parts.folder.request, self._parts.server
        margin = parts.limits.margin
        if status is not Status.TIMED_OUT:
            margin = min(margin, _LONGEST_CANCEL)
        left = min(margin, parts.limits.left(), self._kill - time.time())
        grace = left * (0.4 if request.stage_out else 0.6)
        server.order_stop(patience=min(grace, 3) if status is Status.CANCELLED else grace)
        began = time.monotonic()
        if request.dask or await server.callbacks_ran():
            await server.drained(grace)
            unused = grace - (time.monotonic() - began)
            await parts.script.wait(max(min(unused, margin / 5, 10), margin / 20) if request.dask else unused)
        elif not parts.script.exit.done():
            parts.script.tell_to_end()
            await parts.script.wait(left * (0.5 if request.stage_out else 0.8))
