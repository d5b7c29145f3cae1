"""The interface that we chose for the user, such as ib0. Workers use it only if every node can."""

import asyncio
import socket
from collections.abc import Callable

from dask_oarnight import text
from dask_oarnight.errors import OARNightError
from dask_oarnight.night.common.plan import interface_address

# Once one node has answered, the choice waits this long for the others.
_LONGEST_WAIT = 20


class FastNetwork:
    """The supervisor's choice. All workers must be on one network, so none starts before it is made."""

    def __init__(
        self, interface: str | None, note: Callable[[str], None], on_choice: Callable[[], None]
    ) -> None:
        self._interface, self._note, self._on_choice = interface, note, on_choice
        self._without: list[str] = []
        self._timer: asyncio.TimerHandle | None = None
        # None until the choice is made.
        self.is_used: bool | None = None if interface else False

    def open_probe(self, control_node: str) -> tuple[str, int] | None:
        """The address at which nodes try the interface."""
        if not self._interface:
            return None
        try:
            self._probe = socket.create_server((interface_address(self._interface), 0), backlog=4096)
        except (OARNightError, OSError):
            self._without.append(control_node)
            self.choose()
            return None
        host, port = self._probe.getsockname()
        return host, port

    def admits(self, node: str, has_it: bool) -> bool:
        """Take a node's answer. One that comes after the choice must fit it."""
        if self.is_used is None:
            if not has_it:
                self._without.append(node)
            self._timer = self._timer or asyncio.get_running_loop().call_later(_LONGEST_WAIT, self.choose)
        return has_it or not self.is_used

    def choose(self) -> None:
        if self.is_used is None:
            self.is_used = not self._without
            if self._without:
                nodes = text.some_of(self._without)
                self._note(
                    f"{self._interface} does not work on {nodes}, so Dask uses Ethernet on every node."
                )
            self._on_choice()
