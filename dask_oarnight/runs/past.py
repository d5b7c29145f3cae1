"""What a run's earlier attempts tell about a file's date."""

from collections.abc import Callable
from functools import cached_property

from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.history import History

_SECOND = 10**9
# Files get their dates from a clock that may lag by a tick.
TICK = 2 * 10**7


class Past:
    """Dates are in nanoseconds. ``attempt`` is the one that is running, or 0. The history is read only if needed."""

    def __init__(self, read_history: Callable[[], History], attempt: int) -> None:
        self._read_history, self.attempt = read_history, attempt

    @cached_property
    def history(self) -> History:
        return self._read_history()

    @cached_property
    def _attempts(self) -> list[Attempt]:
        return [own for own in self.history.attempts if own.number <= (self.attempt or own.number)]

    @cached_property
    def _periods(self) -> dict[int, tuple[float, float]]:
        periods = {}
        for own in self._attempts:
            if own.started:
                # Files still come home between the verdict and the end.
                end = own.ended.time if own.ended else own.end or 0
                last = float("inf") if own.number == self.attempt else end * _SECOND
                periods[own.number] = ((own.start or 0) * _SECOND - TICK, last)
        return periods

    @cached_property
    def _holds(self) -> list[tuple[float, float]]:
        """The periods in which the user, and not the run, was at work on the files."""
        periods = []
        for own in self._attempts:
            ends = [restart.time for restart in own.restarts]
            ends.append(own.verdict.time if own.verdict else float("inf"))
            for hold, end in zip(own.holds, ends, strict=False):
                periods.append((hold.time * _SECOND, min(end * _SECOND, self._periods[own.number][1])))
        return periods

    def attempt_at(self, date: int) -> int | None:
        if any(start < date < end for start, end in self._holds):
            return None
        during = (number for number, (start, end) in self._periods.items() if start <= date <= end)
        return max(during, default=None)

    def is_during_an_attempt(self, date: int) -> bool:
        return self.attempt_at(date) is not None

    def ended_after(self, date: int) -> list[int]:
        return [number for number, (_, end) in self._periods.items() if end > date]

    def is_after_start(self, attempt: int, date: int) -> bool:
        return date > self._periods[attempt][0]

    def is_after_end(self, attempt: int, date: int) -> bool:
        return date > self._periods[attempt][1]

    def lost_a_node(self, attempt: int) -> bool:
        (own,) = (own for own in self._attempts if own.number == attempt)
        return bool(own.node_troubles) or not own.ended

    def vouched_version(self, attempt: int, ran: float = float("inf")) -> int | None:
        """The newest version of the code with which the user has said that the attempt's results hold.

        ``ran`` is the version that the attempt ran last, if known: it may have been updated after that.
        """
        later = [o for o in self.history.orders(self.attempt) if o.attempt > attempt or o.code > ran]
        return max((order.code for order in later if order.keep_results), default=None)

    def is_vouched_for(self, attempt: int) -> bool:
        """Whether that word was given for today's code and packages. It does not extend to the next version."""
        return self.vouched_version(attempt) == self.history.code_version(self.attempt)
