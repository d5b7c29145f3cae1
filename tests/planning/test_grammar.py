"""Durations, reservations and the calendar under them."""

from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from dask_oarnight.errors import BadInput
from dask_oarnight.planning.durations import parse_duration
from dask_oarnight.planning.policy import GRID5000, load_policy
from dask_oarnight.planning.reservation import parse_reservation, spans

PARIS = ZoneInfo("Europe/Paris")


def epoch(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=PARIS).timestamp())


def window(reservation, now, walltime=None, policy=GRID5000):
    when = parse_reservation(reservation, epoch(now), policy.calendar)
    span = next(spans(when, walltime, policy, epoch(now)))
    return tuple(
        f"{datetime.fromtimestamp(t, PARIS):%m-%d %H:%M}" for t in (span.first, span.first + span.longest)
    )


@pytest.mark.parametrize(
    ("value", "hours"),
    [
        *[
            ("10:30", 10.5),
            ("10:30:00", 10.5),
            ("90m", 1.5),
            ("1h30", 1.5),
            ("1 H 30 min", 1.5),
            ("2 days", 48),
        ],
        *[
            ("1-12:00:00", 36),
            ("1:12:00:00", 36),
            (72, 72),
            ("72", 72),
            (0.5, 0.5),
            ("1.5h", 1.5),
            ("1d12", 36),
        ],
        *[(timedelta(days=1), 24), ("00:30:00", 0.5), (" 61:30 ", 61.5)],
    ],
)
def test_durations(value, hours):
    assert parse_duration(value) == hours * 3600


@pytest.mark.parametrize(
    "value", ["", "soon", "-1", 0, "1 30", "1x", "10s5", True, float("nan"), "1e9", "1,5h", [1]]
)
def test_bad_durations(value):
    with pytest.raises(BadInput, match="duration"):
        parse_duration(value)


@pytest.mark.parametrize(
    ("reservation", "now", "start", "end"),
    [
        ("tonight", "2027-01-05 15:00", "01-05 19:00", "01-06 08:55"),
        (" To Night ", "2027-01-05 22:10", "01-05 22:10", "01-06 08:55"),
        ("tonight", "2027-01-06 04:59", "01-06 04:59", "01-06 08:55"),
        ("tonight", "2027-01-06 05:00", "01-06 19:00", "01-07 08:55"),
        ("tonight", "2027-01-08 15:00", "01-08 19:00", "01-09 08:55"),
        ("tomorrow night", "2027-01-06 01:00", "01-06 19:00", "01-07 08:55"),
        ("friday night", "2027-01-05 15:00", "01-08 19:00", "01-09 08:55"),
        ("friday night", "2027-01-09 01:00", "01-09 01:00", "01-09 08:55"),
        ("weekend", "2027-01-05 15:00", "01-08 19:00", "01-11 08:55"),
        ("weekend", "2027-01-10 15:00", "01-10 15:00", "01-11 08:55"),
        ("weekend", "2027-01-11 08:00", "01-15 19:00", "01-18 08:55"),
        # Christmas on a Friday; Easter Monday; Ascension, whose bridge day is a working day.
        ("weekend", "2026-12-22 15:00", "12-24 19:00", "12-28 08:55"),
        ("weekend", "2027-03-25 15:00", "03-26 19:00", "03-30 08:55"),
        ("weekend", "2027-05-05 15:00", "05-07 19:00", "05-10 08:55"),
        ("earliest", "2027-05-05 15:00", "05-05 19:00", "05-07 08:55"),
        ("now", "2027-01-05 15:00", "01-05 15:00", "01-05 16:00"),
        ("+2h", "2027-01-05 18:00", "01-05 20:00", "01-06 08:55"),
        ("08:30", "2027-01-05 15:00", "01-06 08:30", "01-06 09:30"),
        ("19h30", "2027-01-05 15:00", "01-05 19:30", "01-06 08:55"),
        ("Friday 22:00", "2027-01-08 23:00", "01-15 22:00", "01-18 08:55"),
        ("2027-01-07 19:00", "2027-01-05 15:00", "01-07 19:00", "01-08 08:55"),
        ("2027-01-07T19:00:00Z", "2027-01-05 15:00", "01-07 20:00", "01-08 08:55"),
        ("2027-01-08T04:00:00.5+09:00", "2027-01-05 15:00", "01-07 20:00", "01-08 08:55"),
    ],
)
def test_windows(reservation, now, start, end):
    assert window(reservation, now) == (start, end)


@pytest.mark.parametrize(("now", "hours"), [("2026-03-27 12:00", 61), ("2026-10-23 12:00", 63)])
def test_a_weekend_with_a_clock_change(now, hours):
    period = GRID5000.calendar.weekend(epoch(now))
    assert period.end - period.start == hours * 3600


def test_the_eleven_french_holidays():
    days = (date(2025, 1, 1) + timedelta(n) for n in range(365))
    off = [f"{day:%m-%d}" for day in days if day.weekday() < 5 and not GRID5000.calendar.is_working(day)]
    assert " ".join(off) == "01-01 04-21 05-01 05-08 05-29 06-09 07-14 08-15 11-11 12-25"
    assert not GRID5000.calendar.is_working(date(2027, 11, 1))


@pytest.mark.parametrize(
    ("reservation", "words"),
    [
        ("tonite", "Did you mean 'tonight'"),
        ("2027-02-30 19:00", "not a date that exists"),
        ("2027-01-08 25:00", "not a date that exists"),
        ("2027-01-08", "not a time"),
        ("03/04 19:00", "not a time"),
        ("2027-03-28 02:30", "clocks go forward"),
        ("2027-10-31 02:30", r"comes twice.*\+02:00.*\+01:00"),
    ],
)
def test_bad_reservations(reservation, words):
    with pytest.raises(BadInput, match=words):
        window(reservation, "2027-01-05 15:00")


def test_a_sites_own_calendar():
    hours = {"timezone": "Europe/Paris", "day-start": 480, "day-end": "20:00"}
    policy = load_policy(hours | {"working-days": "sun-thu", "holidays": ["2027-01-10"]})
    assert window("weekend", "2027-01-05 15:00", policy=policy) == ("01-07 20:00", "01-11 07:55")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"day-strat": "9:00"}, "Did you mean 'day-start'"),
        ({"timezone": "Mars/Olympus"}, "not a time zone"),
        ({"holidays": "XX"}, "No holidays are known"),
        ({"day-start": "20:00"}, "must come before"),
        ({"max-reservations": "many"}, "max-reservations cannot be"),
        ("g5k", "not a policy"),
    ],
)
def test_bad_policies(setting, words):
    with pytest.raises(BadInput, match=words):
        load_policy(setting)
