"""Lets ``workers=[...]`` take the name of a node, where Dask knows only addresses and workers' names.

No supported hook of Dask can do this, so this module wraps the scheduler's look-up of hosts and its handlers.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from distributed import Scheduler

from dask_oarnight.runs.worker_names import node_of

_TAKE_WORKERS = ("broadcast", "scatter", "replicate", "rebalance", "retire_workers", "ncores", "has_what")


def _addresses(scheduler: Scheduler, name: object) -> set[str]:
    """Of the workers on the node of that name, with or without its domain."""
    if not isinstance(name, str) or name in scheduler.aliases or name in scheduler.host_info:
        return set()
    nodes = {address: node_of(worker.name) for address, worker in scheduler.workers.items()}
    short = name.partition(".")[0]
    return {
        address for address, node in nodes.items() if node in (name, short) or node.startswith(f"{name}.")
    }


def install(scheduler: Scheduler) -> bool:
    """Returns whether this version of Dask allows it."""
    if not all(hasattr(scheduler, name) for name in ("coerce_hostname", "host_info", "aliases")):
        return False
    stock = scheduler.coerce_hostname

    def coerce_hostname(host: object) -> object:
        addresses = _addresses(scheduler, host)
        if not addresses:
            return stock(host)
        # Dask reads this entry at once. Several nodes can share an IP address, so that would not do.
        scheduler.host_info[key := f"node {host}"] = {"addresses": addresses}
        return key

    scheduler.coerce_hostname = coerce_hostname
    for operation in scheduler.handlers.keys() & _TAKE_WORKERS:
        scheduler.handlers[operation] = _with_node_names(scheduler, scheduler.handlers[operation])
    return True


def _with_node_names(scheduler: Scheduler, handler: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(handler)
    def handle(*args: Any, **message: Any) -> Any:
        names = message.get("workers")
        if isinstance(names, list | tuple | set):
            message["workers"] = [
                each for name in names for each in sorted(_addresses(scheduler, name)) or [name]
            ]
        return handler(*args, **message)

    return handle
