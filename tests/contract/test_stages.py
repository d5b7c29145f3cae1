"""Runs that follow one another, and runs in a job that the user holds, on real servers."""

import json
import re
import shlex
from functools import partial

import pytest
from support.site import until

pytestmark = pytest.mark.parametrize("system", ["oar", "slurm"], indirect=True)

STAGE = """
    import sys
    from dask_oarnight import current_run
    import gate

    name, run = sys.argv[1], current_run()
    gate.wait_for("all booked")
    gate.tally("order", f"{name} {run.attempt}")
    if name == "prepare":
        PREPARE
    if name == "train" and run.attempt == 1:
        run.interrupt("half way")
"""


def test_a_chain_waits_for_a_failed_stage_and_then_finishes_in_order(system):
    site = system.site
    site.leave_out_dask()
    flags, runs = ["--cores", 1, "--max-attempts", 2], []
    failing = STAGE.replace("PREPARE", "sys.exit(3)")
    for name in ("prepare", "train", "plot"):
        after = ["--after", runs[-1]] if runs else []
        runs.append(site.submit(failing, "--name", name, *flags, *after, args=[name]))
    assert [site.status(run)["status"] for run in runs[1:]] == ["BOOKED", "BOOKED"]
    site.write("all booked")

    site.finish(runs[0], "FAILED")
    until(lambda: not system.live_jobs(), what=site.account)
    assert [site.status(run)["status"] for run in runs[1:]] == ["QUEUED", "QUEUED"]
    assert "(prepare), which is FAILED" in site.status(runs[1])["reason"]
    assert site.lines("order") == ["prepare 1"]

    site.write("script.py", STAGE.replace("PREPARE", "pass"))
    site.oarnight("resume", "--update-code", runs[0])
    assert len(site.finish(runs[2])["attempts"]) == 1
    assert site.lines("order") == ["prepare 1", "prepare 2", "train 1", "train 2", "plot 1"]
    until(lambda: not system.live_jobs(), what=system.live_jobs)


def book_by_hand(system):
    """A job of two nodes, with a core each, which does nothing."""
    site = system.site
    if system.name == "oar":
        words = ["oarsub", "-l", "nodes=2/core=1,walltime=0:20", "sleep 1200"]
        job = re.search(r"OAR_JOB_ID=(\d+)", site.run(*words).stdout)[1]
        until(lambda: "Running" in site.run("oarstat", "-s", "-j", job).stdout)
        return job
    return re.search(r"allocation (\d+)", site.run("salloc", "--no-shell", "-N2", "-t20").stderr)[1]


def on_node(system, job, node, *words):
    entry = ["srun", f"--jobid={job}", "--overlap", "-N1", "-w", node]
    if system.name == "oar":
        entry = ["env", f"OAR_JOB_ID={job}", "oarsh", node]
    return system.site.run(*entry, *words).stdout


def left_in(system, job, nodes):
    """The command lines of the processes on these nodes that a run has started."""
    listing = "".join(on_node(system, job, node, "ps", "xww", "-o", "args=") for node in nodes)
    return re.findall(r".*(?:dask_oarnight|multiprocessing|sleep 901).*", listing)


IN_A_JOB = """
    import json, subprocess
    from distributed import Client
    from dask_oarnight import current_run
    import gate

    def leave_a_daemon():
        subprocess.Popen(["setsid", "-f", "sleep", "901"])

    leave_a_daemon()
    workers = Client().run(leave_a_daemon)
    gate.wait_for("logged out")
    print(json.dumps([len(workers), current_run().time_left.total_seconds()]))
"""
WAITING = """
    from distributed import Client
    import gate

    Client()
    gate.mark("waiting")
    gate.wait_for("never")
"""


def test_two_scripts_run_in_a_job_booked_by_hand_and_leave_it_as_it_was(system):
    site, job = system.site, book_by_hand(system)
    site.flags = ["--job", job]

    first = site.submit(IN_A_JOB)
    # What stayed where the command was typed could take the run along at a logout.
    on_frontend = partial(site.run, "ps", "xww", "-o", "args=")
    until(lambda: f"{first}/launch" not in on_frontend().stdout, 20, lambda: on_frontend().stdout)
    site.write("logged out")
    (attempt,) = site.finish(first)["attempts"]
    workers, seconds_left = site.printed(first)
    assert (attempt["job_id"], len(attempt["nodes"]), workers) == (job, 2, 2 * system.threads_per_core)
    assert 600 < seconds_left < 1200
    left = partial(left_in, system, job, attempt["nodes"])
    until(lambda: not left(), 60, left)

    # This one from a shell inside the job, which then ends.
    site.write("script.py", WAITING)
    exports = shlex.join(f"{name}={value}" for name, value in site.environment.items())
    line = f"cd {site.inside}; env {exports} oarnight submit --json --job {job} script.py"
    second = json.loads(on_node(system, job, attempt["nodes"][-1], "sh", site.write("inside", line)))["id"]
    site.await_file("waiting")
    assert left()
    assert site.json("cancel", second)[0]["status"] == "CANCELLED"
    until(lambda: not left(), 60, left)

    assert system.live_jobs() == [job]
    site.run("oardel" if system.name == "oar" else "scancel", job)
    until(lambda: not system.live_jobs(), what=system.live_jobs)
    assert "is not running" in site.oarnight("submit", "--job", job, "script.py", code=1).stderr
