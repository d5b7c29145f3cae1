"""Tells a faulty node from a faulty task. Pure."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dask_oarnight.runs.worker_names import node_of

_LEAST_STRIKES = 3
# How unlikely a run of failures must be, for a task that fails as often as it does on the other nodes.
_CHANCE = 1e-5


@dataclass(eq=False)
class Failure:
    """One try of a task that failed."""

    worker: str
    kind: str
    cause: str
    # Whether the same task then succeeded on another node.
    confirmed: bool = False
    # The runs of failures that it is part of.
    streaks: list["_Streak"] = field(default_factory=list)

    @property
    def node(self) -> str:
        return node_of(self.worker)


@dataclass
class _Streak:
    """Confirmed failures of one kind of task in one place. A success there breaks it."""

    strikes: int = 0
    # With those that no other node has disproved.
    failures: int = 0
    broken: bool = False


class FaultDetector:
    """Streaks are kept per node, and per worker too: one bad GPU hides among its node's good ones."""

    def __init__(self) -> None:
        self._streaks: dict[tuple[str, str], _Streak] = {}
        self._successes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._failures: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def failed(self, worker: str, kind: str, cause: str) -> Failure:
        failure = Failure(worker, kind, cause)
        failure.streaks = [
            self._streaks.setdefault((place, kind), _Streak()) for place in (worker, failure.node)
        ]
        self._failures[kind][failure.node] += 1
        for streak in failure.streaks:
            streak.failures += 1
        return failure

    def fails_alone(self, failure: Failure) -> bool:
        """Whether it is one of a run of failures in one place, of a kind that has failed on no other node."""
        is_alone = self._failures[failure.kind].keys() == {failure.node}
        return is_alone and any(streak.failures >= _LEAST_STRIKES for streak in failure.streaks)

    def succeeded(self, worker: str, kind: str) -> None:
        # Kinds that never failed cost nothing.
        if kind in self._failures:
            node = node_of(worker)
            self._successes[kind][node] += 1
            for place in (worker, node):
                streak = self._streaks.pop((place, kind), None)
                if streak:
                    streak.broken = True

    def confirm(self, failure: Failure) -> int:
        """The failed task succeeded elsewhere. Returns the number of strikes if they condemn the node, else 0."""
        if failure.confirmed:
            return 0
        failure.confirmed = True
        for streak in failure.streaks:
            streak.strikes += 1
        strikes = max((streak.strikes for streak in failure.streaks if not streak.broken), default=0)
        failed, succeeded = (
            counts[failure.kind].total() - counts[failure.kind][failure.node]
            for counts in (self._failures, self._successes)
        )
        rate_elsewhere = (failed + 1) / (failed + succeeded + 2)
        return strikes if strikes >= _LEAST_STRIKES and rate_elsewhere**strikes < _CHANCE else 0
