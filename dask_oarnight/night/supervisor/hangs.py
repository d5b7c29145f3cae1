"""Sees that a run has stalled, and says where. It only ever warns."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from dask_oarnight import text
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.common.logs import Spool
from dask_oarnight.night.inspection import activity, stacks
from dask_oarnight.night.supervisor.account import Account
from dask_oarnight.night.supervisor.children import settled
from dask_oarnight.night.supervisor.script_process import ScriptProcess
from dask_oarnight.runs import events
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link
from dask_oarnight.transport.messages import RunningTask

_MOST_ALERTS, _MOST_PLACES, _MOST_TASKS = 3, 4, 5
_LOOKS_TO_RECOVER = 10


class Hangs:
    """The server passes it what the agents say. ``notify`` sends the alerts that have been recorded."""

    def __init__(self, folder: RunFolder, number: int, account: Account, notify: Callable[[], None]) -> None:
        self._folder, self._number, self._account, self._notify = folder, number, account, notify
        self._last_active = time.monotonic()
        self._replies: dict[Link, asyncio.Future[list[RunningTask]]] = {}
        self._alerts = 0
        self._last_stalled = -math.inf
        # Whether the user already knows why nothing goes on.
        self._is_explained = False

    def hear(self, agent: Link, message: messages.Message) -> None:
        match message:
            case messages.Active():
                self._last_active = time.monotonic()
            case messages.RunningTasks(tasks) if agent in self._replies:
                self._replies.pop(agent).set_result(tasks)

    def hear_of_unplaceable(self, words: str) -> None:
        self._is_explained = True
        self._alert(words)

    def _alert(self, words: str) -> None:
        self._account.note(words)
        self._alerts += 1
        if self._alerts <= _MOST_ALERTS:
            self._account.record(events.Alert(attempt=self._number, topic="stall", text=words))
            self._notify()

    async def running_tasks(self, agents: Iterable[Link], timeout: float) -> list[RunningTask]:
        """Those that have run longest come first."""
        replies = []
        for agent in agents:
            replies.append(self._replies.setdefault(agent, asyncio.get_running_loop().create_future()))
            agent.send(messages.AskTasks())
        await settled(replies, timeout)
        tasks = [task for reply in replies if reply.done() for task in reply.result()]
        return sorted(tasks, key=lambda task: -task.seconds)

    @property
    def is_stalled(self) -> bool:
        """Whether a stall has lasted until about now, or tasks wait for what is not there."""
        # A moment's activity, such as a collection of garbage, does not end one.
        just_now = time.monotonic() - _LOOKS_TO_RECOVER * activity.period(self._folder.request)
        return self._last_stalled > just_now or self._is_explained

    async def watch(
        self, script: ScriptProcess, output: Spool, snapshot: Snapshot, agents: Callable[[], Iterable[Link]]
    ) -> None:
        """From when the workers are there until the script ends. The agents watch ranks."""
        request, period = self._folder.request, activity.period(self._folder.request)
        meter = activity.Meter(script.pid, counts_itself=True) if script.pid else None
        self._last_active, self._is_explained, self._alerts = time.monotonic(), False, 0
        named: set[str] = set()
        examined, printed = None, 0
        while request.stall_warning and not await settled([script.exit], period):
            before, printed = printed, output.size
            is_busy = meter is not None and await asyncio.to_thread(meter.was_busy)
            if is_busy or printed != before:
                self._last_active = time.monotonic()
            # An agent's news of the last period may still be on its way.
            if time.monotonic() - self._last_active < request.stall_warning + period:
                continue
            self._last_stalled = time.monotonic()
            if examined == self._last_active:
                continue
            examined = self._last_active
            tasks = await self.running_tasks(agents(), timeout=10)
            where = None if tasks else await self._script_stack(snapshot)
            culprits = {task.label for task in tasks} or {where or ""}
            is_news = named.isdisjoint(culprits) and (tasks or not self._is_explained)
            if is_news and not script.exit.done():
                named |= culprits
                quiet = f"Nothing has finished, and no CPU or GPU has been busy, for {text.duration(request.stall_warning)}."
                place = f"No task is running. The script is {f'at {where}' if where else 'not answering'}."
                places = [place] if where or request.dask else []
                self._alert("\n".join([quiet, *(describe(tasks) or places)]))

    async def _script_stack(self, snapshot: Snapshot) -> str | None:
        path = self._folder.script_stack(self._number)
        found = await asyncio.to_thread(stacks.take, path, snapshot, spare_main_thread=True)
        return found.get(stacks.MAIN_THREAD)


def describe(tasks: list[RunningTask]) -> list[str]:
    """A sentence for each place in the code at which some are."""
    by_stack = defaultdict(list)
    for task in tasks:
        by_stack[task.stack].append(
            f"{task.label} (on {node_of(task.worker)}, for {text.duration(task.seconds)})"
        )
    sentences = []
    for stack, names in list(by_stack.items())[:_MOST_PLACES]:
        subject = (
            f"Task {names[0]} is" if len(names) == 1 else f"Tasks {text.some_of(names, _MOST_TASKS)} are"
        )
        sentences.append(f"{subject} {f'at {stack}' if stack else 'running'}.")
    return sentences
