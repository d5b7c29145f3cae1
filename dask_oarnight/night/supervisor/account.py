"""What the supervisor writes down about its attempt. A full disk stops none of it from being tried."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from dask_oarnight.runs import events
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status

logger = logging.getLogger("dask_oarnight.supervisor")

_MOST_NOTES = 100


@dataclass(frozen=True)
class Ending:
    """How the attempt ends. The journal's event of that name adds when, and whether it stalled."""

    status: Status
    reason: str | None = None
    exit_code: int | None = None
    traceback: str | None = None
    cause: events.Cause = ""


class Account:
    """The supervisor's journal, and its warnings."""

    def __init__(self, folder: RunFolder, number: int) -> None:
        self._number, self.journal = number, folder.journal("supervisor")
        self._notes: set[str] = set()
        with suppress(OSError):  # Each event is then written if there is room.
            self.journal.take_reserve(folder.journal_reserve(number))

    def record(self, event: events.Event) -> None:
        try:
            self.journal.record(event)
        except OSError as error:
            logger.warning("Cannot write the journal: %s", error)

    def note(self, words: str) -> None:
        if words not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.add(words)
            logger.warning("%s", words)
            self.record(events.Note(attempt=self._number, text=words))
