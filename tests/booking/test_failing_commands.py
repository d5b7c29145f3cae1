"""Each batch command of a two-attempt run fails, hangs, prints nothing and prints nonsense, in turn."""

import shutil

import pytest
from support.simulation import FAULTS

from dask_oarnight.booking import backlog
from dask_oarnight.control import actions
from dask_oarnight.errors import BackendDown
from dask_oarnight.tracking.refresh import refresh_status

SUBMITS = ("oarsub", "sbatch")


@pytest.fixture
def tmp_path(memory_path):
    return memory_path


def two_attempts(simulation, first_ending):
    """The run, with a look at each stage."""
    folder = simulation.book(cluster="alpha" if simulation.system.name == "oar" else None)
    if refresh_status(folder).status == "QUEUED":
        # As its receipt tells the user to.
        simulation.pass_time(400)
        backlog.deploy(simulation.state, [])
    for ending in (first_ending, "COMPLETED"):
        assert refresh_status(folder).status == "BOOKED"
        (job,) = simulation.system.live()
        assert simulation.start(folder, job)
        assert refresh_status(folder).status == "RUNNING"
        simulation.end(folder, job, ending)
    return folder


def break_command(simulation, position, fault, has_effect, seconds):
    """That call goes wrong, and so do the same command's next ones for that long."""
    broken = {}

    def decide(words):
        if len(simulation.calls) == position:
            broken[words[0]] = simulation.now + seconds
        return (fault, has_effect) if simulation.now <= broken.get(words[0], 0) else None

    simulation.fault = decide


def start_afresh(simulation):
    simulation.system, simulation.calls = type(simulation.system)(), []
    simulation.fault = lambda words: None
    shutil.rmtree(simulation.state)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("first_ending", "seconds"), [(None, 0), ("INTERRUPTED", 45)], ids=["killed", "lasting"]
)
def test_the_run_completes_and_no_job_is_left_or_booked_twice(simulated, fault, first_ending, seconds):
    two_attempts(simulated, first_ending)
    calls = list(simulated.calls)
    assert len({words[0] for words in calls}) >= 3
    cases = [(position, False) for position in range(1, len(calls) + 1)]
    cases += [(position, True) for position, words in enumerate(calls, 1) if words[0] in SUBMITS]
    for position, has_effect in cases:
        print("Breaking", calls[position - 1][:3], "with its effect" * has_effect)
        start_afresh(simulated)
        break_command(simulated, position, fault, has_effect, seconds)
        history = refresh_status(two_attempts(simulated, first_ending)).history
        assert [attempt.status for attempt in history.attempts] == ["INTERRUPTED", "COMPLETED"]
        assert len([job for job in simulated.system.jobs.values() if not job.name.startswith("after.")]) == 2
        assert simulated.system.live() + simulated.system.live(hooks=True) == []


def run_with_another_behind(simulation, follows):
    """The first run has started. The second follows it, or else could not be booked for want of an answer."""
    first = simulation.book(walltime="6h")
    (job,) = simulation.system.live()
    simulation.start(first, job)
    simulation.fault = lambda words: None if follows or words[0] not in SUBMITS else ("fail", False)
    second = simulation.book(max_attempts=1, **{"after": first.id} if follows else {})
    simulation.fault, simulation.calls = lambda words: None, []
    simulation.pass_time(600)
    return first, job, second


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("follows", "ending"), [(False, "COMPLETED"), (True, "COMPLETED"), (True, "FAILED"), (True, "TIMED_OUT")]
)
def test_an_outage_at_a_jobs_end_changes_nothing_for_the_run_behind(simulated, follows, ending, fault):
    first, job, second = run_with_another_behind(simulated, follows)
    simulated.end(first, job, ending)
    calls, statuses = simulated.calls, [first.history().status, second.history().status]
    assert statuses[1] == ("QUEUED" if ending == "FAILED" else "BOOKED")
    for position, words in enumerate(calls, 1):
        print("Breaking", words[:3])
        start_afresh(simulated)
        first, job, second = run_with_another_behind(simulated, follows)
        break_command(simulated, position, fault, False, 45)
        simulated.end(first, job, ending)
        histories = first.history(), second.history()
        assert [history.status for history in histories] == statuses
        wanted = {history.current.job_id for history in histories if history.status == "BOOKED"}
        live = {job.id: job for job in simulated.system.live()}
        assert wanted <= live.keys()
        # An empty list of jobs is a valid answer, and hides the one to delete.
        for stray in live.keys() - wanted:
            assert fault == "nothing"
            assert not simulated.start(second, live[stray])


def test_a_refusal_of_another_run_does_not_hold_a_jobs_nodes_for_long(simulated):
    first, job, second = run_with_another_behind(simulated, follows=False)
    simulated.system.rule, began = lambda words: "the queue is closed", simulated.now
    simulated.end(first, job, "COMPLETED")
    assert "the queue is closed" in second.history().reason
    assert simulated.now - began < 30


@pytest.mark.parametrize("fault", FAULTS)
def test_cancel_removes_the_job_whichever_command_goes_wrong(simulated, fault):
    folder = simulated.book()
    before = len(simulated.calls)
    actions.cancel(folder)
    for position in range(before + 1, len(simulated.calls) + 1):
        start_afresh(simulated)
        break_command(simulated, position, fault, False, 0)
        folder = simulated.book()
        assert actions.cancel(folder)
        assert (refresh_status(folder).status, simulated.system.live()) == ("CANCELLED", [])


def test_a_cancellation_that_is_not_confirmed_is_an_error_and_still_holds(simulated):
    folder = simulated.book()
    simulated.fault = lambda words: ("fail", False)
    with pytest.raises(BackendDown, match="has not confirmed"):
        actions.cancel(folder)
    assert not simulated.start(folder, *simulated.system.live())


def test_a_job_that_appears_long_after_its_submission_hung_is_removed(simulated):
    delayed = []

    def hang_once(words):
        if words[0] in SUBMITS and not delayed:
            delayed.append(words)
            return "hang", False
        return None

    simulated.fault = hang_once
    folder = simulated.book(max_attempts=1)
    assert refresh_status(folder).status == "QUEUED"
    backlog.deploy(simulated.state, [])
    (job,) = simulated.system.live()
    getattr(simulated.system, delayed[0][0])(*delayed[0][1:])
    assert len(simulated.system.live()) == 2
    simulated.start(folder, job)
    backlog.wake(folder, [])
    assert simulated.system.live() == [job]


def test_a_refused_continuation_waits_and_fails_only_if_the_refusal_lasts(simulated):
    folder = simulated.book()
    (job,) = simulated.system.live()
    simulated.start(folder, job)
    simulated.system.rule = lambda words: "the queue is closed"
    simulated.end(folder, job)
    state = refresh_status(folder)
    assert (state.status, "the queue is closed" in state.history.reason) == ("QUEUED", True)
    simulated.pass_time(3600)
    assert backlog.deploy(simulated.state, [])[0].status == "FAILED"


def test_a_run_is_booked_by_day_although_each_command_fails_once(simulated):
    def first_call_fails(words):
        is_first = [call[0] for call in simulated.calls].count(words[0]) == 1
        return ("fail", False) if is_first else None

    simulated.fault = first_call_fails
    assert (simulated.book().history().status, len(simulated.system.live())) == ("BOOKED", 1)
