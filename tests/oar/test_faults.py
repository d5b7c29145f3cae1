"""Each fault ends with the right result, or the right status and reason, and leaves nothing behind."""

import pytest
from support.oar import ALPHA
from support.site import until

# Ten results are saved and held by the workers; then the script waits for the test to do its harm.
TWO_HALVES = """
    import os
    from distributed import Client, wait
    from dask_oarnight import checkpointed, current_run
    import gate

    @checkpointed
    def square(number):
        gate.tally("ran", number)
        return number * number, bytes(50_000)

    with Client() as client:
        first = client.map(square, range(10))
        wait(first)
        if (attempt := current_run().attempt) <= int(os.environ["HARMS"]):
            # A run stops after an attempt that saved nothing new.
            checkpointed(abs)(attempt)
            gate.mark(f"halfway-{attempt}", os.uname().nodename)
            gate.wait_for("go")
        results = client.gather(first + client.map(square, range(10, 20)))
        print("chatter " * 10_000)
        gate.mark("total", sum(result[0] for result in results))
"""
TOTAL = str(sum(number * number for number in range(20)))
BESTEFFORT = ["--booking", "besteffort", "--cluster", "beta"]


def halfway(oar, *flags, nodes=1, harms=1):
    run = oar.submit(TWO_HALVES, "--nodes", nodes, "--cores", 1, *flags, env={"HARMS": harms})
    oar.await_file("halfway-1")
    return run


def use_small_disk(oar, testbed):
    oar.state = testbed.small_disk() / "oarnight"
    oar.environment["XDG_STATE_HOME"] = "/mnt"


def troubles(oar, run):
    return [(node.host, node.trouble) for node in oar.folder(run).history().attempt(1).node_troubles]


def assert_right_result(oar, run, attempts=("COMPLETED",), repeats=0):
    status = oar.finish(run)
    assert [attempt["status"] for attempt in status["attempts"]] == list(attempts)
    assert oar.lines("total") == [TOTAL]
    assert len(oar.lines("ran")) == 20 + repeats
    return status


@pytest.fixture(autouse=True)
def nothing_is_left(testbed):
    yield
    testbed.assert_idle()


def test_a_run_outlives_a_killed_worker_two_lost_nodes_and_a_full_disk(oar, testbed):
    use_small_disk(oar, testbed)
    run = halfway(oar, nodes=3)
    # First, since it takes half a minute to show.
    testbed.root("alpha-3", "ip", "link", "set", "eth0", "down")
    testbed.afterwards(testbed.root, "alpha-3", "ip", "link", "set", "eth0", "up")

    # The youngest of the agent's family is the worker.
    worker = max(int(pid) for _, pid, line in testbed.processes(hosts=["alpha-2"]) if "night agent" in line)
    testbed.root("alpha-2", "kill", "-KILL", worker)
    until(lambda: oar.log(run, f"worker-{ALPHA[1]}-0").count("Registered to") == 2)
    assert ALPHA[1] not in dict(troubles(oar, run))

    testbed.kill("alpha-2", "python")
    until(lambda: len(troubles(oar, run)) == 2)
    oar.run("sh", "-c", "cat /dev/zero >/mnt/filler", code=1)
    oar.write("go")
    oar.await_file("total")
    testbed.root("alpha-3", "ip", "link", "set", "eth0", "up")
    status = assert_right_result(oar, run)
    assert "are not saved: No space left on device" in " ".join(status["warnings"])
    assert sorted(troubles(oar, run)) == [(ALPHA[1], "lost"), (ALPHA[2], "lost")]
    assert f"Node {ALPHA[1]} was lost" in oar.oarnight("status", run).stdout


def test_of_four_nodes_one_is_absent_one_is_unreachable_and_one_fails_every_task(oar, testbed):
    unreachable, absent, faulty = ALPHA[1], ALPHA[2], "beta-1.oar.test"
    testbed.root("frontend", "oarnodesetting", "-h", absent, "-s", "Absent")
    testbed.stop_oarsh(unreachable)
    script = """
        import json, time
        from distributed import Client
        import gate

        def work(number):
            if gate.node().startswith("beta"):
                raise RuntimeError("CUDA error: uncorrectable ECC error")
            time.sleep(0.02)
            return number

        client = Client()
        client.wait_for_workers(4)
        print(json.dumps([len(client.nthreads()), sum(client.gather(client.map(work, range(100))))]))
    """
    run = oar.submit(script, "--nodes", "alpha:3,beta:1", "--cores", 1)
    warnings = " ".join(oar.finish(run)["warnings"])
    assert oar.printed(run) == [2, sum(range(100))]
    assert "goes on with the 2" in warnings
    assert "OAR granted 3 of the 4 nodes" in warnings
    assert troubles(oar, run) == [(unreachable, "unreachable"), (faulty, "faulty")]
    (bad,) = oar.json("nodes")
    assert bad["host"] == faulty
    assert "ECC error" in bad["reason"]

    later = oar.submit("", "--reservation", "+9h", "--cluster", "beta")
    reserved = testbed.job_of(oar.folder(later))["reserved_resources"]
    assert {resource["network_address"] for resource in reserved.values()} == {"beta-2.oar.test"}
    oar.oarnight("cancel", later)
    assert "Left out as bad" in oar.oarnight("plan", "--nodes", 2, "--cluster", "beta", code=1).stderr
    assert oar.json("nodes", "clear") == []


def test_the_scheduler_is_killed_then_the_supervisor_and_then_the_control_node_is_lost(oar, testbed):
    run = halfway(oar, "--max-attempts", 4, harms=3)

    def control_node(attempt):
        return oar.await_file(f"halfway-{attempt}")

    testbed.kill(control_node(1), "night scheduler")
    testbed.kill(control_node(2), "night supervise")
    testbed.root("frontend", "oarnodesetting", "-h", control_node(3), "-s", "Dead")
    status = assert_right_result(oar, run, ["INTERRUPTED"] * 3 + ["COMPLETED"])
    for attempt, role in ((1, "scheduler"), (2, "supervisor")):
        reason = oar.folder(run).history().attempt(attempt).reason
        assert role in reason
        assert "killed" in reason
    assert control_node(3) not in status["attempts"][3]["nodes"]


def pre_empt(testbed):
    testbed.as_user("bob", "oarsub", "-p", "cluster='beta'", "-l", "nodes=2,walltime=0:5", "true")


def test_a_job_that_is_pre_empted_with_no_warning_is_interrupted(oar, testbed):
    # It matters which node's processes OAR reaches first.
    run = halfway(oar, *BESTEFFORT, "--job-directives-skip=--checkpoint", nodes=2)
    # A besteffort job holds no window back.
    assert oar.json("plan", "--reservation", "now", "--nodes", "max")["nodes"] == 6
    pre_empt(testbed)
    assert "pre-empted" in oar.finish(run, "INTERRUPTED")["reason"]


def test_a_job_is_pre_empted_the_next_is_deleted_and_a_truncated_result_is_computed_again(oar, testbed):
    run = halfway(oar, *BESTEFFORT, "--max-attempts", 4, harms=2)
    pre_empt(testbed)
    oar.await_file("halfway-2")
    assert "pre-empted" in oar.folder(run).history().attempt(1).reason

    oar.run("oardel", oar.folder(run).history().current.job_id)
    assert "deleted with oardel by alice" in oar.finish(run, "CANCELLED")["reason"]
    testbed.assert_idle()
    assert "CANCELLED" in oar.folder(run).report.read_text()

    data = max(oar.folder(run).results.glob("*/*.data"), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[:-1])
    oar.oarnight("resume", run)
    assert_right_result(oar, run, ["INTERRUPTED", "CANCELLED", "COMPLETED"], repeats=1)


def test_a_job_that_starts_on_a_full_disk_waits_for_room(oar, testbed):
    use_small_disk(oar, testbed)
    oar.leave_out_dask()
    run = oar.submit("print(1)", "--reservation", "+2h", "--walltime", "1h", "--cores", 1)
    folder, changes = oar.folder(run), set()
    oar.run("sh", "-c", "cat /dev/zero >/mnt/filler", code=1)
    testbed.bring_forward(folder.history().current.job_id)
    # Each look for room changes the folder's date.
    until(lambda: changes.add(int(folder.attempt(1).stat().st_mtime)) or len(changes) > 3, what=oar.account)
    oar.run("rm", "/mnt/filler")
    (warning,) = oar.finish(run)["warnings"]
    assert warning.startswith("The disk was full as the job started")
    assert oar.log(run) == "1\n"


def test_the_disk_stays_full_as_a_local_job_starts(oar, testbed):
    use_small_disk(oar, testbed)
    oar.stand_in("fill", "cat /dev/zero >/mnt/filler")
    run = oar.submit("", "--backend", "local", "--walltime", "1m", "--job-script-prologue", "fill")
    assert "No space left on device" in oar.json("wait", run, code=1)["reason"]
    assert oar.status(run)["status"] == "FAILED"


def test_work_that_the_script_started_on_another_node_is_no_stall_but_its_waiting_is(oar):
    script = """
        import subprocess
        from dask_oarnight import current_run
        import gate

        other = current_run().nodes[-1]
        subprocess.run(["oarsh", other, "for i in $(seq 30); do echo >>steps; sleep 0.3; done"], check=True)
        gate.mark("worked")
        waiting = subprocess.Popen(["oarsh", other, "sleep 600"])
        gate.wait_for("go")
    """
    run = oar.submit(script, "--nodes", 2, "--cores", 1, "--stall-warning", "4s")
    (warning,) = until(lambda: oar.status(run)["warnings"])
    assert 'gate.wait_for("go")' in warning
    oar.write("go")
    oar.finish(run)
