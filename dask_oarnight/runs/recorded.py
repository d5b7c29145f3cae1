"""``recorded/``: what ``current_run().record()`` has kept. Each process has a file, which it replaces whole."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dask_oarnight.runs import files
from dask_oarnight.runs.paths import RunPaths


@dataclass(frozen=True)
class Sheet:
    """One process's file."""

    attempt: int
    # The version of the code.
    code: int
    rank: int
    # By name: when the value was recorded, and the value.
    values: dict[str, tuple[float, Any]]


class Recorder:
    """One process's end. ``command`` is the uid of the sweep's command that it is part of."""

    def __init__(self, run: RunPaths, attempt: int, code: int, command: str, rank: int = 0) -> None:
        self._path = run.recorded / f"{attempt}-{files.HOST}-{os.urandom(4).hex()}.json"
        self._sheet, self._command = Sheet(attempt, code, rank, {}), command
        # A signal's handler may record too.
        self._lock = threading.RLock()

    def add(self, cells: Mapping[str, Any]) -> None:
        """If the disk is full this raises, and the next call writes these too."""
        with self._lock:
            now = time.time()
            self._sheet.values.update({name: (now, value) for name, value in cells.items()})
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            files.publish_json(self._path, vars(self._sheet) | {"command": self._command})


def sheets(run: RunPaths) -> dict[str, list[Sheet]]:
    """By the uid of their command. Those of the run itself are under an empty one."""
    found = defaultdict(list)
    for _, stored in files.read_folder(f"{run}/recorded"):
        found[stored["command"]].append(
            Sheet(stored["attempt"], stored["code"], stored["rank"], stored["values"])
        )
    return found


def latest(chosen: Iterable[Sheet]) -> dict[str, Any]:
    """The last value of each name. Hosts' clocks differ, so a later attempt wins whatever its time."""
    # By name, for the newest attempt and code that have it: by rank, the time and the value.
    found: dict[str, tuple[tuple[int, int], dict[int, tuple[float, Any]]]] = {}
    for sheet in sorted(
        chosen, key=lambda sheet: (sheet.attempt, sheet.code, sheet.rank, list(sheet.values))
    ):
        for name, entry in sheet.values.items():
            if name not in found or found[name][0] != (sheet.attempt, sheet.code):
                found[name] = (sheet.attempt, sheet.code), {}
            by_rank = found[name][1]
            if entry[0] >= by_rank.get(sheet.rank, entry)[0]:
                by_rank[sheet.rank] = entry
    return {name: of_ranks([value for _, value in by_rank.values()]) for name, (_, by_rank) in found.items()}


def of_ranks(values: list[Any]) -> Any:
    """One value if the ranks agree, and else their list."""
    return values[0] if all(repr(value) == repr(values[0]) for value in values[1:]) else values
