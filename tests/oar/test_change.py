"""``change`` against OAR's own scheduler, and its limit of two reservations."""

from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from support.site import until


def test_at_the_limit_a_size_that_fits_moves_the_run_and_one_that_does_not_leaves_its_job(oar, testbed):
    day = datetime.now(ZoneInfo("Europe/Paris")).date() + timedelta(3)
    for user, days, resources in (("bob", 0, "nodes=2,walltime=14"), ("alice", 2, "core=1,walltime=1")):
        start = f"{datetime.combine(day + timedelta(days), time(19)):%F %T}"
        testbed.as_user(user, "oarsub", "-r", start, "-l", resources)
    oar.leave_out_dask()
    run = oar.submit("import sys\nprint(sys.argv[1:])", "--reservation", f"{day} night", "--nodes", 2)
    old, jobs = oar.folder(run).history().current.booked, testbed.live_jobs()

    assert (
        "no room for 5 nodes"
        in oar.oarnight("change", run, "--nodes", 5, "--walltime", "13h", "--yes", code=1).stderr
    )
    assert "must give up job" in oar.oarnight("change", run, "--nodes", 4, code=1).stderr
    assert (testbed.live_jobs(), oar.folder(run).history().current.booked) == (jobs, old)

    oar.oarnight("change", run, "--nodes", 4, "--", "changed", input="y\n")
    new = oar.folder(run).history().current.booked
    assert (new.nodes, new.start, testbed.live_jobs()) == (4, old.start, [*jobs[:2], new.job_id])

    # With room under the limit, the old job stays until the new one is booked, and nothing is asked.
    testbed.as_user("alice", "oardel", jobs[1])
    until(lambda: jobs[1] not in testbed.live_jobs())
    oar.oarnight("change", run, "--nodes", 1, "--reservation", "now")
    (attempt,) = oar.finish(run)["attempts"]
    assert (oar.log(run), list(attempt["hardware"])) == ("['changed']\n", attempt["nodes"])
    assert new.job_id not in testbed.live_jobs()
