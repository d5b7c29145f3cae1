"""What a run's earlier attempts tell about a file's date."""

from collections.abc import Callable
from functools import cached_property

from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.history import History

_SECOND = 10**9
# Files get their dates from a clock that may lag by a tick.
_TICK = 2 * 10**7


class Past:
    """Dates are in nanoseconds. The history is read only if a question is asked."""

    def __init__(self, read_history: Callable[[], History], attempt: int) -> None:
        self._read_history, self.attempt = read_history, attempt

    @cached_property
    def _attempts(self) -> list[Attempt]:
        return [own for own in self._read_history().attempts if own.number <= self.attempt]

    @cached_property
    def _periods(self) -> dict[int, tuple[float, float]]:
        periods = {}
        for own in self._attempts:
            if own.started:
                # Files still come home between the verdict and the end.
                end = own.ended.time if own.ended else own.end or 0
                last = float("inf") if own.number == self.attempt else end * _SECOND
                periods[own.number] = ((own.start or 0) * _SECOND - _TICK, last)
        return periods

    def is_during_an_attempt(self, date: int) -> bool:
        return any(start <= date <= end for start, end in self._periods.values())

    def is_after_start(self, attempt: int, date: int) -> bool:
        return date > self._periods[attempt][0]

    def is_after_end(self, attempt: int, date: int) -> bool:
        return date > self._periods[attempt][1]

    def lost_a_node(self, attempt: int) -> bool:
        (own,) = (own for own in self._attempts if own.number == attempt)
        return bool(own.node_troubles) or not own.ended

    def is_vouched_for(self, attempt: int) -> bool:
        """Whether the user has said that its results hold with today's code and packages."""
        code, vouched = 1, False
        for own in self._attempts:
            if resume := own.resumed:
                if own.number > attempt:
                    # The word given for one version of the code does not extend to the next.
                    vouched = resume.keep_results or (vouched and resume.code == code)
                code = resume.code
        return vouched
