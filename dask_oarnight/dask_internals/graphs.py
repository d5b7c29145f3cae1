"""The private parts that ``autosave`` needs: how Dask spells a task, and where a graph enters its scheduler.

Importing this module imports Dask, and fails if its task classes have moved.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from dask._task_spec import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef, _execute_subgraph
from dask.typing import Key
from dask.utils import key_split

from dask_oarnight.dask_internals import AUTOSAVE_OFF, _check, _has, _mentions

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

Spec = GraphNode
Item = TypeVar("Item")
_OUTCOME = "oarnight"
_BARRIER_CLASS = "P2PBarrierTask"


class Reference(NamedTuple):
    """The value of another task."""

    key: Key


class Constant(NamedTuple):
    """A value that is written in the graph."""

    value: Any


class Invocation(NamedTuple):
    """A function and its arguments, each of which can be taken apart in turn."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Fused(NamedTuple):
    """A small graph that runs as one task."""

    tasks: Mapping[Key, Any]
    output: Key
    inputs: Mapping[Key, Any]


def take_apart(part: Any) -> Reference | Constant | Invocation | Fused:
    """Raises for a kind of task that may hold more than can be seen."""
    if isinstance(part, TaskRef):
        return Reference(part.key)
    if not isinstance(part, GraphNode):
        return Constant(part)
    if isinstance(part, Alias):
        return Reference(part.target)
    if isinstance(part, DataNode):
        return Constant(part.value)
    if type(part) is Task and part.func is _execute_subgraph:
        tasks, output, names, *inputs = part.args
        return Fused(tasks, output, dict(zip(names, inputs, strict=True)))
    if type(part) is Task or isinstance(part, NestedContainer):
        return Invocation(part.func, part.args, part.kwargs)
    barrier: Any = part
    if is_barrier(part):
        layout = {field.name: getattr(barrier.spec, field.name) for field in dataclasses.fields(barrier.spec)}
        return Invocation(barrier.func, (*barrier.args, type(barrier.spec)), barrier.kwargs | layout)
    raise TypeError(f"{type(part).__name__} is an unknown kind of task")


def is_fused(spec: Spec) -> bool:
    return function_of(spec) is _execute_subgraph


def unfused(key: Key, spec: Spec, new_key: Callable[[str], Key]) -> dict[Key, Spec]:
    """Each step of a fused task, as a task of its own. The last has ``key``."""
    fused = take_apart(spec)
    if not isinstance(fused, Fused):
        return {key: renamed(spec, key)}
    names: dict[Any, Any] = {own: new_key(key_split(own)) for own in fused.tasks} | {fused.output: key}
    for name, given in fused.inputs.items():
        part = take_apart(given)
        is_node = isinstance(given, GraphNode)
        names[name] = part.key if isinstance(part, Reference) else given if is_node else DataNode(name, given)
    steps: dict[Key, Spec] = {}
    for own, step in fused.tasks.items():
        inner = {name: names[name] for name in step.dependencies}
        steps |= unfused(
            names[own], step if is_constant(step) else step.substitute(inner, key=names[own]), new_key
        )
    return steps


def members(sequence: Any) -> Sequence[Any]:
    """Of a list in a task, whether or not it holds futures."""
    return sequence.args if isinstance(sequence, NestedContainer) else sequence


def task(key: Key, function: Callable[..., Any], *args: Any, like: Spec | None = None) -> Spec:
    """It is queued as ``like`` would have been."""
    return Task(key, function, *args, _data_producer=like is not None and like.data_producer)


def reference(key: Key) -> object:
    return TaskRef(key)


def renamed(spec: Spec, key: Key) -> Spec:
    return spec if spec.key == key or is_constant(spec) else spec.substitute({}, key=key)


def function_of(spec: Spec) -> object:
    return getattr(spec, "func", None)


def is_constant(spec: Spec) -> bool:
    return isinstance(spec, DataNode)


def is_alias(spec: Spec) -> bool:
    return isinstance(spec, Alias)


def is_coroutine(spec: Spec) -> bool:
    return bool(spec.is_coro)


def is_barrier(spec: Spec) -> bool:
    """The middle of a peer-to-peer shuffle, which the scheduler must find as it is."""
    return type(spec).__name__ == _BARRIER_CLASS


def shuffle_ids(graph: Mapping[Key, Any]) -> set[str]:
    return {spec.spec.id for spec in graph.values() if is_barrier(spec)}


def is_lock(value: object) -> bool:
    """The cluster's locks have random names."""
    return type(value).__module__ == "distributed.lock"


# In the scheduler.


class SentGraph(NamedTuple):
    """A graph that a client has sent."""

    graph: dict[Key, Spec]
    wanted: Collection[Key]
    order: Mapping[Key, int]
    actors: Collection[Key]
    # The task that sent it, if one did.
    sender: Key | None
    stimulus_id: str


class Rewritten(Protocol):
    """A graph to run in its place."""

    graph: dict[Key, Spec]
    # For each new key, the one whose priority and annotations it shares.
    added: dict[Key, Key]


_message: ContextVar[dict[str, Any] | None] = ContextVar("oarnight_graph_message", default=None)


def rewrite_graphs(
    scheduler: "Scheduler",
    rewrite: Callable[[SentGraph], Rewritten | None],
    afterwards: Callable[[str], None],
) -> bool:
    """Have each graph pass through ``rewrite``, in the thread where Dask builds it. Returns whether it can be done."""
    from distributed import scheduler as module

    handler: Any = getattr(scheduler, "stream_handlers", {}).get("update-graph")
    needed = {"keys", "internal_priority", "submitting_task", "actors", "stimulus_id"}
    is_there = inspect.iscoroutinefunction(handler) and needed <= inspect.signature(handler).parameters.keys()
    is_there = is_there and _has(module, "_materialize_graph") and _mentions(handler, "_materialize_graph")
    if not _check(is_there and _mentions(handler, "offload"), AUTOSAVE_OFF):
        return False
    if not hasattr(module._materialize_graph, "__wrapped__"):
        module._materialize_graph = _rewriting(module._materialize_graph)
    count = 0

    async def update_graph(**message: Any) -> None:
        nonlocal count
        count += 1
        stimulus_id = message["stimulus_id"] = f"update-graph-oarnight-{count}"
        token = _message.set(message | {"rewrite": rewrite})
        try:
            await handler(**message)
        finally:
            _message.reset(token)
            afterwards(stimulus_id)

    scheduler.stream_handlers["update-graph"] = update_graph
    return True


def _rewriting(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def materialize(*args: Any, **kwargs: Any) -> Any:
        built, message = stock(*args, **kwargs), _message.get()
        # Older versions return the dependencies too, between the graph and its annotations.
        is_known = (
            type(built) is tuple and len(built) in (2, 3) and all(isinstance(part, dict) for part in built)
        )
        if message is None or not _check(is_known, AUTOSAVE_OFF):
            return built
        graph, *dependencies, annotations = built
        wanted, order, actors = set(message["keys"]), message["internal_priority"], message.get("actors")
        actors = wanted if actors is True else actors or ()
        sender, stimulus_id = message["submitting_task"], message["stimulus_id"]
        new = message["rewrite"](SentGraph(graph, wanted, order or {}, actors, sender, stimulus_id))
        if new is None:
            return built
        for by_key in (order or {}, *annotations.values()):
            by_key.update({key: by_key[like] for key, like in new.added.items() if like in by_key})
        if order:
            order.update(dict.fromkeys(new.graph.keys() - order.keys(), 0))
        if dependencies:
            return new.graph, {key: set(spec.dependencies) for key, spec in new.graph.items()}, annotations
        return new.graph, annotations

    return materialize


def before_scatter(scheduler: "Scheduler", callback: Callable[[Iterable[Key]], None]) -> bool:
    """Call back with the keys of data that a client has put on the workers."""
    if not _check(_has(scheduler, "update_data") and "update_data" in scheduler.handlers, AUTOSAVE_OFF):
        return False
    stock = scheduler.update_data

    def update_data(*, who_has: Mapping[Key, Any], **rest: Any) -> Any:
        callback(who_has)
        return stock(who_has=who_has, **rest)

    scheduler.update_data = scheduler.handlers["update_data"] = update_data
    return True


def take_report(scheduler: "Scheduler", key: Key) -> Any:
    """What the task's worker passed to ``report``, or None."""
    return (getattr(scheduler.tasks[key], "metadata", None) or {}).pop(_OUTCOME, None)


# In a worker.


def report(worker: "Worker", key: Key, content: tuple[Any, ...] | None) -> None:
    """It reaches the scheduler with the news that the task has ended."""
    state = worker.state.tasks.get(key)
    if state and _check(isinstance(getattr(state, "metadata", None), dict), AUTOSAVE_OFF):
        state.metadata[_OUTCOME] = content
