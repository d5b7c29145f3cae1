"""The slot search against brute force, and the policy against a minute-by-minute reading of its rules."""

import re
from dataclasses import replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_oarnight.errors import NoRoom, Refused
from dask_oarnight.planning.planner import Planner, Wish
from dask_oarnight.planning.policy import GRID5000, NO_POLICY
from dask_oarnight.planning.reservation import Span, parse_reservation
from dask_oarnight.planning.slots import Availability, Demand, NodeSchedule, OwnJob, Search

PARIS = ZoneInfo("Europe/Paris")
HOUR = 3600

bookings = st.lists(
    st.tuples(st.integers(1, 60), st.integers(1, 15)).map(lambda b: (b[0], sum(b))), max_size=4
)
hosts = st.lists(
    st.tuples(st.sampled_from("ab"), st.lists(bookings, min_size=1, max_size=3)), min_size=1, max_size=5
)
few = st.integers(1, 3)
demands = st.one_of(
    st.builds(lambda least, more: [Demand(None, least, more and least + more - 1)], few, st.none() | few),
    st.builds(lambda a, b: [Demand("a", a, a), Demand("b", b, b)], st.integers(1, 2), st.integers(1, 2)),
)


@settings(max_examples=400)
@given(hosts, st.integers(1, 2), demands, st.tuples(*[st.integers(0, 30)] * 5), st.booleans())
def test_the_search_equals_brute_force(described, parts, wanted, numbers, patient):
    availability = Availability(
        [NodeSchedule(str(n), *host) for n, host in enumerate(described)], parts, gap_before=2, gap_after=3
    )
    first, spread, shortest, stretch, slack = numbers
    span = Span(
        first, first + spread, shortest + 1, shortest + 1 + stretch, first + shortest + slack, patient
    )

    def free(demand, start, end):
        return sum(
            sum(all(end + 2 <= begin or start >= stop + 3 for begin, stop in part) for part in host.parts)
            >= parts
            for host in availability.hosts
            if demand.cluster in (None, host.cluster)
        )

    candidates = []
    for start in range(span.first, span.last + 1):
        for end in range(start + span.shortest, min(start + span.longest, span.limit) + 1):
            sizes = [min(free(demand, start, end), demand.most or 99) for demand in wanted]
            if all(size >= demand.least for size, demand in zip(sizes, wanted, strict=True)):
                candidates.append(((end - start, sum(sizes) * patient, -start), (start, end, sum(sizes))))
    slot = Search(availability, wanted).best(span)
    assert (slot and (slot.start, slot.end, slot.nodes)) == (max(candidates)[1] if candidates else None)


HOLIDAYS = {date(2026, *day) for day in [(4, 6), (5, 1), (5, 8), (5, 14), (5, 25), (11, 11), (12, 25)]}
HOLIDAYS.add(date(2027, 1, 1))


def is_legal(start, end, submitted, share):
    """Grid'5000's rules, read off the clock one minute at a time."""
    asked = datetime.fromtimestamp(submitted, PARIS)
    daytime, free_days = {}, set()
    for minute in range(start, end, 60):
        clock = datetime.fromtimestamp(minute, PARIS)
        day = clock.date()
        if day.weekday() > 4 or day in HOLIDAYS:
            continue
        if minute > start and (clock.hour, clock.minute) == (9, 0) and asked.date() < day:
            return False
        if minute > start and (clock.hour, clock.minute) == (19, 0):
            if (asked.date(), asked.hour) < (day, 17):
                return False
            free_days.add(day)
        daytime[day] = daytime.get(day, 0) + (9 <= clock.hour < 19)
    short = end - start <= HOUR and start - submitted < 600
    within = all(minutes * share <= 120 for day, minutes in daytime.items() if day not in free_days)
    return end - start <= 168 * HOUR and (short or within)


# Both clock changes, Easter, the holidays of May, 11 November and Christmas.
WEEKS = ["2026-03-25", "2026-04-01", "2026-04-29", "2026-05-11", "2026-10-21", "2026-11-08", "2026-12-22"]
moments = st.builds(
    lambda week, quarter: int(datetime.fromisoformat(week).replace(tzinfo=PARIS).timestamp()) + 900 * quarter,
    st.sampled_from(WEEKS),
    st.integers(0, 96 * 7),
)
reservations = st.sampled_from(
    ["tonight", "tomorrow night", "friday night", "weekend", "earliest", "now", "+3h", "+20h"]
)
walltimes = st.none() | st.integers(1, 70 * 4).map(lambda quarters: 900 * quarters)
minutes = st.lists(st.tuples(st.integers(0, 6000), st.integers(1, 1500)), max_size=3)


def must_be_granted(when, walltime, now, ends):
    """Windows that answer the request, as (start, legal until, free until). ``ends`` are the other jobs'."""
    if when.kind == "moment":
        # The default walltime is an hour, or the rest of a night or of a long weekend.
        return [(when.start, when.start + (walltime or HOUR), when.start + (walltime or 120 * HOUR))]
    if when.kind == "earliest":
        # A plain weekend after every other job.
        fridays = (datetime.fromtimestamp(now, PARIS) + timedelta(days) for days in range(14, 21))
        start = int(next(day for day in fridays if day.weekday() == 4).replace(hour=19, minute=0).timestamp())
        return [(start, start + (walltime or HOUR), start + (walltime or HOUR))]
    first, last = max(when.start, now), when.end - 300
    length = walltime or (last - first) // 2
    starts = [first, *(end + 60 for end in ends if end + 60 > first)]
    return [(start, start + length, start + length) for start in starts if start < start + length <= last]


@settings(max_examples=500)
@given(moments, reservations, walltimes, st.integers(1, 4), st.lists(minutes, min_size=4, max_size=4))
def test_every_window_offered_is_legal_and_no_legal_free_one_is_refused(
    now, reservation, walltime, nodes, booked
):
    busy = [[(now + 60 * start, now + 60 * (start + length)) for start, length in host] for host in booked]
    availability = Availability(
        [NodeSchedule(str(n), "a", [host]) for n, host in enumerate(busy)], 1, 60, 60, 0, {"a": 4}
    )
    when = parse_reservation(reservation, now, GRID5000.calendar)

    def is_free(start, end):
        return (
            sum(all(end + 60 <= begin or start >= stop + 60 for begin, stop in host) for host in busy)
            >= nodes
        )

    try:
        slot, _ = Planner(
            Wish(when, walltime, [Demand(None, nodes, nodes)]), availability, GRID5000, now
        ).choose()
    except (NoRoom, Refused):
        ends = [end for host in busy for _, end in host]
        for start, end, free_until in must_be_granted(when, walltime, now, ends):
            assert not (is_free(start, free_until) and is_legal(start, end, now, nodes / 4))
        return
    assert is_free(slot.start, slot.end)
    assert slot.start >= now
    assert slot.end - slot.start == (walltime or slot.end - slot.start)
    assert when.end is None or when.start <= slot.start < when.end
    assert is_legal(slot.start, slot.end, now, nodes / 4)


def choose(reservation, now, walltime=None, nodes=(1, 1), busy=(), policy=GRID5000, own_jobs=()):
    def epoch(clock):
        return int(datetime.fromisoformat(f"2027-01-{clock}").replace(tzinfo=PARIS).timestamp())

    parts = [[(epoch(start), epoch(end))] for start, end in busy]
    hosts = [NodeSchedule(str(n), "a", [part]) for n, part in enumerate([*parts, [], [], [], []][:4])]
    jobs = [
        OwnJob(epoch(start), epoch(end), epoch(now) - HOUR, {"a": cores}) for start, end, cores in own_jobs
    ]
    wish = Wish(parse_reservation(reservation, epoch(now), policy.calendar), walltime, [Demand(None, *nodes)])
    slot, _ = Planner(wish, Availability(hosts, 1, 60, 61, 0, {"a": 4}, jobs), policy, epoch(now)).choose()
    start, end = (datetime.fromtimestamp(moment, PARIS) for moment in (slot.start, slot.end))
    return f"{start:%d %H:%M}", end - start, slot.nodes


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (
            ("tonight", "05 15:00", 20 * HOUR),
            r"start of a working day.*walltime='14:00'.*reservation='2027-01-08 19:00'",
        ),
        (
            ("18:00", "05 15:00", 5 * HOUR),
            r"end of a working day.*walltime='1:00'.*reservation='2027-01-05 19:00'",
        ),
        (("10:00", "05 08:00", 3 * HOUR, (4, 4)), r"allowance on a leaves 2 h.*walltime='2:00'"),
        (("weekend", "05 15:00", 169 * HOUR), "at most 168 h"),
        (("earliest", "05 15:00", 100 * HOUR), "no night or weekend lasts 100 h"),
    ],
)
def test_an_illegal_request_gets_the_rule_and_a_way_out(asked, words):
    with pytest.raises(Refused, match=words):
        choose(*asked)


def test_the_exceptions_depend_on_the_time_of_submission():
    assert choose("18:00", "05 17:00", 14 * HOUR, (4, 4))[0] == "05 18:00"
    assert choose("tonight", "06 00:30", 10 * HOUR)[0] == "06 00:30"


def test_the_allowance_counts_the_users_other_jobs_that_day():
    with pytest.raises(Refused, match="leaves 30 min"):
        choose("15:00", "05 08:00", HOUR, (4, 4), own_jobs=[("05 10:00", "05 13:00", 2)])


def test_without_a_policy_nothing_is_refused():
    paris = replace(NO_POLICY, calendar=GRID5000.calendar)
    assert choose("tonight", "05 15:00", 20 * HOUR, policy=paris) == ("05 19:00", timedelta(hours=20), 1)
    assert choose("earliest", "05 15:00", policy=paris) == ("05 15:00", timedelta(hours=1), 1)


def test_a_range_prefers_the_whole_night_to_more_nodes():
    busy, night = [("05 19:00", "05 20:00")], timedelta(hours=13, minutes=55)
    assert choose("tonight", "05 15:00", nodes=(2, None), busy=busy) == ("05 19:00", night, 3)
    assert choose("tonight", "05 15:00", nodes=(4, None), busy=busy)[::2] == ("05 20:01", 4)


def test_a_named_night_never_moves_and_shrinks_only_to_half():
    with pytest.raises(
        NoRoom, match=re.escape("nodes=3; or walltime='5:58'; or reservation='2027-01-06 19:00'")
    ):
        choose("tonight", "05 15:00", nodes=(4, 4), busy=[("05 19:00", "06 03:00")])
