"""Runs that wait for one of the two reservations that OAR allows a user."""

import pytest
from support.simulation import PlannedOar

from dask_oarnight.booking import backlog
from dask_oarnight.runs.folder import own_runs


@pytest.fixture
def site(simulated_oar):
    simulated_oar.system = PlannedOar()
    simulated_oar.system.limit_reservations(2)
    return simulated_oar


@pytest.mark.parametrize("route", ["the batch system's hook", "ssh"])
def test_four_runs_complete_against_a_limit_of_two(site, monkeypatch, route):
    if route == "ssh":
        monkeypatch.setattr("dask_oarnight.backends.oar.OarBackend.hook_problem", lambda *_: "no sshd")
        monkeypatch.setattr("dask_oarnight.booking.triggers.ssh_problem", lambda _: None)
    moment = site.moment(1, 10)
    receipts = [
        site.submit("--reservation", moment.isoformat(), "--walltime", "10m").stdout for _ in range(4)
    ]
    assert [receipt.split()[0] for receipt in receipts] == ["Booked", "Booked", "Queued", "Queued"]
    assert "cannot have more than 2" in receipts[3]
    assert f"through {route}" in receipts[3]

    site.now = moment.timestamp()
    for folder in own_runs(site.state):
        job = site.system.jobs[folder.history().current.job_id]
        assert site.start(folder, job)
        site.end(folder, job, "COMPLETED")
    assert [(run["status"], len(run["attempts"])) for run in site.json("status")] == [("COMPLETED", 1)] * 4
    assert (len(site.system.jobs), site.system.live()) == (4, [])


def test_deploy_leaves_a_run_queued_until_there_is_room(site):
    for name in ("mine", "mine too"):
        site.system.oarsub("--name", name, "-r", "2027-02-01 19:00:00", "-l", "nodes=1,walltime=1:00:00")
    folder = site.book(reservation="+9h")
    assert site.json("deploy", "--restrict-to", "INTERRUPTED") == []
    assert site.json("deploy")[0]["status"] == "QUEUED"
    site.system.oardel("1")
    backlog.deploy(site.state, [])
    assert folder.history().status == "BOOKED"


def night(site, day, *flags):
    return site.json("submit", "--no-snapshot", "--reservation", f"{day} night", *flags, site.script)["id"]


def test_the_nearest_night_keeps_the_reservation(site):
    runs = [night(site, day) for day in ("wednesday", "thursday", "friday")]
    site.oarnight("cancel", runs[0])
    site.oarnight("deploy")
    receipt = site.oarnight("resume", runs[0]).stdout
    assert receipt.startswith("Booked")
    assert f"Run {runs[2]} gave up its later reservation" in receipt
    folders = own_runs(site.state)
    assert [folder.history().status for folder in folders] == ["BOOKED", "BOOKED", "QUEUED"]

    for days, folder in enumerate(folders, 1):
        booked = folder.history().current.booked
        assert booked.start == site.moment(days, 19).timestamp()
        site.now = booked.start
        job = site.system.jobs[booked.job_id]
        assert site.start(folder, job)
        site.end(folder, job, "COMPLETED")


def test_a_booker_that_comes_too_late_is_not_named(site, monkeypatch):
    runs = [night(site, day) for day in ("wednesday", "thursday", "friday")]
    site.oarnight("cancel", runs[0])
    site.oarnight("deploy")
    monkeypatch.setattr("dask_oarnight.booking.giving_back._LEAST_LEAD", float("inf"))
    receipt = site.oarnight("resume", runs[0]).stdout
    assert "NOTHING WILL BOOK THIS RUN" in receipt
    assert "Booked by" not in receipt


def test_the_backlog_is_booked_from_the_nearest_night(site):
    for name in ("mine", "mine too"):
        site.system.oarsub("--name", name, "-r", "2027-02-01 19:00:00", "-l", "nodes=1,walltime=1:00:00")
    friday, wednesday = night(site, "friday"), night(site, "wednesday")
    site.system.oardel("1")
    assert {run["id"]: run["status"] for run in site.json("deploy")} == {
        wednesday: "BOOKED",
        friday: "QUEUED",
    }
    assert len(site.system.jobs) == 3
