"""From a wish to a legal, free window; or to the reason why there is none, and what would work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dask_oarnight import text
from dask_oarnight.errors import NoRoom, Refused
from dask_oarnight.planning.calendar import Period
from dask_oarnight.planning.durations import MINUTE
from dask_oarnight.planning.policy import DAYTIME_ALLOWANCE, Policy
from dask_oarnight.planning.reservation import Span, When, spans
from dask_oarnight.planning.slots import Availability, Demand, Search, Slot


@dataclass(frozen=True)
class Wish:
    """When, for how long and on which nodes the user would like to run."""

    when: When
    walltime: int | None
    demands: Sequence[Demand]


class Planner:
    """Plans for a job submitted at ``now``."""

    def __init__(self, wish: Wish, availability: Availability, policy: Policy, now: int) -> None:
        self._wish, self._availability, self._policy, self._now = wish, availability, policy, now
        self._search = Search(availability, wish.demands)

    def choose(self, not_before: int = 0) -> tuple[Slot, Span]:
        self._check_capacity()
        found, rule = self._first_legal(self._wish.when, self._wish.walltime, not_before)
        if found:
            return found
        if rule:
            raise Refused(
                f"The {self._policy.name} usage policy forbids this window: {rule}. "
                f"{self._ways_out(self._shorter(), self._later())} policy='none' turns the check off."
            )
        raise NoRoom(f"{self._shortage()} {self._ways_out(self._fewer(), self._shorter(), self._later())}")

    def _check_capacity(self) -> None:
        for demand, capacity in zip(self._wish.demands, self._search.capacity(), strict=True):
            clusters = sorted(name for name in self._availability.cluster_cores if name)
            if demand.cluster and clusters and demand.cluster not in clusters:
                hint = text.suggestion(demand.cluster, clusters) or f" It has {text.some_of(clusters, 20)}."
                raise Refused(f"This site has no cluster {demand.cluster!r}.{hint}")
            if capacity < demand.least:
                where = f" of {demand.cluster}" if demand.cluster else ""
                way_out = f"Ask for {capacity} at most, or relax" if capacity else "Relax"
                raise Refused(
                    f"There are not enough resources for {text.count(demand.least, 'node')}{where}: "
                    f"{capacity} in service match the request. {way_out} cluster, properties, cores or gpus."
                )

    def _first_legal(
        self, when: When, walltime: int | None, not_before: int = 0
    ) -> tuple[tuple[Slot, Span] | None, str | None]:
        """The first slot that is free and legal, or else the rule that stood in the way."""
        rule, lawful = None, False
        for span in spans(when, walltime, self._policy, self._now):
            broken = self._policy.broken_rule(Period(span.first, span.first + span.longest), self._now)
            slot = None if broken else self._search.best(span.starting_from(not_before))
            if slot and not (broken := self._broken_rule(slot)):
                return (slot, span), None
            rule, lawful = rule or broken, lawful or not broken
        longest = self._policy.max_walltime
        if walltime and longest and walltime > longest:
            rule = self._policy.broken_rule(Period(0, walltime), self._now)
        elif walltime and when.kind == "earliest" and not (rule or lawful):
            rule = f"no night or weekend lasts {text.duration(walltime)}"
        return None, None if lawful else rule

    def _broken_rule(self, slot: Slot) -> str | None:
        window, availability, policy = Period(slot.start, slot.end), self._availability, self._policy
        if rule := policy.broken_rule(window, self._now):
            return rule
        cores: Counter[str] = Counter()
        for hosts in slot.hosts:
            for host in hosts:
                cores[host.cluster] += round(host.cores_per_part * availability.parts_per_node)
        for daytime, seconds in policy.charged_seconds(window, self._now).items():
            for cluster in sorted(cores.keys() & availability.cluster_cores.keys()):
                left = DAYTIME_ALLOWANCE * availability.cluster_cores[cluster] - sum(
                    job.cores_by_cluster.get(cluster, 0)
                    * policy.charged_seconds(Period(job.start, job.end), job.submitted).get(daytime, 0)
                    for job in availability.own_jobs
                )
                if cores[cluster] * seconds > left:
                    return (
                        f"the daytime allowance on {cluster or 'this cluster'} leaves "
                        f"{text.duration(max(left, 0) // cores[cluster])} for {cores[cluster]} cores that day"
                    )
        return None

    def _shortage(self) -> str:
        when, zone = self._wish.when, self._policy.calendar.zone
        nodes = text.count(sum(demand.least for demand in self._wish.demands), "node")
        length = f" for {text.duration(self._wish.walltime)}" if self._wish.walltime else ""
        if when.kind == "earliest" or when.or_later:
            return f"No window of the next six weeks has {nodes} free{length}."
        start = text.moment(when.start, zone)
        where = f"at {start}" if when.kind == "moment" else f"in the {when.kind} that starts {start}"
        return f"There is no room for {nodes}{length} {where}."

    @staticmethod
    def _ways_out(*ways: str | None) -> str:
        found = [way for way in ways if way]
        return f"What would work: {'; or '.join(found)}." if found else "Ask for fewer nodes or less time."

    def _fewer(self) -> str | None:
        if len(self._wish.demands) > 1:
            return None
        wish = replace(self._wish, demands=[replace(self._wish.demands[0], least=1)])
        planner = Planner(wish, self._availability, self._policy, self._now)
        found, _ = planner._first_legal(wish.when, wish.walltime)
        return f"nodes={found[0].nodes}" if found else None

    def _shorter(self) -> str | None:
        """The longest walltime, in whole minutes, that the same reservation can have."""
        when = self._wish.when
        first = next(spans(when, self._wish.walltime, self._policy, self._now), None)
        fits, too_long = 0, (self._wish.walltime or (first.longest if first else 0)) // MINUTE + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            found, _ = self._first_legal(when, middle * MINUTE)
            fits, too_long = (middle, too_long) if found else (fits, middle)
        return f"walltime='{fits // 60}:{fits % 60:02}'" if fits else None

    def _later(self) -> str | None:
        when = self._wish.when
        later = When("earliest", when.start) if when.kind == "moment" else replace(when, or_later=True)
        found, _ = self._first_legal(later, self._wish.walltime)
        if not found:
            found, _ = self._first_legal(When("earliest", when.start), self._wish.walltime)
        if not found:
            return None
        slot, zone = found[0], self._policy.calendar.zone
        minutes = (slot.end - slot.start) // MINUTE
        length = "" if self._wish.walltime else f", walltime='{minutes // 60}:{minutes % 60:02}'"
        return f"reservation='{text.typed_moment(slot.start, zone)}'{length}"
