"""The private parts through which a script or a task reaches the cluster, other than by a graph.

Importing this module imports Dask.
"""

import inspect
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from distributed import Client, Worker

from dask_oarnight.dask_internals import _check, _has

Around = Callable[[Any, Sequence[Any], Mapping[str, Any]], AbstractAsyncContextManager[None]]
is_preloading = ContextVar("oarnight_is_preloading", default=False)
_CONNECT_FOR_LOOPS = ("tornado.iostream", "asyncio.selector_events")
_NOTHING_REUSED = "no task's saved result is reused"


def follow(worker: Worker, around: Around) -> bool:
    """Run ``client.run``, plugins' set-up and preloads within ``around``. False if that cannot be done."""
    handlers = getattr(worker, "handlers", {})
    preloads: Any = getattr(worker, "preloads", ())
    is_there = {"run", "plugin-add"} <= handlers.keys() and _has(worker, "plugin_add", "preloads")
    if not _check(
        is_there and all(_has(preload, "start", "module") for preload in preloads), _NOTHING_REUSED
    ):
        return False
    stock_run, stock_add = handlers["run"], worker.plugin_add

    async def run(comm: Any, function: bytes, args: Any = (), kwargs: Any = None, **rest: Any) -> Any:
        async with around(
            pickle.loads(function), args and pickle.loads(args), (kwargs and pickle.loads(kwargs)) or {}
        ):
            return await stock_run(comm, function=function, args=args, kwargs=kwargs, **rest)

    async def plugin_add(plugin: Any, **rest: Any) -> Any:
        plugin = pickle.loads(plugin) if isinstance(plugin, bytes) else plugin
        async with around(type(plugin), [plugin], {}):
            return await stock_add(plugin=plugin, **rest)

    def starting(preload: Any) -> Callable[[], Any]:
        stock = preload.start

        async def start() -> None:
            set_up = getattr(preload.module, "dask_setup", None)
            token = is_preloading.set(True)
            try:
                async with around(getattr(set_up, "callback", set_up), preload.argv, {}):
                    await stock()
            finally:
                is_preloading.reset(token)

        return start

    handlers["run"] = run
    handlers["plugin-add"] = worker.plugin_add = plugin_add
    for preload in preloads:
        preload.start = starting(preload)
    return True


def has_joined(worker: Worker) -> bool:
    return worker.status.name not in ("init", "starting")


def wrap_own_connections(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Dask's event loops connect to their peers, and it finds its address by a connection that sends nothing."""
    stock = socket.socket.connect
    wrapped = wrap(stock)

    def connect(*args: Any) -> Any:
        thread, caller = threading.current_thread(), sys._getframe(1).f_globals.get("__name__")
        is_on_loop = thread is threading.main_thread() or thread.name == "IO loop"
        is_dasks = caller == "distributed.utils" or (is_on_loop and caller in _CONNECT_FOR_LOOPS)
        return (wrapped if is_dasks else stock)(*args)

    socket.socket.connect = connect  # type: ignore[method-assign]


def before_client_calls(name: str, callback: Callable[..., None], loss: str) -> bool:
    """``sync`` is behind queues, variables and events too; ``_send_to_scheduler``, behind each graph."""
    stock: Any = getattr(Client, name, None)
    if not _check(inspect.isfunction(stock), loss):
        return False

    @wraps(stock)
    def call(client: Client, *args: Any, **kwargs: Any) -> Any:
        callback(*args)
        return stock(client, *args, **kwargs)

    setattr(Client, name, call)
    return True
