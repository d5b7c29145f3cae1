"""Nothing final follows from doubt, and a job that starts runs."""

import errno
import os

import pytest
from support.simulation import Slurm

from dask_oarnight import Run
from dask_oarnight.booking import backlog
from dask_oarnight.control import actions
from dask_oarnight.errors import Refused
from dask_oarnight.night.supervisor import admission
from dask_oarnight.runs import events
from dask_oarnight.runs.journal import Journal
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking import refresh
from dask_oarnight.tracking.refresh import refresh_status


def running(simulation, **options):
    folder = simulation.book(**options)
    (job,) = simulation.system.live()
    assert simulation.start(folder, job)
    return folder, job


def stored(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("strangers_state", [None, "waiting", "deleted"])
def test_another_clusters_answers_do_not_count(simulated, strangers_state):
    folder = simulated.book()
    simulated.system = type(simulated.system)("two")
    if strangers_state:
        simulated.system.jobs[simulated.system._add("another", [])].state = strangers_state
    simulated.pass_time(7 * 86400)
    before, problems = stored(folder), []
    state = refresh_status(folder, problems)
    assert (state.status, "one" in state.other_cluster, problems) == ("BOOKED", True, [])
    with pytest.raises(Refused, match="Run the command there"):
        actions.cancel(folder)
    assert stored(folder) == before
    assert [job.state for job in simulated.system.jobs.values()] == [strangers_state] * bool(strangers_state)


def test_a_waiting_run_is_booked_on_its_own_cluster_unless_the_user_moves_it(simulated):
    folder, job = running(simulated)
    job.state = "killed"
    assert refresh_status(folder).status == "QUEUED"
    simulated.system = type(simulated.system)("two")
    assert (backlog.deploy(simulated.state, []), simulated.system.jobs) == ([], {})
    actions.resume(folder, actions.Resumption())
    assert (refresh_status(folder).job.phase, "two" in folder.history().cluster) == ("waiting", True)


def test_a_run_that_does_not_know_its_cluster_is_ended_by_its_own_job_or_by_time(simulated_slurm):
    simulated_slurm.fault = lambda words: ("fail", False) if "config" in words else None
    folder, job = running(simulated_slurm, max_attempts=1)
    home, simulated_slurm.system = simulated_slurm.system, Slurm("two")
    assert refresh_status(folder).status == "RUNNING"
    simulated_slurm.system, job.state = home, "killed"
    assert "killed by signal 9" in refresh.read_status(folder).history.reason
    home.forgotten.add(job.id)
    simulated_slurm.pass_time(2 * 3600)
    assert refresh_status(folder).history.reason == f"Slurm no longer knows job {job.id}."


def test_a_job_number_that_was_given_out_again_is_not_ours(simulated_slurm):
    folder = simulated_slurm.book(max_attempts=1)
    simulated_slurm.system = Slurm()
    simulated_slurm.system._add("another", [])
    assert refresh_status(folder).job is None
    actions.cancel(folder)
    assert (refresh_status(folder).status, simulated_slurm.system.jobs["1"].state) == ("CANCELLED", "waiting")


def test_two_observers_of_a_killed_job_use_up_one_attempt(simulated, monkeypatch):
    folder, job = running(simulated)
    job.state, rivals = "killed", [folder]

    def notes_after_a_rival_has_looked(*_):
        while rivals:
            refresh_status(rivals.pop())
        return ["a note"]

    monkeypatch.setattr("dask_oarnight.tracking.progress_check.closing_notes", notes_after_a_rival_has_looked)
    assert [attempt.status for attempt in refresh_status(folder).history.attempts] == [
        "INTERRUPTED",
        "QUEUED",
    ]


@pytest.mark.parametrize("conclusion", ["FAILED", "CANCELLED", "INTERRUPTED"])
def test_a_job_that_starts_runs_whatever_an_observer_concluded(simulated, conclusion):
    folder = simulated.book()
    (job,) = simulated.system.live()
    folder.journal("day").record(events.Vanished(attempt=1, status=Status(conclusion), reason="A mistake."))
    backlog.deploy(simulated.state, [])
    assert len(simulated.system.live()) == 1 + (conclusion == "INTERRUPTED")

    assert simulated.start(folder, job)
    assert refresh_status(folder).status == "RUNNING"
    backlog.wake(folder, [])
    assert simulated.system.live() == [job]
    simulated.end(folder, job, "INTERRUPTED")
    (following,) = simulated.system.live()
    assert simulated.start(folder, following)
    simulated.end(folder, following, "COMPLETED")
    assert [attempt.status for attempt in refresh_status(folder).history.attempts] == [
        "INTERRUPTED",
        "COMPLETED",
    ]


@pytest.mark.parametrize("first", [0, 1])
def test_of_a_job_and_its_premature_continuation_only_the_first_to_start_runs(simulated, first):
    folder = simulated.book()
    folder.journal("day").record(
        events.Vanished(attempt=1, status=Status("INTERRUPTED"), reason="A mistake.")
    )
    backlog.deploy(simulated.state, [])
    jobs = simulated.system.live()
    assert [simulated.start(folder, job) for job in (jobs[first], jobs[1 - first])] == [True, False]
    assert (refresh_status(folder).status, folder.history().current.job_id) == ("RUNNING", jobs[first].id)


def test_a_supervisor_finds_in_the_folder_that_it_must_stop(simulated):
    folder, _ = running(simulated)
    assert admission.order_to_stop(folder.history(), 1) is None
    folder.journal("supervisor").record(events.Started(attempt=2, job_id="9", start=0, end=0, hosts=()))
    assert admission.order_to_stop(folder.history(), 1)[0] == "INTERRUPTED"
    folder.journal("day").record(events.Cancelled(attempt=1))
    assert admission.order_to_stop(folder.history(), 1)[0] == "CANCELLED"


@pytest.mark.parametrize(("types", "runs"), [((), True), (("night",), True), (("night=noretry",), False)])
def test_a_night_job_may_start_on_a_later_night(simulated_oar, types, runs):
    booking = "auto" if types else "batch"
    folder = simulated_oar.book(policy="grid5000", reservation="tonight", booking=booking, job_types=types)
    (job,) = simulated_oar.system.live()
    asked = [job.words[position + 1] for position, word in enumerate(job.words) if word == "-t"]
    assert (asked, "-r" in job.words) == (list(types or ["night"]), False)
    simulated_oar.pass_time(2 * 86400)
    assert simulated_oar.start(folder, job) is runs


def test_reading_tells_the_truth_and_writes_nothing(simulated):
    folder, job = running(simulated, max_attempts=1)
    job.state, run, before = "killed", Run(folder), stored(folder)
    assert run.status == "INTERRUPTED"
    assert "INTERRUPTED" in repr(run)
    assert "signal 9" in run._repr_html_()
    assert stored(folder) == before


def test_an_ending_is_told_even_if_it_cannot_be_written(simulated, monkeypatch):
    folder = simulated.book()
    simulated.system.live()[0].state = "failed"

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Journal, "flush", full)
    assert Run(folder).wait(60) == "FAILED"
    assert "No space left on device" in refresh_status(folder).history.reason


def test_keep_results_lasts_until_the_code_changes_again(simulated):
    folder, job = running(simulated, max_attempts=1)
    simulated.end(folder, job, "FAILED")
    simulated.system.rule = lambda words: "MaxSubmit: you cannot have more than 2"
    kept = []
    for options in ({"update_code": True, "keep_results": True}, {}, {"update_code": True}):
        state, _ = actions.resume(folder, actions.Resumption(**options))
        assert state.status == "QUEUED"
        kept.append(state.history.current.resumed.keep_results)
    assert kept == [True, True, False]
