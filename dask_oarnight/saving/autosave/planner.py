"""Decides, for each graph, which tasks are loaded, which run, and which are left out."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.runs.autosave_summary import FOLLOWS_MISS
from dask_oarnight.saving.autosave import joblib_calls, stores
from dask_oarnight.saving.autosave.nodes import Vertex, VertexTable, dependencies_first, is_load, lineage_of
from dask_oarnight.saving.autosave.tasks import WOULD_MIX, Load, Watched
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
    """What the planner has decided for a node. The ledger alone writes it there."""

    record: TaskRecord | None = None
    version: str | None = None


@dataclass
class GraphPlan:
    """What Dask gets in place of a graph, and what the ledger must learn."""

    graph: dict[Key, graphs.Spec] = field(default_factory=dict)
    # Dependencies first, those left out included.
    nodes: list[Vertex] = field(default_factory=list)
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
        nodes = self.table.add(graph, wanted, order)
        plan = GraphPlan(added=added)
        plan.refusals = {nodes[key]: JOINS_CALLS for key in joins} | {nodes[key]: _IS_ACTOR for key in actors}
        plan.wanted = {nodes[key] for key in (*wanted, *(own for own in added if added[own] in joins))}
        futures = {node for key, node in nodes.items() if key not in graph}
        _Planning(self, plan, [nodes[key] for key in wanted], futures).complete()
        return plan

    def plan_again(self, failed: Vertex, key: Key, loaded: Iterable[Vertex]) -> GraphPlan:
        """Compute, under a new key, a value that could not be loaded. Raises if ``loaded`` nodes rest on it."""
        twin = Vertex(key, failed.spec, failed.description, failed.dependencies)
        twin.identity, twin.name, twin.is_wanted = failed.identity, failed.name, failed.is_wanted
        twin.may_vary = failed.may_vary
        plan = GraphPlan()
        planning = _Planning(self, plan, [twin], futures=set(), unloadable=twin)
        planning.complete()
        redrawn = {node.identity for node in planning.redrawn}
        relied_on = (dependency for node in loaded if node is not failed for dependency in node.dependencies)
        if redrawn and any(n.identity in redrawn for n in dependencies_first(relied_on, _dependencies)):
            raise RuntimeError(WOULD_MIX)
        plan.misses = [miss for miss in plan.misses if miss[0] != failed.name]
        plan.added = {own: key for own in plan.graph if own != key}
        return plan


def _dependencies(node: Vertex) -> tuple[Vertex, ...]:
    return node.dependencies


def _state_objection(node: Vertex, found: Dependencies, around: Surroundings) -> str | None:
    reach = node.description.reach
    now = {
        label: digest
        for label, (digest, authors) in around.altered.items()
        if label in found.state or (label in reach.labels and set(authors) != {node.name})
    }
    different = sorted(label for label, _ in now.items() ^ found.state.items())
    return f"{different[0]} differs on the workers" if different else None


class _Planning:
    """The work on one graph. ``futures`` are the nodes that Dask must already have."""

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
        self._plan.nodes = list(dependencies_first(roots, self._unsettled_dependencies))
        self._open = plan.choices = {node: Choice() for node in plan.nodes if not self._is_settled(node)}
        self._dependents: defaultdict[Vertex, list[Vertex]] = defaultdict(list)
        self._to_restore: dict[Vertex, list[FileEntry]] = {}
        self._restorable: set[str] = set()
        self._verdicts: dict[object, str | None] = {}
        self._loads: dict[Vertex, Load] = {}
        self._runs: set[Vertex] = set()
        self.redrawn: list[Vertex] = []

    def _is_settled(self, node: Vertex) -> bool:
        return self._given[node] is not None or node.spec is None or node in self._futures

    def _unsettled_dependencies(self, node: Vertex) -> tuple[Vertex, ...]:
        given = self._given.setdefault(node, node.given)
        return () if node in self._futures or is_load(given) else node.dependencies

    def complete(self) -> None:
        for node in self._open:
            for dependency in node.dependencies:
                self._dependents[dependency].append(node)
            self._find_record(node)
        # A later graph will want some values, and a draw that it shares must be made now.
        wanted = (node for node in self._open if node.is_wanted or node in self._plan.wanted)
        self._choose([*self._roots, *wanted])
        while unrestored := self._restore_files():
            self._choose(self._void(unrestored, "its files could not be put back"))
        for node in self._needed():
            given = self._given[node]
            self._plan.graph[node.key] = self._spec_for(node) if given is None else given

    def _refusal(self, node: Vertex) -> str | None:
        return self._plan.refusals.get(node) or node.refusal

    def _find_record(self, node: Vertex) -> None:
        choice = self._open[node]
        lineage = lineage_of([self._open.get(own, own).version for own in node.dependencies])
        if self._refusal(node):
            return
        if node.is_fixed:
            choice.version = node.fixed_version(lineage)
            return
        record = self._planner.earlier.get(node.identity)
        if record is None:
            is_first = all(dependency.is_fixed for dependency in node.dependencies)
            if is_first and node.name in self._planner.earlier_names:
                self._plan.unmatched.append(node.name)
            return
        if record.is_wanted:
            self._plan.wanted.add(node)
        objection = self._objection(node, record) if record.lineage == lineage else FOLLOWS_MISS
        if objection:
            self._plan.void.append(record)
            self._plan.misses.append((node.name, objection))
        else:
            choice.record, choice.version = record, record.version

    def _objection(self, node: Vertex, record: TaskRecord) -> str | None:
        if record.may_vary and self._may_be_spent(node, record):
            return MAY_BE_SPENT
        case = (record.dependencies, record.attempt, node.description.reach, node.name)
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
            objection = self._worker_objection(node, found) or self._planner.validity.objection(
                rest, record.attempt, self._planner.working_directory
            )
        except (OSError, ValueError):
            objection = "what it rests on cannot be checked"
        if not wiped:
            self._verdicts[case] = objection
        elif not objection:
            self._to_restore[node] = [
                file for file in found.files if file in wiped and file.use is Use.WRITTEN
            ]
            self._restorable.update(
                str(path) for file in wiped for path in (file.path, *Path(file.path).parents)
            )
        return objection

    def _may_be_spent(self, node: Vertex, record: TaskRecord) -> bool:
        """A script that skips what it has would take it for a new draw."""
        seen = self._planner.seen_by_script
        if record.ended < seen.newest:
            return True
        return seen.has_connected and digest_of(node.spelling, 2) in self._planner.earlier

    def _worker_objection(self, node: Vertex, found: Dependencies) -> str | None:
        """It is enough that one worker would give the same, since Dask could have put it there."""
        objection: str | None = "no worker can tell how it is set up"
        for around in self._planner.workers():
            objection = self._planner.validity.process_objection(found, around) or _state_objection(
                node, found, around
            )
            if not objection:
                break
        return objection

    def _choose(self, needed: list[Vertex]) -> None:
        """Each of these nodes is loaded if it can be, and otherwise runs."""
        while needed:
            node = needed.pop()
            if node not in self._open or node in self._runs or node in self._loads:
                continue
            if load := self._load_for(node):
                self._loads[node] = load
                continue
            self._runs.add(node)
            needed += node.dependencies
            if (record := self._open[node].record) and record.may_vary:
                self.redrawn.append(node)
                needed += self._void(
                    [node], "it, or a task before it, was not stored and may give another value"
                )

    def _load_for(self, node: Vertex) -> Load | None:
        record, planner = self._open[node].record, self._planner
        if not record or not record.value or node is self._unloadable:
            return None
        known = planner.table.classes
        classes = {name: cls for name in record.value.classes if (cls := known.get(name))}
        if len(classes) < len(record.value.classes):
            objection = "its value is of a class that the graph does not name"
        elif not values.is_intact(record.value, planner.directory):
            objection = "its saved value is damaged, or made way for others"
        else:
            return Load(node.key, record.value, classes)
        self._plan.void.append(record)
        self._plan.misses.append((node.name, objection))
        self._open[node].record = record._replace(value=None)
        return None

    def _void(self, nodes: list[Vertex], cause: str) -> list[Vertex]:
        """Drop the records of these nodes and of all after them. Returns those that were to be loaded."""
        unloaded = []
        while nodes:
            node = nodes.pop()
            choice = self._open[node]
            if choice.version is None:
                continue
            if choice.record:
                self._plan.void.append(choice.record)
                self._plan.misses.append((node.name, cause))
            choice.record = choice.version = None
            if self._loads.pop(node, None):
                unloaded.append(node)
            nodes += self._dependents[node]
        return unloaded

    def _needed(self) -> list[Vertex]:
        def dependencies_of(node: Vertex) -> tuple[Vertex, ...]:
            return () if node in self._loads else self._unsettled_dependencies(node)

        reached = dependencies_first(self._roots, dependencies_of)
        return [node for node in reached if node.spec is not None and node not in self._futures]

    def _restore_files(self) -> list[Vertex]:
        """Put back what skipped tasks wrote. Returns the nodes for which that failed."""
        failed = []
        running = set(self._needed()) - self._loads.keys() if self._to_restore else set()
        for node in [node for node in self._to_restore if self._open[node].record and node not in running]:
            try:
                for file in self._to_restore.pop(node):
                    self._planner.links.restore(file)
            except OSError:
                failed.append(node)
        return failed

    def _spec_for(self, node: Vertex) -> graphs.Spec:
        assert node.spec is not None
        if node in self._loads:
            return graphs.task(node.key, self._loads[node])
        if not node.is_fixed and graphs.is_coroutine(node.spec):
            self._plan.refusals[node] = "it is a coroutine"
        if node.is_fixed or self._refusal(node) in (JOINS_CALLS, _IS_ACTOR) or graphs.is_coroutine(node.spec):
            return graphs.renamed(node.spec, node.key)
        own = node.description
        keys = own.dependencies
        watched = Watched(node.key, node.spec, keys, own.reach, own.roots, node.can_be_stored)
        return graphs.task(node.key, watched, *map(graphs.reference, keys), like=node.spec)
