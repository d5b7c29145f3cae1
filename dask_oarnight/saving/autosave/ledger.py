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
from dask_oarnight.saving.autosave.planner import JOINS_CALLS, GraphPlan
from dask_oarnight.saving.autosave.task_saver import OVER_BUDGET
from dask_oarnight.saving.autosave.tasks import Orders, TaskReport, Watched
from dask_oarnight.saving.autosave.vertices import Vertex
from dask_oarnight.saving.store.records import TaskJournal, TaskRecord, Value, digest_of
from dask_oarnight.saving.store.space import Space

_FOLLOWS_REFUSED = "it follows a task that always runs again"


class SavedWork:
    """Only ``write`` touches the disk. The rest is quick, and runs on the scheduler's loop, which owns the vertices."""

    def __init__(self, directory: Path, budget: int, attempt: int, summary: AutosaveSummary) -> None:
        self._directory, self._attempt, self.summary = directory, attempt, summary
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._journal = TaskJournal(directory)
        self.earlier = self._journal.read()
        self.space = Space(directory, budget, self._journal, self.earlier.values())
        # The vertices that Dask holds.
        self.vertices: dict[Key, Vertex] = {}
        self._lines: list[bytes] = []
        self._matched_names: set[str] = set()
        self._unmatched_names: Counter[str] = Counter()

    def settle(self, plan: GraphPlan) -> None:
        """Before Dask takes the plan's graph, and before the next is planned."""
        for vertex, choice in plan.choices.items():
            vertex.record, vertex.version = choice.record, choice.version
        for vertex in plan.vertices:
            vertex.refusal = plan.refusals.get(vertex, vertex.refusal)
            vertex.is_wanted |= vertex in plan.wanted
            if vertex.key in plan.graph:
                vertex.given = plan.graph[vertex.key]

    def note_sender(self, key: Key | None) -> None:
        """That task has sent a graph."""
        vertex = self.vertices.get(key) if key else None
        if vertex and not vertex.is_loaded:
            vertex.refusal = vertex.refusal or USES_CLIENT

    def adopt(self, plan: GraphPlan, is_released: Callable[[Key], bool]) -> None:
        """Dask has taken the plan's graph."""
        for record in plan.void:
            self.space.release(record)
        for vertex in plan.vertices:
            for dependency in () if vertex.is_adopted else vertex.dependencies:
                if dependency.is_adopted and not dependency.is_wanted and not is_released(dependency.key):
                    self._share(dependency)
        for vertex in plan.vertices:
            if vertex.key in plan.graph:
                vertex.given = plan.graph[vertex.key]
            if vertex.key in plan.graph or vertex.spec is None:
                self.vertices[vertex.key] = vertex
            self._adopt_vertex(vertex)
        for vertex in reversed(plan.vertices):
            if vertex.is_loaded:
                self._cover(vertex)
        for name, cause in plan.misses:
            self.summary.count_not_reused(name, cause)
        self._unmatched_names.update(plan.unmatched)

    def _share(self, vertex: Vertex) -> None:
        """Two graphs use one run of it, which the next attempt must know as it plans the first."""
        vertex.is_wanted = True
        if vertex.record and not vertex.record.is_wanted:
            self._remember(vertex, vertex.record._replace(is_wanted=True))

    def _adopt_vertex(self, vertex: Vertex) -> None:
        if not vertex.is_adopted:
            vertex.is_adopted = True
            for dependency in vertex.dependencies:
                dependency.dependents += 1
                dependency.uncovered_dependents += 1
        record = vertex.record
        if record and record.value and vertex.is_wanted:
            self.space.keep(record.value)
        if vertex.identity in self.earlier:
            self._matched_names.add(vertex.name)
        if record and not vertex.is_counted and (vertex.is_loaded or vertex.given is None):
            vertex.is_counted = True
            self.summary.reused += 1
            self.summary.reused_seconds += record.seconds

    def forget(self, key: Key) -> None:
        if vertex := self.vertices.pop(key, None):
            vertex.given = None

    def start(self, key: Key) -> None:
        """The task is about to be sent to a worker."""
        vertex = self.vertices.get(key)
        if vertex is None or vertex.given is None or vertex.is_loaded:
            return
        for dependency in vertex.dependencies if vertex.may_vary or vertex.refusal else ():
            dependency.is_exposed = True
        lineage = vertex.lineage()
        # A worker may carry on with a run that the scheduler gave up, so the first start counts.
        vertex.lineage_at_start = vertex.lineage_at_start or lineage
        watched = graphs.function_of(vertex.given)
        if isinstance(watched, Watched):
            is_shared = vertex.is_wanted or vertex.dependents > 1 or vertex.feeds_shuffle
            orders = Orders(
                _inherited_debt(vertex),
                is_shared,
                vertex.may_vary,
                _follows_draw(vertex),
                vertex.feeds_shuffle,
            )
            watched.orders = orders if lineage and not vertex.refusal else None

    def fail(self, key: Key) -> None:
        if vertex := self.vertices.get(key):
            vertex.version = vertex.lineage_at_start = None

    def finish(self, key: Key, outcome: TaskReport | None, seconds: float) -> None:
        """A task that nothing watched has no outcome."""
        vertex = self.vertices.get(key)
        if vertex is None:
            return
        is_first_end, vertex.has_ended = not vertex.has_ended, True
        vertex.is_exposed = False
        if vertex.is_loaded:
            return
        lineage = vertex.lineage() if vertex.lineage() == vertex.lineage_at_start else None
        vertex.lineage_at_start = None
        self.summary.computed_seconds += outcome.seconds if outcome else seconds
        vertex.debt, vertex.has_unsaved_draw = _inherited_debt(vertex), _follows_draw(vertex)
        if vertex.is_fixed:
            vertex.version = vertex.fixed_version(vertex.lineage())
            return
        refusal = vertex.refusal or (outcome and outcome.refusal)
        if outcome and outcome.dependencies and lineage and not refusal:
            self._record(vertex, outcome, lineage)
            cause = OVER_BUDGET if vertex.record is None else outcome.why_not_stored
        else:
            vertex.version = vertex.record = None
            cause = refusal or (_FOLLOWS_REFUSED if lineage is None else "it ran where it cannot be watched")
            if outcome and outcome.value:
                self.space.add(outcome.value, None)
        if cause and cause != JOINS_CALLS and is_first_end:
            self.summary.count_not_saved(vertex.name, cause)

    def _record(self, vertex: Vertex, outcome: TaskReport, lineage: str) -> None:
        before = vertex.record
        if before:
            self.space.release(before)
        vertex.debt += outcome.seconds
        vertex.has_unsaved_draw |= outcome.may_vary
        vertex.version = (
            os.urandom(16).hex() if outcome.may_vary else digest_of(vertex.identity, lineage, outcome.inputs)
        )
        record = TaskRecord(
            vertex.identity,
            vertex.name,
            self._attempt,
            lineage,
            vertex.version,
            outcome.may_vary,
            vertex.is_wanted,
            round(outcome.seconds, 6),
            round(vertex.debt, 6),
            outcome.dependencies,
            None,
            round(time.time(), 3),
            outcome.is_fragile,
        )
        if self.space.is_full:
            vertex.record = None
        elif outcome.value:
            self._keep(vertex, record, outcome.value)
        else:
            self._remember(vertex, record)
        if outcome.value and not vertex.record:
            self.space.add(outcome.value, None)

    def add_value(self, vertex: Vertex, value: Value, version: str | None) -> None:
        """A value that was stored some time after its task ended, when it had that version."""
        if vertex.record and vertex.version == version:
            self._keep(vertex, vertex.record, value)
        else:
            self.space.add(value, None)

    def drop_value(self, vertex: Vertex) -> None:
        """It could not be loaded, so no later attempt should try."""
        if vertex.record:
            self.space.release(vertex.record)
            self._remember(vertex, vertex.record._replace(value=None))
        if not vertex.has_ended:
            vertex.version = None

    def _keep(self, vertex: Vertex, record: TaskRecord, value: Value) -> None:
        record = record._replace(value=value)
        self._remember(vertex, record)
        self.space.add(value, record)
        if vertex.is_wanted:
            self.space.keep(value)
        vertex.debt, vertex.has_unsaved_draw = 0.0, False
        self.summary.saved += 1
        self._cover(vertex)

    def _remember(self, vertex: Vertex, record: TaskRecord) -> None:
        vertex.record = record
        self._lines.append(self._journal.encode(record))

    def _cover(self, stored: Vertex) -> None:
        pending = [stored]
        while pending:
            vertex = pending.pop()
            # A task that edits a file may well run again, whatever is stored after it, and then needs its inputs.
            if vertex.is_covered or (vertex.record and vertex.record.is_fragile):
                continue
            vertex.is_covered = True
            for dependency in vertex.dependencies:
                dependency.uncovered_dependents -= 1
                if not dependency.uncovered_dependents and not dependency.is_wanted:
                    if dependency.record:
                        self.space.release(dependency.record)
                    pending.append(dependency)

    def worth_storing(self, keys: Iterable[Key]) -> list[Vertex]:
        """Among these values in memory, those that a next attempt would otherwise compute."""
        vertices = (self.vertices[key] for key in keys if key in self.vertices)
        return [
            vertex
            for vertex in vertices
            if vertex.record and vertex.has_ended and vertex.can_be_stored
            if not vertex.is_covered and not vertex.is_exposed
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


def _inherited_debt(vertex: Vertex) -> float:
    return sum(dependency.debt / max(dependency.dependents, 1) for dependency in vertex.dependencies)


def _follows_draw(vertex: Vertex) -> bool:
    return any(dependency.has_unsaved_draw for dependency in vertex.dependencies)
