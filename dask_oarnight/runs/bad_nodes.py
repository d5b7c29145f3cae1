"""Nodes that let a run down, which later bookings leave out for a while."""

import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from dask_oarnight.errors import BadInput
from dask_oarnight.planning.durations import WEEK
from dask_oarnight.runs import files
from dask_oarnight.runs.paths import StatePaths

DEFAULT_LIFETIME = WEEK


@dataclass(frozen=True)
class BadNode:
    """A host that bookings leave out for a while."""

    host: str
    reason: str
    expires: float


class BadNodes:
    """The user's list of them."""

    def __init__(self, state_directory: Path) -> None:
        self._directory = StatePaths(state_directory).bad_nodes

    def _entry(self, host: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", host, re.ASCII):
            raise BadInput(f"{host!r} is not a host name. Write it as the batch system does.")
        return self._directory / f"{host}.json"

    def add(self, host: str, reason: str, lifetime: float = DEFAULT_LIFETIME) -> None:
        entry = self._entry(host)
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.publish_json(entry, asdict(BadNode(host, reason, time.time() + lifetime)))

    def clear(self, host: str) -> None:
        try:
            self._entry(host).unlink()
        except FileNotFoundError:
            raise BadInput(f"{host} is not listed. 'oarnight nodes' shows those that are.") from None

    def current(self) -> list[BadNode]:
        entries = ((path.stem, files.read_json(path)) for path in sorted(self._directory.glob("*.json")))
        return [
            BadNode(host, entry.get("reason", ""), entry["expires"])
            for host, entry in entries
            if entry.get("expires", 0) > time.time()
        ]
