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


def halfway(oar, *flags, nodes=2, harms=1):
    run = oar.submit(TWO_HALVES, "--nodes", nodes, "--cores", 1, *flags, env={"HARMS": harms})
    oar.await_file("halfway-1")
    return run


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


def test_a_worker_is_killed_and_then_all_of_its_nodes_processes(oar, testbed):
    run = halfway(oar)
    # The youngest of the fork server's family is the worker.
    worker = max(int(pid) for _, pid, line in testbed.processes(hosts=["alpha-2"]) if "forkserver" in line)
    testbed.root("alpha-2", "kill", "-KILL", worker)
    until(lambda: oar.log(run, f"worker-{ALPHA[1]}-0").count("Registered to") == 2)
    assert troubles(oar, run) == []

    testbed.kill("alpha-2", "python")
    until(lambda: troubles(oar, run))
    oar.write("go")
    assert_right_result(oar, run)
    assert troubles(oar, run) == [(ALPHA[1], "lost")]
    assert f"Node {ALPHA[1]} was lost" in oar.oarnight("status", run).stdout


def test_a_node_is_cut_off_the_network(oar, testbed):
    testbed.is_spoilt = True
    run = halfway(oar)
    testbed.root("alpha-2", "ip", "link", "set", "eth0", "down")
    until(lambda: troubles(oar, run))
    oar.write("go")
    oar.await_file("total")
    testbed.root("alpha-2", "ip", "link", "set", "eth0", "up")
    assert_right_result(oar, run)
    assert troubles(oar, run) == [(ALPHA[1], "lost")]


@pytest.mark.parametrize("known_to_oar", [True, False], ids=["absent", "unreachable"])
def test_a_node_is_down_at_the_start(oar, testbed, known_to_oar):
    if known_to_oar:
        testbed.root("frontend", "oarnodesetting", "-h", ALPHA[2], "-s", "Absent")
    else:
        testbed.is_spoilt = True
        testbed.root("alpha-3", "sh", "-c", "kill $(pgrep -x sshd)")
    script = """
        from distributed import Client
        client = Client()
        client.wait_for_workers(3)
        print([len(client.nthreads())])
    """
    run = oar.submit(script, "--nodes", 3, "--cluster", "alpha", "--cores", 1)
    warnings = " ".join(oar.finish(run)["warnings"])
    assert oar.printed(run) == [2]
    assert "goes on with the 2" in warnings
    if known_to_oar:
        assert "OAR granted 2 of the 3 nodes" in warnings
    else:
        assert troubles(oar, run) == [(ALPHA[2], "unreachable")]


def test_a_node_that_fails_every_task_is_retired_and_left_out_of_the_next_booking(oar, testbed):
    script = """
        import json, time
        from distributed import Client
        import gate

        def work(number):
            if gate.node().startswith("alpha-2"):
                raise RuntimeError("CUDA error: uncorrectable ECC error")
            time.sleep(0.02)
            return number

        client = Client()
        print(json.dumps([sum(client.gather(client.map(work, range(200))))]))
    """
    run = oar.submit(script, "--nodes", 3, "--cores", 1)
    oar.finish(run)
    assert oar.printed(run) == [sum(range(200))]
    assert troubles(oar, run) == [(ALPHA[1], "faulty")]
    (bad,) = oar.json("nodes")
    assert bad["host"] == ALPHA[1]
    assert "ECC error" in bad["reason"]
    testbed.assert_idle()

    later = oar.submit("", "--reservation", "+9h", "--nodes", 2, "--cluster", "alpha")
    reserved = testbed.job(oar.status(later)["attempts"][0]["job_id"])["reserved_resources"]
    assert {resource["network_address"] for resource in reserved.values()} == {ALPHA[0], ALPHA[2]}
    oar.oarnight("cancel", later)
    assert "Left out as bad" in oar.oarnight("plan", "--nodes", 3, "--cluster", "alpha", code=1).stderr
    assert oar.json("nodes", "clear") == []


def test_the_script_is_killed(oar, testbed):
    run = halfway(oar, "--max-attempts", 2, nodes=1)
    testbed.kill("alpha-1", "night script")
    status = oar.finish(run, "FAILED")
    assert (status["exit_code"], len(status["attempts"])) == (137, 1)
    assert "killed by SIGKILL" in status["reason"]


def test_the_scheduler_is_killed_then_the_supervisor_and_then_the_control_node_is_lost(oar, testbed):
    testbed.is_spoilt = True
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


@pytest.mark.parametrize("warning", [[], ["--job-directives-skip=--checkpoint"]], ids=["warned", "unwarned"])
def test_a_besteffort_job_is_pre_empted(oar, testbed, warning):
    flags = ["--max-attempts", 2, "--booking", "besteffort", "--cluster", "beta", *warning]
    # With no warning, it matters which node's processes OAR reaches first.
    run = halfway(oar, *flags, nodes=2 if warning else 1)
    testbed.as_user("bob", "oarsub", "-p", "cluster='beta'", "-l", "nodes=2,walltime=0:5", "true")
    assert_right_result(oar, run, ["INTERRUPTED", "COMPLETED"])
    assert "pre-empted" in oar.folder(run).history().attempt(1).reason


def test_oardel_is_a_cancellation_and_a_truncated_result_is_computed_again(oar, testbed):
    run = halfway(oar, "--max-attempts", 3)
    oar.run("oardel", *testbed.live_jobs())
    assert "deleted with oardel by alice" in oar.finish(run, "CANCELLED")["reason"]
    testbed.assert_idle()
    assert "CANCELLED" in oar.folder(run).report.read_text()

    data = max(oar.folder(run).results.glob("*/*.data"), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[:-1])
    oar.oarnight("resume", run)
    assert_right_result(oar, run, ["CANCELLED", "COMPLETED"], repeats=1)


def test_the_disk_fills_up(oar, testbed):
    oar.state = testbed.small_disk() / "oarnight"
    oar.environment["XDG_STATE_HOME"] = "/mnt"
    run = halfway(oar, nodes=1)
    oar.run("sh", "-c", 'cat /dev/zero >"$XDG_STATE_HOME/filler"', code=1)
    oar.write("go")
    status = assert_right_result(oar, run)
    assert "are not saved: No space left on device" in " ".join(status["warnings"])


def test_the_disk_is_full_as_a_local_job_starts(oar, testbed):
    oar.state = testbed.small_disk() / "oarnight"
    oar.environment["XDG_STATE_HOME"] = "/mnt"
    oar.stand_in("fill", "cat /dev/zero >/mnt/filler")
    run = oar.submit("", "--backend", "local", "--job-script-prologue", "fill")
    assert "No space left on device" in oar.json("wait", run, code=1)["reason"]
    assert oar.status(run)["status"] == "FAILED"
