"""The tasks that a script leaves behind: those given to ``fire_and_forget`` are waited for, and the rest are named."""

import asyncio
import time
from collections import Counter
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_oarnight import dask_internals, text

_UNFINISHED = ("waiting", "queued", "no-worker", "processing")
_MOST_NAMED = 100_000
# For the last messages of the script's clients. One that stays longer is another process's.
_GOODBYE = 1


class Leftovers(SchedulerPlugin):
    """One for each scheduler."""

    name = "oarnight-leftovers"

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # By key, its kind.
        self._dropped: dict[Key, str] = {}
        self._unheard, self._example = 0, ""

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish in ("memory", "erred"):
            self._dropped.pop(key, None)
        if finish != "erred" and (start not in _UNFINISHED or finish not in ("released", "forgotten")):
            return
        task, cause = self._scheduler.tasks.get(key), str(kwargs.get("stimulus_id"))
        if finish == "erred":
            # With a future, or a task that waits for it, the script could have seen the error.
            if task and not task.who_wants and not task.dependents:
                self._unheard += 1
                self._example = (
                    self._example or f"{key}: {kwargs.get('exception_text') or 'an input failed'}"[:300]
                )
        elif cause.startswith(("client-releases-keys", "remove-client")) and len(self._dropped) < _MOST_NAMED:
            self._dropped[key] = task.prefix.name if task else str(key)

    async def settle(self, names_dropped: bool) -> list[str]:
        """Once the script has ended. Returns what the user should know."""
        give_up = time.monotonic() + _GOODBYE
        while dask_internals.has_outside_clients(self._scheduler) and time.monotonic() < give_up:
            await asyncio.sleep(0.01)
        while any(task.state in _UNFINISHED for task in dask_internals.fired_and_forgotten(self._scheduler)):
            await asyncio.sleep(0.1)
        notes = []
        if self._unheard:
            notes.append(
                f"{text.count(self._unheard, 'task')} of fire_and_forget failed, first {self._example}"
            )
        if self._dropped and names_dropped:
            kinds = (
                f"{number:,} of {kind}" for kind, number in Counter(self._dropped.values()).most_common()
            )
            notes.append(
                f"The script left tasks unfinished: {text.some_of(kinds)} ({text.some_of(map(str, self._dropped), 3)}). "
                "Dask drops a task with its future: wait for it, or give it to fire_and_forget."
            )
        return notes
