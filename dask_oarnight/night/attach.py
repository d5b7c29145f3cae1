"""How the script's clients and cluster object reach the supervisor's scheduler."""

import asyncio
import time
import warnings
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Security

from dask_oarnight import text
from dask_oarnight.night.context import Session, session
from dask_oarnight.runs.tls import dask_security


def warn(own: Session, words: str) -> None:
    warnings.warn(words, stacklevel=3)
    own.note(words)


async def wait_for_workers(own: Session, number: int, timeout: float | str | None) -> None:
    """Wait for ``number`` workers, or for as many as will ever come."""
    give_up = time.monotonic() + (parse_timedelta(timeout) if timeout else float("inf"))
    while (roster := await asyncio.to_thread(own.ask, "roster"))["connected"] < min(
        number, roster["expected"]
    ):
        if time.monotonic() > give_up:
            raise TimeoutError(f"Only {roster['connected']}/{number} workers arrived after {timeout}")
        await asyncio.sleep(0.1)
    if roster["connected"] < number:
        warn(
            own,
            f"The script waits for {text.count(number, 'worker')}, but goes on with the {roster['connected']} it has.",
        )


_stock_wait_for_workers = Client.wait_for_workers


def _wait_for_granted_workers(client: Client, n_workers: int, timeout: float | None = None) -> Any:
    own = session()
    if own and client.cluster is None and client.scheduler and client.scheduler.address == own.plan.scheduler:
        return client.sync(wait_for_workers, own, n_workers, timeout)
    return _stock_wait_for_workers(client, n_workers, timeout)


def security_for(info: dict[str, Any]) -> Security | None:
    """Dask calls this for each ``Client`` that is given an address and no credentials."""
    own = session()
    if not own or info["address"] != own.plan.scheduler:
        return None
    own.ask("roster")  # It is answered once the nodes are at work.
    # Dask's own method would wait until morning for a node that was not granted.
    Client.wait_for_workers = _wait_for_granted_workers
    return dask_security(own.folder)
