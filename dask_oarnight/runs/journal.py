"""A run's events: one file of JSON lines per writer, merged by time when read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dask_oarnight.runs import events
from dask_oarnight.runs.files import private_opener, read_bytes

_RESERVE_SIZE = 32 * 1024
_decode = json.JSONDecoder().decode


def set_room_aside(reserve: Path) -> None:
    """Take disk space, as blank padding, so that an attempt's account can be written on a full disk."""
    with open(reserve, "wb", opener=private_opener) as file:
        file.write(b" " * _RESERVE_SIZE)


class Journal:
    """One writer's file of events."""

    def __init__(self, directory: Path, writer: str) -> None:
        self._path = directory / f"{writer}-{os.urandom(4).hex()}.jsonl"
        self._unwritten = b""
        self._size = 0

    def record(self, event: events.Event) -> None:
        """If the disk is full this raises, and the next call writes both."""
        self.append(event.to_json())

    def append(self, content: Mapping[str, object]) -> None:
        line = json.dumps(content)
        self._unwritten += line.encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        # Closing the file each time is what makes NFS show it to other hosts.
        with open(private_opener(str(self._path), os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.seek(self._size)
            file.write(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""

    def take_reserve(self, reserve: Path) -> None:
        """Write into the room that was set aside by day, or else take some now. Call it first."""
        try:
            reserve.rename(self._path)
        except FileNotFoundError:
            set_room_aside(self._path)

    def release(self) -> None:
        """Give back what is left of the reserve."""
        os.truncate(self._path, self._size)

    def retract(self) -> None:
        """Take back everything that this writer recorded."""
        self._path.unlink(missing_ok=True)
        self._size = 0


def read_lines(directory: str) -> list[dict[str, Any]]:
    """As they are stored, whatever release wrote them."""
    found = []
    for name in os.listdir(directory):
        try:
            lines = read_bytes(f"{directory}/{name}").decode(errors="replace").split("\n")
        except FileNotFoundError:
            continue
        # What follows the last newline is padding, or a line that its writer has not finished.
        for line in lines[:-1]:
            try:
                found.append(_decode(line))
            except ValueError:
                continue
    return sorted(found, key=lambda line: line.get("time", 0))


def read_events(directory: str) -> list[events.Event]:
    """Those that this release knows."""
    return [event for event in map(events.from_json, read_lines(directory)) if event]
