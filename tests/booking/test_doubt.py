"""Nothing final follows from doubt, and a job that starts runs."""

import errno
import os
import time

import pytest
from support.simulation import Slurm
from support.site import until

from dask_oarnight import Run
from dask_oarnight.booking import actions, backlog, reconcile
from dask_oarnight.booking.reconcile import look
from dask_oarnight.errors import Refused
from dask_oarnight.night import admission
from dask_oarnight.runs import claims
from dask_oarnight.runs.journal import Journal


def running(simulation, **options):
    folder = simulation.book(**options)
    (job,) = simulation.system.live()
    assert simulation.start(folder, job)
    return folder, job


def stored(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("strangers_state", [None, "waiting", "deleted"])
def test_another_clusters_answers_do_not_count(either, strangers_state):
    folder = either.book()
    either.system = type(either.system)("two")
    if strangers_state:
        either.system.jobs[either.system._add("another", [])].state = strangers_state
    either.pass_time(7 * 86400)
    before, problems = stored(folder), []
    state = look(folder, problems)
    assert (state.status, "one" in state.other_cluster, problems) == ("BOOKED", True, [])
    with pytest.raises(Refused, match="Run the command there"):
        actions.cancel(folder)
    assert stored(folder) == before
    assert [job.state for job in either.system.jobs.values()] == [strangers_state] * bool(strangers_state)


def test_a_waiting_run_is_booked_on_its_own_cluster_unless_the_user_moves_it(either):
    folder, job = running(either)
    job.state = "killed"
    assert look(folder).status == "QUEUED"
    either.system = type(either.system)("two")
    assert (backlog.deploy(either.state, []), either.system.jobs) == ([], {})
    actions.resume(folder)
    assert (look(folder).job.phase, "two" in folder.history().cluster) == ("waiting", True)


def test_a_run_that_does_not_know_its_cluster_is_ended_by_its_own_job_or_by_time(slurm):
    slurm.fault = lambda words: ("fail", False) if "config" in words else None
    folder, job = running(slurm, max_attempts=1)
    home, slurm.system = slurm.system, Slurm("two")
    assert look(folder).status == "RUNNING"
    slurm.system, job.state = home, "killed"
    assert "killed by signal 9" in reconcile.peek(folder).history.reason
    home.forgotten.add(job.id)
    slurm.pass_time(2 * 3600)
    assert look(folder).history.reason == f"Slurm no longer knows job {job.id}."


def test_a_job_number_that_was_given_out_again_is_not_ours(slurm):
    folder = slurm.book(max_attempts=1)
    slurm.system = Slurm()
    slurm.system._add("another", [])
    assert look(folder).job is None
    actions.cancel(folder)
    assert (look(folder).status, slurm.system.jobs["1"].state) == ("CANCELLED", "waiting")


def test_two_observers_of_a_killed_job_use_up_one_attempt(either, monkeypatch):
    folder, job = running(either)
    job.state, rivals = "killed", [folder]

    def notes_after_a_rival_has_looked(*_):
        while rivals:
            look(rivals.pop())
        return ["a note"]

    monkeypatch.setattr("dask_oarnight.runs.aftermath.closing_notes", notes_after_a_rival_has_looked)
    assert [attempt.status for attempt in look(folder).history.attempts] == ["INTERRUPTED", "QUEUED"]


@pytest.mark.parametrize("conclusion", ["FAILED", "CANCELLED", "INTERRUPTED"])
def test_a_job_that_starts_runs_whatever_an_observer_concluded(either, conclusion):
    folder = either.book()
    (job,) = either.system.live()
    folder.journal("day").record("vanished", 1, status=conclusion, reason="A mistake.")
    backlog.deploy(either.state, [])
    assert len(either.system.live()) == 1 + (conclusion == "INTERRUPTED")

    assert either.start(folder, job)
    assert look(folder).status == "RUNNING"
    backlog.wake(folder, [])
    assert either.system.live() == [job]
    either.end(folder, job, "INTERRUPTED")
    (following,) = either.system.live()
    assert either.start(folder, following)
    either.end(folder, following, "COMPLETED")
    assert [attempt.status for attempt in look(folder).history.attempts] == ["INTERRUPTED", "COMPLETED"]


@pytest.mark.parametrize("first", [0, 1])
def test_of_a_job_and_its_premature_continuation_only_the_first_to_start_runs(either, first):
    folder = either.book()
    folder.journal("day").record("vanished", 1, status="INTERRUPTED", reason="A mistake.")
    backlog.deploy(either.state, [])
    jobs = either.system.live()
    assert [either.start(folder, job) for job in (jobs[first], jobs[1 - first])] == [True, False]
    assert (look(folder).status, folder.history().current.job_id) == ("RUNNING", jobs[first].id)


def test_a_supervisor_finds_in_the_folder_that_it_must_stop(either):
    folder, _ = running(either)
    assert admission.order_to_stop(folder.history(), 1) is None
    folder.journal("supervisor").record("started", 2, job_id="9")
    assert admission.order_to_stop(folder.history(), 1)[0] == "INTERRUPTED"
    folder.journal("day").record("cancelled", 1)
    assert admission.order_to_stop(folder.history(), 1)[0] == "CANCELLED"


@pytest.mark.parametrize(("types", "runs"), [((), True), (("night",), True), (("night=noretry",), False)])
def test_a_night_job_may_start_on_a_later_night(oar, types, runs):
    booking = "auto" if types else "batch"
    folder = oar.book(policy="grid5000", reservation="tonight", booking=booking, job_types=types)
    (job,) = oar.system.live()
    asked = [job.words[position + 1] for position, word in enumerate(job.words) if word == "-t"]
    assert (asked, "-r" in job.words) == (list(types or ["night"]), False)
    oar.pass_time(2 * 86400)
    assert oar.start(folder, job) is runs


def test_reading_tells_the_truth_and_writes_nothing(either):
    folder, job = running(either, max_attempts=1)
    job.state, run, before = "killed", Run(folder), stored(folder)
    assert run.status == "INTERRUPTED"
    assert "INTERRUPTED" in repr(run)
    assert "signal 9" in run._repr_html_()
    assert stored(folder) == before


def test_an_ending_is_told_even_if_it_cannot_be_written(either, monkeypatch):
    folder = either.book()
    either.system.live()[0].state = "failed"

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Journal, "flush", full)
    assert Run(folder).wait(60) == "FAILED"
    assert "No space left on device" in look(folder).history.reason


def test_keep_results_lasts_until_the_code_changes_again(either):
    folder, job = running(either, max_attempts=1)
    either.end(folder, job, "FAILED")
    either.system.rule = lambda words: "MaxSubmit: you cannot have more than 2"
    kept = []
    for options in ({"update_code": True, "keep_results": True}, {}, {"update_code": True}):
        state, _ = actions.resume(folder, **options)
        assert state.status == "QUEUED"
        kept.append(state.history.current.events["resumed"]["keep_results"])
    assert kept == [True, True, False]


def test_a_claim_lasts_as_long_as_its_holder_works(tmp_path, monkeypatch):
    with claims.claim(tmp_path, lifetime=1.5):
        taken = time.time()
        until(lambda: (tmp_path / "1").lstat().st_mtime > taken + 1.5)
        monkeypatch.setattr(claims, "HOST", "another")
        with pytest.raises(claims.Claimed), claims.claim(tmp_path, patience=0, lifetime=1.5):
            pass
    (tmp_path / "3").symlink_to("dead 1 0")
    os.utime(tmp_path / "3", (0, 0), follow_symlinks=False)
    with claims.claim(tmp_path, patience=0):
        assert claims.is_claimed(tmp_path)
