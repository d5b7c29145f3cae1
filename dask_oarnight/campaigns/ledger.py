"""A sweep's commands in its run folder, and what became of each.

Every worker, and the driver, appends to a journal of its own. The states are derived here.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from dask_oarnight import text
from dask_oarnight.campaigns.unfolding import Command
from dask_oarnight.errors import DamagedRun, Refused
from dask_oarnight.runs import campaign_files, files
from dask_oarnight.runs.campaign_files import GivenUp, TryEnded, TryStarted
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.state import RunState

STATES = ("pending", "running", "done", "failed")
_FAILURES_SHOWN = 5


def stored(commands: Iterable[Command]) -> dict[str, str]:
    """The files that hold the commands, by name."""
    lines = [json.dumps(command) + "\n" for command in commands]
    return {campaign_files.COMMANDS: "".join(lines), campaign_files.SWEEP: json.dumps({"size": len(lines)})}


class Ledger:
    """The state of each command, which is one of ``STATES``."""

    def __init__(self, folder: RunFolder, history: History) -> None:
        self._folder = folder
        self.size: int = files.read_json(folder.campaign / campaign_files.SWEEP).get("size", 0)
        self._states: dict[int, str] = {}
        self._tries: dict[int, TryStarted | TryEnded] = {}
        self._errors: dict[int, str] = {}
        live = history.current.number if history.status is Status.RUNNING else None
        counted_from = history.failures_count_from
        # An update during a hold retries what had failed. The driver runs on the supervisor's node.
        restarted = {own.number: own.restarts[-1].time for own in history.attempts if own.restarts}
        counted_from = max([counted_from, *restarted])
        is_lost = cache(lambda attempt, node: history.attempt(attempt).has_lost_files(node))
        # Hosts' clocks differ, so only one node's events are taken in their order.
        under_way: set[tuple[int, str]] = set()
        for event in campaign_files.read_events(folder):
            number = event.number
            if self._states.get(number) == "done":
                continue
            match event:
                case GivenUp() if event.attempt >= counted_from and event.time > restarted.get(
                    event.attempt, 0
                ):
                    self._states[number], self._errors[number] = "failed", event.error
                case TryStarted():
                    self._tries[number] = event
                    if event.attempt == live:
                        under_way.add((number, event.node))
                case TryEnded():
                    self._tries[number] = event
                    # What it left in scratch is part of its work.
                    if event.event == "done" and (
                        event.attempt == live or not is_lost(event.attempt, event.node)
                    ):
                        self._states[number] = "done"
                    elif event.attempt == live:
                        under_way.discard((number, event.node))
        for number, _ in under_way:
            self._states.setdefault(number, "running")

    def state(self, number: int) -> str:
        return self._states.get(number, "pending")

    def last_try(self, number: int) -> TryStarted | TryEnded | None:
        return self._tries.get(number)

    def counts(self) -> dict[str, int]:
        counts = Counter(self._states.values())
        counts["pending"] = self.size - len(self._states)
        return {state: counts[state] for state in STATES}

    def commands(self) -> Iterator[tuple[int, Command]]:
        path = self._folder.campaign / campaign_files.COMMANDS
        try:
            with path.open(encoding="utf-8") as lines:
                yield from enumerate((Command(*json.loads(line)) for line in lines), 1)
        except (OSError, ValueError, TypeError) as error:
            raise DamagedRun(f"Cannot read {path} ({error!r}). Restore or delete that run.") from None

    def to_json(self) -> list[dict[str, Any]]:
        return [self._describe(number, command) for number, command in self.commands()]

    def _describe(self, number: int, command: Command) -> dict[str, Any]:
        last, state = self._tries.get(number), self.state(number)
        stem = campaign_files.command_output(self._folder, number)
        return {
            "number": number,
            "uid": command.uid,
            "command": command.line,
            "status": state,
            **{key: getattr(last, key, None) for key in ("exit_code", "node", "duration", "attempt")},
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
            yield f"Output: {self._folder.output}"
        yield from self._failures()


def check_something_is_left(run: RunState) -> None:
    """Refuse to book a night in which a sweep would have nothing to do."""
    counts = Ledger(run.folder, run.history).counts()
    if run.status not in LIVE and counts["failed"] and not counts["pending"]:
        raise Refused(
            f"Run {run.folder.id} has only {text.count(counts['failed'], 'failed command')} left. "
            "To retry, pass --failed."
        )
