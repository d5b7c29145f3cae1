"""What real Slurm is asked for. Hardly a job runs here."""

import json
import time
from datetime import datetime

import pytest
from support.site import until


def booked(site, testbed, *flags, **options):
    """The receipt, and the job as Slurm has it."""
    site.write("script.py")
    receipt = site.oarnight("submit", *flags, "script.py", **options).stdout
    (run,) = site.runs()
    return receipt, testbed.job(run.history().current.job_id)


def test_a_night_is_whole_nodes_that_may_use_any_gap_of_half_of_it(slurm, testbed):
    flags = ["--reservation", "tomorrow night", "--nodes", "2..max", "--policy", '{"timezone": "UTC"}']
    receipt, job = booked(slurm, testbed, *flags, env={"TZ": "Asia/Tokyo"})
    assert "the start is the earliest, not a reservation" in receipt
    assert "2 at least" in receipt
    begin = int(job["EligibleTime"])
    assert (begin % 86400, job["Deadline"]) == (19 * 3600, "N/A")
    expected = {"TimeLimit": "13:55:00", "TimeMin": "06:58:00", "OverSubscribe": "NO"}
    # For whole nodes, scontrol shows a range as its top.
    assert (job["NumNodes"], job["NumTasks"]) == ("3-3", "2")
    assert job.items() >= (expected | {"Requeue": "0", "MinMemoryNode": "0"}).items()
    (check,) = (testbed.job(other) for other in testbed.live_jobs() if other != job["JobId"])
    assert (int(check["EligibleTime"]) - begin) // 60 == 7 * 60 + 2, "when half of the night has gone"
    slurm.oarnight("cancel", "last")
    until(lambda: not testbed.live_jobs())


def test_options_reach_slurm_as_text(testbed):
    site = testbed.site('l\'été "$HOME" 100%j')
    for host in ("node3", "of-another-site"):
        site.run("python", "-c", BLAME, site.state, host)
    flags = ["--reservation", "+2h", "--walltime", "20m", "--queue", "short", "--project", "it's $mine"]
    flags += ["--cores", 2, "--gpus", 1, "--memory", "1GiB", "--notify", "mail:a@example.org"]
    flags += ["--job-extra-directives", "--comment '$(id)'", "--max-attempts", 2]
    # As if from a shell inside another job.
    _, job = booked(site, testbed, *flags, env={"SLURM_NTASKS": "9", "SBATCH_ARRAY_INX": "1-3"})
    expected = {"Partition": "short", "Account": "it's", "ExcNodeList": "node3", "TresPerNode": "gres:gpu:1"}
    expected |= {"CPUs/Task": "2", "MinMemoryNode": "1G", "MailUser": "a@example.org", "Comment": "$(id)"}
    assert job.items() >= (expected | {"TimeLimit": "00:20:00", "TimeMin": "N/A"}).items()
    (hook,) = (testbed.job(other) for other in testbed.live_jobs() if other != job["JobId"])
    assert (hook["Partition"], hook["Dependency"]) == ("short", f"afterany:{job['JobId']}(unfulfilled)")
    site.oarnight("cancel", "last")


BLAME = """
import pathlib, sys
from dask_oarnight.runs.bad_nodes import BadNodes
BadNodes(pathlib.Path(sys.argv[1])).add(sys.argv[2], "a test says so")
"""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--queue", "shrot"], "no partition 'shrot'. Did you mean 'short'?"),
        (["--queue", "short", "--walltime", "1h"], "allows 30 min, not 1 h. Give walltime='0:30'"),
        (
            ["--memory", "1TiB"],
            "has 1 core, 1024.0 GiB. They have 4 cores, 2 GPUs, 7.8 GiB or 4 cores, 7.8 GiB.",
        ),
        (["--gpus", "1", "--nodes", "3"], "2 in service match"),
        (["--job-extra-directives", "--constraint=nosuch"], "Invalid feature specification"),
    ],
)
def test_what_would_never_start_is_refused(slurm, testbed, flags, words):
    slurm.write("script.py")
    assert words in slurm.oarnight("submit", *slurm.flags, *flags, "script.py", code=1).stderr
    assert (slurm.runs(), testbed.live_jobs()) == ([], [])


def test_status_follows_slurms_prediction_and_a_scancel(slurm, testbed):
    _, job = booked(slurm, testbed, "--reservation", "+2h", "--walltime", "10m")
    later = int(job["StartTime"]) + 100
    testbed.root("scontrol", "update", f"JobId={job['JobId']}", f"StartTime=uts{later}")
    until(lambda: int(testbed.job(job["JobId"])["StartTime"]) == later)
    assert datetime.fromisoformat(slurm.status("last")["attempts"][0]["start"]).timestamp() == later
    slurm.run("scancel", job["JobId"])
    assert slurm.status("last")["status"] == "CANCELLED"


def test_a_job_that_misses_its_deadline_has_timed_out(slurm, testbed):
    _, job = booked(slurm, testbed, "--reservation", "+2h", "--walltime", "10m")
    testbed.root("scontrol", "hold", job["JobId"])
    testbed.root("scontrol", "update", f"JobId={job['JobId']}", "StartTime=now")
    testbed.root("scontrol", "update", f"JobId={job['JobId']}", "Deadline=now+603")
    until(lambda: int(testbed.job(job["JobId"])["Deadline"]) < time.time() + 598)
    testbed.root("scontrol", "release", job["JobId"])
    until(lambda: not testbed.live_jobs())
    status = slurm.status("last")
    assert status["status"] == "TIMED_OUT"
    assert "no room" in status["reason"]


def test_a_job_that_slurm_has_forgotten_is_no_longer_booked(slurm, testbed):
    _, job = booked(slurm, testbed, "--reservation", "+2h", "--walltime", "10m")
    testbed.call("down")
    testbed.call("up")
    status = slurm.status("last")
    assert (status["status"], status["reason"]) == (
        "INTERRUPTED",
        f"Slurm no longer knows job {job['JobId']}.",
    )


def test_a_refused_hook_job_is_on_the_receipt(slurm, testbed):
    slurm.stand_in(
        "sbatch", 'case "$*" in *afterany*) set -- "$@" -p nosuch ;; esac; exec /usr/bin/sbatch "$@"'
    )
    receipt, job = booked(slurm, testbed, "--reservation", "+2h", "--walltime", "10m", "--max-attempts", 2)
    assert f"WARNING: If job {job['JobId']} is killed, nothing follows it" in receipt
    assert "invalid partition specified" in receipt
    slurm.oarnight("cancel", "last")


def test_doctor_asks_for_no_ssh_key(slurm):
    findings = {finding["check"]: finding for finding in slurm.json("doctor", code=None)}
    assert findings["batch system"]["detail"].startswith("Slurm 2")
    assert (findings["nodes"]["level"], findings["nodes"]["detail"]) == ("ok", "3 nodes would suit the job")
    assert "rebooking ssh" not in findings


def test_verify_tells_of_answers_that_would_be_misread(slurm, testbed):
    slurm.stand_in("squeue", '/usr/bin/squeue "$@" | sed s/PENDING/DOZING/')
    only_one_case = (
        "from dask_oarnight.cli import main; from dask_oarnight.control import verify; "
        "del verify.CASES[1:]; main(['verify', '--json'])"
    )
    (result,) = json.loads(slurm.run("python", "-c", only_one_case, code=1).stdout)
    assert "was waiting, and Slurm's answer reads as unknown" in result["detail"]
    until(lambda: not testbed.live_jobs())
