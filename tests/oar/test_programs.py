"""Experiments with no Dask on real OAR, and the hook."""

import time

from support.site import ROOT, until

EXAMPLES = ROOT / "docs/examples"


def test_a_deploy_job_starts_its_script_on_the_frontend_at_the_reserved_time(oar, testbed):
    oar.stand_in("g5k-subnets", "echo 10.158.0.0/22")
    script = """
        import json, os, socket, time
        from dask_oarnight import current_run
        import gate

        listed = sorted(set(open(os.environ["OAR_NODEFILE"]).read().split()))
        gate.mark("started")
        gate.wait_for("looked")
        print(json.dumps([socket.gethostname(), os.environ["OAR_JOB_ID"], listed, sorted(current_run().nodes)]))
    """
    flags = ["--reservation", "+2h", "--nodes", 2, "--job-types", "deploy", "--subnets", 1]
    run = oar.submit(script, *flags)
    job = testbed.job_of(oar.folder(run))
    assert (job["types"], job["reservation"], job["state"]) == (["deploy"], "Scheduled", "Waiting")
    job_id = oar.folder(run).history().current.job_id
    testbed.bring_forward(job_id)
    oar.await_file("started")
    assert testbed.processes(hosts=testbed.hosts) == []
    oar.write("looked")

    status = oar.finish(run)
    (attempt,) = status["attempts"]
    nodes = sorted(attempt["nodes"])
    host, *seen = oar.printed(run)
    assert (host.partition(".")[0], seen, len(nodes)) == ("frontend", [job_id, nodes, nodes], 2)
    assert (attempt["subnets"], status["warnings"]) == (["10.158.0.0/22"], [])
    testbed.assert_idle()


def test_the_execo_recipe(oar, testbed):
    run = oar.submit((EXAMPLES / "client_server.py").read_text(), "--nodes", 2, "--no-dask")
    oar.finish(run)
    (row,) = oar.json("results", run)
    assert 0 < row["latency"] < 5
    testbed.assert_idle()


def test_the_timing_recipe(oar, testbed):
    oar.write("timing.sh", (EXAMPLES / "timing.sh").read_text())
    flags = ["--one-per-node", "--repeat", 2]
    run = oar.json("sweep", *oar.flags, *flags, "--", "bash", "timing.sh", "--level", "[1 6]")["id"]
    oar.finish(run)
    rows = oar.json("results", run)
    assert [(row["level"], row["repeat"]) for row in rows] == [(1, 1), (6, 1), (1, 2), (6, 2)]
    assert rows[0]["bytes"] == rows[2]["bytes"] != rows[1]["bytes"]


def test_the_hook_returns_while_its_work_waits_and_then_ends(oar, testbed):
    oar.stand_in(
        "oarstat",
        f'while [ -e {oar.inside}/stalled ]; do touch {oar.inside}/asked; sleep 0.1; done; exec /usr/bin/oarstat "$@"',
    )
    run = oar.submit("", "--reservation", "+2h")
    job_id = oar.folder(run).history().current.job_id
    oar.write("stalled")
    # As OAR 3 does: it reads the hook's output to its end.
    oar.run(
        "sh", f"{oar.inside}-state/oarnight/runs/{run}/launch", "wake", job_id, "name", "RUNNING", "a comment"
    )
    oar.await_file("asked")
    assert any(" wake " in line for *_, line in testbed.processes(hosts=["frontend"]))
    (oar.directory / "stalled").unlink()
    until(lambda: not testbed.processes(hosts=["frontend"]))


def test_a_batch_job_that_expires_is_followed_by_the_next_night(oar, testbed):
    run = oar.submit("", "--reservation", "tomorrow night", "--booking", "batch", "--policy", "none")
    first = oar.folder(run).history().current
    yesterday = time.strftime("%Y-%m-%d", time.localtime(time.time() - 86400))
    testbed.sql(
        f"UPDATE job_types SET type = 'expire={yesterday}' WHERE job_id = {first.job_id} AND type LIKE 'expire=%'"
    )
    # It wakes OAR's scheduler.
    testbed.as_user("bob", "oarsub", "-l", "core=1", "true")
    until(lambda: oar.folder(run).history().current.job_id not in (None, first.job_id), what=oar.account)
    second = oar.folder(run).history().current
    assert (second.number, second.start >= first.end) == (1, True)
