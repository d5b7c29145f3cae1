"""What events add up to, and what follows from it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_oarnight.runs import events
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal, read_events
from dask_oarnight.runs.next_step import Step, next_step
from dask_oarnight.runs.states import Status

TERMS = {"attempt": 1, "time": 0, "job_name": "job", "start": 10, "end": 20, "nodes": 1, "booking": "reserve"}
SENT = events.Submitting(**TERMS)
BOOKED = events.Booked(**TERMS, job_id="7")
STARTED = events.Started(attempt=1, time=0, job_id="7", start=10, end=20, hosts=("a", "b"))
ENDED = events.Ended(attempt=1, time=0)
CANCELLED = events.Cancelled(attempt=1, time=0)
QUEUED = events.Queued(attempt=1, time=1, reason="Later.", expires=500)
KILLED = events.Vanished(attempt=1, time=2, status=Status.INTERRUPTED)
OVERRULED = events.Overruled(attempt=1, time=3, conclusions=(2,))


def verdict(status, **more):
    return events.Verdict(attempt=1, time=0, status=Status(status), **more)


CASES = [
    ([], 1, "QUEUED", Step.WAIT),
    ([], 100, "QUEUED", Step.GIVE_UP),
    ([SENT], 1, "QUEUED", Step.WAIT),
    ([SENT, QUEUED], 2, "QUEUED", Step.BOOK),
    ([QUEUED], 500, "QUEUED", Step.GIVE_UP),
    ([SENT, BOOKED], 10**6, "BOOKED", Step.WAIT),
    ([SENT, STARTED], 15, "RUNNING", Step.WAIT),
    ([BOOKED, STARTED, verdict("COMPLETED")], 15, "RUNNING", Step.WAIT),
    ([BOOKED, STARTED, verdict("COMPLETED"), ENDED], 30, "COMPLETED", Step.NOTHING),
    ([BOOKED, STARTED, verdict("COMPLETED"), KILLED], 30, "COMPLETED", Step.NOTHING),
    ([BOOKED, STARTED, verdict("FAILED"), ENDED], 30, "FAILED", Step.NOTHING),
    ([BOOKED, STARTED, verdict("TIMED_OUT"), ENDED], 30, "QUEUED", Step.BOOK),
    ([BOOKED, STARTED, verdict("TIMED_OUT", stalled=True), ENDED], 30, "TIMED_OUT", Step.NOTHING),
    ([BOOKED, STARTED, KILLED], 30, "QUEUED", Step.BOOK),
    ([BOOKED, STARTED, KILLED, CANCELLED], 30, "CANCELLED", Step.NOTHING),
    ([BOOKED, STARTED, KILLED, OVERRULED], 15, "RUNNING", Step.WAIT),
]


@pytest.mark.parametrize(("happened", "now", "status", "step"), CASES)
@given(random=st.randoms(use_true_random=False))
def test_the_status_and_the_next_step_in_any_order_of_events(happened, now, status, step, random):
    history = History(random.sample(happened, len(happened)), max_attempts=2)
    assert (history.status, next_step(history, now)) == (status, step)


def test_the_last_attempt_is_followed_by_none():
    history = History([BOOKED, STARTED, KILLED], max_attempts=1)
    assert (history.status, next_step(history, 30)) == ("INTERRUPTED", Step.NOTHING)


@pytest.mark.parametrize(
    ("cause", "ended", "reason"),
    [
        ("stage_out", [], "Not whole. Pre-empted."),
        ("stage_out", [ENDED], "Not whole."),
        ("", [], "Not whole."),
    ],
)
def test_what_killed_a_job_while_its_files_came_home_is_named(cause, ended, reason):
    killed = events.Vanished(attempt=1, time=2, status=Status.INTERRUPTED, reason="Pre-empted.")
    happened = [BOOKED, STARTED, verdict("INTERRUPTED", reason="Not whole.", cause=cause), killed, *ended]
    assert History(happened, max_attempts=1).current.outcome.reason == reason


def test_what_a_later_release_adds_is_ignored_and_kept(tmp_path):
    later = [BOOKED.to_json() | {"colour": "red"}, {"event": "moved", "attempt": 1, "time": 0, "to": [1]}]
    content = "".join(json.dumps(event) + "\n" for event in later)
    (tmp_path / "later.jsonl").write_text(content)
    Journal(tmp_path, "day").record(STARTED)
    assert sorted(read_events(str(tmp_path)), key=repr) == [BOOKED, STARTED]
    assert (tmp_path / "later.jsonl").read_text() == content
