"""Real Slurm with a production cluster's rules, kept busy by another user."""

import json
import re
import time
from datetime import datetime

import pytest
from support.site import until


@pytest.fixture
def testbed(ruled_testbed):
    return ruled_testbed


def tomorrow_night(site, *flags, code=0):
    site.write("script.py")
    words = ["--reservation", "tomorrow night", *flags, "script.py"]
    return site.oarnight("submit", *words, code=code)


def own_job(site, testbed):
    return testbed.job(max(site.runs(), key=lambda run: run.record.created).history().current.job_id)


def in_qos(name):
    return ["--job-extra-directives", f"--qos={name}"]


def test_a_booking_fits_itself_to_its_qos_or_is_refused(slurm, testbed):
    for flags, words in [
        ([*in_qos("brief"), "--walltime", "5h"], "QOS brief has MaxWall=04:00:00: it allows 4 h, not 5 h"),
        ([*in_qos("single"), "--nodes", 2], "QOS single has MaxTRESPerJob=node=1, and the job asks for 2"),
        (in_qos("gpu"), "QOS gpu has MinTRESPerJob=gres/gpu=1, and the job asks for 0"),
    ]:
        assert words in tomorrow_night(slurm, *flags, code=1).stderr
    assert (slurm.runs(), testbed.live_jobs()) == ([], [])

    receipt = tomorrow_night(slurm, *in_qos("brief")).stdout
    assert "MaxWall=04:00:00, so the job lasts 4 h at most" in receipt
    assert "reservation='earliest'" in receipt
    assert own_job(slurm, testbed).items() >= {"TimeLimit": "04:00:00", "TimeMin": "02:00:00"}.items()
    assert "so the job asks for 1 node" in tomorrow_night(slurm, *in_qos("single"), "--nodes", "max").stdout
    assert own_job(slurm, testbed)["NumNodes"] in ("1", "1-1")


def test_the_job_behind_a_killed_one_runs_in_a_qos_that_demands_a_gpu(slurm, testbed):
    script = """
        import os, signal
        if os.environ["OARNIGHT_ATTEMPT"] == "1":
            os.kill(os.getppid(), signal.SIGKILL)
    """
    slurm.list_gpus("echo 'GPU 0: none'")
    run = slurm.submit(script, "--no-dask", "--gpus", 1, "--max-attempts", 2, *in_qos("gpu"))
    assert [attempt["status"] for attempt in slurm.finish(run)["attempts"]] == ["INTERRUPTED", "COMPLETED"]


@pytest.mark.parametrize(
    ("gpus", "directive", "cores"),
    [(2, "--comment=x", 6), (1, "--comment=x", 3), (2, "--hint=nomultithread", 3)],
)
def test_gpus_come_with_their_share_of_the_cores_that_a_job_can_have(slurm, testbed, gpus, directive, cores):
    tomorrow_night(slurm, "--gpus", gpus, "--job-extra-directives", directive)
    assert own_job(slurm, testbed)["CPUs/Task"] == str(cores)


def test_maintenance_is_known_by_day(slurm, testbed):
    evening = datetime.fromisoformat(
        slurm.json("plan", "--reservation", "tomorrow night")["start"]
    ).timestamp()
    testbed.reserve(evening + 4 * 3600, 24 * 60)
    assert "Give walltime='3:55'" in tomorrow_night(slurm, "--walltime", "6h", code=1).stderr
    assert re.search(
        "Reservation maintenance takes .*, so the job runs before that", tomorrow_night(slurm).stdout
    )
    assert own_job(slurm, testbed)["TimeLimit"] == "04:00:00"


def test_status_says_why_a_job_waits(slurm, testbed):
    blocker = ["sbatch", "--parsable", "-N3", "--exclusive", "-t", "60", "-p", "urgent", "-o", "/dev/null"]
    other = testbed.call("other", *blocker, "--wrap=sleep 600").strip()
    run = slurm.submit("", "--cores", 1)
    try:
        reason = until(lambda: slurm.status(run)["reason"])
        assert re.match(
            r"It waits: (other jobs have its nodes|its nodes are down|jobs with a higher)", reason
        )
        testbed.root("scontrol", "hold", own_job(slurm, testbed)["JobId"])
        assert "Slurm will not start it as it is: it is held" in slurm.oarnight("status", run).stdout
    finally:
        testbed.root("scancel", other)


AUTOSAVED = """
    import json, socket, time
    from distributed import Client
    from dask_oarnight import current_run
    import gate

    def square(number):
        gate.tally("ran", number)
        return number * number

    def until_the_stop(attempt):
        name = f"saved-{attempt}-{socket.gethostname()}"
        current_run().on_interrupt(lambda: gate.mark(name))
        gate.mark(f"waiting-{attempt}-{socket.gethostname()}")
        gate.wait_for(name)

    run = current_run()
    with Client() as client:
        squares = client.gather(client.map(square, range(4 * run.attempt)))
        if run.attempt < 3:
            waits = [client.submit(until_the_stop, run.attempt, workers=node, pure=False) for node in run.nodes]
            client.gather(waits)
            time.sleep(600)
        print(json.dumps(squares))
"""
ONLY_THE_FIRST_MAY_SHRINK = """
    case "$*" in *--job-name=script.*.1\\ *) exec /usr/bin/sbatch "$@" ;; esac
    for word; do
        shift
        case $word in --time-min=*) ;; *) set -- "$@" "$word" ;; esac
    done
    exec /usr/bin/sbatch "$@"
"""


@pytest.mark.timeout(900)
def test_a_run_completes_through_a_maintenance_gap_and_a_pre_emption(slurm, testbed):
    nodes = ["node1", "node2", "node3"]
    # The booking does not know of this maintenance: Slurm itself must shorten the job.
    slurm.stand_in("scontrol", 'case "$*" in *reservation) exit 1 ;; esac; exec /usr/bin/scontrol "$@"')
    # Backfill may halve any job that allows it, and a short second job would be at its end when pre-empted.
    slurm.stand_in("sbatch", ONLY_THE_FIRST_MAY_SHRINK)
    # On a working day, a site's policy would keep the next attempt for the night.
    holidays = [time.strftime("%F", time.localtime(time.time() + 86400 * days)) for days in (-1, 0, 1)]
    slurm.flags = [
        "--reservation",
        "now",
        "--policy",
        json.dumps({"max-walltime": "4m", "holidays": holidays}),
    ]
    testbed.reserve(time.time() + 200, 600)
    flags = ["--nodes", 3, "--cores", 1, "--autosave", "--max-attempts", 3, "--stop-margin", "100s"]
    run = slurm.submit(AUTOSAVED, *flags)
    until(lambda: slurm.folder(run).history().attempt(1).started, what=slurm.account)
    assert own_job(slurm, testbed)["TimeLimit"] in ("00:02:00", "00:03:00")
    testbed.root("scontrol", "delete", "Reservation=maintenance")
    until(lambda: slurm.folder(run).history().attempt(2).booked, 300, slurm.account)
    assert own_job(slurm, testbed).items() >= {"TimeLimit": "00:04:00", "TimeMin": "N/A"}.items()

    for node in nodes:
        slurm.await_file(f"waiting-2-{node}")
    testbed.call("other", "sbatch", "-N3", "--exclusive", "-p", "urgent", "-o", "/dev/null", "--wrap=true")
    status = slurm.finish(run)

    assert [attempt["status"] for attempt in status["attempts"]] == ["TIMED_OUT", "INTERRUPTED", "COMPLETED"]
    history = slurm.folder(run).history()
    assert "pre-empted" in history.attempt(2).reason
    assert [attempt.node_troubles for attempt in history.attempts] == [[]] * 3
    saved = sorted(path.name for path in slurm.directory.glob("saved-*"))
    assert saved == [f"saved-{attempt}-{node}" for attempt in (1, 2) for node in nodes]
    assert slurm.printed(run, attempt=3) == [number * number for number in range(12)]


def test_a_worker_fits_its_cgroup_and_a_log_goes_where_it_was_asked(slurm, testbed):
    script = """
        from distributed import Client
        print([worker["memory_limit"] for worker in Client().scheduler_info()["workers"].values()])
    """
    waiting = ["--job-script-prologue", "touch started; until [ -e lowered ]; do sleep 0.1; done"]
    directives = ["--job-extra-directives", "-o job.%j.out -w node1"]
    run = slurm.submit(script, "--cores", 1, "--job-mem", "4G", *waiting, *directives)
    slurm.await_file("started")
    job_id = own_job(slurm, testbed)["JobId"]
    # Slurm's books say 4 GB, but the site's cgroup allows less.
    lower = f"echo 2000000000 | tee /sys/fs/cgroup/memory/*/*/job_{job_id}/memory.limit_in_bytes"
    testbed.call("on", "node1", "sh", "-c", lower)
    slurm.write("lowered")
    slurm.finish(run)
    assert [round(limit / 10**8) for limit in slurm.printed(run)] == [15]
    assert str(slurm.folder(run).attempts) in (slurm.directory / f"job.{job_id}.out").read_text()


def test_nodes_that_cannot_write_in_the_home_are_told_of(slurm, testbed):
    home = testbed.directory / "home"
    testbed.call("on", "node1", "mount", "--bind", "-o", "ro", home, home)
    try:
        run = slurm.submit("", "--cores", 1, "--job-extra-directives", "-w node1")
        until(lambda: not testbed.live_jobs())
    finally:
        testbed.call("on", "node1", "umount", home)
    assert "or they cannot write there. Set state_directory" in slurm.status(run)["reason"]
    (finding,) = (each for each in slurm.json("doctor", code=1) if each["check"] == "writing by nodes")
    assert (finding["level"], "Set state_directory" in finding["fix"]) == ("problem", True)
