"""What the two drivers share."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from distributed import Client, Future, KilledWorker

from dask_oarnight.campaigns.execution import CommandFailed
from dask_oarnight.night.context import Session
from dask_oarnight.night.scheduler.recorder import PLANNED
from dask_oarnight.runs.script_error import ScriptError


class Tasks:
    """Numbered tasks in flight. Their results stay on the workers, which may die."""

    def __init__(self, own: Session, client: Client, kind: str) -> None:
        self._own, self._client, self._kind = own, client, kind
        self._futures: dict[int, Future[None]] = {}
        self._ended: SimpleQueue[int | None] = SimpleQueue()
        own.listen()
        own.add_callback(lambda: self._ended.put(None))

    def __len__(self) -> int:
        return len(self._futures)

    def announce(self, number: int) -> None:
        """Let progress bars count the tasks that are not submitted yet."""
        self._client.set_metadata(PLANNED, {self._kind: number})

    def submit(self, function: Callable[..., None], number: int, *arguments: Any) -> None:
        """Lower numbers start first."""
        key = f"{self._kind}-{number}"
        self._futures[number] = self._client.submit(function, number, *arguments, key=key, priority=-number)
        self._futures[number].add_done_callback(lambda _: self._ended.put(number))

    def ended(self, timeout: float | None = None) -> list[tuple[int, BaseException | None]]:
        """Wait for a task to end or for the clean stop. Returns what has ended, each with its error."""
        numbers = []
        with suppress(Empty):  # Nothing more has ended.
            numbers.append(self._ended.get(timeout=timeout))
            while True:
                numbers.append(self._ended.get_nowait())
        futures = {number: self._futures.pop(number) for number in numbers if number is not None}
        if any(future.cancelled() for future in futures.values()) and not self._own.stopping:
            self._own.interrupt("the scheduler dropped its tasks")
            self._own.stopping = True
        return [
            (number, future.exception() if future.status == "error" else None)
            for number, future in futures.items()
        ]


def cause(error: BaseException) -> str:
    """What follows "Command 7" in a sentence."""
    if isinstance(error, CommandFailed):
        return str(error)
    if isinstance(error, KilledWorker):
        return "was running each time a worker died"
    return f"could not be run: {type(error).__name__}: {error}"[:300]


def fail(own: Session, summary: str, details: Iterable[str] = ()) -> NoReturn:
    """End the run as FAILED. Our own traceback would tell the user nothing."""
    print(f"Ended with {summary}")
    ScriptError(summary, "\n".join(details)).write(own.folder, own.attempt)
    sys.exit(1)
