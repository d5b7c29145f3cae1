"""The tasks of this attempt, and the identity by which the next attempt knows each."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from weakref import WeakValueDictionary

from dask.typing import Key
from dask.utils import key_split

from dask_oarnight.dask_internals import graphs
from dask_oarnight.saving.autosave.describing import Describer, Description
from dask_oarnight.saving.autosave.tasks import Load
from dask_oarnight.saving.store.records import TaskRecord, digest_of

# Gives a digest for each of these keys that is scattered data.
DigestScattered = Callable[[list[Key]], Mapping[Key, str]]


class Vertex:
    """A task, or scattered data. As in Dask, it lasts while the script or a later task holds it."""

    def __init__(
        self, key: Key, spec: graphs.Spec | None, description: Description, dependencies: tuple["Vertex", ...]
    ) -> None:
        self.key, self.spec, self.description, self.dependencies = key, spec, description, dependencies
        self.name: str = key_split(key)[:80]
        self.identity = ""
        # Its identity without its number among identical tasks.
        self.spelling = ""
        # Its value follows from its identity and its dependencies, and it needs no watching.
        self.is_fixed = spec is None or graphs.is_constant(spec) or graphs.is_barrier(spec)
        self.may_vary = not description.is_steady
        self.refusal = description.refusal
        self.can_be_stored = not self.is_fixed
        self.feeds_shuffle = False
        self.is_wanted = False

        # From here on, only the ledger writes, on the scheduler's loop. With no version, nothing can rest on it.
        self.record: TaskRecord | None = None
        self.version: str | None = None
        # What Dask was given in place of ``spec``, as long as Dask holds it.
        self.given: graphs.Spec | None = None

        self.is_adopted = self.is_counted = self.has_ended = False
        self.dependents = 0
        # Covered: a next attempt would not run it. It is stored, or all its dependents are covered.
        self.is_covered = False
        self.uncovered_dependents = 0
        self.debt = 0.0
        self.has_unsaved_draw = False
        # Code that may change its arguments has had this value.
        self.is_exposed = False
        self.lineage_at_start: str | None = None

    @property
    def is_loaded(self) -> bool:
        return is_load(self.given)

    def lineage(self) -> str | None:
        return lineage_of([dependency.version for dependency in self.dependencies])

    def fixed_version(self, lineage: str | None) -> str | None:
        return None if self.refusal else lineage and digest_of(self.identity, lineage)


def lineage_of(versions: list[str | None]) -> str | None:
    return None if None in versions else digest_of(versions)


def is_load(spec: graphs.Spec | None) -> bool:
    return spec is not None and isinstance(graphs.function_of(spec), Load)


def dependencies_first(
    roots: Iterable[graphs.Item], dependencies_of: Callable[[graphs.Item], Iterable[graphs.Item]]
) -> Iterator[graphs.Item]:
    """Depth first, each once. Iterative, since a chain of tasks can be longer than Python's stack."""
    seen = set()
    stack: list[tuple[graphs.Item | None, Iterator[graphs.Item]]] = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                stack.append((item, iter(dependencies_of(item))))
                break
        else:
            done = stack.pop()[0]
            if done is not None:
                yield done


class VertexTable:
    """Turns graphs into vertices."""

    def __init__(self, digest_scattered: DigestScattered) -> None:
        self._digest_scattered = digest_scattered
        self.by_key: WeakValueDictionary[Key, Vertex] = WeakValueDictionary()
        self.classes: dict[str, type | None] = {}
        # Identical tasks may be separate random draws, so each gets a number.
        self._occurrences: Counter[str] = Counter()

    def add(
        self, graph: Mapping[Key, graphs.Spec], wanted: Collection[Key], order: Mapping[Key, int]
    ) -> dict[Key, Vertex]:
        """The vertices that ``wanted`` needs. ``order`` is that in which the script listed its keys, if known."""
        describer = Describer(graphs.shuffle_ids(graph), self.classes)
        vertices: dict[Key, Vertex] = {}
        descriptions: dict[Key, Description] = {}
        unknown: list[Key] = []

        def dependencies_of(key: Key) -> tuple[Key, ...]:
            if key in descriptions:
                return descriptions[key].dependencies
            known = self.by_key.get(key)
            if known and (known.given is not None or key not in graph):
                vertices[key] = known
            elif key in graph:
                descriptions[key] = describer.describe(graph[key])
                return descriptions[key].dependencies
            else:
                unknown.append(key)
            return ()

        keys = list(dependencies_first(wanted, dependencies_of))
        if unknown:
            vertices |= self._outside_vertices(unknown)
        # Sets of keys have no steady order, and the numbering of identical tasks needs one.
        shapes = {key: vertex.identity for key, vertex in vertices.items()}
        for key in keys if len(wanted) > 1 else ():
            if own := descriptions.get(key):
                shapes[key] = digest_of(own.digest, [shapes[dependency] for dependency in own.dependencies])
        roots = sorted(wanted, key=lambda key: (shapes.get(key), order.get(key, 0), _position(key)))
        for key in dependencies_first(roots, lambda key: () if key in vertices else dependencies_of(key)):
            if key not in vertices:
                own = descriptions[key]
                vertices[key] = self._vertex(
                    key, graph[key], own, tuple(map(vertices.__getitem__, own.dependencies))
                )
        return vertices

    def _outside_vertices(self, keys: list[Key]) -> dict[Key, Vertex]:
        digests, vertices = self._digest_scattered(keys), {}
        for key in keys:
            refusal = None if key in digests else "it is data that cannot be hashed"
            vertex = Vertex(key, None, Description(digests.get(key, ""), (), refusal=refusal), ())
            vertex.identity = vertex.description.digest
            vertex.version = vertex.fixed_version(vertex.lineage())
            vertices[key] = self.by_key[key] = vertex
        return vertices

    def _vertex(
        self, key: Key, spec: graphs.Spec, own: Description, dependencies: tuple[Vertex, ...]
    ) -> Vertex:
        pruned = self.by_key.get(key)
        if pruned and pruned.description.digest == own.digest and pruned.dependencies == dependencies:
            return pruned
        vertex = self.by_key[key] = Vertex(key, spec, own, dependencies)
        vertex.identity = digest_of(own.digest, [dependency.identity for dependency in dependencies])
        if not vertex.is_fixed:
            self._occurrences[vertex.identity] += 1
            vertex.spelling = vertex.identity
            vertex.identity = digest_of(vertex.identity, self._occurrences[vertex.identity])
        if graphs.is_barrier(spec):
            # What a transfer returns says nothing of the rows that it sent.
            for transfer in dependencies:
                transfer.can_be_stored = False
                for source in transfer.dependencies:
                    source.feeds_shuffle = True
        elif any(dependency.spec and graphs.is_barrier(dependency.spec) for dependency in dependencies):
            vertex.may_vary = True  # The rows come in any order.
        return vertex


def _position(key: Key) -> str:
    """A chunk's index, without the name of its collection."""
    return str(key[1:]) if isinstance(key, tuple) else ""
