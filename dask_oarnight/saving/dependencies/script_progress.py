"""Sees whether the script has looked at what an earlier attempt left, as one does that skips what it already has.

Its next task may then be meant as a new draw, though it is spelt like one that was saved.
The script's process keeps a note on its node's disk, which the scheduler reads before it plans a graph.
"""

import json
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dask_oarnight.freezing import code, view
from dask_oarnight.observer.records import FOLDER, Kind
from dask_oarnight.runs import files
from dask_oarnight.runs.past import TICK
from dask_oarnight.saving.dependencies.observation import Witness
from dask_oarnight.saving.dependencies.watching import Watch

# How far the file server's clock may lag behind the scheduler's.
_SKEW = 0.5
_OWN_ROOT = str(Path(code.OWN_PACKAGE).parent)


class Seen(NamedTuple):
    """What the script may know of earlier attempts."""

    # The date of the newest thing of theirs that it has looked at, in seconds.
    newest: float = 0
    # A database may have told it anything.
    has_connected: bool = False


ANYTHING = Seen(math.inf, True)


def _note(scratch: str) -> Path:
    return Path(f"{scratch}-dask", "seen.json")


def read(scratch: str) -> Seen:
    try:
        return Seen(*json.loads(files.read_bytes(_note(scratch))))
    except (OSError, ValueError):
        return ANYTHING


class ScriptProgress:
    """In the script's process."""

    def __init__(self, witness: Witness) -> None:
        self._witness, self._places, self._past = witness, witness.places, witness.validity.past
        self._seen = Seen() if witness.is_observing else ANYTHING
        self._started = time.time_ns() - 2 * TICK
        self._published: Seen | None = None
        witness.listeners.append(self._take)

    def publish(self) -> None:
        """Just before the script sends a graph."""
        with view.suspended():
            self._witness.take_outside()
            if self._seen != self._published:
                note = _note(self._places.scratch)
                with suppress(OSError):  # With no note, the scheduler assumes the worst.
                    note.unlink(missing_ok=True)
                    note.parent.mkdir(mode=0o700, exist_ok=True)
                    files.publish(note, json.dumps(self._seen))
                self._published = self._seen

    def _take(self, done: Watch) -> None:
        dates = [math.inf] if done.blindness else []
        for path, touch in done.files.items():
            first = touch.first
            is_read = touch.has(Kind.READ, Kind.UPDATE) and first.size >= 0
            # What it looked at only to wipe it tells it nothing.
            is_looked_at = touch.has(Kind.LOOK, Kind.MAKE_FOLDER) and not touch.has(Kind.CREATE, Kind.REPLACE)
            # Nor does making a folder with exist_ok, which looks only afterwards.
            is_looked_at &= not (first.kind == Kind.MAKE_FOLDER and touch.has(Kind.LOOK))
            if self._is_left_by_an_attempt(path, first.changed) and (
                is_read or (is_looked_at and _stays(path, done))
            ):
                dates.append(first.changed / 10**9 + (0 if first.size == FOLDER else _SKEW))
        for path, records in done.listed.items():
            for first in records.values():
                if self._is_left_by_an_attempt(path, first.modified) and _stays(path, done):
                    dates.append(first.modified / 10**9 + _SKEW)
        self._seen = Seen(max([self._seen.newest, *dates]), self._seen.has_connected or bool(done.sockets))

    def _is_left_by_an_attempt(self, path: str, date: int) -> bool:
        if not date or self._places.is_ignored(path) or self._is_code(path):
            return False
        return date < self._started and self._past.is_during_an_attempt(date)

    def _is_code(self, path: str) -> bool:
        """Code gets a new date when the user edits it, or when uv or conda links it into another environment."""
        is_listed_by_imports = path == _OWN_ROOT != self._places.home
        if is_listed_by_imports or path.startswith(self._places.code) or view.is_installed(path):
            return True
        return path.endswith(".py") and bool(view.booked_code(path))


def _stays(path: str, done: Watch) -> bool:
    touch = done.files.get(path)
    return os.path.lexists(path) and not (touch and touch.has(Kind.REMOVE, Kind.MOVE))
