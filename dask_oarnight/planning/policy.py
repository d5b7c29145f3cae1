"""A site's usage policy, as data, and the check of a window against it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, time
from typing import Any

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.planning.calendar import WEEKDAYS, Calendar, Period, named_zone, public_holidays
from dask_oarnight.planning.durations import HOUR, MINUTE, parse_duration, parse_time_of_day

# Per user, cluster and working day: this long on all of the cluster's cores.
DAYTIME_ALLOWANCE = 2 * HOUR
# A job submitted this close to the evening may run on into the night.
_EVENING_EXCEPTION = 2 * HOUR
# A short job that starts at once uses no allowance.
_SHORT_JOB, _AT_ONCE = HOUR, 10 * MINUTE
# Grid'5000's production nodes have a queue for each priority, with its longest walltime.
PRIORITY_QUEUES = {"p1": 168 * HOUR, "p2": 96 * HOUR, "p3": 48 * HOUR, "p4": 24 * HOUR}
PRODUCTION_QUEUES = frozenset({"abaca", "production", *PRIORITY_QUEUES})


@dataclass(frozen=True)
class Policy:
    """A site's rules on when and how much a user may book."""

    name: str
    calendar: Calendar = field(default_factory=Calendar)
    night_rule: bool = True
    max_walltime: int | None = None
    max_reservations: int | None = None
    horizon: int | None = None
    besteffort: bool = True
    # Reservations that start this soon escape the limits on count, horizon and queue.
    imminent: int = 0
    # These queues have no night rule, and take no advance reservation.
    batch_queues: frozenset[str] = frozenset()

    def for_job(self, queue: str | None, besteffort: bool) -> "Policy":
        exempt = besteffort or queue in self.batch_queues
        policy = replace(self, night_rule=False) if exempt else self
        if queue in self.batch_queues and queue in PRIORITY_QUEUES:
            limit = PRIORITY_QUEUES[queue]
            policy = replace(policy, max_walltime=min(limit, self.max_walltime or limit))
        # The first priority may reserve.
        return replace(policy, batch_queues=self.batch_queues - {"p1"})

    def broken_rule(self, window: Period, submitted: int) -> str | None:
        """The rule, other than the allowance, that forbids this window to a job submitted then."""
        if self.max_walltime and window.end - window.start > self.max_walltime:
            return f"a job may last at most {text.duration(self.max_walltime)}"
        if not self.night_rule:
            return None
        calendar = self.calendar
        for daytime in calendar.daytimes(*window):
            midnight = calendar.at(calendar.date_of(daytime.start), time())
            if window.start < daytime.start and submitted < midnight:
                boundary = text.moment(daytime.start, calendar.zone)
                return f"a job may cross the start of a working day ({boundary}) only if submitted that day"
            if window.end > daytime.end and submitted < daytime.end - _EVENING_EXCEPTION:
                return (
                    f"a job may cross the end of a working day ({text.moment(daytime.end, calendar.zone)}) "
                    f"only if submitted in its last {text.duration(_EVENING_EXCEPTION)}"
                )
        return None

    def charged_seconds(self, window: Period, submitted: int) -> dict[Period, int]:
        """How much of each working day counts against the allowance."""
        short = window.end - window.start <= _SHORT_JOB and window.start - submitted < _AT_ONCE
        if short or not self.night_rule:
            return {}
        return {
            daytime: window.end - max(window.start, daytime.start)
            for daytime in self.calendar.daytimes(*window)
            if window.end <= daytime.end
        }


NO_POLICY = Policy("none", night_rule=False)
GRID5000 = Policy(
    "grid5000",
    Calendar("Europe/Paris", holidays="FR"),
    max_walltime=168 * HOUR,
    max_reservations=2,
    imminent=HOUR,
    batch_queues=PRODUCTION_QUEUES,
)
_ACCESS_LEVELS = {
    "gold": GRID5000,
    "silver": replace(GRID5000, horizon=48 * HOUR),
    "bronze": replace(GRID5000, horizon=24 * HOUR, max_reservations=1, besteffort=False),
}


def _words(value: Any) -> list[Any]:
    return value.replace(",", " ").split() if isinstance(value, str) else list(value)


def _timezone(value: Any) -> str:
    named_zone(str(value))
    return str(value)


def _weekday(value: Any) -> int:
    for number, name in enumerate(WEEKDAYS):
        if str(value).lower() in (name, name[:3]):
            return number
    raise BadInput(f"{value!r} is not a day of the week. Write it like 'mon'.")


def _working_days(value: Any) -> frozenset[int]:
    days: set[int] = set()
    for word in _words(value):
        first, _, last = str(word).partition("-")
        start = _weekday(first)
        days.update((start + step) % 7 for step in range((_weekday(last or first) - start) % 7 + 1))
    return frozenset(days)


def _holidays(value: Any) -> str | frozenset[date]:
    if isinstance(value, str) and value.isalpha():
        public_holidays(value.upper(), 2000)
        return value.upper()
    return frozenset(map(date.fromisoformat, map(str, [value] if isinstance(value, date) else _words(value))))


def _reservation_count(value: Any) -> int:
    if int(str(value)) < 0:
        raise ValueError("it is negative")
    return int(value)


_CALENDAR_KEYS: dict[str, Callable[[Any], Any]] = {
    "timezone": _timezone,
    "day-start": parse_time_of_day,
    "day-end": parse_time_of_day,
    "working-days": _working_days,
    "holidays": _holidays,
}
_LIMIT_KEYS: dict[str, Callable[[Any], Any]] = {
    "max-walltime": parse_duration,
    "max-reservations": _reservation_count,
    "horizon": parse_duration,
}


def load_policy(setting: str | Mapping[str, Any], platform: str | None = None) -> Policy:
    """The policy that the ``policy`` option describes, on a machine that belongs to ``platform``."""
    if isinstance(setting, str):
        named = {"grid5000": GRID5000, "none": NO_POLICY}
        if setting == "auto":
            return named.get(platform or "none", NO_POLICY)
        if setting not in named:
            raise BadInput(f"{setting!r} is not a policy. Use 'auto', 'grid5000', 'none' or a mapping.")
        return named[setting]

    settings = dict(setting)
    policy = Policy("site")
    if (level := settings.pop("access-level", None)) is not None:
        if str(level).lower() not in _ACCESS_LEVELS:
            raise BadInput(f"{level!r} is not an access level. Use 'gold', 'silver' or 'bronze'.")
        policy = _ACCESS_LEVELS[level.lower()]
    parsers = _CALENDAR_KEYS | _LIMIT_KEYS
    for key, value in settings.items():
        if key not in parsers:
            hint = text.suggestion(key, [*parsers, "access-level"]) or f" Use {', '.join(parsers)}."
            raise BadInput(f"{key!r} is not a policy key.{hint}")
        try:
            change = {key.replace("-", "_"): parsers[key](value)}
        except (TypeError, ValueError) as error:
            raise BadInput(f"{key} cannot be {value!r}: {error}") from None
        if key in _CALENDAR_KEYS:
            change = {"calendar": replace(policy.calendar, **change)}
        policy = replace(policy, **change)
    if policy.calendar.day_start >= policy.calendar.day_end:
        raise BadInput("day-start must come before day-end.")
    return policy
