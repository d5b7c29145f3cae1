"""A sweep's commands in its run folder, and what became of each.

Every worker, and the driver, appends to a journal of its own. The states are derived here.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.campaigns.unfolding import Command
from dask_oarnight.errors import DamagedRun, Refused
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import read_lines
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.state import RunState

STATES = ("pending", "running", "done", "failed")
_PER_FOLDER = 1000
_FAILURES_SHOWN = 5


def stored(commands: Iterable[Command]) -> dict[str, str]:
    """The files that hold the commands, by name."""
    lines = [json.dumps(command) + "\n" for command in commands]
    return {"commands.jsonl": "".join(lines), "sweep.json": json.dumps({"size": len(lines)})}


def journals(folder: RunFolder) -> Path:
    return folder.campaign / "journals"


def output_stem(folder: RunFolder, number: int) -> str:
    return f"{folder}/output/{number // _PER_FOLDER}/{number}"


def done_mark(folder: RunFolder, number: int) -> Path:
    return Path(f"{folder}/campaign/done/{number // _PER_FOLDER}/{number}")


class Ledger:
    """Commands are numbered from 1. A try is "started", then "done", "erred" or "stopped".

    Only the driver says "failed", once no other node is left to try.
    """

    def __init__(self, folder: RunFolder, history: History) -> None:
        self._folder = folder
        self.size: int = files.read_json(folder.campaign / "sweep.json").get("size", 0)
        self._states: dict[int, str] = {}
        self._tries: dict[int, dict[str, Any]] = {}
        self._errors: dict[int, str] = {}
        live = history.current.number if history.status is Status.RUNNING else None
        counted_from = history.failures_count_from
        # Hosts' clocks differ, so only one node's events are taken in their order.
        under_way: set[tuple[int, str]] = set()
        for event in read_lines(str(journals(folder))) if journals(folder).is_dir() else ():
            number, kind = event["number"], event["event"]
            if self._states.get(number) == "done":
                continue
            if kind == "failed":
                if event["attempt"] >= counted_from:
                    self._states[number], self._errors[number] = kind, event["error"]
                continue
            self._tries[number] = event
            if kind == "done":
                self._states[number] = kind
            elif event["attempt"] == live:
                (under_way.add if kind == "started" else under_way.discard)((number, event["node"]))
        for number, _ in under_way:
            self._states.setdefault(number, "running")

    def state(self, number: int) -> str:
        return self._states.get(number, "pending")

    def counts(self) -> dict[str, int]:
        counts = Counter(self._states.values())
        counts["pending"] = self.size - len(self._states)
        return {state: counts[state] for state in STATES}

    def commands(self) -> Iterator[tuple[int, Command]]:
        path = self._folder.campaign / "commands.jsonl"
        try:
            with path.open(encoding="utf-8") as lines:
                yield from enumerate((Command(*json.loads(line)) for line in lines), 1)
        except (OSError, ValueError, TypeError) as error:
            raise DamagedRun(f"Cannot read {path} ({error!r}). Restore or delete that run.") from None

    def to_json(self) -> list[dict[str, Any]]:
        return [self._describe(number, command) for number, command in self.commands()]

    def _describe(self, number: int, command: Command) -> dict[str, Any]:
        last, state = self._tries.get(number, {}), self.state(number)
        stem = output_stem(self._folder, number)
        return {
            "number": number,
            "uid": command.uid,
            "command": command.line,
            "status": state,
            **{key: last.get(key) for key in ("exit_code", "node", "duration", "attempt")},
            "error": self._errors[number] if state == "failed" else None,
            "stdout": f"{stem}.out" if last else None,
            "stderr": f"{stem}.err" if last else None,
        }

    def tally(self) -> str:
        return "Commands: " + ", ".join(f"{number:,} {state}" for state, number in self.counts().items())

    def _failures(self) -> Iterator[str]:
        failed = sorted(number for number in self._errors if self.state(number) == "failed")
        shown = failed[:_FAILURES_SHOWN]
        for number, command in self.commands() if shown else ():
            if number in shown:
                yield f"Command {number} ({command.line[:200]}) {self._errors[number]}"
            if number == shown[-1]:
                break
        if len(failed) > len(shown):
            yield f"'oarnight status --json' also lists the other {text.count(len(failed) - len(shown), 'failure')}."

    def story(self) -> Iterator[str]:
        yield self.tally()
        if self._tries:
            yield f"Output: {self._folder}/output"
        yield from self._failures()


def check_something_is_left(run: RunState) -> None:
    """Refuse to book a night in which a sweep would have nothing to do."""
    counts = Ledger(run.folder, run.history).counts()
    if run.status not in LIVE and counts["failed"] and not counts["pending"]:
        raise Refused(
            f"Run {run.folder.id} has only {text.count(counts['failed'], 'failed command')} left. "
            "To retry, pass --failed."
        )
