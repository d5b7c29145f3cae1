"""The back ends against what each real version answered to their commands. ``support/capture.py`` records it."""

import subprocess

import pytest
from support.simulation import ANSWERS, captures

from dask_oarnight import backends
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period

VERSIONS = sorted(path.stem for path in ANSWERS.glob("*.json"))
ENDINGS = {
    "failed": ("FAILED", "status 3"),
    "killed": ("INTERRUPTED", "signal 9"),
    "deleted": ("CANCELLED", ""),
}


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def replaying(version, monkeypatch, tmp_path):
    def backend_for(title):
        name, calls = version.partition("-")[0], iter(captures(version)[title]["calls"])

        def call(words, *_):
            command, *answer = next(calls)
            assert command.split()[0] == words[0]
            return subprocess.CompletedProcess(words, *answer)

        monkeypatch.setattr(f"dask_oarnight.backends.{name}.call", call)
        monkeypatch.setattr(f"dask_oarnight.backends.{name}.user_name", lambda: "alice")
        return backends.load(name, tmp_path)

    return backend_for


def test_every_tried_version_is_captured():
    assert VERSIONS == [
        "oar-2.5.9",
        "oar-2.6.1",
        "oar-2.6.1-format-3",
        "slurm-22.05.8",
        "slurm-24.11",
        "slurm-26.05.5",
    ]


def test_each_state_of_a_job(version, replaying):
    def job(title):
        job_id = captures(version)[title]["job_id"]
        return replaying(title).query([job_id])[job_id]

    for phase in ("waiting", "running"):
        found = job(phase)
        assert (found.phase, found.name, found.end - found.start) == (phase, "night.0123abcd.1", 3600)
    is_slurm = version.startswith("slurm")
    assert job("absent").phase == ("ended" if is_slurm else "unknown")
    for title, (status, words) in ENDINGS.items():
        for found in map(job, {title, f"forgotten {title}"} & captures(version).keys()):
            assert (found.phase, found.status, words in found.reason) == ("ended", status, True)


def test_the_version_the_identity_and_the_users_jobs(version, replaying):
    assert replaying("version").version().startswith(version.split("-")[1])
    assert replaying("identity").identity().startswith(("testbed (", "the OAR of alpha-1"))
    assert sorted(job.phase for job in replaying("own jobs").own_jobs()) == ["running", "waiting"]


def test_the_planning(version, replaying):
    availability = replaying("planning").availability(Request(), Period(0, 1), ())
    if version.startswith("slurm"):
        assert [host.name for host in availability.hosts] == ["node1", "node2", "node3"]
    else:
        assert (availability.blind, len(availability.hosts), len(availability.own_jobs)) == (None, 2, 2)
