"""Finds the window for a request on one site."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from dask_oarnight import backends, text
from dask_oarnight.backends.base import Backend, Busy, Window
from dask_oarnight.errors import BackendDown, BadInput, NoRoom, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period
from dask_oarnight.planning.durations import MINUTE, WEEK
from dask_oarnight.planning.picture import free_nodes
from dask_oarnight.planning.planner import Planner, Wish
from dask_oarnight.planning.policy import load_policy
from dask_oarnight.planning.reservation import SEARCH_HORIZON, Span, When, parse_reservation
from dask_oarnight.planning.slots import Availability, Demand, NodeSchedule, Search, Slot
from dask_oarnight.runs.bad_nodes import BadNodes
from dask_oarnight.tracking import predecessors

# A start that has passed when the scheduler sees it moves, and the end with it.
_SLIP = 20
# An unreserved job waits for a scheduler pass, and must end a minute before its deadline.
_BATCH_SLACK, _LEAST_BATCH_SLACK = 5 * MINUTE, 3 * MINUTE


class WindowSummary(TypedDict):
    """A window as ``--json`` shows it."""

    start: str | None
    end: str | None
    nodes: int
    site: str
    booking: str


class Outlook(WindowSummary):
    """With what ``plan`` says of it."""

    notes: list[str]
    lines: list[str]


class WindowFinder:
    """Joins a request, a site's policy and its batch system."""

    def __init__(self, request: Request, backend_name: str, backend: Backend | None = None) -> None:
        self.request = request
        self.state_directory = Path(request.state_directory or "")
        self.backend = backend or backends.load(backend_name, self.state_directory)
        self.backend.named_site = request.site[0] if len(request.site) == 1 else None
        self.site = self.backend.named_site or self.backend.site()
        policy = load_policy(request.policy, self.backend.platform())
        self.policy = policy.for_job(request.queue, request.booking == "besteffort")
        self.zone = self.policy.calendar.zone
        # What the last search saw.
        self.availability = Availability([])

    def when(self, now: int, reservation: str | None = None) -> When:
        try:
            when = parse_reservation(reservation or self.request.reservation, now, self.policy.calendar)
        except BadInput as error:
            raise BadInput(f"reservation: {error}") from None
        if when.kind == "moment" and when.start < now - MINUTE:
            raise BadInput(
                f"reservation: {text.moment(when.start, self.zone)} is in the past. "
                "Give a later time, or 'now', 'tonight' or 'earliest'."
            )
        return when

    def describe(self, window: Window) -> WindowSummary:
        return {
            "start": text.iso(window.start, self.zone),
            "end": text.iso(window.end, self.zone),
            "nodes": window.nodes,
            "site": self.site,
            "booking": window.booking,
        }

    def outlook(self, asked: int, at: str | None, notes: list[str]) -> Outlook:
        """The window that would be booked, now or at a moment, with what ``plan`` says of it."""
        now = self.moment(asked, at)
        if self.request.job:
            raise BadInput("job: there is no window to plan in a job that you hold. Leave it out.")
        window = self.find(self.when(now), now if at else None)
        if self.availability.blind:
            notes = [*notes, f"Whether the nodes are free then is not known: {self.availability.blind}"]
        lines = [
            f"Start    {text.moment(window.start, self.zone)}",
            f"End      {text.moment(window.end, self.zone)} ({text.duration(window.walltime)})",
            f"Nodes    {window.nodes} at {self.site}",
            f"Booking  {window.booking}, under policy {self.policy.name}",
        ]
        notes = [*notes, *window.notes]
        return {**self.describe(window), "notes": notes, "lines": [*lines, *self.picture(now)]}

    def moment(self, now: int, at: str | None) -> int:
        try:
            return parse_reservation(at, now, self.policy.calendar).start if at else now
        except BadInput as error:
            raise BadInput(f"--at: {error}") from None

    def picture(self, now: int) -> list[str]:
        known = self.backend.real_nodes and not self.availability.blind
        return list(free_nodes(self.availability, self.policy.calendar, now)) if known else []

    def bad_nodes(self) -> tuple[str, ...]:
        listed = BadNodes(self.state_directory).current() if self.backend.real_nodes else []
        return tuple(node.host for node in listed)

    def find(
        self,
        when: When,
        now: int | None = None,
        *,
        not_before: int = 0,
        most: int | None = None,
        avoid_bad_nodes: bool = True,
    ) -> Window:
        """The window to ask for. ``not_before`` and ``most`` carry what earlier refusals taught."""
        if self.request.after:
            since = self._end_of_predecessors()
            when, not_before = _following(when, since), max(not_before, since)
        excluded = self.bad_nodes() if avoid_bad_nodes else ()
        self._read_availability(max(when.start, now or int(time.time())), excluded)
        now = now or int(time.time())
        wish = Wish(when, self.request.walltime, self._demands(most))
        try:
            return replace(self._fitted_window(wish, now, not_before), excluded=excluded)
        except Refused as error:
            if excluded:
                error.args = (f"{error} Left out as bad ('oarnight nodes'): {text.some_of(excluded)}.",)
            raise

    def _end_of_predecessors(self) -> int:
        """Of those that have a job."""
        ahead = predecessors.unfinished(self.state_directory, self.request.after, time.time())
        return math.ceil(max((other.end for other in ahead), default=0))

    def _read_availability(self, start: int, excluded: tuple[str, ...]) -> None:
        # The allowance counts the user's jobs since that morning.
        period = Period(start - 24 * 60 * MINUTE, start + SEARCH_HORIZON + 2 * WEEK)
        try:
            self.availability = self.backend.availability(self.request, period, excluded)
        except BackendDown as error:
            hosts = [
                NodeSchedule(f"{demand.cluster}-{number}", demand.cluster or "", [[]])
                for demand in self._demands(None)
                for number in range(demand.most or demand.least)
            ]
            self.availability = Availability(hosts, blind=str(error))

    def _demands(self, most: int | None) -> list[Demand]:
        nodes = self.request.nodes
        if nodes.by_cluster:
            return [Demand(cluster, size, size) for cluster, size in nodes.by_cluster]
        return [Demand(self.request.cluster, nodes.least, most or nodes.most)]

    def _fitted_window(self, wish: Wish, now: int, not_before: int) -> Window:
        try:
            return self.backend.fit(self.request, self._window(wish, now, not_before), self.zone)
        except Busy as error:
            may_wait = wish.when.or_later or wish.when.kind == "earliest"
            if not may_wait or not error.could_start or error.could_start <= not_before:
                raise
            return self._fitted_window(wish, now, error.could_start)

    def _window(self, wish: Wish, now: int, not_before: int) -> Window:
        when = wish.when
        at_once = when.kind == "earliest" or (when.relative and when.start <= now)
        unreserved = self.request.booking != "reserve" and self._booking(when.start, now) != "reserve"
        open_ended = self.request.booking == "besteffort" or (
            unreserved and at_once and not self.policy.night_rule
        )
        try:
            slot, span = self._slot(wish, self.availability, now, not_before)
        except NoRoom:
            if not open_ended:
                raise
            # The job will wait in the queue until its nodes are free.
            idle = [replace(host, parts=[[]] * len(host.parts)) for host in self.availability.hosts]
            least = replace(wish, demands=[replace(demand, most=demand.least) for demand in wish.demands])
            slot, span = self._slot(least, replace(self.availability, hosts=idle), now, 0)
        window = Window(slot.start, slot.end, tuple(map(len, slot.hosts)), self._booking(slot.start, now))
        if window.booking == "reserve":
            return window
        if open_ended:
            start = max(when.start, now)
            return replace(window, start=start, end=start + window.walltime)
        return self._held(window, when, span, now)

    def _slot(self, wish: Wish, availability: Availability, now: int, not_before: int) -> tuple[Slot, Span]:
        slot, span = Planner(wish, availability, self.policy, now).choose(not_before)
        if slot.start < now + _SLIP:
            free = Search(availability, wish.demands).free_hosts(slot.start, slot.end + _SLIP)
            if any(len(hosts) < len(needed) for hosts, needed in zip(free, slot.hosts, strict=True)):
                return Planner(wish, availability, self.policy, now + _SLIP).choose(not_before)
        return slot, span

    def _booking(self, start: int, now: int) -> str:
        booking, queue, policy = self.request.booking, self.request.queue, self.policy
        if booking == "besteffort" and not policy.besteffort:
            raise Refused("Your access level has no besteffort jobs. Use booking='auto'.")
        if booking == "reserve" and queue in policy.batch_queues and start - now > policy.imminent:
            raise Refused(
                f"The {queue} queue takes no advance reservation. Use booking='batch', "
                "or policy='none' if your group has priority p1."
            )
        if booking == "auto":
            allowed = (
                self.backend.reserves and queue not in policy.batch_queues and policy.max_reservations != 0
            )
            return "reserve" if allowed else "batch"
        return booking

    def _held(self, window: Window, when: When, span: Span, now: int) -> Window:
        """Give an unreserved job the deadline that holds it to its window."""
        calendar = self.policy.calendar
        off = calendar.time_off(window.start)
        deadline = max(window.end + _BATCH_SLACK, 0 if when.kind == "moment" else min(span.limit, off.end))
        if self.policy.night_rule:
            boundary = off.end if window.start >= off.start else off.start
            deadline = min(deadline, boundary) if window.end <= boundary else deadline
        if deadline - window.end < _LEAST_BATCH_SLACK:
            raise Refused(
                f"A batch job of {text.duration(window.walltime)} would never be sure to end by "
                f"{text.moment(deadline, self.zone)}. Shorten walltime by 5 minutes, or use booking='reserve'."
            )
        tonight = when.kind == "night" and window.start < calendar.night(calendar.tonight(now)).end
        site_night = tonight and self.policy.name == "grid5000" and self.policy.night_rule
        site_night = site_night and calendar.is_working(calendar.tonight(now))
        # The site would start it at nightfall, whatever it has to wait for.
        site_night = site_night and not self.request.after
        moves = self.backend.moves_job(self.request)
        site_night = site_night if moves is None else moves
        return replace(
            window, deadline=deadline, last_start=max(span.last, window.start), site_night=site_night
        )


def _following(when: When, since: int) -> When:
    """For a run that must wait for others, the window that was asked for is only the first that will do."""
    if when.kind in ("night", "weekend"):
        return replace(when, or_later=True)
    is_in_time = when.start >= max(since, time.time() - MINUTE)
    return when if is_in_time else When("earliest", max(when.start, since))
