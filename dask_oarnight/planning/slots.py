"""Slot search: when are enough nodes free for long enough?

Each query turns the free gaps into ranges of possible starts and sweeps over their ends, so its cost is
that of sorting the bookings.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dask_oarnight.planning.reservation import Span

FOREVER = 2**62
# Both ends belong to a range.
Range = tuple[int, int]


@dataclass(frozen=True)
class NodeSchedule:
    """A node, and when each of its parts is taken."""

    name: str
    cluster: str
    # The start and end of the bookings on each part that is booked as one: the node, a core, a GPU.
    parts: Sequence[Sequence[Range]]
    cores_per_part: float = 1


@dataclass(frozen=True)
class OwnJob:
    """One of the user's jobs, which counts against the policy's limits."""

    start: int
    end: int
    submitted: int
    cores_by_cluster: dict[str, int]


@dataclass(frozen=True)
class Availability:
    """The usable hosts that match a request, and what is booked on them."""

    hosts: Sequence[NodeSchedule]
    parts_per_node: int = 1
    # The batch system's idle time before and after another job, and the shortest gap that it fills.
    gap_before: int = 0
    gap_after: int = 0
    shortest_gap: int = 0
    # Whole clusters, dead nodes included, and the user's jobs on them: the daytime allowance needs both.
    cluster_cores: dict[str, int] = field(default_factory=dict)
    own_jobs: Sequence[OwnJob] = ()
    # Why bookings are missing, if they are.
    blind: str | None = None


@dataclass(frozen=True)
class Demand:
    """A range of nodes from one cluster, or from any."""

    cluster: str | None
    least: int
    most: int | None


@dataclass(frozen=True)
class Slot:
    """A stretch of time, with the hosts that are free for each demand."""

    start: int
    end: int
    # Per demand, hosts that are free for it. The batch system may pick others.
    hosts: tuple[tuple[NodeSchedule, ...], ...]

    @property
    def nodes(self) -> int:
        return sum(map(len, self.hosts))


def _depths(ranges: Iterable[Range]) -> Iterator[tuple[int, int]]:
    """Each moment at which the number of overlapping ranges changes, with the new number."""
    steps: defaultdict[int, int] = defaultdict(int)
    for first, last in ranges:
        steps[first] += 1
        steps[last + 1] -= 1
    depth = 0
    for moment in sorted(steps):
        depth += steps[moment]
        yield moment, depth


def _covered(ranges: Iterable[Range], times: int) -> list[Range]:
    """Where at least ``times`` of the ranges overlap."""
    covered, since = [], None
    for moment, depth in _depths(ranges):
        if since is None and depth >= times:
            since = moment
        elif since is not None and depth < times:
            covered.append((since, moment - 1))
            since = None
    return covered


class _FreeTime:
    """The gaps on one host."""

    def __init__(self, host: NodeSchedule, availability: Availability) -> None:
        self.host = host
        self._needed = availability.parts_per_node
        self._parts = [self._gaps(bookings, availability) for bookings in host.parts]

    @staticmethod
    def _gaps(bookings: Sequence[Range], availability: Availability) -> tuple[list[int], list[int]]:
        before, after, shortest = availability.gap_before, availability.gap_after, availability.shortest_gap
        opens, closes, free_from = [], [], 0
        for start, end in sorted(bookings):
            if start - free_from > shortest:
                opens.append(free_from)
                closes.append(start - before)
            if end + after > free_from:
                free_from = end + after
        return [*opens, free_from], [*closes, FOREVER]

    def starts(self, length: int, first: int, last: int) -> list[Range]:
        """When, from ``first`` to ``last``, a job of that length can start here."""
        ranges = []
        for opens, closes in self._parts:
            for index in range(bisect_left(closes, first + length), len(opens)):
                earliest, latest = opens[index], closes[index] - length
                if earliest > last:
                    break
                if earliest <= latest:
                    ranges.append((max(earliest, first), min(latest, last)))
        return ranges if len(self._parts) == self._needed == 1 else _covered(ranges, self._needed)


class Search:
    """Looks for slots in an availability."""

    def __init__(self, availability: Availability, demands: Sequence[Demand]) -> None:
        self._demands = demands
        self._pools = [
            [
                _FreeTime(host, availability)
                for host in availability.hosts
                if demand.cluster in (None, host.cluster) and len(host.parts) >= availability.parts_per_node
            ]
            for demand in demands
        ]

    def capacity(self) -> list[int]:
        """Per demand, how many hosts could serve it on an empty cluster."""
        return [len(pool) for pool in self._pools]

    def free_hosts(self, start: int, end: int) -> list[list[NodeSchedule]]:
        return [
            [free.host for free in pool if free.starts(end - start, start, start)] for pool in self._pools
        ]

    def best(self, span: Span) -> Slot | None:
        """The longest slot in the span; then the one with most nodes, if the span is patient; then the first."""
        if not self._starts(span, span.shortest):
            return None
        length, too_long = span.shortest, span.longest + 1
        while too_long - length > 1:
            # The full length usually fits, so it is tried first.
            middle = span.longest if too_long > span.longest else (length + too_long) // 2
            length, too_long = (middle, too_long) if self._starts(span, middle) else (length, middle)
        start = self._starts(span, length)[0][0]
        demand = self._demands[0]
        if span.patient and demand.most != demand.least:
            depths = _depths(self._host_starts(self._pools[0], span, length))
            start = max(depths, key=lambda step: min(step[1], demand.most or FOREVER))[0]
        free = zip(self.free_hosts(start, start + length), self._demands, strict=True)
        return Slot(start, start + length, tuple(tuple(hosts[: demand.most]) for hosts, demand in free))

    def _starts(self, span: Span, length: int) -> list[Range]:
        served = [
            starts
            for pool, demand in zip(self._pools, self._demands, strict=True)
            for starts in _covered(self._host_starts(pool, span, length), demand.least)
        ]
        return _covered(served, len(self._demands))

    @staticmethod
    def _host_starts(pool: list[_FreeTime], span: Span, length: int) -> list[Range]:
        last = min(span.last, span.limit - length)
        if last < span.first:
            return []
        return [starts for free in pool for starts in free.starts(length, span.first, last)]
