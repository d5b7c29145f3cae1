"""A run's rows in the table, read from its folder. Nothing is unpickled."""

import json
import os
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from dask_oarnight import text
from dask_oarnight.campaigns.ledger import Ledger
from dask_oarnight.errors import DamagedRun
from dask_oarnight.report import parameters
from dask_oarnight.runs import campaign_files, cells, files, recorded
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.campaign_files import TryEnded
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.hardware import Hardware
from dask_oarnight.runs.history import History
from dask_oarnight.runs.paths import cells_beside
from dask_oarnight.runs.states import Status

FACTS = ("run", "name", "status", "start", "duration", "nodes", "commit", "cpu", "gpu")
# In bytes, for a command's last line: what is read first, and the most that is read.
_USUAL_LINE, _LONGEST_LINE = 2**12, 2**20
_OF_A_COMMAND = {"running": Status.RUNNING, "done": Status.COMPLETED, "failed": Status.FAILED}


class Row(TypedDict):
    """As ``clean`` stores it, and as a site sends it."""

    facts: dict[str, Any]
    parameters: dict[str, Any]
    values: dict[str, Any]


def of_run(folder: RunFolder, history: History, problems: list[str]) -> list[Row]:
    """One row; or for a sweep, one for each command."""
    if folder.record.campaign == "sweep" and not folder.record.remote:
        try:
            return list(of_commands(folder, history, Ledger(folder, history)))
        except DamagedRun as error:
            problems.append(str(error))
    version = history.code_run_by(history.decisive.number)
    ran = [attempt for attempt in history.attempts if attempt.started]
    hardware = [node for attempt in ran for node in folder.hardware_of(attempt.number).values()]
    facts = {
        "run": folder.id,
        "name": folder.record.name,
        "status": history.status.value,
        "start": text.iso(ran[0].start, folder.zone) if ran else None,
        "duration": round(sum(map(_duration, ran)), 3) if ran else None,
        "nodes": len(ran[-1].hosts) if ran else None,
        "commit": folder.commit(version),
        **_models(hardware),
    }
    values = recorded_values(folder, history) | _final_values(folder, history)
    return [Row(facts=facts, parameters=parameters_of(folder, version), values=values)]


def parameters_of(folder: RunFolder, version: int) -> dict[str, Any]:
    if folder.record.function:
        return folder.parameters(version)
    return {} if folder.record.campaign else parameters.of_arguments(folder.arguments)


def recorded_values(folder: RunFolder, history: History) -> dict[str, Any]:
    """What older code recorded counts only if the user has kept its results."""
    oldest = history.code_run_by(history.decisive.number)
    if oldest > 1:
        kept = {order.code for order in history.orders(history.current.number) if order.keep_results}
        while oldest in kept:
            oldest -= 1
    return recorded.latest(sheet for sheet in recorded.sheets(folder).get("", ()) if sheet.code >= oldest)


def _final_values(folder: RunFolder, history: History) -> dict[str, Any]:
    if history.status is not Status.COMPLETED or folder.record.campaign:
        return {}
    if returned := folder.outcome_file(history):
        files.see_new_files(returned.parent)
        return _returned(cells_beside(returned))
    return _printed(f"{folder}/attempts/{history.decisive.number}/logs/script.log")


def _returned(path: Path) -> dict[str, Any]:
    """With ranks the value is a list, and the dicts in it give a column for each key."""
    whole = files.read_json(path)
    if whole.keys() - {"value"}:
        return whole
    by_rank = {
        int(own.name.split("-")[1]): files.read_json(own) for own in path.parent.glob(f"rank-*-{path.name}")
    }
    ranks = [by_rank[rank] for rank in sorted(by_rank)]
    names = dict.fromkeys(name for own in ranks for name in own)
    if names.keys() == {"value"}:
        return whole
    return (
        {name: recorded.of_ranks([own[name] for own in ranks if name in own]) for name in names}
        if ranks
        else whole
    )


def _duration(attempt: Attempt) -> float:
    end = attempt.end or 0
    return max((end if attempt.outcome else min(end, time.time())) - (attempt.start or 0), 0)


def _models(hardware: Iterable[Hardware]) -> dict[str, str | None]:
    nodes = list(hardware)
    cpus = sorted({node["cpu"] for node in nodes})
    gpus = sorted({model for node in nodes for model in node["gpus"]})
    return {"cpu": ", ".join(cpus) or None, "gpu": ", ".join(gpus) or None}


def _printed(path: str) -> dict[str, Any]:
    """The values on the file's last line, if that is a JSON object."""
    with suppress(OSError, ValueError, RecursionError), open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for most in (_USUAL_LINE, _LONGEST_LINE):
            file.seek(max(size - most, 0))
            lines = file.read(most).rstrip().splitlines()
            if not lines or not lines[-1].endswith(b"}"):
                break
            if len(lines) > 1 or size <= most:
                return cells.of_result(json.loads(lines[-1]))
    return {}


def of_commands(
    folder: RunFolder, history: History, ledger: Ledger, only: Container[int] | None = None
) -> Iterator[Row]:
    sheets = recorded.sheets(folder)
    sweep = parameters.SweepParameters(folder.arguments)
    hardware = {attempt.number: folder.hardware_of(attempt.number) for attempt in history.jobs}
    newest = history.code_run_by(history.decisive.number)
    commits = {version: folder.commit(version) for version in range(1, newest + 1)}
    rounds = _repetitions(folder)
    unfinished = Status.QUEUED if history.status is Status.RUNNING else history.status
    for number, command in ledger.commands():
        if only is not None and number not in only:
            continue
        facts = dict.fromkeys(FACTS) | {
            "run": folder.id,
            "name": folder.record.name,
            "status": _OF_A_COMMAND.get(ledger.state(number), unfinished).value,
            "commit": commits[newest],
        }
        values = {}
        if last := ledger.last_try(number):
            holds = history.attempt(last.attempt).holds
            version = next(
                (hold.code for hold in holds if last.time <= hold.time), history.code_run_by(last.attempt)
            )
            duration = last.duration if isinstance(last, TryEnded) else None
            node = hardware.get(last.attempt, {}).get(last.node)
            facts |= {
                "start": text.iso(last.time - (duration or 0), folder.zone),
                "duration": duration,
                "nodes": 1,
                "commit": commits.get(version),
                **_models([node] if node else []),
            }
            values = recorded.latest(sheet for sheet in sheets.get(command.uid, ()) if sheet.code == version)
            values |= _printed(f"{campaign_files.command_output(folder, number)}.out")
        repeat = {"repeat": (number - 1) // (ledger.size // rounds) + 1} if rounds > 1 else {}
        yield Row(facts=facts, parameters=sweep.of(number, command, repeat), values=values)


def _repetitions(folder: RunFolder) -> int:
    """The commands are stored round after round."""
    try:
        return int((folder.campaign / "repeat").read_text())
    except FileNotFoundError:
        return 1
