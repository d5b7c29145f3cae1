"""What a campaign keeps in its run's folder, and the lines of a sweep's journals. Commands count from 1."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dask_oarnight.runs import typed_json
from dask_oarnight.runs.journal import read_lines
from dask_oarnight.runs.paths import RunPaths

# Under ``RunPaths.campaign``.
COMMANDS, SWEEP, SACRED = "commands.jsonl", "sweep.json", "sacred.json"
_PER_FOLDER = 1000


def journals(run: RunPaths) -> Path:
    return run.campaign / "journals"


def done_mark(run: RunPaths, number: int) -> Path:
    """A link whose target is JSON: the ``attempt``, ``node``, ``exit_code`` and ``duration`` of the try that succeeded."""
    return Path(f"{run}/campaign/done/{number // _PER_FOLDER}/{number}")


def command_output(run: RunPaths, number: int) -> str:
    """Without ``.out`` and ``.err``."""
    return f"{run}/output/{number // _PER_FOLDER}/{number}"


def entry_output(run: RunPaths, database: int, entry: int) -> str:
    """The same for an entry of Sacred's. Databases count from 0."""
    return f"{run}/output/{database + 1}/{entry}"


@dataclass(kw_only=True)
class CommandEvent:
    """Something that happened to one command. Its fields are the line's keys."""

    time: float = field(default_factory=lambda: time.time())
    event: str
    attempt: int
    number: int


@dataclass(kw_only=True)
class TryStarted(CommandEvent):
    """A worker is running it."""

    event: Literal["started"] = "started"
    node: str


@dataclass(kw_only=True)
class TryEnded(CommandEvent):
    """It succeeded, failed on that node, or was told to stop, in which case it has no exit code."""

    event: Literal["done", "erred", "stopped"]
    node: str
    exit_code: int | None = None
    duration: float | None = None


@dataclass(kw_only=True)
class GivenUp(CommandEvent):
    """The driver has no other node left to try."""

    event: Literal["failed"] = "failed"
    error: str


def read_events(run: RunPaths) -> Iterator[CommandEvent]:
    """Those that this release knows, oldest first."""
    kinds = {
        "started": TryStarted,
        "done": TryEnded,
        "erred": TryEnded,
        "stopped": TryEnded,
        "failed": GivenUp,
    }
    for line in read_lines(str(journals(run))) if journals(run).is_dir() else ():
        if line["event"] in kinds:
            yield typed_json.load(kinds[line["event"]], line)
