"""Every use of a private part of Dask or Tornado. Where a part is missing, a warning says what is lost.

Importing this module imports no Dask. ``tests/night/test_dask_internals.py`` tries each part and each fallback.
"""

import asyncio
import inspect
import pickle
import sys
import types
import warnings
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dask.typing import Key
    from distributed import Client, Nanny, Scheduler, SpecCluster, Worker, WorkerPlugin
    from distributed.core import rpc
    from distributed.scheduler import TaskState, WorkerState
    from tornado.routing import Router

# The warnings that this process has given.
fallbacks: list[str] = []

AUTOSAVE_OFF = "autosave is off: each attempt starts its tasks again"
_CONNECT_TIMEOUT = "Timed out trying to connect"
_TAKE_WORKERS = ("broadcast", "scatter", "replicate", "rebalance", "retire_workers", "ncores", "has_what")
_FIRE_AND_FORGET = "fire-and-forget"
_TASK_RUNNER = "dask._task_spec"
_SETTINGS = "DASK_INTERNAL_INHERIT_CONFIG"
_LOST_TASKS = "processing-tasks"


def _check(is_there: object, loss: str) -> bool:
    """Returns whether the part is there, and warns once if not."""
    words = f"With this version of Dask, {loss}."
    if not is_there and words not in fallbacks:
        fallbacks.append(words)
        warnings.warn(words, stacklevel=2)
    return bool(is_there)


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


def _mentions(function: Any, word: str) -> bool:
    """Whether the function's code has it in a name or a string."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and any(word in str(part) for part in (*code.co_names, *code.co_consts))


def probe() -> None:
    """Warn of the parts whose absence would raise nothing where they are used. The scheduler does, once."""
    import dask.config
    from distributed import Scheduler, comm

    _check(
        _mentions(comm.connect, _CONNECT_TIMEOUT), "a worker that times out twice as it connects is given up"
    )
    _check(
        _mentions(dask.config.collect_env, _SETTINGS), "a worker's command does not get the script's settings"
    )
    _check(_TASK_RUNNER in sys.modules, "checkpointed saves fewer results")
    _check(
        _mentions(Scheduler.remove_worker, _LOST_TASKS),
        "a task whose worker died may be tried on the same node",
    )


def can_read_graphs() -> bool:
    """Whether ``graphs``, beside this module, can be imported."""
    try:
        import_module(f"{__name__}.graphs")
    except ImportError:
        return _check(False, AUTOSAVE_OFF)
    return True


# In the agent and its fork server.


def use_running_forkserver() -> None:
    """Keep Dask from importing, in this process too, all that the fork server has preloaded."""
    import dask.config
    from distributed import utils

    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    if _check(_has(utils, "_forkserver_preload_set"), "workers start more slowly than they could"):
        utils._forkserver_preload_set = True


def read_system_certificates() -> None:
    """Tornado would read them all in each worker, at its first TLS connection. Older ones do at import."""
    from tornado import netutil

    defaults: Any = getattr(netutil, "_client_ssl_defaults", None)
    if _check(defaults, "each worker may read the system's certificates as it starts") and callable(defaults):
        defaults()


def limit_worker_start(nanny: "Nanny", seconds: float) -> None:
    """Give ``death_timeout`` to the worker, and not to its nanny."""
    if _check(_has(nanny, "worker_kwargs"), "death_timeout is not applied"):
        nanny.worker_kwargs["death_timeout"] = seconds


def is_connect_timeout(error: Exception) -> bool:
    """Only its wording tells it from another ``OSError``."""
    return _CONNECT_TIMEOUT in str(error)


def settings_as_environment() -> dict[str, str]:
    """Variables that give a new process the Dask settings of this one."""
    import dask.config

    return {_SETTINGS: dask.config.serialize(dask.config.config)}


# In a worker.


def stop_http(server: "Worker | Scheduler") -> None:
    if _check(_has(server, "http_server"), "Dask's web pages may be open to the node's other users"):
        server.http_server.stop()


def running_tasks(worker: "Worker") -> Collection[Hashable] | None:
    """Their keys, or None if Dask does not say."""
    is_there = _check(_has(worker, "active_keys"), "an on_interrupt callback may outlive its task")
    return worker.active_keys.copy() if is_there else None


def follow_tasks(
    worker: "Worker",
    on_begin: Callable[[Hashable], None],
    on_thread: Callable[[Hashable, int], None],
    on_end: Callable[[Hashable], None],
) -> None:
    """Report each task's key, and its thread's id, before its code runs: after that, it may never let us."""
    is_there = _has(worker, "active_keys", "active_threads") and _mentions(worker.execute, "active_keys")
    if not _check(is_there, "tasks that hang are not named, and task_timeout is not applied"):
        return

    class Keys(set[Hashable]):
        def add(self, key: Hashable) -> None:
            super().add(key)
            on_begin(key)

        def discard(self, key: Hashable) -> None:
            super().discard(key)
            on_end(key)

    class Threads(dict[int, Hashable]):
        def __setitem__(self, thread: int, key: Hashable) -> None:
            super().__setitem__(thread, key)
            on_thread(key, thread)

    worker.active_keys, worker.active_threads = Keys(worker.active_keys), Threads(worker.active_threads)


def add_handlers(worker: "Worker", handlers: dict[str, Callable[..., object]]) -> None:
    """Let the worker answer ops of ours."""
    if _check(_has(worker, "handlers"), "tasks do not hear of the clean stop"):
        worker.handlers.update(handlers)


def is_whole_task(caller: types.FrameType) -> bool:
    """Whether a worker made the call as a task by itself."""
    if caller.f_globals.get("__name__") != _TASK_RUNNER:
        return False
    frame = caller.f_back
    while frame and str(frame.f_globals.get("__name__")).startswith("dask_oarnight.saving.autosave"):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "distributed.worker"


# In the scheduler.


def stay_open(scheduler: "Scheduler") -> None:
    """However long it is idle, and whichever client shuts it down."""
    if _check(_has(scheduler, "idle_timeout"), "an idle-timeout in Dask's settings ends the job"):
        scheduler.idle_timeout = None
    if _check("terminate" in getattr(scheduler, "handlers", ()), "client.shutdown() may end the job"):
        scheduler.handlers["terminate"] = lambda **_: None


def intercept_http(scheduler: "Scheduler", make_router: Callable[["Router", int], "Router"]) -> int | None:
    """Send requests to a router that is made from Dask's own and the port. Returns the port, if it can be done."""
    server: Any = getattr(scheduler, "http_server", None)
    stock = getattr(server, "request_callback", None)
    is_there = stock and stock is getattr(scheduler, "http_application", None) and _has(server, "port")
    if not _check(is_there, "the dashboard cannot be protected, so it is off"):
        return None
    server.request_callback = make_router(scheduler.http_application, server.port)
    return int(server.port)


def add_plots(scheduler: "Scheduler", prefix: str) -> None:
    """What ``dashboard=True`` would have done at the start."""
    try:
        try:
            from distributed.dashboard.scheduler import connect
        except ImportError:
            from distributed.http import get_handlers

            advice = get_handlers(scheduler, ["distributed.http.scheduler.missing_bokeh"], prefix)
            scheduler.http_application.add_handlers(".*", advice)
        else:
            connect(scheduler.http_application, scheduler.http_server, scheduler, prefix=prefix)
    except (ImportError, AttributeError, TypeError):
        _check(False, "the dashboard has no plots")


def accept_names(scheduler: "Scheduler", look_up: Callable[[str], set[str]]) -> None:
    """Let ``workers=[...]`` take names that Dask does not know. ``look_up`` gives their workers' addresses."""
    is_there = _has(scheduler, "coerce_hostname", "host_info", "aliases", "handlers")
    if not _check(is_there, "workers=[...] cannot take the name of a node"):
        return
    stock = scheduler.coerce_hostname

    def addresses(name: object) -> set[str]:
        if not isinstance(name, str) or name in scheduler.aliases or name in scheduler.host_info:
            return set()
        return look_up(name)

    def coerce_hostname(host: object) -> object:
        found = addresses(host)
        if not found:
            return stock(host)
        # Dask reads this entry at once. Several nodes can share an IP address, so that would not do.
        key = f"node {host}"
        scheduler.host_info[key] = {"addresses": found}
        return key

    def with_names(handler: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(handler)
        def handle(*args: Any, **message: Any) -> Any:
            names = message.get("workers")
            if isinstance(names, list | tuple | set):
                message["workers"] = [each for name in names for each in sorted(addresses(name)) or [name]]
            return handler(*args, **message)

        return handle

    scheduler.coerce_hostname = coerce_hostname
    for operation in scheduler.handlers.keys() & _TAKE_WORKERS:
        scheduler.handlers[operation] = with_names(scheduler.handlers[operation])


class Restrictions(NamedTuple):
    """Where a task may run, under the names of its attributes. Use it only if ``retry_failures`` succeeded."""

    worker_restrictions: set[str] | None
    host_restrictions: set[str] | None = None
    loose_restrictions: bool = False

    @classmethod
    def of(cls, task: "TaskState") -> "Restrictions":
        return cls(*(getattr(task, name) for name in cls._fields))

    def apply(self, task: "TaskState") -> None:
        for name, value in zip(self._fields, self, strict=True):
            setattr(task, name, value)


def permitted_workers(scheduler: "Scheduler", task: "TaskState", addresses: set[str]) -> set[str]:
    """Those that the task's restrictions allow. Use it only if ``retry_failures`` succeeded."""
    valid = scheduler.valid_workers(task)
    if valid is None:
        return addresses
    preferred = addresses & {worker.address for worker in valid}
    is_only_a_wish = task.loose_restrictions and not task.resource_restrictions
    return addresses if is_only_a_wish and not preferred else preferred


def retry_failures(
    scheduler: "Scheduler",
    should_retry: Callable[["TaskState", str, str, BaseException | None], bool | Awaitable[bool]],
) -> bool:
    """Before Dask hears of a failure, ask with the task, the worker's address, and the error as text and as it is.

    Until an answer that must be awaited has come, the task counts as running.
    """
    from distributed.scheduler import TaskState

    stock: Any = getattr(scheduler, "stream_handlers", {}).get("task-erred")
    has_fields = _has(TaskState, *Restrictions._fields, "resource_restrictions", "retries", "run_id", "actor")
    is_there = stock and has_fields and _has(scheduler, "valid_workers")
    if not _check(is_there, "a failed task cannot be tried on another node"):
        return False

    held: set[asyncio.Future[None]] = set()

    def current(key: "Key", message: dict[str, Any]) -> "TaskState | None":
        task = scheduler.tasks.get(key)
        is_current = task and task.state == "processing" and task.run_id == message.get("run_id")
        return task if is_current and not task.actor else None

    def pass_on(key: "Key", message: dict[str, Any], is_retried: object) -> None:
        if is_retried and (task := current(key, message)):
            task.retries += 1
        stock(key=key, **message)

    async def pass_on_later(key: "Key", message: dict[str, Any], answer: Awaitable[bool]) -> None:
        (is_retried,) = await asyncio.gather(answer, return_exceptions=True)
        # Else its worker has gone meanwhile, and Dask has placed it again.
        if current(key, message):
            pass_on(key, message, is_retried is True)

    def on_task_erred(key: "Key", **message: Any) -> None:
        task, worker, text = (
            current(key, message),
            message.get("worker", ""),
            str(message.get("exception_text")),
        )
        answer = task and should_retry(task, worker, text, _sent_error(message.get("exception")))
        if inspect.isawaitable(answer):
            held.add(waiting := asyncio.ensure_future(pass_on_later(key, message, answer)))
            waiting.add_done_callback(held.discard)
        else:
            pass_on(key, message, answer)

    scheduler.stream_handlers["task-erred"] = on_task_erred
    return True


def _sent_error(sent: Any) -> BaseException | None:
    from distributed.protocol import Serialized, deserialize

    with suppress(Exception):  # Its class cannot be imported here.
        error = pickle.loads(deserialize(sent.header, sent.frames) if isinstance(sent, Serialized) else sent)
        return error if isinstance(error, BaseException) else None
    return None


def free_name(scheduler: "Scheduler", worker: "WorkerState") -> bool:
    """Let another worker join under this one's name, while it is still there."""
    if not _check(
        worker.name in getattr(scheduler, "aliases", ()), "a worker that stays paused is not replaced"
    ):
        return False
    # The part before the last dash is still the node.
    worker.name, name = f"{worker.name}.{id(worker):x}", worker.name
    scheduler.aliases[worker.name] = scheduler.aliases.pop(name)
    return True


def fired_and_forgotten(scheduler: "Scheduler") -> list["TaskState"]:
    owner: Any = getattr(scheduler, "clients", {}).get(_FIRE_AND_FORGET)
    is_there = _check(_has(owner, "wants_what"), "tasks given to fire_and_forget are not waited for")
    return list(owner.wants_what) if is_there else []


def has_outside_clients(scheduler: "Scheduler") -> bool:
    """Other than those that tasks have made."""
    return any("-worker-" not in name for name in getattr(scheduler, "client_comms", ()))


def fail_task(scheduler: "Scheduler", task: "TaskState", address: str, error: Exception) -> None:
    """As if the task had raised it on that worker, retries included."""
    handler: Any = getattr(scheduler, "stream_handlers", {}).get("task-erred")
    if _check(
        handler and _has(task, "run_id"), "a task that passes task_timeout starts again instead of failing"
    ):
        handler(
            key=task.key,
            worker=address,
            run_id=task.run_id,
            stimulus_id="oarnight-timeout",
            exception=pickle.dumps(error),
            traceback=None,
            exception_text=repr(error),
            traceback_text="",
        )


def demands(task: "TaskState") -> tuple[dict[str, float], set[str]]:
    """The resources that a task needs, and the workers or hosts that it is held to."""
    is_there = _has(task, "resource_restrictions", *Restrictions._fields)
    if not _check(is_there, "a task that no worker can take is not named"):
        return {}, set()
    places = {*(task.worker_restrictions or ()), *(task.host_restrictions or ())}
    return task.resource_restrictions or {}, set() if task.loose_restrictions else set(map(str, places))


def removed_worker(topic: str, event: Any) -> "tuple[str, Iterable[Key]] | None":
    """If the event is a worker's removal: its address, and the tasks that it had if it died unexpectedly."""
    if topic != "all" or not isinstance(event, dict) or event.get("action") != "remove-worker":
        return None
    return event.get("worker", ""), () if event.get("expected") else event.get(_LOST_TASKS, ())


# In the script.


def client_being_built() -> "Client | None":
    """Dask tells its security loader the address, but not which client is asking."""
    from distributed import Client

    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Client.__init__.__code__:
        frame = frame.f_back
    client = frame.f_locals.get("self") if frame else None
    _check(client is not None, "a bare Client() waits for ever for workers that were not granted")
    return client


async def register_worker_plugin(scheduler: "rpc", plugin: "WorkerPlugin", name: str) -> None:
    """As ``Client.register_plugin``, for a process that has no client yet."""
    try:
        replies = await scheduler.register_worker_plugin(
            plugin=pickle.dumps(plugin), name=name, idempotent=False
        )
    except TypeError:
        replies = None
    _check(replies is not None, "workers do not follow the script to its working directory")


def steady_quantiles() -> None:
    """``set_index`` seeds its sampling from a name that changes with each process, and so would its partitions."""
    module = sys.modules.get("dask.dataframe.dask_expr._quantiles")
    if module is not None:
        defaults = getattr(getattr(module, "RepartitionQuantiles", None), "_defaults", {})
        if _check("random_state" in defaults, "autosave reuses nothing that follows set_index"):
            defaults["random_state"] = 0


def name_unstarted_cluster(cluster: "SpecCluster") -> None:
    """Set what ``SpecCluster``'s constructor would have, had it been called."""
    cluster._name, cluster._i = cluster.name, 0
