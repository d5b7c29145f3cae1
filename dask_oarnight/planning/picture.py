"""The free nodes of the coming nights, drawn for a terminal."""

from collections.abc import Iterator

from dask_oarnight.planning.calendar import MORNING_MARGIN, ONE_DAY, Calendar
from dask_oarnight.planning.slots import Availability, Demand, Search

_NIGHTS_SHOWN, _BAR = 7, 28


def free_nodes(availability: Availability, calendar: Calendar, now: int) -> Iterator[str]:
    clusters = sorted({host.cluster for host in availability.hosts})
    search = Search(availability, [Demand(cluster, 0, None) for cluster in clusters])
    rows: list[list[str]] = [[] for _ in clusters]
    for offset in range(_NIGHTS_SHOWN):
        day = calendar.tonight(now) + offset * ONE_DAY
        start, end = max(calendar.night(day).start, now), calendar.night(day).end - MORNING_MARGIN
        step = (end - start) // _BAR
        slices = [search.free_hosts(start + i * step, start + (i + 1) * step) for i in range(_BAR)]
        for index, (all_night, total) in enumerate(
            zip(search.free_hosts(start, end), search.capacity(), strict=True)
        ):
            bar = "".join(_shade(len(free[index]), total) for free in slices)
            rows[index].append(f"  {day:%a %m-%d}  |{bar}|  {len(all_night)} of {total} free all night")
    yield f"\nFree nodes, {calendar.day_end:%H:%M} to {calendar.day_start:%H:%M} ('#' all, '+' most, '.' some, ' ' none)"
    for cluster, lines in zip(clusters, rows, strict=True):
        yield cluster or "nodes"
        yield from lines


def _shade(free: int, total: int) -> str:
    return " " if not free else "#" if free == total else "+" if 2 * free >= total else "."
