"""The scheduler's account of the tasks as they run: their records, and which values are still needed."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.runs.autosave_summary import DIFFERS, AutosaveSummary
from dask_oarnight.saving.autosave.describing import USES_CLIENT
from dask_oarnight.saving.autosave.nodes import Vertex
from dask_oarnight.saving.autosave.planner import JOINS_CALLS, GraphPlan
from dask_oarnight.saving.autosave.task_saver import OVER_BUDGET
from dask_oarnight.saving.autosave.tasks import Orders, TaskReport, Watched
from dask_oarnight.saving.store.records import TaskJournal, TaskRecord, Value, digest_of
from dask_oarnight.saving.store.space import Space

_FOLLOWS_REFUSED = "it follows a task that always runs again"


class SavedWork:
    """Only ``write`` touches the disk. The rest is quick, and runs on the scheduler's loop, which owns the nodes."""

    def __init__(self, directory: Path, budget: int, attempt: int, summary: AutosaveSummary) -> None:
        self._directory, self._attempt, self.summary = directory, attempt, summary
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._journal = TaskJournal(directory)
        self.earlier = self._journal.read()
        self.space = Space(directory, budget, self._journal, self.earlier.values())
        # The nodes that Dask holds.
        self.nodes: dict[Key, Vertex] = {}
        self._lines: list[bytes] = []
        self._matched_names: set[str] = set()
        self._unmatched_names: Counter[str] = Counter()

    def settle(self, plan: GraphPlan) -> None:
        """Before Dask takes the plan's graph, and before the next is planned."""
        for node, choice in plan.choices.items():
            node.record, node.version = choice.record, choice.version
        for node in plan.nodes:
            node.refusal = plan.refusals.get(node, node.refusal)
            node.is_wanted |= node in plan.wanted
            if node.key in plan.graph:
                node.given = plan.graph[node.key]

    def note_sender(self, key: Key | None) -> None:
        """That task has sent a graph."""
        node = self.nodes.get(key) if key else None
        if node and not node.is_loaded:
            node.refusal = node.refusal or USES_CLIENT

    def adopt(self, plan: GraphPlan, is_released: Callable[[Key], bool]) -> None:
        """Dask has taken the plan's graph."""
        for record in plan.void:
            self.space.release(record)
        for node in plan.nodes:
            for dependency in () if node.is_adopted else node.dependencies:
                if dependency.is_adopted and not dependency.is_wanted and not is_released(dependency.key):
                    self._share(dependency)
        for node in plan.nodes:
            if node.key in plan.graph:
                node.given = plan.graph[node.key]
            if node.key in plan.graph or node.spec is None:
                self.nodes[node.key] = node
            self._adopt_node(node)
        for node in reversed(plan.nodes):
            if node.is_loaded and not (node.record and node.record.is_fragile):
                self._cover(node)
        for name, cause in plan.misses:
            self.summary.count_not_reused(name, cause)
        self._unmatched_names.update(plan.unmatched)

    def _share(self, node: Vertex) -> None:
        """Two graphs use one run of it, which the next attempt must know as it plans the first."""
        node.is_wanted = True
        if node.record and not node.record.is_wanted:
            self._remember(node, node.record._replace(is_wanted=True))

    def _adopt_node(self, node: Vertex) -> None:
        if not node.is_adopted:
            node.is_adopted = True
            for dependency in node.dependencies:
                dependency.dependents += 1
                dependency.uncovered_dependents += 1
        record = node.record
        if record and record.value and node.is_wanted:
            self.space.keep(record.value)
        if node.identity in self.earlier:
            self._matched_names.add(node.name)
        if record and not node.is_counted and (node.is_loaded or node.given is None):
            node.is_counted = True
            self.summary.reused += 1
            self.summary.reused_seconds += record.seconds

    def forget(self, key: Key) -> None:
        if node := self.nodes.pop(key, None):
            node.given = None

    def start(self, key: Key) -> None:
        """The task is about to be sent to a worker."""
        node = self.nodes.get(key)
        if node is None or node.given is None or node.is_loaded:
            return
        for dependency in node.dependencies if node.may_vary or node.refusal else ():
            dependency.is_exposed = True
        lineage = node.lineage()
        # A worker may carry on with a run that the scheduler gave up, so the first start counts.
        node.lineage_at_start = node.lineage_at_start or lineage
        watched = graphs.function_of(node.given)
        if isinstance(watched, Watched):
            is_shared = node.is_wanted or node.dependents > 1 or node.feeds_shuffle
            orders = Orders(
                _inherited_debt(node), is_shared, node.may_vary, _follows_draw(node), node.feeds_shuffle
            )
            watched.orders = orders if lineage and not node.refusal else None

    def fail(self, key: Key) -> None:
        if node := self.nodes.get(key):
            node.version = node.lineage_at_start = None

    def finish(self, key: Key, outcome: TaskReport | None, seconds: float) -> None:
        """A task that nothing watched has no outcome."""
        node = self.nodes.get(key)
        if node is None:
            return
        is_first_end, node.has_ended = not node.has_ended, True
        node.is_exposed = False
        if node.is_loaded:
            return
        lineage = node.lineage() if node.lineage() == node.lineage_at_start else None
        node.lineage_at_start = None
        self.summary.computed_seconds += outcome.seconds if outcome else seconds
        node.debt, node.has_unsaved_draw = _inherited_debt(node), _follows_draw(node)
        if node.is_fixed:
            node.version = node.fixed_version(node.lineage())
            return
        refusal = node.refusal or (outcome and outcome.refusal)
        if outcome and outcome.dependencies and lineage and not refusal:
            self._record(node, outcome, lineage)
            cause = OVER_BUDGET if node.record is None else outcome.why_not_stored
        else:
            node.version = node.record = None
            cause = refusal or (_FOLLOWS_REFUSED if lineage is None else "it ran where it cannot be watched")
            if outcome and outcome.value:
                self.space.add(outcome.value, None)
        if cause and cause != JOINS_CALLS and is_first_end:
            self.summary.count_not_saved(node.name, cause)

    def _record(self, node: Vertex, outcome: TaskReport, lineage: str) -> None:
        before = node.record
        if before:
            self.space.release(before)
        node.debt += outcome.seconds
        node.has_unsaved_draw |= outcome.may_vary
        node.version = (
            os.urandom(16).hex() if outcome.may_vary else digest_of(node.identity, lineage, outcome.inputs)
        )
        record = TaskRecord(
            node.identity,
            node.name,
            self._attempt,
            lineage,
            node.version,
            outcome.may_vary,
            node.is_wanted,
            round(outcome.seconds, 6),
            round(node.debt, 6),
            outcome.dependencies,
            None,
            round(time.time(), 3),
            outcome.is_fragile,
        )
        if self.space.is_full:
            node.record = None
        elif outcome.value:
            self._keep(node, record, outcome.value)
        else:
            self._remember(node, record)
        if outcome.value and not node.record:
            self.space.add(outcome.value, None)

    def add_value(self, node: Vertex, value: Value, version: str | None) -> None:
        """A value that was stored some time after its task ended, when it had that version."""
        if node.record and node.version == version:
            self._keep(node, node.record, value)
        else:
            self.space.add(value, None)

    def drop_value(self, node: Vertex) -> None:
        """It could not be loaded, so no later attempt should try."""
        if node.record:
            self.space.release(node.record)
            self._remember(node, node.record._replace(value=None))
        if not node.has_ended:
            node.version = None

    def _keep(self, node: Vertex, record: TaskRecord, value: Value) -> None:
        record = record._replace(value=value)
        self._remember(node, record)
        self.space.add(value, record)
        if node.is_wanted:
            self.space.keep(value)
        node.debt, node.has_unsaved_draw = 0.0, False
        self.summary.saved += 1
        if not record.is_fragile:
            self._cover(node)

    def _remember(self, node: Vertex, record: TaskRecord) -> None:
        node.record = record
        self._lines.append(self._journal.encode(record))

    def _cover(self, stored: Vertex) -> None:
        pending = [stored]
        while pending:
            node = pending.pop()
            if node.is_covered:
                continue
            node.is_covered = True
            for dependency in node.dependencies:
                dependency.uncovered_dependents -= 1
                if not dependency.uncovered_dependents and not dependency.is_wanted:
                    if dependency.record:
                        self.space.release(dependency.record)
                    pending.append(dependency)

    def worth_storing(self, keys: Iterable[Key]) -> list[Vertex]:
        """Among these values in memory, those that a next attempt would otherwise compute."""
        nodes = (self.nodes[key] for key in keys if key in self.nodes)
        return [
            node
            for node in nodes
            if node.record and node.has_ended and node.can_be_stored
            if not node.is_covered and not node.is_exposed
        ]

    def update_summary(self) -> None:
        self.summary.disk = self.space.used
        self.summary.peak_disk = max(self.summary.peak_disk, self.summary.disk)
        for name, number in self._unmatched_names.items():
            self.summary.set_not_reused(name, DIFFERS, 0 if name in self._matched_names else number)

    @property
    def has_changes(self) -> bool:
        return bool(self._lines or self.space.unneeded)

    def changes(self) -> tuple[list[bytes], list[str]]:
        return self._lines[:], self.space.unneeded[:]

    def write(self, lines: list[bytes], unneeded: list[str]) -> None:
        """The records first, since they are why the files can go. Raises ``OSError``."""
        if lines:
            self._journal.append(lines)
        for name in unneeded:
            with suppress(FileNotFoundError):  # Its worker never wrote it.
                (self._directory / name).unlink()

    def note_written(self, lines: list[bytes], unneeded: list[str]) -> None:
        """Until then they wait, so a write that fails loses nothing."""
        del self._lines[: len(lines)], self.space.unneeded[: len(unneeded)]


def _inherited_debt(node: Vertex) -> float:
    return sum(dependency.debt / max(dependency.dependents, 1) for dependency in node.dependencies)


def _follows_draw(node: Vertex) -> bool:
    return any(dependency.has_unsaved_draw for dependency in node.dependencies)
