"""Tries a failed task on other nodes, and retires a node whose failures others do not share.

No supported hook of Dask can do this, so this module wraps the scheduler's private "task-erred" handler
and edits the task's restrictions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from dask_oarnight.night.scheduler.fault_detector import Failure, FaultDetector
from dask_oarnight.runs.worker_names import node_of

_RESTRICTIONS = ("worker_restrictions", "host_restrictions", "loose_restrictions")


@dataclass
class _Detour:
    # The user's own restrictions.
    original: tuple[Any, ...]
    failures: list[Failure] = field(default_factory=list)


class Rerouter(SchedulerPlugin):
    name = "oarnight-reroute"

    def __init__(self, scheduler: Scheduler, other_nodes: int, retire: Callable[[str, str], None]) -> None:
        self._scheduler, self._other_nodes, self._retire = scheduler, other_nodes, retire
        self._names: dict[str, str] = {}
        self._detours: dict[Key, _Detour] = {}
        self._detector = FaultDetector()
        self._retired: set[str] = set()
        # Thousands of tasks can bounce off one node. They share one set of the other nodes' workers.
        self._others: dict[frozenset[str], set[str]] = {}

    def install(self) -> bool:
        stock = self._scheduler.stream_handlers.get("task-erred")
        if stock is None or not all(
            hasattr(TaskState, name) for name in (*_RESTRICTIONS, "retries", "run_id")
        ):
            self._other_nodes = 0
            return False

        def on_task_erred(key: Key, **message: Any) -> Any:
            task, name = self._scheduler.tasks.get(key), self._names.get(message.get("worker", ""))
            is_current = task and task.state == "processing" and task.run_id == message.get("run_id")
            if is_current and name and not task.actor:
                failure = self._detector.failed(
                    name, task.prefix.name, str(message.get("exception_text"))[:200]
                )
                if self._divert(task, failure):
                    task.retries += 1
            return stock(key=key, **message)

        if self._other_nodes:
            self._scheduler.stream_handlers["task-erred"] = on_task_erred
        return True

    def _divert(self, task: TaskState, failure: Failure) -> bool:
        original = tuple(getattr(task, name) for name in _RESTRICTIONS)
        detour = self._detours.setdefault(task.key, _Detour(original))
        detour.failures.append(failure)
        return self._steer(task, detour)

    def _steer(self, task: TaskState, detour: _Detour) -> bool:
        """Restrict the task to the nodes that it may use and has not failed on, if any are left."""
        self._restrict(task, detour.original)
        if len(detour.failures) > self._other_nodes:
            return False
        avoided = frozenset(failure.node for failure in detour.failures)
        if avoided not in self._others:
            shunned = avoided | self._retired
            self._others[avoided] = {
                address for address, name in self._names.items() if node_of(name) not in shunned
            }
        allowed = self._others[avoided]
        if (valid := self._scheduler.valid_workers(task)) is not None:
            preferred = allowed & {worker.address for worker in valid}
            allowed = preferred or (
                allowed if task.loose_restrictions and not task.resource_restrictions else set()
            )
        if allowed:
            # Strictly: with a loose restriction, the idle bad node would steal the task back.
            self._restrict(task, (allowed, None, False))
        return bool(allowed)

    @staticmethod
    def _restrict(task: TaskState, restrictions: tuple[Any, ...]) -> None:
        for name, value in zip(_RESTRICTIONS, restrictions, strict=True):
            setattr(task, name, value)

    def _steer_all(self) -> None:
        self._others.clear()
        for key, detour in self._detours.items():
            if task := self._scheduler.tasks.get(key):
                self._steer(task, detour)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = str(scheduler.workers[worker].name)
        self._steer_all()

    def log_event(self, topic: str, msg: Any) -> None:
        """Unlike ``remove_worker``, this event comes before the worker's tasks are placed again."""
        if topic != "all" or not isinstance(msg, dict) or msg.get("action") != "remove-worker":
            return
        name = self._names.pop(msg["worker"], "")
        self._steer_all()
        tasks = [self._scheduler.tasks[key] for key in msg["processing-tasks"]]
        if tasks and self._other_nodes and not msg.get("expected"):
            death = self._detector.failed(name, tasks[0].prefix.name, "the worker died")
            for task in tasks:
                self._divert(task, death)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish not in ("memory", "erred", "forgotten"):
            return
        task, detour = self._scheduler.tasks.get(key), self._detours.pop(key, None)
        if task and detour:
            self._restrict(task, detour.original)
        if task and finish == "memory" and (name := self._names.get(kwargs.get("worker", ""))):
            self._detector.succeeded(name, task.prefix.name)
            for failure in detour.failures if detour else ():
                if failure.node != node_of(name) and (strikes := self._detector.confirm(failure)):
                    self._condemn(failure, strikes)

    def _condemn(self, failure: Failure, strikes: int) -> None:
        # A node that kills its workers may have none at this moment.
        others = set(map(node_of, self._names.values())) - self._retired - {failure.node}
        if others and failure.node not in self._retired:
            self._retired.add(failure.node)
            self._steer_all()
            self._retire(
                failure.node,
                f"{strikes} tasks in a row failed there and succeeded elsewhere: {failure.cause}",
            )
