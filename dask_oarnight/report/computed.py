"""What a run computed, for the top of its report: its part of the table, its files, and its machines."""

import heapq
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from dask_oarnight import text
from dask_oarnight.campaigns.ledger import Ledger
from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing.selection import ENVIRONMENT_MARKS
from dask_oarnight.report import rows
from dask_oarnight.report.table import Table, in_words
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.history import History
from dask_oarnight.runs.past import Past
from dask_oarnight.runs.states import Status

_MOST_COMMANDS, _MOST_FILES = 20, 12
# In seconds. The nodes wait for the report.
_LONGEST_SEARCH = 1


@dataclass(frozen=True)
class Files:
    """Those that changed while the run was at work."""

    # The newest, each with its size and whether it may be another run's.
    shown: list[tuple[str, int, bool]]
    number: int
    # Whether the search got to its end.
    is_whole: bool


def summary(folder: RunFolder, history: History) -> dict[str, object]:
    """For the page."""
    version = history.code_run_by(history.decisive.number)
    found: dict[str, object] = {
        "commit": folder.commit(version),
        "parameters": [],
        "values": [],
        "commands": None,
    }
    if folder.record.campaign == "sweep":
        with suppress(DamagedRun):  # The rest of the report still serves.
            found["commands"] = _commands(folder, history)
        return found
    (own,) = rows.of_run(folder, history, [])
    for part in ("parameters", "values"):
        found[part] = [(name, text.printable(in_words("", value))) for name, value in own[part].items()]
    return found


def _commands(folder: RunFolder, history: History) -> dict[str, object]:
    """Only a few are read: there may be a million."""
    ledger = Ledger(folder, history)
    numbers = range(1, ledger.size + 1)
    chosen = heapq.nsmallest(_MOST_COMMANDS, numbers, key=lambda number: ledger.state(number) != "failed")
    table = Table(list(rows.of_commands(folder, history, ledger, set(chosen))))
    telling = {*table.telling_columns(), *table.values} - {"start", "nodes", "run", "name"}
    columns = [column for column in table.columns if column in telling]
    failures_first = sorted(table.rows, key=lambda row: row["status"] != Status.FAILED)
    cells = [[text.printable(in_words(column, row[column])) for column in columns] for row in failures_first]
    return {"columns": columns, "cells": cells, "number": ledger.size, "tally": ledger.counts()}


def files_left(folder: RunFolder, history: History) -> Files:
    """By their dates, since a program's own writing is not seen."""
    past = _past(history)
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
                        found.append((stat.st_mtime_ns, entry.path, stat.st_size))
                elif entry.path != str(folder.state_directory):
                    pending.append(entry.path)
            if time.monotonic() > give_up:
                pending.append(entry.path)
                break
    here, others = os.path.join(folder.record.directory, ""), _neighbours(folder, history) if found else []

    def is_in_doubt(path: str, date: int) -> bool:
        is_checkpoint = path.startswith(f"{folder}/")
        return not is_checkpoint and any(other.is_during_an_attempt(date) for other in others)

    newest = sorted(found, reverse=True)[:_MOST_FILES]
    shown = [(path.removeprefix(here), size, is_in_doubt(path, date)) for date, path, size in newest]
    return Files(sorted(shown, key=lambda file: (file[2], file[0])), len(found), is_whole=not pending)


def _past(history: History) -> Past:
    return Past(lambda: history, history.current.number if history.status is Status.RUNNING else 0)


def _neighbours(folder: RunFolder, history: History) -> list[Past]:
    """The other runs of its directory that may have been at work meanwhile."""
    began = min(attempt.start or 0 for attempt in history.jobs)
    found = []
    for other in own_runs(folder.state_directory):
        if other.id != folder.id and other.record.directory == folder.record.directory:
            with suppress(DamagedRun):  # It has just been removed.
                theirs = other.history()
                if theirs.status is Status.RUNNING or theirs.last_activity >= began:
                    found.append(_past(theirs))
    return found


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
