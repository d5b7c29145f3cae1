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
    # By name: when the value was recorded, and the value.
    values: dict[str, tuple[float, Any]]


class Recorder:
    """One process's end. ``command`` is the uid of the sweep's command that it is part of."""

    def __init__(self, run: RunPaths, attempt: int, code: int, command: str) -> None:
        self._path = run.recorded / f"{attempt}-{files.HOST}-{os.urandom(4).hex()}.json"
        self._sheet, self._command = Sheet(attempt, code, {}), command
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
        found[stored["command"]].append(Sheet(stored["attempt"], stored["code"], stored["values"]))
    return found


def latest(chosen: Iterable[Sheet]) -> dict[str, Any]:
    """The last value of each name."""
    entries = [
        (sheet.attempt, sheet.code, moment, position, name, value)
        for sheet in chosen
        for position, (name, (moment, value)) in enumerate(sheet.values.items())
    ]
    in_first_order = dict.fromkeys(entry[4] for entry in sorted(entries, key=lambda entry: entry[3:5]))
    return in_first_order | {name: value for *_, name, value in sorted(entries, key=lambda entry: entry[:3])}
