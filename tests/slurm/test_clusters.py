"""A second real cluster, with an accounting database, that shares the first one's home."""

import subprocess

import pytest
from support.site import until
from support.slurm import SlurmTestbed


@pytest.fixture
def other(testbed):
    settings = {"HOME": testbed.directory / "home", "ACCOUNTING": "1", "CONF": "MinJobAge=2"}
    with SlurmTestbed(**settings) as second:
        yield second


def test_neither_cluster_harms_the_others_runs_and_sacct_tells_what_slurm_forgot(slurm, testbed, other):
    later = ["--reservation", "+2h", "--walltime", "10m"]
    booked = slurm.submit("", *later)
    (job_id,) = testbed.live_jobs()
    slurm.stand_in(
        "sbatch", '[ -e full ] || exec /usr/bin/sbatch "$@"; echo "sbatch: error: MaxSubmitJobs" >&2; exit 1'
    )
    slurm.write("full")
    queued = slurm.submit("", *later)
    (slurm.directory / "full").unlink()

    home, slurm.prefix = slurm.prefix, other.command("run")
    while job_id not in other.live_jobs():
        slurm.run("sbatch", "--begin=tomorrow", "--wrap", "true")
    strangers = other.live_jobs()
    assert "is on another cluster" in slurm.oarnight("status", booked).stderr
    assert "Run the command there" in slurm.oarnight("cancel", booked, code=1).stderr
    assert slurm.json("cancel", "--all") == slurm.json("deploy") == []
    assert [slurm.status(run)["status"] for run in (booked, queued)] == ["BOOKED", "QUEUED"]
    assert (testbed.live_jobs(), other.live_jobs()) == ([job_id], strangers)

    deleted = slurm.submit("", *later, "--max-attempts", 1)
    forgotten = slurm.folder(deleted).history().current.job_id
    slurm.run("scancel", forgotten)
    asking = other.command("root", "scontrol", "show", "job", forgotten)
    until(lambda: subprocess.run(asking, capture_output=True).returncode)
    assert slurm.status(deleted)["reason"] == f"Job {forgotten} was cancelled with scancel."

    slurm.prefix = home
    assert [run["id"] for run in slurm.json("deploy")] == [queued]
    assert [run["status"] for run in slurm.json("cancel", "--all")] == ["CANCELLED"] * 2
    assert (testbed.live_jobs(), other.live_jobs()) == ([], strangers)
