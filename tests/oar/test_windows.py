"""Slot search, the backlog and unreserved jobs, against OAR's own scheduler."""

import json
import random
import subprocess
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from support.site import until

PARIS = ZoneInfo("Europe/Paris")
TINY = ["--cores", 1, "--walltime", "10m"]


def reserve(testbed, user, start, resources, *options):
    date = f"{start.astimezone(PARIS):%F %T}"
    return testbed.as_user(user, "oarsub", "-r", date, "-l", resources, *options, check=False).returncode == 0


def evening(days):
    return datetime.combine(datetime.now(PARIS).date() + timedelta(days), time(19), PARIS)


# The second half can do without gamma-1, which is dead by then.
REQUESTS = [
    (["--nodes", 3, "--properties", "cluster != 'alpha'"], "{cluster != 'alpha'}/nodes=3"),
    (["--nodes", 3, "--cluster", "alpha"], "{cluster='alpha'}/nodes=3"),
    (["--nodes", 2, "--gpus", 1], "{gpu > 0}/nodes=2/gpu=1"),
    (["--nodes", 4, "--cores", 3], "nodes=4/core=3"),
    (["--nodes", 5], "nodes=5"),
    (["--nodes", "alpha:2,beta:2"], "{cluster='alpha'}/nodes=2+{cluster='beta'}/nodes=2"),
]


def test_oar_grants_each_window_that_plan_offers_and_none_a_minute_earlier(oar, testbed):
    exempt = "/var/lib/oar/unlimited_reservation.users"
    testbed.root("frontend", "sh", "-c", f"(echo alice; echo bob) >{exempt}")
    testbed.afterwards(testbed.root, "frontend", "rm", exempt)
    chance, origin = random.Random(0), evening(3)
    reserve(testbed, "bob", origin - timedelta(minutes=10), "nodes=5,walltime=0:40")
    for _ in range(6):
        share = chance.choice(["", "", "/core=1", "/core=2"])
        resources = (
            f"nodes={chance.randint(1, 2)}{share},walltime=0:{chance.randint(20, 59)}:{chance.randrange(60)}"
        )
        start, cluster = (
            origin + timedelta(seconds=chance.randrange(4 * 3600)),
            chance.choice(["alpha", "beta"]),
        )
        reserve(testbed, "bob", start, resources, "-p", f"cluster='{cluster}'")
    postponed = f"postpone={origin + timedelta(hours=1):%F %T}"
    testbed.as_user("bob", "oarsub", "-t", postponed, "-l", "nodes=2,walltime=0:30", "true")
    until(lambda: len(testbed.sql("SELECT 1 FROM gantt_jobs_predictions_visu")) >= len(testbed.live_jobs()))

    oar.write("script.py")
    for position, (flags, resources) in enumerate(REQUESTS):
        if position == len(REQUESTS) // 2:
            testbed.root("frontend", "oarnodesetting", "-h", "gamma-1.oar.test", "-s", "Dead")
        minutes = chance.randint(15, 59)
        flags = [*flags, "--walltime", f"{minutes}m"]
        window = oar.json("plan", "--at", origin.isoformat(), "--reservation", "earliest", *flags)
        start = datetime.fromisoformat(window["start"])
        assert start > origin
        assert not reserve(
            testbed, "alice", start - timedelta(minutes=1), f"{resources},walltime=0:{minutes}"
        )
        result = oar.oarnight("submit", "-v", "--json", "--reservation", window["start"], *flags, "script.py")
        assert result.stderr.count("$ oarsub") == 1
        assert (
            testbed.job(json.loads(result.stdout)["attempts"][0]["job_id"])["startTime"] == start.timestamp()
        )


def test_without_a_planning_oars_verdicts_lead_to_the_window(oar, testbed):
    start = evening(2)
    reserve(testbed, "bob", start, "nodes=4,walltime=2")
    oar.stand_in("oarstat", 'case "$*" in *gantt*) exit 1;; esac; exec /usr/bin/oarstat "$@"')
    run = oar.submit("", "--reservation", f"{start:%A} night", "--nodes", "3..6")
    assert oar.folder(run).history().current.start == (start + timedelta(hours=2, seconds=61)).timestamp()


@pytest.mark.parametrize("route", ["the batch system's hook", "ssh"])
def test_a_job_books_the_run_that_waited_for_its_reservation(oar, testbed, route):
    if route == "ssh":
        testbed.stop_hooks()
    reserve(testbed, "alice", evening(2), "core=1,walltime=1")
    oar.leave_out_dask()
    first = oar.submit("import gate\ngate.wait_for('go')", "--reservation", "+8h", *TINY)
    receipt = oar.oarnight("submit", "--reservation", "+9h", *TINY, "script.py").stdout
    assert receipt.startswith("Queued")
    assert "cannot have more than 2" in receipt
    assert f"through {route}" in receipt

    testbed.bring_forward(oar.folder(first).history().current.job_id)
    (second,) = (run for run in oar.runs() if run.id != first)
    until(lambda: second.history().status == "BOOKED", what=oar.account)
    oar.write("go")
    assert len(oar.finish(first)["attempts"]) == 1
    until(lambda: len(testbed.live_jobs()) == 2)
    assert second.history().current.job_id in testbed.live_jobs()


def test_with_no_job_to_book_it_the_receipt_is_loud_and_rival_deploys_book_it_once(oar, testbed):
    for days in (2, 3):
        reserve(testbed, "alice", evening(days), "core=1,walltime=1")
    oar.write("script.py")
    assert (
        "NOTHING WILL BOOK THIS RUN"
        in oar.oarnight("submit", "--reservation", "+9h", *TINY, "script.py").stdout
    )
    oar.run("oardel", *testbed.live_jobs())
    until(lambda: not testbed.live_jobs())
    bookers = [
        subprocess.Popen(oar.command("oarnight", "deploy"), stdout=subprocess.DEVNULL) for _ in range(3)
    ]
    assert [booker.wait() for booker in bookers] == [0, 0, 0]
    status = oar.status("last")
    assert (status["status"], [status["attempts"][0]["job_id"]]) == ("BOOKED", testbed.live_jobs())


def test_a_batch_job_is_held_to_its_window_and_uses_no_reservation(oar, testbed):
    for days in (4, 5):
        reserve(testbed, "alice", evening(days), "core=1,walltime=1")
    reserve(testbed, "bob", evening(2), "nodes=6,walltime=2")
    run = oar.submit("", "--booking", "batch", "--reservation", f"{evening(2):%A} night", "--walltime", "3h")
    job_id = oar.folder(run).history().current.job_id
    # With a walltime, it may run on until the next working day.
    working_day = next(day for day in map(evening, (3, 4, 5)) if day.weekday() < 5)
    expected = [f"deadline={working_day:%F} 09:00:00", f"postpone={evening(2):%F} 21:01:01"]
    assert sorted(testbed.job(job_id)["types"]) == [
        expected[0],
        f"expire={working_day:%F} 06:00:00",
        expected[1],
    ]
    predicted = until(lambda: testbed.job(job_id)["scheduledStart"])
    assert datetime.fromisoformat(oar.status(run)["attempts"][0]["start"]).timestamp() == predicted
    assert "Predicted to start" in oar.oarnight("status", run).stdout


def test_a_postponed_batch_job_runs_with_its_subnets_gpus_and_types(oar, testbed):
    oar.stand_in("g5k-subnets", "echo 10.158.0.0/22")
    oar.stand_in("nvidia-smi", 'echo "GPU 0: Tesla (UUID: GPU-a)"; echo "GPU 1: Tesla (UUID: GPU-b)"')
    script = """
        import json, os
        from distributed import Client
        client = Client()
        seen = client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        print(json.dumps(sorted([gpu, client.nthreads()[worker]] for worker, gpu in seen.items())))
    """
    flags = ["--subnets", 1, "--cluster", "beta", "--gpus", 2, "--job-types", "idempotent"]
    run = oar.submit(script, *flags, "--booking", "batch", "--reservation", "+5s")
    (attempt,) = oar.finish(run)["attempts"]
    assert (attempt["subnets"], attempt["nodes"]) == (["10.158.0.0/22"], ["beta-1.oar.test"])
    assert oar.printed(run) == [["0", 1], ["1", 1]]
    job = testbed.job(attempt["job_id"])
    assert "slash_22=1" in job["wanted_resources"]
    assert [name for name in job["types"] if not name.startswith(("postpone=", "deadline=", "expire="))] == [
        "idempotent"
    ]
    testbed.assert_idle()


def test_under_grid5000s_policy_a_batch_night_is_the_sites_own_type(oar, testbed):
    # At night the job starts at once.
    oar.leave_out_dask()
    # Every day is a working day here, so that tonight is an ordinary night whenever this runs.
    policy = json.dumps({"access-level": "gold", "working-days": "mon-sun", "holidays": []})
    run = oar.submit(
        "", "--policy", policy, "--booking", "batch", "--reservation", "tonight", "--walltime", "1h"
    )
    job = testbed.job_of(oar.folder(run))
    assert "-t night" in job["initial_request"]
    assert job["reservation"] == "None"
    oar.oarnight("cancel", run)
