"""Reservations, such as for maintenance, that leave a job too few nodes; and the gap in which it can run. Pure."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import tzinfo

from dask_oarnight import text
from dask_oarnight.backends.base import Busy, Window
from dask_oarnight.backends.slurm import parsing
from dask_oarnight.options.request import Request
from dask_oarnight.planning.durations import MINUTE

# A shorter gap is not worth an attempt, unless the window is short too.
_LEAST_GAP = 30 * MINUTE


@dataclass(frozen=True, order=True)
class Closure:
    """A time in which the job cannot run."""

    start: int
    end: int
    name: str


def closures(
    reservations: Iterable[Mapping[str, str]], hosts: Collection[str], needed: int
) -> Iterator[Closure]:
    """From ``scontrol show reservation``. ``hosts`` are those that suit the job."""
    for each in reservations:
        takes_whole_nodes = "CoreIDs" not in each and "MAGNETIC" not in each.get("Flags", "")
        left = set(hosts).difference(parsing.host_names(each.get("Nodes", "")))
        if takes_whole_nodes and len(left) < needed <= len(hosts):
            yield Closure(int(each["StartTime"]), int(each["EndTime"]), each["ReservationName"])


def _gaps(start: int, end: int, closed: Iterable[Closure]) -> Iterator[tuple[int, int]]:
    for closure in closed:
        yield start, closure.start
        start = max(start, closure.end)
    yield start, end


def fit(window: Window, request: Request, known: Iterable[Closure], zone: tzinfo) -> Window:
    """The first gap that holds the whole job, or else the longest. Raises ``Busy``."""
    closed = sorted(each for each in known if each.end > window.start)
    if not closed or closed[0].start >= window.end:
        return window
    first = closed[0]
    cause = (
        f"Reservation {first.name} takes the nodes from {text.moment(first.start, zone)} "
        f"to {text.moment(first.end, zone)}"
    )
    deadline = window.deadline or max(each.end for each in closed) + window.walltime
    gaps = [(start, min(end, deadline)) for start, end in _gaps(window.start, deadline, closed)]
    gaps = [(start, end) for start, end in gaps if start <= (window.last_start or deadline)]
    least = window.walltime if request.walltime else min(_LEAST_GAP, math.ceil(window.walltime / 2))
    usable = [(start, min(end, start + window.walltime)) for start, end in gaps if end - start >= least]
    if not usable:
        minutes = max(end - start for start, end in gaps) // MINUTE - 5
        shorter = f"Give walltime='{minutes // 60}:{minutes % 60:02}', or book" if minutes > 0 else "Book"
        raise Busy(f"{cause}, so the job could not run in its window. {shorter} a later one.", first.end)
    # With no deadline, a later gap is always long enough, and may be days away.
    start, end = max(usable, key=lambda gap: gap[1] - gap[0]) if window.deadline else usable[0]
    note = f"{cause}, so the job runs {'before' if start < first.start else 'after'} that."
    return replace(window, start=start, end=end, notes=(*window.notes, note))
