"""The owner's way to a running job's dashboard.

It goes through the supervisor's TLS port: oarsh forwards no ports, and plain ssh may not reach a shared node.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dask_oarnight.night.common import messages
from dask_oarnight.night.common.link import Link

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
