"""A site's working days, nights and weekends, as epoch seconds."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dask_oarnight.errors import BadInput
from dask_oarnight.planning.durations import HOUR, MINUTE

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
ONE_DAY = timedelta(days=1)
# A default window ends this long before the day starts, so that a late kill stays within the night.
MORNING_MARGIN = 5 * MINUTE
# With less than this left, "tonight" means the next night.
LAST_USEFUL_HOURS = 4 * HOUR
# Bounds every walk along the calendar, also for a site with no working day.
_LONGEST_BREAK = 31


class Period(NamedTuple):
    """From one moment to another, in seconds since the epoch."""

    start: int
    end: int


@cache
def named_zone(name: str | None) -> tzinfo:
    """The zone of that name, or this machine's own, whatever the user's ``TZ``."""
    if name is None:
        if not os.path.exists("/etc/localtime"):
            return timezone.utc
        with open("/etc/localtime", "rb") as file:
            return ZoneInfo.from_file(file)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise BadInput(f"{name!r} is not a time zone. Write it like 'Europe/Paris'.") from None


@cache
def public_holidays(country: str, year: int) -> frozenset[date]:
    import holidays

    try:
        return frozenset(holidays.country_holidays(country, years=year))
    except NotImplementedError:
        raise BadInput(f"No holidays are known for {country!r}. Give a code like 'FR', or dates.") from None


@dataclass(frozen=True)
class Calendar:
    """A site's days, nights, weekends and holidays."""

    timezone: str | None = None
    day_start: time = time(9)
    day_end: time = time(19)
    working_days: frozenset[int] = frozenset(range(5))
    holidays: str | frozenset[date] = frozenset()

    @property
    def zone(self) -> tzinfo:
        return named_zone(self.timezone)

    def at(self, day: date, clock: time) -> int:
        return int(datetime.combine(day, clock, self.zone).timestamp())

    def date_of(self, epoch: float) -> date:
        return datetime.fromtimestamp(epoch, self.zone).date()

    def is_working(self, day: date) -> bool:
        if day.weekday() not in self.working_days:
            return False
        off = public_holidays(self.holidays, day.year) if isinstance(self.holidays, str) else self.holidays
        return day not in off

    def daytime(self, day: date) -> Period:
        return Period(self.at(day, self.day_start), self.at(day, self.day_end))

    def daytimes(self, start: int, end: int) -> Iterator[Period]:
        """The working daytimes that overlap ``start`` to ``end``."""
        day = self.date_of(start)
        while day <= self.date_of(end):
            period = self.daytime(day)
            if period.start < end and start < period.end and self.is_working(day):
                yield period
            day += ONE_DAY

    def night(self, day: date) -> Period:
        return Period(self.at(day, self.day_end), self.at(day + ONE_DAY, self.day_start))

    def tonight(self, now: int) -> date:
        """The day on which tonight starts: yesterday, in the small hours."""
        today = self.date_of(now)
        return today - ONE_DAY if now < self.night(today - ONE_DAY).end - LAST_USEFUL_HOURS else today

    def time_off(self, now: int) -> Period:
        """The night or run of days off that holds ``now``; by day, the one that follows."""
        today = self.date_of(now)
        first = today - ONE_DAY if now < self.daytime(today).start else today
        last = first + ONE_DAY
        while not self.is_working(first) and (today - first).days < _LONGEST_BREAK:
            first -= ONE_DAY
        while not self.is_working(last) and (last - today).days < _LONGEST_BREAK:
            last += ONE_DAY
        return Period(self.at(first, self.day_end), self.at(last, self.day_start))

    def weekend(self, now: int) -> Period:
        """The coming or current run of days off that holds a Saturday."""
        today = self.date_of(now)
        saturday = today - timedelta(days=(today.weekday() - 5) % 7)
        for week in range(3):
            day = saturday + timedelta(weeks=week)
            period = self.time_off(self.daytime(day).start)
            if not self.is_working(day) and now < period.end - LAST_USEFUL_HOURS:
                return period
        raise BadInput("Saturday is a working day under this policy, so there is no weekend. Name a night.")
