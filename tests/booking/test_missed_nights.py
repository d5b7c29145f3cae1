"""A night in which the job never started."""

from dataclasses import replace

from dask_oarnight.booking import backlog
from dask_oarnight.tracking import missed_nights
from dask_oarnight.tracking.refresh import refresh_status

NIGHT = {"reservation": "tonight", "walltime": None, "max_attempts": 1, "booking": "batch"}


def go_to(simulated, *moment):
    simulated.now = simulated.moment(*moment).timestamp()


def test_it_uses_up_no_attempt_within_the_bound(simulated):
    folder = simulated.book(**NIGHT)
    for day in range(1, missed_nights.MOST + 1):
        go_to(simulated, day, 3)
        backlog.wake(folder, [])
        attempt = folder.history().current
        assert (attempt.number, attempt.start) == (1, simulated.moment(day, 19).timestamp())
        assert [job.id for job in simulated.system.live()] == [attempt.job_id]
    assert len(folder.history().notes) == missed_nights.MOST

    go_to(simulated, missed_nights.MOST + 4, 12)
    assert "the attempt is lost" in refresh_status(folder).warnings[-1]
    (job,) = simulated.system.live()
    assert not simulated.start(folder, job)
    assert folder.history().status == "TIMED_OUT"


def test_a_job_that_starts_with_half_of_its_night_runs_and_a_later_one_gives_way(simulated):
    early, late = simulated.book(**NIGHT), simulated.book(**NIGHT)
    jobs = simulated.system.live()
    go_to(simulated, 1, 1)
    assert simulated.start(early, jobs[0])
    go_to(simulated, 1, 8)
    assert not simulated.start(late, jobs[1])
    backlog.wake(late, [])
    assert late.history().current.start == simulated.moment(1, 19).timestamp()


def test_a_job_for_a_given_moment_is_not_moved(simulated):
    folder = simulated.book(reservation="22:00", max_attempts=1, booking="batch")
    go_to(simulated, 1, 3)
    assert not simulated.start(folder, *simulated.system.live())
    assert folder.history().status == "TIMED_OUT"


def test_status_warns_of_a_predicted_start_that_misses_the_night(simulated_slurm):
    state = refresh_status(simulated_slurm.book(**NIGHT))
    for hour, is_missed in ((1, False), (10, True)):
        state.job = replace(state.job, start=simulated_slurm.moment(1, hour).timestamp())
        assert any("misses its window" in words for words in state.warnings) == is_missed
