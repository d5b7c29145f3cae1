"""Tries a task on other nodes after a fault of the machine, and retires a node whose failures others do not share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from dask_oarnight import dask_internals, machine_faults, text
from dask_oarnight.dask_internals import Restrictions
from dask_oarnight.night.scheduler.fault_detector import Failure, FaultDetector
from dask_oarnight.night.scheduler.node_checks import NodeChecks
from dask_oarnight.options.request import Request
from dask_oarnight.runs.worker_names import node_of

_USUAL_TRIES = 2


@dataclass
class _Detour:
    """A task that has failed somewhere, and is being kept away from there."""

    # The user's own restrictions.
    original: Restrictions
    failures: list[Failure] = field(default_factory=list)


class Rerouter(SchedulerPlugin):
    """``retire`` is called with a faulty node and the reason, and ``count`` with each error that is retried."""

    name = "oarnight-reroute"

    def __init__(
        self,
        scheduler: Scheduler,
        request: Request,
        checks: NodeChecks,
        retire: Callable[[str, str], None],
        count: Callable[[str], None],
    ) -> None:
        self._scheduler, self._checks, self._retire, self._count = scheduler, checks, retire, count
        self._retries_any, self._has_gpus = request.retry_elsewhere is not None, bool(request.gpus)
        self._other_nodes = _USUAL_TRIES if request.retry_elsewhere is None else request.retry_elsewhere
        self._names: dict[str, str] = {}
        self._detours: dict[Key, _Detour] = {}
        self._detector = FaultDetector()
        self._retired: set[str] = set()
        # Thousands of tasks can bounce off one node. They share one set of the other nodes' workers.
        self._others: dict[frozenset[str], set[str]] = {}

    def install(self) -> None:
        if self._other_nodes and not dask_internals.retry_failures(self._scheduler, self._on_failure):
            self._other_nodes = 0

    def _on_failure(
        self, task: TaskState, address: str, words: str, error: BaseException | None
    ) -> bool | Awaitable[bool]:
        name = self._names.get(address)
        if not name:
            return False
        failure = self._detector.failed(name, task.prefix.name, text.shortened(words, 200))
        is_machines = machine_faults.in_error(error) if error is not None else machine_faults.in_text(words)
        # A bad card can fail every task in a moment, with any error, and pass its check.
        is_suspect = self._has_gpus and self._detector.fails_alone(failure)
        if self._retries_any or is_machines or is_suspect:
            return self._divert(task, failure)
        path = machine_faults.missing_path(error) if error else None
        if (path or self._checks.are_any) and self._has_others(failure.node):
            return self._ask_around(task, address, failure, path)
        return False

    async def _ask_around(self, task: TaskState, address: str, failure: Failure, path: str | None) -> bool:
        is_machines = bool(path and await self._checks.lacks_mount(address, failure.node, path))
        if (
            not is_machines
            and self._checks.are_any
            and (problem := await self._checks.problem_of(failure.node))
        ):
            is_machines = True
            self._retire_node(failure.node, f"after a task had failed there, {problem}")
        return is_machines and task.state == "processing" and self._divert(task, failure)

    def _divert(self, task: TaskState, failure: Failure) -> bool:
        detour = self._detours.setdefault(task.key, _Detour(Restrictions.of(task)))
        detour.failures.append(failure)
        is_retried = self._steer(task, detour)
        if is_retried:
            self._count(failure.cause)
        return is_retried

    def _steer(self, task: TaskState, detour: _Detour) -> bool:
        """Restrict the task to the nodes that it may use and has not failed on, if any are left."""
        detour.original.apply(task)
        if len(detour.failures) > self._other_nodes:
            return False
        avoided = frozenset(failure.node for failure in detour.failures)
        if avoided not in self._others:
            shunned = avoided | self._retired
            self._others[avoided] = {
                address for address, name in self._names.items() if node_of(name) not in shunned
            }
        allowed = dask_internals.permitted_workers(self._scheduler, task, self._others[avoided])
        if allowed:
            # Strictly: with a loose restriction, the idle bad node would steal the task back.
            Restrictions(allowed).apply(task)
        return bool(allowed)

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
        removed = dask_internals.removed_worker(topic, msg)
        if not removed:
            return
        address, interrupted = removed
        name = self._names.pop(address, "")
        self._steer_all()
        tasks = [self._scheduler.tasks[key] for key in interrupted]
        if tasks and self._other_nodes:
            death = self._detector.failed(name, tasks[0].prefix.name, "the worker died")
            for task in tasks:
                self._divert(task, death)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish not in ("memory", "erred", "forgotten"):
            return
        task, detour = self._scheduler.tasks.get(key), self._detours.pop(key, None)
        if task and detour:
            detour.original.apply(task)
        name = self._names.get(kwargs.get("worker", ""))
        if task and name and finish == "memory":
            self._detector.succeeded(name, task.prefix.name)
            for failure in detour.failures if detour else ():
                strikes = 0 if failure.node == node_of(name) else self._detector.confirm(failure)
                if strikes:
                    streak = f"{strikes} tasks in a row failed there and succeeded elsewhere"
                    self._retire_node(failure.node, f"{streak}: {failure.cause}")

    def _has_others(self, node: str) -> bool:
        # A node that kills its workers may have none at this moment.
        return bool(set(map(node_of, self._names.values())) - self._retired - {node})

    def _retire_node(self, node: str, reason: str) -> None:
        if self._has_others(node) and node not in self._retired:
            self._retired.add(node)
            self._steer_all()
            self._retire(node, reason)
