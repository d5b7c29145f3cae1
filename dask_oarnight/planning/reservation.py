"""The ``reservation`` grammar, and the stretches of time in which it lets a job lie."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta, timezone
from typing import Literal

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.planning.calendar import (
    LAST_USEFUL_HOURS,
    MORNING_MARGIN,
    ONE_DAY,
    WEEKDAYS,
    Calendar,
    Period,
)
from dask_oarnight.planning.durations import HOUR, WEEK, parse_duration, parse_time_of_day
from dask_oarnight.planning.policy import Policy

SEARCH_HORIZON = 6 * WEEK
_DAY_NAMES = {name: number for number, full in enumerate(WEEKDAYS) for name in (full, full[:3])}
_DAY = "|".join(sorted([*_DAY_NAMES, "today", "tomorrow"], key=len, reverse=True))
_CLOCK = r"\d\d?(?::\d\d(?::\d\d)?(?:[ap]m)?|h(?:\d\d)?|[ap]m)"
_DATED = re.compile(rf"(\d{{4}})-(\d\d?)-(\d\d?)[ t_]({_CLOCK})(?:[.,]\d+)? ?(z|utc|[+-]\d\d(?::?\d\d)?)?")
_DATED_NIGHT = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)[ _-]?night")


@dataclass(frozen=True)
class When:
    """A reservation, pinned to the calendar."""

    kind: Literal["night", "weekend", "earliest", "moment"]
    start: int
    # The end of the night or weekend.
    end: int | None = None
    # A moment counted from the submission ("now", "+2h") rather than read on a clock.
    relative: bool = False
    # Later nights or weekends will do too.
    or_later: bool = False


@dataclass(frozen=True)
class Span:
    """A job may start from ``first`` to ``last``, lasts ``shortest`` to ``longest``, and ends by ``limit``."""

    first: int
    last: int
    shortest: int
    longest: int
    limit: int
    # Whether a later start with more nodes beats an early one with fewer.
    patient: bool = True

    def starting_from(self, moment: int) -> "Span":
        return replace(self, first=max(self.first, moment))


def parse_reservation(value: str, now: int, calendar: Calendar) -> When:
    spaced = " ".join(value.lower().split())
    word = re.sub(r"[ _]|(?<=[a-z])-(?=[a-z])", "", spaced)
    tonight = calendar.tonight(now)
    if word in ("tonight", "night"):
        return When("night", *calendar.night(tonight))
    if word == "tomorrownight":
        return When("night", *calendar.night(tonight + ONE_DAY))
    if word.endswith("night") and word[:-5] in _DAY_NAMES:
        return When("night", *calendar.night(_next_weekday(tonight, _DAY_NAMES[word[:-5]])))
    if match := _DATED_NIGHT.fullmatch(spaced):
        return When("night", *_dated_night(value, match, now, calendar))
    if word in ("weekend", "thisweekend"):
        return When("weekend", *calendar.weekend(now))
    if word == "earliest":
        return When("earliest", now)
    if word == "now":
        return When("moment", now, relative=True)
    if word.startswith("+"):
        return When("moment", now + parse_duration(spaced[1:]), relative=True)
    if match := re.fullmatch(rf"({_DAY})?(?:at)?({_CLOCK})", word):
        return When("moment", _next_clock_time(match[1], match[2], now, calendar))
    if match := _DATED.fullmatch(spaced):
        return When("moment", _dated_moment(value, match, calendar))
    hint = text.suggestion(spaced, ["tonight", "tomorrow night", "friday night", "weekend", "earliest"])
    raise BadInput(
        f"{value!r} is not a time.{hint} Write it like 'tonight', 'friday night', 'weekend', 'earliest', "
        "'now', '+2h', 'friday 22:00', '2027-01-08 night' or '2027-01-08 19:00'."
    )


def _next_weekday(day: date, weekday: int) -> date:
    return day + timedelta(days=(weekday - day.weekday()) % 7)


def _next_clock_time(day_name: str | None, clock_text: str, now: int, calendar: Calendar) -> int:
    clock, day = parse_time_of_day(clock_text), calendar.date_of(now)
    if day_name == "tomorrow":
        day += ONE_DAY
    elif day_name in _DAY_NAMES:
        day = _next_weekday(day, _DAY_NAMES[day_name])
    if day_name != "today" and calendar.at(day, clock) < now:
        day += timedelta(weeks=1) if day_name else ONE_DAY
    return _on_site_clock(datetime.combine(day, clock), calendar)


def _date(value: str, match: re.Match[str]) -> date:
    try:
        day = date(int(match[1]), int(match[2]), int(match[3]))
        if not 1971 <= day.year <= 2999:
            raise ValueError("the year is out of range")
    except ValueError as error:
        raise BadInput(f"{value!r} is not a date that exists: {error}") from None
    return day


def _dated_night(value: str, match: re.Match[str], now: int, calendar: Calendar) -> Period:
    """The one that starts on that day."""
    night = calendar.night(_date(value, match))
    if night.end <= now:
        raise BadInput(f"{value!r} is in the past. Give a later night, or 'tonight'.")
    return night


def _dated_moment(value: str, match: re.Match[str], calendar: Calendar) -> int:
    day = _date(value, match)
    try:
        naive = datetime.combine(day, parse_time_of_day(match[4]))
        if offset := match[5]:
            digits = re.sub(r"\D", "", offset).ljust(4, "0")
            shift = timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
            return int(naive.replace(tzinfo=timezone(-shift if offset[0] == "-" else shift)).timestamp())
    except ValueError as error:
        raise BadInput(f"{value!r} is not a date that exists: {error}") from None
    return _on_site_clock(naive, calendar)


def _on_site_clock(naive: datetime, calendar: Calendar) -> int:
    first, second = (naive.replace(tzinfo=calendar.zone, fold=fold) for fold in (0, 1))
    if first.timestamp() > second.timestamp():
        raise BadInput(f"{naive:%Y-%m-%d %H:%M} does not exist: the clocks go forward. Pick another hour.")
    if first.timestamp() < second.timestamp():
        raise BadInput(
            f"{naive:%Y-%m-%d %H:%M} comes twice: the clocks go back. "
            f"Write {first.isoformat()!r} or {second.isoformat()!r}."
        )
    return int(first.timestamp())


def spans(when: When, walltime: int | None, policy: Policy, now: int) -> Iterator[Span]:
    """Where the job may lie, best first. Nothing starts before ``now``."""
    for span in _spans(when, walltime, policy, now):
        if span.first <= span.last and span.shortest > 0:
            yield span


def _spans(when: When, walltime: int | None, policy: Policy, now: int) -> Iterator[Span]:
    calendar, start = policy.calendar, max(when.start, now)
    if when.kind == "moment":
        yield replace(_open_ended(start, walltime, policy), last=start)
        return
    stop = start + SEARCH_HORIZON
    if when.kind != "earliest":
        period = Period(when.start, when.end or when.start)
        while period.start < stop:
            yield _within(period, now, walltime, policy, overrun=True)
            if not when.or_later:
                return
            following = calendar.night(calendar.date_of(period.end))
            period = following if when.kind == "night" else calendar.weekend(period.end)
    elif walltime and not policy.night_rule:
        yield Span(start, stop, walltime, walltime, stop + walltime, patient=False)
    else:
        while start < stop:
            if policy.night_rule:
                period = calendar.time_off(start)
                yield _within(period, start, walltime, policy, overrun=False)
                start = period.end
            else:
                span = _open_ended(start, None, policy)
                yield span
                start = span.last + 1


def _within(period: Period, now: int, walltime: int | None, policy: Policy, overrun: bool) -> Span:
    """A job in one night or weekend. With ``overrun``, a long walltime may outlast it."""
    first, usual_end = max(period.start, now), period.end - MORNING_MARGIN
    if walltime is None:
        longest = min(usual_end - first, policy.max_walltime or usual_end)
        shortest = -(-longest // 2)
        return Span(first, usual_end - shortest, shortest, longest, usual_end)
    limit = max(period.end, policy.calendar.time_off(period.start).end)
    last = min(limit - walltime, usual_end)
    if last < first and overrun and first < period.end - LAST_USEFUL_HOURS:
        last = (first + usual_end) // 2
        limit = last + walltime
    return Span(first, last, walltime, walltime, limit)


def _open_ended(start: int, walltime: int | None, policy: Policy) -> Span:
    """A job from ``start`` on, for as long as the same default walltime applies."""
    period = policy.calendar.time_off(start)
    if walltime is None and period.start <= start <= period.end - HOUR:
        return replace(_within(period, start, None, policy, overrun=False), patient=False)
    last = (period.start if start < period.start else period.end) - 1
    longest = walltime or min(HOUR, policy.max_walltime or HOUR)
    return Span(start, last, walltime or longest // 2, longest, last + longest, patient=False)
