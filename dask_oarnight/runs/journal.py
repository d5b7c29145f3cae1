"""A run's events: one file of JSON lines per writer, merged by time when read."""

import json
import os
import time
from pathlib import Path
from typing import Any

from dask_oarnight.runs.files import private_opener, read_bytes

Event = dict[str, Any]
_RESERVE, _RESERVE_SIZE = "journal-reserve", 32 * 1024
_decode = json.JSONDecoder().decode


def _fill(path: Path) -> None:
    with open(path, "wb", opener=private_opener) as file:
        file.write(b" " * _RESERVE_SIZE)


def set_room_aside(attempt: Path) -> None:
    """Take disk space, as blank padding, so that the attempt's account can be written on a full disk."""
    _fill(attempt / _RESERVE)


class Journal:
    """One writer's file of events."""

    def __init__(self, directory: Path, writer: str) -> None:
        self._path = directory / f"{writer}-{os.urandom(4).hex()}.jsonl"
        self._unwritten = b""
        self._size = 0

    def record(self, event: str, attempt: int, **details: Any) -> None:
        """Append an event. If the disk is full this raises, and the next call writes both."""
        line = json.dumps({"time": time.time(), "event": event, "attempt": attempt, **details})
        self._unwritten += line.encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        # Closing the file each time is what makes NFS show it to other hosts.
        with open(private_opener(str(self._path), os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.seek(self._size)
            file.write(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""

    def take_reserve(self, attempt: Path) -> None:
        """Write into the room that was set aside by day, or else take some now. Call it first."""
        try:
            (attempt / _RESERVE).rename(self._path)
        except FileNotFoundError:
            _fill(self._path)

    def release(self) -> None:
        """Give back what is left of the reserve."""
        os.truncate(self._path, self._size)

    def retract(self) -> None:
        """Take back everything that this writer recorded."""
        self._path.unlink(missing_ok=True)
        self._size = 0


def read_events(directory: str) -> list[Event]:
    events = []
    for name in os.listdir(directory):
        try:
            lines = read_bytes(f"{directory}/{name}").decode(errors="replace").split("\n")
        except FileNotFoundError:
            continue
        # What follows the last newline is padding, or a line that its writer has not finished.
        for line in lines[:-1]:
            try:
                events.append(_decode(line))
            except ValueError:
                continue
    return sorted(events, key=lambda event: event["time"])
