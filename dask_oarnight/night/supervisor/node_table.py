"""The state of the job's nodes and of their workers."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dask_oarnight.night.staging.patterns import unmatched_notes
from dask_oarnight.runs.events import Trouble
from dask_oarnight.transport.messages import DashboardAddress, Roster, WorkerSizes

_BLAMED = ("unreachable", "unhealthy", "faulty")


@dataclass
class NodeState:
    """What the supervisor knows of one node."""

    name: str
    # It has passed its checks, and said what it can run.
    has_offered: bool = False
    meeting_point: tuple[str, int] | None = None
    workers: WorkerSizes = field(default_factory=dict)
    joined: set[str] = field(default_factory=set)
    was_linked: bool = False
    was_ready: bool = False
    has_worked: bool = False
    # The patterns of stage_out that matched nothing there, once its files are home.
    unmatched: list[str] | None = None
    # The files that could not be brought home.
    undelivered: str = ""
    trouble: Trouble | None = None
    reason: str = ""


class NodeTable:
    """The job's nodes, and which of their workers the script wants."""

    def __init__(self, names: Iterable[str]) -> None:
        self.nodes = {name: NodeState(name) for name in names}
        # None: all that the nodes offer.
        self.wanted: set[str] | None = None
        # Once false, nobody waits for the nodes that are still starting. They may join later.
        self.patient = True

    @property
    def usable(self) -> list[NodeState]:
        return [node for node in self.nodes.values() if not node.trouble]

    @property
    def ready(self) -> list[NodeState]:
        return [node for node in self.usable if node.has_offered]

    @property
    def any_was_ready(self) -> bool:
        return any(node.was_ready for node in self.nodes.values())

    def reset(self) -> None:
        """The usable nodes will offer their workers again."""
        self.wanted, self.patient = None, True
        for node in self.nodes.values():
            node.joined, node.was_ready = set(), False
        for node in self.usable:
            node.workers, node.has_offered = {}, False

    def wanted_on(self, node: NodeState) -> list[str]:
        return [
            name for name in node.workers if not node.trouble and (self.wanted is None or name in self.wanted)
        ]

    def refresh(self, node: NodeState) -> None:
        node.was_ready |= node.has_offered and node.joined >= set(self.wanted_on(node))

    @property
    def is_settled(self) -> bool:
        """Whether the script may go on. A node that was ready, and has gone since, is no ground for that."""
        readiness = [node.was_ready for node in self.usable]
        return any(readiness) and (not self.patient or all(readiness))

    @property
    def is_starved(self) -> bool:
        """Whether workers are wanted and offered, and yet none is there."""
        return not any(node.joined for node in self.usable) and any(map(self.wanted_on, self.usable))

    @property
    def overdue(self) -> list[str]:
        return [] if self.patient else [node.name for node in self.usable if not node.was_ready]

    def to_blame(self, control_node: str) -> list[NodeState]:
        """What goes wrong on every node is not the nodes' fault."""
        sound = {node.name for node in self.nodes.values() if node.was_ready and node.trouble not in _BLAMED}
        # The control node is not reached like the others, so it vouches for none of them, if there are several.
        reachable = bool(sound - {control_node}) or len(self.nodes) == 2
        return [
            node
            for node in self.nodes.values()
            if sound and node.trouble in _BLAMED and (reachable or node.trouble != "unreachable")
        ]

    @property
    def undelivered(self) -> list[str]:
        return [f"on {node.name}, {node.undelivered}" for node in self.nodes.values() if node.undelivered]

    def silent(self, control_node: str) -> list[NodeState]:
        """Those that may have had files for ``stage_out``, and have not said that they are home."""
        worked = (node for node in self.nodes.values() if node.has_worked or node.name == control_node)
        return [node for node in worked if node.unmatched is None]

    def unmatched_notes(self) -> list[str]:
        return unmatched_notes([node.unmatched for node in self.nodes.values() if node.unmatched is not None])

    def roster(self, dashboard: DashboardAddress) -> Roster:
        counted = [node for node in self.usable if node.was_ready or self.patient]
        return Roster(
            workers={name: size for node in self.usable for name, size in node.workers.items()},
            scaled=self.wanted is not None,
            connected=sum(len(node.joined) for node in self.usable),
            expected=sum(len(self.wanted_on(node)) for node in counted),
            dashboard=dashboard,
            nodes=[node.name for node in self.ready],
        )
