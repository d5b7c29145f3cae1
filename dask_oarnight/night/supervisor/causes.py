"""Puts the true cause in an attempt's verdict, where the first thing to fail was not the one that ended it."""

import os
import time
from dataclasses import replace

from dask_oarnight.night.supervisor.account import Account, Ending
from dask_oarnight.runs import files, prologue_errors
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.transport import messages

_MOST_NOTES = 3
# A time-out is put down to memory if a worker was killed for it in this last share of the attempt.
_LATELY = 0.25


class Causes:
    """What went wrong on the way, in one attempt."""

    def __init__(self, folder: RunFolder, number: int, account: Account) -> None:
        self._folder, self._account, self._began = folder, account, time.monotonic()
        self._prologue = prologue_errors.read(folder, folder.log(number, "supervisor"))
        self._memory_notes = 0
        self._last_kill: tuple[float, str] | None = None

    @property
    def first_notes(self) -> list[str]:
        return self._prologue

    def hear(self, news: messages.OutOfMemory) -> None:
        self._memory_notes += 1
        if self._memory_notes <= _MOST_NOTES:
            self._account.note(news.text)
        if news.is_kill:
            self._last_kill = time.monotonic(), news.text

    def explain(self, verdict: Ending, is_stalled: bool = False) -> Ending:
        if verdict.status in (Status.COMPLETED, Status.CANCELLED):
            return verdict
        reason, cause = verdict.reason or "", verdict.cause
        if self._last_kill and self._is_memory(verdict, self._last_kill[0]):
            reason, cause = f"Memory ran out. {self._last_kill[1]} {reason}", "memory"
            self._last_kill = None
        elif "MemoryError" in reason or "for lack of memory" in reason:
            cause = "memory"
        elif is_stalled and verdict.status is Status.TIMED_OUT and not cause:
            reason, cause = (
                f"{reason} Time was not what it lacked: it had stalled, as its warnings say.",
                "stall",
            )
        more = [*self._prologue] if verdict.status is Status.FAILED else []
        for place in (self._folder.path, os.environ.get("OARNIGHT_DIRECTORY", self._folder.path)):
            if error := files.lack_of_room(place):
                more, cause = [*more, files.no_room(place, error)], "disk"
                break
        new = [words for words in more if words not in reason]
        return replace(
            verdict, reason=" ".join([reason.rstrip(".") + "." if new else reason, *new]), cause=cause
        )

    def _is_memory(self, verdict: Ending, killed_at: float) -> bool:
        if verdict.status is Status.TIMED_OUT:
            return not verdict.cause and time.monotonic() - killed_at < _LATELY * (
                time.monotonic() - self._began
            )
        said = f"{verdict.reason} {verdict.traceback}"
        is_campaigns = self._folder.record.campaign and verdict.status is Status.FAILED
        return bool(is_campaigns) or "KilledWorker" in said or said.startswith("No worker")
