"""Runs that follow others, with ``after``."""

import time

import pytest
from support.simulation import PlannedOar, reserved_window

from dask_oarnight.booking import backlog
from dask_oarnight.booking.booker import Booker
from dask_oarnight.booking.submission import LocalSubmission
from dask_oarnight.errors import BadInput, Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config

HOUR = 3600


@pytest.fixture
def site(simulated_oar):
    simulated_oar.system = PlannedOar()
    return simulated_oar


def job_of(site, folder):
    return site.system.jobs[folder.history().current.job_id]


def window(site, folder):
    return reserved_window(job_of(site, folder).words)


def play(site, folder, ending="COMPLETED", lasting=None):
    """The run's job starts when it is due, and ends at its walltime unless told."""
    job, booked = job_of(site, folder), folder.history().current.booked
    site.now = max(site.now, booked.start)
    assert site.start(folder, job)
    site.now = site.now + lasting if lasting else max(site.now, booked.end - 30)
    site.end(folder, job, ending)


def chain(site, length, **options):
    runs = [site.book(**{"reservation": "tonight"} | options)]
    while len(runs) < length:
        runs.append(site.book(**{"reservation": "tonight", "after": runs[-1].id} | options))
    return runs


def statuses(runs):
    return [run.history().status for run in runs]


def test_a_chain_is_secured_at_once_and_runs_in_order(simulated):
    runs = chain(simulated, 3)
    jobs = [run.history().current.booked for run in runs]
    assert jobs[0].end <= jobs[1].start < jobs[1].end <= jobs[2].start
    assert simulated.json("status", runs[1].id)[0]["after"] == [runs[0].id]
    assert f"After: {runs[0].id}" in simulated.oarnight("status", runs[1].id).stdout

    for run in runs:
        play(simulated, run)
    assert statuses(runs) == ["COMPLETED"] * 3
    assert [len(run.history().attempts) for run in runs] == [1] * 3
    assert not simulated.system.live()


@pytest.mark.parametrize("flags", [["--after", "short", "--after", "long"], ["--after", "short,long"]])
def test_a_run_follows_the_last_of_its_predecessors(site, flags):
    short = site.book(reservation="tonight", name="short")
    long = site.book(reservation="tonight", name="long", walltime="3h")
    site.submit("--reservation", "tonight", "--walltime", "1h", *flags)
    newest = site.json("status")[0]
    assert newest["after"] == [short.id, long.id]
    assert reserved_window(site.system.live()[-1].words)[0] >= window(site, long)[1]


def test_after_a_whole_night_comes_the_next(site):
    _, second = chain(site, 2, walltime=None)
    assert window(site, second)[0] == site.moment(1, 19).timestamp()


def test_followers_move_when_a_predecessor_needs_another_night(site):
    first = site.book(reservation="tonight", walltime="8h")
    second = site.book(reservation="tonight", after=first.id)
    third = site.book(reservation="tonight", after=second.id)
    play(site, first, "TIMED_OUT")

    windows = [window(site, run) for run in (first, second, third)]
    assert windows[0][0] == site.moment(1, 19).timestamp()
    assert windows[0][1] <= windows[1][0] < windows[1][1] <= windows[2][0]
    assert len(site.system.live()) == 3
    for run in (first, second, third):
        play(site, run)
    assert [len(run.history().attempts) for run in (first, second, third)] == [2, 1, 1]


def test_a_chain_longer_than_the_limit_of_reservations_completes(site):
    site.system.limit_reservations(2)
    runs = chain(site, 4)
    assert statuses(runs) == ["BOOKED", "BOOKED", "QUEUED", "QUEUED"]
    for run in runs:
        play(site, run)
    assert statuses(runs) == ["COMPLETED"] * 4


def test_a_failure_frees_the_nodes_and_a_resume_takes_the_chain_up_again(simulated):
    runs = chain(simulated, 3)
    play(simulated, runs[0], "FAILED", lasting=20)
    assert statuses(runs) == ["FAILED", "QUEUED", "QUEUED"]
    assert f"waits for run {runs[0].id} (script), which is FAILED" in runs[1].history().reason
    assert not simulated.system.live()

    simulated.pass_time(14 * HOUR)
    simulated.oarnight("resume", runs[0].id)
    assert statuses(runs) == ["BOOKED"] * 3
    for run in runs:
        play(simulated, run)
    assert [len(run.history().attempts) for run in runs] == [2, 1, 1]


def test_a_cancellation_goes_down_the_chain(simulated):
    runs = chain(simulated, 4)
    simulated.oarnight("cancel", runs[1].id)
    assert statuses(runs) == ["BOOKED", "CANCELLED", "CANCELLED", "CANCELLED"]
    assert len(simulated.system.live()) == 1
    assert "Resume that one first" in simulated.oarnight("resume", runs[2].id, code=1).stderr


def test_a_job_that_starts_too_early_runs_nothing_and_uses_no_attempt(simulated):
    first, second = chain(simulated, 2, max_attempts=1)
    assert not simulated.start(second, job_of(simulated, second))
    assert second.history().status == "QUEUED"
    play(simulated, first)
    play(simulated, second)
    assert len(second.history().attempts) == 1


def test_a_job_waits_for_a_predecessor_that_is_about_to_end(site, monkeypatch):
    first, second = chain(site, 2)
    site.now = window(site, first)[0] + 200
    assert site.start(first, job_of(site, first))
    site.now = window(site, second)[0]

    def end_meanwhile(seconds):
        monkeypatch.setattr("time.sleep", site.pass_time)
        site.end(first, job_of(site, first), "COMPLETED")

    monkeypatch.setattr("time.sleep", end_meanwhile)
    job = job_of(site, second)
    assert site.start(second, job)
    assert first.history().status == "COMPLETED"


def test_a_follower_moves_up_when_its_predecessor_ends_early(site):
    first = site.book(reservation="tonight", walltime="6h")
    second = site.book(reservation="tonight", after=first.id)
    play(site, first, lasting=600)
    assert window(site, second)[0] < site.now + 600
    assert len(site.system.live()) == 1


def test_a_follower_moves_up_when_its_predecessor_ends_while_it_is_being_booked(site, monkeypatch):
    first = site.book(reservation="tonight")
    site.now = window(site, first)[0]
    assert site.start(first, job_of(site, first))

    def end_meanwhile(words):
        if words[0] == "oarsub":
            site.fault = lambda words: None
            # The real hook would wait for this booking; "deploy" plays it below.
            with monkeypatch.context() as patch:
                patch.setattr(backlog, "wake", lambda *_: None)
                site.end(first, job_of(site, first), "COMPLETED")
            site.pass_time(2)

    site.fault = end_meanwhile
    second = site.book(after=first.id)
    assert window(site, second)[0] > site.now + HOUR / 2
    site.oarnight("deploy")
    assert window(site, second)[0] < site.now + 600
    assert len(site.system.live()) == 1


def test_a_follower_moves_up_only_once(site, monkeypatch):
    first = site.book(reservation="tonight", walltime="6h")
    second = site.book(reservation="tonight", after=first.id)
    # The planning shows room at once, and OAR never grants it.
    monkeypatch.setattr(Booker, "_find", lambda booker, history, when, *_: later_window(booker, when))
    play(site, first, lasting=600)
    moved = job_of(site, second)
    assert len(site.system.jobs) == 3
    site.pass_time(10)
    site.oarnight("deploy")
    assert site.system.live() == [moved]


def later_window(booker, when):
    return booker.finder.find(when, not_before=int(time.time()) + 2 * HOUR)


def test_a_whole_night_is_not_given_up_for_the_rest_of_one(site):
    first, second = chain(site, 2, walltime=None)
    job = job_of(site, second)
    play(site, first, lasting=5 * HOUR)
    assert site.system.live() == [job]


def test_a_job_that_could_not_be_deleted_is_deleted_before_another_is_booked(site):
    first, second = chain(site, 2)
    site.fault = lambda words: ("fail", False) if words[0] == "oardel" else None
    play(site, first, "FAILED", lasting=20)
    (given_back,) = site.system.live()
    site.fault = lambda words: None
    site.oarnight("resume", first.id)
    assert not given_back.is_live
    assert site.system.live() == [job_of(site, first), job_of(site, second)]


def test_with_share_night_a_follower_waits_for_the_same_job(site):
    first = site.book(reservation="tonight", walltime=None, share_night=True)
    second = site.book(reservation="tonight", after=first.id, share_night=True)
    assert second.history().current.queued.behind == job_of(site, first).id
    assert len(site.system.live()) == 1


def test_a_completed_predecessor_holds_nothing_up(simulated):
    first = simulated.book()
    play(simulated, first, lasting=20)
    second = simulated.book(after=first.id)
    assert second.history().current.booked.start < simulated.now + 120


def test_a_predecessor_that_can_never_complete_here_is_refused(site):
    with pytest.raises(BadInput, match=r"after: .*prepare"):
        site.book(after="prepare")
    cancelled, foreign = site.book(reservation="tonight"), site.book(reservation="tonight")
    site.oarnight("cancel", cancelled.id)
    with pytest.raises(Refused, match="was cancelled"):
        site.book(after=cancelled.id)
    site.system = PlannedOar("two")
    with pytest.raises(Refused, match="Book both in one place"):
        site.book(after=foreign.id)
    assert not site.system.jobs


def test_a_booking_inside_the_script_is_found_by_day(site):
    site.script.write_text('from dask_oarnight import OARNightCluster\nOARNightCluster.book("train.py")\n')
    resolved = config.resolve({"backend": "oar", "state_directory": site.state, "snapshot": False})
    (mistake,) = LocalSubmission(resolved, Program.of_script(site.script)).mistakes
    assert "line 2" in mistake
    assert "--after RUN" in mistake


def test_deploy_leaves_the_followers_of_a_failed_run_alone(simulated):
    first, second = chain(simulated, 2)
    play(simulated, first, "FAILED", lasting=20)
    simulated.pass_time(72 * HOUR)
    backlog.deploy(simulated.state, [])
    assert (second.history().status, simulated.system.live()) == ("QUEUED", [])


def test_each_stage_that_ends_early_moves_only_the_next(site):
    runs = chain(site, 12, reservation="now")
    for run in runs:
        play(site, run, lasting=20)
    assert statuses(runs) == ["COMPLETED"] * 12
    assert sum(len(run.history().withdrawn(1)) for run in runs) == 11


def test_a_name_never_binds_to_an_old_run_by_mistake(site):
    old = site.book(name="prepare")
    play(site, old, lasting=20)
    site.submit("--dry-run", "--after", "prepare")

    site.submit("--name", "prepare", "--nodes", "none", code=2)
    assert "A later booking of that name was refused" in site.submit("--after", "prepare", code=2).stderr
    site.submit("--dry-run", "--after", old.id)


def test_a_name_of_a_run_that_ended_long_ago_is_refused(site):
    old = site.book(name="prepare")
    play(site, old, lasting=20)
    site.pass_time(24 * HOUR)
    assert f"run {old.id}, which ended 24 h ago" in site.submit("--after", "prepare", code=2).stderr
    site.submit("--after", old.id)


def test_a_follower_is_resumed_after_its_completed_predecessor_was_cleaned(site):
    first, second = chain(site, 2)
    play(site, first)
    site.oarnight("cancel", second.id)
    site.oarnight("clean", "--yes", first.id)
    site.oarnight("resume", second.id)
    play(site, second)
    assert statuses([second]) == ["COMPLETED"]
