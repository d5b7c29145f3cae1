"""The states of an attempt, and their order."""

from enum import Enum
from typing import NamedTuple


class Status(str, Enum):
    """It compares equal to its name."""

    QUEUED = "QUEUED"
    BOOKED = "BOOKED"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    INTERRUPTED = "INTERRUPTED"
    TIMED_OUT = "TIMED_OUT"
    CANCELLED = "CANCELLED"

    def __str__(self) -> str:
        return self.value


class State(NamedTuple):
    """An attempt is in the highest state that its events reach. Hosts' clocks differ, so their order never counts."""

    rank: int
    # Whether another attempt may follow without the user.
    is_cut_short: bool = False


_FINAL = 3
STATES = {
    Status.QUEUED: State(0),
    Status.BOOKED: State(1),
    Status.RUNNING: State(2),
    Status.COMPLETED: State(_FINAL),
    Status.FAILED: State(_FINAL),
    Status.CANCELLED: State(_FINAL),
    Status.INTERRUPTED: State(_FINAL, is_cut_short=True),
    Status.TIMED_OUT: State(_FINAL, is_cut_short=True),
}
LIVE = frozenset(status for status, state in STATES.items() if state.rank < _FINAL)
CUT_SHORT = frozenset(status for status, state in STATES.items() if state.is_cut_short)
