from datetime import datetime, timezone

import pytest

from dask_oarnight.booking import backlog
from dask_oarnight.runs import events
from dask_oarnight.runs.states import Status


@pytest.mark.parametrize(
    ("reservation", "ending", "first", "second"),
    [
        ("tomorrow night", "TIMED_OUT", "Wed 06 19:00", "Thu 07 19:00"),
        ("tomorrow night", "INTERRUPTED", "Wed 06 19:00", "Wed 06 19:00"),
        ("weekend", "TIMED_OUT", "Fri 08 19:00", "Fri 15 19:00"),
    ],
)
def test_a_night_follows_a_night_and_a_weekend_a_weekend(simulated_oar, reservation, ending, first, second):
    folder = simulated_oar.book(reservation=reservation, policy={"timezone": "UTC"})
    simulated_oar.system.live()[0].state = "failed"
    journal = folder.journal("supervisor")
    journal.record(events.Verdict(attempt=1, status=Status(ending)))
    journal.record(events.Ended(attempt=1))
    backlog.deploy(simulated_oar.state, [])
    starts = [datetime.fromtimestamp(attempt.start, timezone.utc) for attempt in folder.history().jobs]
    assert [f"{start:%a %d %H:%M}" for start in starts] == [first, second]
