"""What a run computed, for the top of its report: its part of the table, its files, and its machines."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from dask_oarnight import text
from dask_oarnight.freezing.selection import ENVIRONMENT_MARKS
from dask_oarnight.report import rows
from dask_oarnight.report.table import Table, in_words
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.past import Past
from dask_oarnight.runs.states import Status

_MOST_COMMANDS, _MOST_FILES = 20, 12
# In seconds. The nodes wait for the report.
_LONGEST_SEARCH = 1


@dataclass(frozen=True)
class Files:
    """The newest, each with its size; how many there are; and whether the search got to its end."""

    shown: list[tuple[str, int]]
    number: int
    is_whole: bool


def summary(folder: RunFolder, history: History) -> dict[str, object]:
    """For the page."""
    own = rows.of_run(folder, history, [])
    found: dict[str, object] = {
        "commit": own[-1]["facts"]["commit"],
        "parameters": [],
        "values": [],
        "commands": None,
    }
    if folder.record.campaign != "sweep":
        return found | {
            part: [(name, in_words("", value)) for name, value in own[0][part].items()]
            for part in ("parameters", "values")
        }
    table = Table(own)
    columns = [
        column for column in table.telling_columns() if column not in ("start", "nodes", "run", "name")
    ]
    failures_first = sorted(table.rows, key=lambda row: row["status"] != Status.FAILED)
    cells = [[in_words(column, row[column]) for column in columns] for row in failures_first[:_MOST_COMMANDS]]
    tally = Counter(row["status"] for row in table.rows)
    return found | {"commands": {"columns": columns, "cells": cells, "number": len(own), "tally": tally}}


def files_left(folder: RunFolder, history: History) -> Files:
    """By their dates, since a program's own writing is not seen: another run's file may be among them."""
    past = Past(lambda: history, history.current.number if history.status is Status.RUNNING else 0)
    tops = (
        [folder.record.directory, str(folder.checkpoint)]
        if history.last_start(history.current.number)
        else []
    )
    found, give_up = [], time.monotonic() + _LONGEST_SEARCH
    pending = deque(tops)
    while pending and time.monotonic() < give_up:
        for entry in _entries(pending.popleft()):
            with suppress(OSError):  # It has gone meanwhile.
                if not entry.is_dir(follow_symlinks=False):
                    stat = entry.stat(follow_symlinks=False)
                    if past.is_during_an_attempt(stat.st_mtime_ns):
                        found.append((-stat.st_mtime_ns, entry.path, stat.st_size))
                elif entry.path != str(folder.state_directory):
                    pending.append(entry.path)
            if time.monotonic() > give_up:
                pending.append(entry.path)
                break
    here = os.path.join(folder.record.directory, "")
    newest = [(path.removeprefix(here), size) for _, path, size in sorted(found)[:_MOST_FILES]]
    return Files(sorted(newest), len(found), is_whole=not pending)


def _entries(directory: str) -> Iterator["os.DirEntry[str]"]:
    """None of an environment."""
    if not any(os.path.exists(f"{directory}/{mark}") for mark in ENVIRONMENT_MARKS):
        with suppress(OSError), os.scandir(directory) as entries:  # It cannot be read.
            yield from (entry for entry in entries if not entry.name.startswith((".", "__pycache__")))


def machines(folder: RunFolder, history: History) -> dict[tuple[str, str, str, str], list[str]]:
    """The nodes that have each CPU model, memory, kernel and GPUs."""
    kinds: dict[tuple[str, str, str, str], list[str]] = {}
    for attempt in history.jobs:
        for node, own in folder.hardware_of(attempt.number).items():
            gpus = ", ".join(f"{number} x {model}" for model, number in Counter(own["gpus"]).items())
            nodes = kinds.setdefault((own["cpu"], text.size(own["memory"]), own["kernel"], gpus or "-"), [])
            nodes += [] if node in nodes else [node]
    return kinds
