"""The grammar of durations and times of day."""

import math
import re
from datetime import time, timedelta

from dask_oarnight.errors import BadInput

MINUTE, HOUR, DAY, WEEK = 60, 3600, 86400, 604800

_UNITS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        MINUTE: "m mn min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        WEEK: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"\d+(?:\.\d+)?"
_NEXT_SMALLER = {DAY: HOUR, HOUR: MINUTE, MINUTE: 1}
_LONGEST = 366 * DAY


def parse_duration(value: object, bare_unit: int = HOUR) -> int:
    """Seconds in ``value``. Clock forms put hours first, as OAR does."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value * bare_unit
    elif isinstance(value, str):
        seconds = _from_text(value.lower().strip(), bare_unit)
    if seconds is None:
        raise BadInput(f"{value!r} is not a duration. Write it like '10:30', '90m', '1h30' or '2 days'.")
    if not 0 < seconds <= _LONGEST:
        raise BadInput(f"{value!r} is out of range: give a duration above zero and under a year.")
    return math.ceil(round(seconds, 3))


def _from_text(text: str, bare_unit: int) -> float | None:
    if re.search(r"\d\s+\d", text):
        return None
    text = "".join(text.split())
    if re.fullmatch(_NUMBER, text):
        return float(text) * bare_unit
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)
    if clock := clock or re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", text):
        return sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (DAY, HOUR, MINUTE, 1), strict=True))
    if not re.fullmatch(rf"(?:{_NUMBER}[a-z]+,?)+\d*", text):
        return None
    total, unit = 0.0, 0
    for number, name in re.findall(rf"({_NUMBER})([a-z]*)", text):
        unit = _UNITS.get(name, 0) if name else _NEXT_SMALLER.get(unit, 0)
        if not unit:
            return None
        total += float(number) * unit
    return total


def parse_time_of_day(value: object) -> time:
    """Read ``19:30``, ``19h30`` or ``7pm``, or the number that YAML makes of an unquoted ``19:30``."""
    if isinstance(value, time):
        return value
    text = "".join(str(value).lower().split())
    if isinstance(value, int) and value >= 60:
        high, low = divmod(value, 60)
        text = f"{high}:{low}" if high < 24 else f"{high // 60}:{high % 60}:{low}"
    if match := re.fullmatch(r"(\d\d?)(?:[:h](\d\d?)(?::(\d\d?))?|h)?([ap]m)?", text):
        hour, minute, second = (int(part or 0) for part in match.groups()[:3])
        if match[4]:
            hour = hour % 12 + 12 * (match[4] == "pm") if 1 <= hour <= 12 else 24
        if hour < 24 and minute < 60 and second < 60:
            return time(hour, minute, second)
    raise BadInput(f"{value!r} is not a time of day. Write it like '19:30'.")
