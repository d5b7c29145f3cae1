"""The owner's way to a running job's dashboard.

It goes through the supervisor's TLS port: oarsh forwards no ports, and plain ssh may not reach a shared node.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dask_oarnight.errors import Refused
from dask_oarnight.night.common.plan import LOOPBACK
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link

NEXT_HOP = "From your own machine"
_PATIENCE = 20


@dataclass(frozen=True)
class DashboardAccess:
    """An unreachable supervisor raises ``OSError`` or ``asyncio.TimeoutError``, except in ``carry``."""

    supervisor: tuple[str, int]
    certificate: Path

    async def _open(self, first: messages.Message) -> Link:
        link = await asyncio.wait_for(Link.open(self.supervisor, self.certificate), _PATIENCE)
        link.send(first)
        return link

    async def locate(self) -> tuple[int, str] | None:
        """The dashboard's port on the control node's loopback, and its path. None if it is off."""
        link = await self._open(messages.AskRoster())
        roster = await link.receive(messages.Roster)
        found = roster.dashboard if isinstance(roster, messages.Roster) else None
        return (found["port"], found["path"]) if found else None

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one of the browser's connections, as ``asyncio.start_server`` asks."""
        with suppress(OSError, asyncio.TimeoutError):  # The browser shows that its connection was closed.
            link = await self._open(messages.DashboardGreeting())
            await link.splice(reader, writer)
        writer.close()

    async def wait_for_end(self) -> None:
        """The supervisor closes this link, or speaks on it, when the job ends."""
        link = await self._open(messages.ListenerGreeting())
        await link.receive()


def tunnel(folder: RunFolder, job: Started, port: int, print_only: bool, say: Callable[[str], None]) -> None:
    access, frontend = DashboardAccess(job.supervisor, folder.certificate), folder.record.frontend
    try:
        found = asyncio.run(access.locate())
    except (OSError, asyncio.TimeoutError) as error:
        raise Refused(
            f"Cannot reach the control node, {job.control_node}: {error!r}. Try from the frontend."
        ) from None
    if not found:
        raise Refused(f"Run {folder.id} has no dashboard: scheduler_options turns it off.")
    far, path = found

    async def serve() -> None:
        server = await asyncio.start_server(access.carry, LOOPBACK, port)
        near = server.sockets[0].getsockname()[1]
        say(f"http://{LOOPBACK}:{near}{path}")
        if frontend:
            say(f"{NEXT_HOP}, first run: ssh -N -L {near}:{LOOPBACK}:{near} {frontend}")
        await access.wait_for_end()
        say("The job is ending, and the tunnel with it.")

    if not print_only:
        asyncio.run(serve())
    elif frontend:
        say(f"ssh -N -L {port or far}:{LOOPBACK}:{far} -J {frontend} {job.control_node}")
        say(f"http://{LOOPBACK}:{port or far}{path}")
    else:
        say(f"http://{LOOPBACK}:{far}{path}")
