"""Decides, for each graph, which tasks are loaded, which run, and which are left out."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.runs.autosave_summary import FOLLOWS_MISS
from dask_oarnight.saving.autosave import joblib_calls, stores
from dask_oarnight.saving.autosave.tasks import WOULD_MIX, Load, Watched
from dask_oarnight.saving.autosave.vertices import (
    Vertex,
    VertexTable,
    dependencies_first,
    is_load,
    lineage_of,
)
from dask_oarnight.saving.dependencies.lasting_state import Surroundings
from dask_oarnight.saving.dependencies.script_progress import Seen
from dask_oarnight.saving.dependencies.stored import Dependencies, FileEntry, Use
from dask_oarnight.saving.dependencies.validity import Validity
from dask_oarnight.saving.store import values
from dask_oarnight.saving.store.links import Links
from dask_oarnight.saving.store.records import TaskRecord, digest_of

AskWorkers = Callable[[], Sequence[Surroundings]]
JOINS_CALLS = "it only joins joblib's calls"
_IS_ACTOR = "it is an actor"
MAY_BE_SPENT = (
    "the script has looked at what an earlier attempt made after it, and may be asking for a new draw"
)


@dataclass(slots=True)
class Choice:
    """What the planner has decided for a vertex. The ledger alone writes it there."""

    record: TaskRecord | None = None
    version: str | None = None


@dataclass
class GraphPlan:
    """What Dask gets in place of a graph, and what the ledger must learn."""

    graph: dict[Key, graphs.Spec] = field(default_factory=dict)
    # Dependencies first, those left out included.
    vertices: list[Vertex] = field(default_factory=list)
    choices: dict[Vertex, Choice] = field(default_factory=dict)
    wanted: set[Vertex] = field(default_factory=set)
    refusals: dict[Vertex, str] = field(default_factory=dict)
    # For each task that the script's graph did not have, the one that it works for.
    added: dict[Key, Key] = field(default_factory=dict)
    # The records that no longer hold.
    void: list[TaskRecord] = field(default_factory=list)
    # Each task that an earlier attempt finished and that runs again, with the cause.
    misses: list[tuple[str, str]] = field(default_factory=list)
    # The names of first tasks that have no record, although others of that name do.
    unmatched: list[str] = field(default_factory=list)


class ReusePlanner:
    """It reads files and hashes, so it runs in a thread. ``earlier`` has the records of earlier schedulers."""

    def __init__(
        self,
        table: VertexTable,
        earlier: Mapping[str, TaskRecord],
        validity: Validity,
        directory: Path,
        workers: AskWorkers,
    ) -> None:
        self.table, self.earlier, self.validity, self.directory = table, earlier, validity, directory
        self.links = Links(directory)
        self.workers = workers
        self.earlier_names = {record.name for record in earlier.values()}
        # Where the workers are, if they have followed the script elsewhere.
        self.working_directory: str | None = None
        self.seen_by_script = Seen()

    def plan(
        self,
        graph: Mapping[Key, graphs.Spec],
        wanted: Collection[Key],
        order: Mapping[Key, int],
        actors: Collection[Key] = (),
    ) -> GraphPlan:
        graph = dict(graph)
        added: dict[Key, Key] = {}
        for key in wanted:
            if key in graph and (calls := joblib_calls.split(key, graph[key])):
                graph |= calls
                added |= {own: key for own in calls if own != key}
        joins = set(added.values())
        for key in list(graph):
            if parts := stores.split(key, graph[key]):
                graph |= parts
                added |= {own: key for own in parts if own != key}
        vertices = self.table.add(graph, wanted, order)
        plan = GraphPlan(added=added)
        plan.refusals = {vertices[key]: JOINS_CALLS for key in joins} | {
            vertices[key]: _IS_ACTOR for key in actors
        }
        plan.wanted = {vertices[key] for key in (*wanted, *(own for own in added if added[own] in joins))}
        futures = {vertex for key, vertex in vertices.items() if key not in graph}
        _Planning(self, plan, [vertices[key] for key in wanted], futures).complete()
        return plan

    def plan_again(self, failed: Vertex, key: Key, loaded: Iterable[Vertex]) -> GraphPlan:
        """Compute, under a new key, a value that could not be loaded. Raises if ``loaded`` vertices rest on it."""
        twin = Vertex(key, failed.spec, failed.description, failed.dependencies)
        twin.identity, twin.name, twin.is_wanted = failed.identity, failed.name, failed.is_wanted
        twin.may_vary = failed.may_vary
        plan = GraphPlan()
        planning = _Planning(self, plan, [twin], futures=set(), unloadable=twin)
        planning.complete()
        redrawn = {vertex.identity for vertex in planning.redrawn}
        relied_on = (
            dependency for vertex in loaded if vertex is not failed for dependency in vertex.dependencies
        )
        if redrawn and any(n.identity in redrawn for n in dependencies_first(relied_on, _dependencies)):
            raise RuntimeError(WOULD_MIX)
        plan.misses = [miss for miss in plan.misses if miss[0] != failed.name]
        plan.added = {own: key for own in plan.graph if own != key}
        return plan


def _dependencies(vertex: Vertex) -> tuple[Vertex, ...]:
    return vertex.dependencies


def _state_objection(vertex: Vertex, found: Dependencies, around: Surroundings) -> str | None:
    reach = vertex.description.reach
    now = {
        label: digest
        for label, (digest, authors) in around.altered.items()
        if label in found.state or (label in reach.labels and set(authors) != {vertex.name})
    }
    different = sorted(label for label, _ in now.items() ^ found.state.items())
    return f"{different[0]} differs on the workers" if different else None


class _Planning:
    """The work on one graph. ``futures`` are the vertices that Dask must already have."""

    def __init__(
        self,
        planner: ReusePlanner,
        plan: GraphPlan,
        roots: list[Vertex],
        futures: set[Vertex],
        unloadable: Vertex | None = None,
    ) -> None:
        self._planner, self._roots, self._futures, self._unloadable = planner, roots, futures, unloadable
        self._plan = plan
        # As it was at the first look, since the scheduler's loop may forget a task meanwhile.
        self._given: dict[Vertex, graphs.Spec | None] = {}
        # Dask keeps the first version of a task that it is given twice, so those are settled.
        self._plan.vertices = list(dependencies_first(roots, self._unsettled_dependencies))
        self._open = plan.choices = {
            vertex: Choice() for vertex in plan.vertices if not self._is_settled(vertex)
        }
        self._dependents: defaultdict[Vertex, list[Vertex]] = defaultdict(list)
        self._to_restore: dict[Vertex, list[FileEntry]] = {}
        self._restorable: set[str] = set()
        self._verdicts: dict[object, str | None] = {}
        self._loads: dict[Vertex, Load] = {}
        self._runs: set[Vertex] = set()
        self.redrawn: list[Vertex] = []

    def _is_settled(self, vertex: Vertex) -> bool:
        return self._given[vertex] is not None or vertex.spec is None or vertex in self._futures

    def _unsettled_dependencies(self, vertex: Vertex) -> tuple[Vertex, ...]:
        given = self._given.setdefault(vertex, vertex.given)
        return () if vertex in self._futures or is_load(given) else vertex.dependencies

    def complete(self) -> None:
        for vertex in self._open:
            for dependency in vertex.dependencies:
                self._dependents[dependency].append(vertex)
            self._find_record(vertex)
        # A later graph will want some values, and a draw that it shares must be made now.
        wanted = (vertex for vertex in self._open if vertex.is_wanted or vertex in self._plan.wanted)
        self._choose([*self._roots, *wanted])
        while unrestored := self._restore_files():
            self._choose(self._void(unrestored, "its files could not be put back"))
        for vertex in self._needed():
            given = self._given[vertex]
            self._plan.graph[vertex.key] = self._spec_for(vertex) if given is None else given

    def _refusal(self, vertex: Vertex) -> str | None:
        return self._plan.refusals.get(vertex) or vertex.refusal

    def _find_record(self, vertex: Vertex) -> None:
        choice = self._open[vertex]
        lineage = lineage_of([self._open.get(own, own).version for own in vertex.dependencies])
        if self._refusal(vertex):
            return
        if vertex.is_fixed:
            choice.version = vertex.fixed_version(lineage)
            return
        record = self._planner.earlier.get(vertex.identity)
        if record is None:
            is_first = all(dependency.is_fixed for dependency in vertex.dependencies)
            if is_first and vertex.name in self._planner.earlier_names:
                self._plan.unmatched.append(vertex.name)
            return
        if record.is_wanted:
            self._plan.wanted.add(vertex)
        objection = self._objection(vertex, record) if record.lineage == lineage else FOLLOWS_MISS
        if objection:
            self._plan.void.append(record)
            self._plan.misses.append((vertex.name, objection))
        else:
            choice.record, choice.version = record, record.version

    def _objection(self, vertex: Vertex, record: TaskRecord) -> str | None:
        if record.may_vary and self._may_be_spent(vertex, record):
            return MAY_BE_SPENT
        case = (record.dependencies, record.attempt, vertex.description.reach, vertex.name)
        if case in self._verdicts:
            return self._verdicts[case]
        found = Dependencies.from_bytes(record.dependencies.encode())
        wiped = {
            file
            for file in found.files
            if (file.use is Use.WRITTEN or file.path in self._restorable)
            and self._planner.links.can_restore(file)
        }
        rest = replace(found, files=[file for file in found.files if file not in wiped])
        try:
            objection = self._worker_objection(vertex, found) or self._planner.validity.objection(
                rest, record.attempt, self._planner.working_directory
            )
        except (OSError, ValueError):
            objection = "what it rests on cannot be checked"
        if not wiped:
            self._verdicts[case] = objection
        elif not objection:
            self._to_restore[vertex] = [
                file for file in found.files if file in wiped and file.use is Use.WRITTEN
            ]
            self._restorable.update(
                str(path) for file in wiped for path in (file.path, *Path(file.path).parents)
            )
        return objection

    def _may_be_spent(self, vertex: Vertex, record: TaskRecord) -> bool:
        """A script that skips what it has would take it for a new draw."""
        seen = self._planner.seen_by_script
        if record.ended < seen.newest:
            return True
        return seen.has_connected and digest_of(vertex.spelling, 2) in self._planner.earlier

    def _worker_objection(self, vertex: Vertex, found: Dependencies) -> str | None:
        """It is enough that one worker would give the same, since Dask could have put it there."""
        objection: str | None = "no worker can tell how it is set up"
        for around in self._planner.workers():
            objection = self._planner.validity.process_objection(found, around) or _state_objection(
                vertex, found, around
            )
            if not objection:
                break
        return objection

    def _choose(self, needed: list[Vertex]) -> None:
        """Each of these vertices is loaded if it can be, and otherwise runs."""
        while needed:
            vertex = needed.pop()
            if vertex not in self._open or vertex in self._runs or vertex in self._loads:
                continue
            if load := self._load_for(vertex):
                self._loads[vertex] = load
                continue
            self._runs.add(vertex)
            needed += vertex.dependencies
            if (record := self._open[vertex].record) and record.may_vary:
                self.redrawn.append(vertex)
                needed += self._void(
                    [vertex], "it, or a task before it, was not stored and may give another value"
                )

    def _load_for(self, vertex: Vertex) -> Load | None:
        record, planner = self._open[vertex].record, self._planner
        if not record or not record.value or vertex is self._unloadable:
            return None
        known = planner.table.classes
        classes = {name: cls for name in record.value.classes if (cls := known.get(name))}
        if len(classes) < len(record.value.classes):
            objection = "its value is of a class that the graph does not name"
        elif not values.is_intact(record.value, planner.directory):
            objection = "its saved value is damaged, or made way for others"
        else:
            return Load(vertex.key, record.value, classes)
        self._plan.void.append(record)
        self._plan.misses.append((vertex.name, objection))
        self._open[vertex].record = record._replace(value=None)
        return None

    def _void(self, vertices: list[Vertex], cause: str) -> list[Vertex]:
        """Drop the records of these vertices and of all after them. Returns those that were to be loaded."""
        unloaded = []
        while vertices:
            vertex = vertices.pop()
            choice = self._open[vertex]
            if choice.version is None:
                continue
            if choice.record:
                self._plan.void.append(choice.record)
                self._plan.misses.append((vertex.name, cause))
            choice.record = choice.version = None
            if self._loads.pop(vertex, None):
                unloaded.append(vertex)
            vertices += self._dependents[vertex]
        return unloaded

    def _needed(self) -> list[Vertex]:
        def dependencies_of(vertex: Vertex) -> tuple[Vertex, ...]:
            return () if vertex in self._loads else self._unsettled_dependencies(vertex)

        reached = dependencies_first(self._roots, dependencies_of)
        return [vertex for vertex in reached if vertex.spec is not None and vertex not in self._futures]

    def _restore_files(self) -> list[Vertex]:
        """Put back what skipped tasks wrote. Returns the vertices for which that failed."""
        failed = []
        running = set(self._needed()) - self._loads.keys() if self._to_restore else set()
        for vertex in [
            vertex for vertex in self._to_restore if self._open[vertex].record and vertex not in running
        ]:
            try:
                for file in self._to_restore.pop(vertex):
                    self._planner.links.restore(file)
            except OSError:
                failed.append(vertex)
        return failed

    def _spec_for(self, vertex: Vertex) -> graphs.Spec:
        assert vertex.spec is not None
        if vertex in self._loads:
            return graphs.task(vertex.key, self._loads[vertex])
        if not vertex.is_fixed and graphs.is_coroutine(vertex.spec):
            self._plan.refusals[vertex] = "it is a coroutine"
        if (
            vertex.is_fixed
            or self._refusal(vertex) in (JOINS_CALLS, _IS_ACTOR)
            or graphs.is_coroutine(vertex.spec)
        ):
            return graphs.renamed(vertex.spec, vertex.key)
        own = vertex.description
        keys = own.dependencies
        watched = Watched(vertex.key, vertex.spec, keys, own.reach, own.roots, vertex.can_be_stored)
        return graphs.task(vertex.key, watched, *map(graphs.reference, keys), like=vertex.spec)
