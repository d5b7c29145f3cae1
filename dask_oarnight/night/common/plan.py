"""What the supervisor decides at the start of an attempt, for all of the job's processes to read."""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from dask_oarnight.backends.base import Allocation
from dask_oarnight.errors import OARNightError
from dask_oarnight.observer import building
from dask_oarnight.options import variables
from dask_oarnight.options.request import STOCK_WORKER, Request
from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.transport.tls import CLEAR_PROTOCOL

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Plan:
    """The content of an attempt's ``plan.json``."""

    code_version: int
    # The folder, under the run's results, that this attempt reads and writes.
    results: str
    # When the clean stop begins.
    deadline: float
    # Addresses.
    supervisor: tuple[str, int]
    scheduler: str
    control_node: str
    control_scratch: str
    # Cores and memory granted, by node.
    nodes: dict[str, tuple[int, int | None]]
    # The script's working directory.
    directory: str
    # Where nodes try the interface that we chose, if there is one to try.
    interface_probe: tuple[str, int] | None = None
    # Where ``__file__`` led when an earlier release began these results.
    former_tree: str = ""
    # For all of the attempt's logs.
    log_limit: int = 500 * 10**6
    # How often the script has been started again after a hold. Each time, the plan is written anew.
    restarts: int = 0
    # Each of these two needs the observer library. The table is for ``observer.use_booked_table``.
    saves_results: bool = False
    booked_table: str = ""

    def observer_variables(self, folder: RunFolder) -> dict[str, str]:
        """For a process that will run the user's code. Raises ``building.Unavailable``."""
        if not self.saves_results and not self.booked_table:
            return {}
        return building.variables(StatePaths(folder.state_directory).observer)

    def write(self, folder: RunFolder, attempt: int) -> None:
        files.publish_json(folder.plan(attempt), asdict(self))

    @classmethod
    def read(cls, folder: RunFolder, attempt: int) -> "Plan":
        return typed_json.load(cls, files.read_json(folder.plan(attempt)))


def host_file(folder: RunFolder, attempt: int) -> Path:
    """A line for each core of each healthy node."""
    return folder.attempt(attempt) / "hosts"


def of_rank(path: Path, rank: int | None) -> Path:
    """One rank's twin of a file."""
    return path if rank is None else path.with_name(f"rank-{rank}-{path.name}")


def forks_workers(request: Request) -> bool:
    """Otherwise each worker is a command line, which starts more slowly but can take any argument."""
    return request.nanny and request.worker_command == STOCK_WORKER and not request.worker_extra_args


def own_address(allocation: Allocation, frontend: str | None) -> str:
    """This node's address as its peers see it. Debian resolves a host's own name to loopback."""
    if frontend is None:
        return LOOPBACK
    with suppress(OSError):  # A name that does not resolve is no better.
        address = socket.gethostbyname(allocation.here)
        if not address.startswith("127."):
            return address
    for peer in [*(node.name for node in allocation.nodes[:3]), frontend]:
        # Connecting a datagram socket sends nothing: it only picks the route.
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            address = probe.getsockname()[0]
            if not address.startswith("127."):
                return str(address)
    return LOOPBACK


def scheduler_address(request: Request, own: str, is_interface_ours: bool = False) -> str:
    """Chosen before the scheduler starts, so that the script and the agents need not wait for it."""
    options = request.scheduler_options or {}
    host, _, port = str(options.get("host") or "").rpartition("://")[2].partition(":")
    if not host or host == "0.0.0.0":
        interface = options.get("interface") or (None if is_interface_ours else request.interface)
        host = interface_address(interface) if interface and own != LOOPBACK else own
    secure = "tls" if request.encryption else CLEAR_PROTOCOL
    protocol = (request.protocol or (secure if request.security else "tcp")).removesuffix("://")
    chosen = port or options.get("port") or free_port(host, hold=protocol in ("tcp", secure))
    return f"{protocol}://{host}:{chosen}"


def free_port(host: str, hold: bool) -> int:
    """Held, it goes to no other process that asks for any port. Linux still lets the scheduler listen on it."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, 0))
        port: int = probe.getsockname()[1]
        if hold and sys.platform == "linux":
            probe.detach()
    return port


def interface_address(interface: str) -> str:
    import psutil

    interfaces = psutil.net_if_addrs()
    for address in interfaces.get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    raise OARNightError(f"{files.HOST} has no IPv4 interface {interface!r}. It has {', '.join(interfaces)}.")


def scratch_path(request: Request, run_id: str) -> str:
    """A new name on this node's disk. Whoever creates it must fail if it exists."""
    base, unset = variables.expand(request.local_directory or "")
    if unset or not base:
        base = os.environ.get("TMPDIR") or "/tmp"
    # The night's processes start in the run's folder, not in the user's.
    base = os.path.join(os.environ.get("OARNIGHT_DIRECTORY", ""), os.path.expanduser(base))
    return os.path.join(os.path.abspath(base), f"oarnight-{run_id}-{os.urandom(6).hex()}")


def scratch_notes(request: Request) -> list[str]:
    return [
        f"local_directory names {variable}, which is not set on a node: scratch is in its temporary folder."
        for variable in variables.expand(request.local_directory or "")[1]
    ]
