"""What travels between the scheduler and the workers: the two kinds of task that replace the script's, and outcomes."""

from typing import Any, NamedTuple, Protocol

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.saving.autosave.joblib_calls import JoblibCall
from dask_oarnight.saving.dependencies.lasting_state import Reach
from dask_oarnight.saving.store.records import Value

WOULD_MIX = "other saved results rest on the random draw that a damaged value held"


class Orders(NamedTuple):
    """What the scheduler knows as it sends a task out."""

    # The task's share of the time of its unsaved ancestors.
    debt: float = 0.0
    # Other results will rest on this value, so if it may be a random draw, it must be stored.
    is_shared: bool = False
    may_vary: bool = False
    follows_unsaved_draw: bool = False
    feeds_shuffle: bool = False


class TaskReport(NamedTuple):
    """What a worker tells of a task that has ended."""

    seconds: float
    # Why no later attempt may skip it.
    refusal: str | None = None
    may_vary: bool = False
    dependencies: str = ""
    # A digest of the files that it read.
    inputs: str = ""
    # It shares a file with other tasks, so a next attempt may well have to run it again.
    is_fragile: bool = False
    value: Value | None = None
    why_not_stored: str | None = None
    # It changed something that lasts in its worker.
    has_altered: bool = False

    @classmethod
    def received(cls, fields: Any) -> "TaskReport":
        """Dask's messages turn named tuples into plain ones."""
        outcome = cls(*fields)
        return outcome._replace(value=Value(*outcome.value)) if outcome.value else outcome


class Executor(Protocol):
    """A worker's ``TaskSaver``."""

    def run(self, task: "Watched", values: dict[Key, Any]) -> Any: ...

    def load(self, task: "Load") -> Any: ...


# Set in each worker.
executor: Executor | None = None


class Watched:
    """Runs one of the script's tasks. With no orders, it is of no use to a later attempt, but may affect others."""

    orders: Orders | None = None

    def __init__(
        self,
        key: Key,
        spec: graphs.Spec,
        dependencies: tuple[Key, ...],
        reach: Reach,
        roots: tuple[Any, ...],
        can_be_stored: bool,
    ) -> None:
        self.key, self.spec, self.dependencies, self.can_be_stored = key, spec, dependencies, can_be_stored
        self.reach, self.roots = reach, roots

    def __call__(self, *values: Any) -> Any:
        by_key = dict(zip(self.dependencies, values, strict=True))
        if executor is None:
            return self.spec(by_key)
        function = graphs.function_of(self.spec)
        if isinstance(function, JoblibCall):
            function.prepare()
        return executor.run(self, by_key)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples, since pickle looks up each class that it meets, for each task.
        reach = tuple(self.reach) if self.roots else ()
        state = (self.key, self.spec, self.dependencies, reach, self.roots, self.can_be_stored)
        return _watched, (state, self.orders and tuple(self.orders))

    def __repr__(self) -> str:
        return repr(self.spec)


def _watched(state: tuple[Any, ...], orders: tuple[Any, ...] | None) -> Watched:
    key, spec, dependencies, reach, roots, can_be_stored = state
    task = Watched(key, spec, dependencies, Reach(*reach), roots, can_be_stored)
    task.orders = Orders(*orders) if orders else None
    return task


class Load:
    """Gives the value that an earlier attempt stored. ``classes`` are today's."""

    def __init__(self, key: Key, value: Value, classes: dict[str, type]) -> None:
        self.key, self.value, self.classes = key, value, classes

    def __call__(self) -> Any:
        if executor is None:
            raise RuntimeError("autosave cannot load a value outside a worker's own process.")
        return executor.load(self)
