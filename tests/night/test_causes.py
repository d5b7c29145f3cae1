"""The morning names the true cause: memory, the prologue, the interpreter, a stall."""

import re
import sys

import pytest
from support.site import until


def test_a_task_that_outgrows_its_memory(local):
    source = """
        import time
        from distributed import Client

        def grow():
            held = b"x" * 450 * 10**6
            time.sleep(60)

        Client().submit(grow, key="grow-1").result()
    """
    local.configure("distributed: {scheduler: {allowed-failures: 0}}")
    run = local.submit(source, "--cores", 1, "--memory", "400MB")
    reason = local.finish(run, "FAILED")["reason"]
    pattern = r"Memory ran out\. .*task grow-1, was killed by its nanny.*reached (\d+)\.\d MB, and its limit is 400\.0 MB"
    assert int(re.match(pattern, reason)[1]) >= 380
    assert reason.endswith((".", "..."))
    assert f"With more memory: oarnight resume --memory 800MB {run}" in local.oarnight("status", run).stdout
    assert re.search(r"Peak memory.*\s+local-1 [\d.]+ MB of 400.0 MB", local.folder(run).report.read_text())


@pytest.mark.long
def test_a_worker_that_stays_paused_is_replaced_and_nothing_is_done_twice(local):
    source = """
        import sys, time
        from distributed import Client
        import gate

        def leak(number):
            vars(sys).setdefault("leaked", []).append(b"x" * 20 * 10**6)
            gate.tally("ran", number)
            time.sleep(0.2)
            return number

        client = Client()
        print([sum(client.gather(client.map(leak, range(25))))])
    """
    run = local.submit(source, "--cores", 1, "--memory", "500MB")
    assert "stayed paused for its memory, and was replaced" in local.finish(run)["warnings"][0]
    assert (local.printed(run), len(local.lines("ran"))) == ([300], 25)


@pytest.mark.parametrize(
    "prologue", [["true", "conda activate lab", "true"], ["set -e", "conda activate lab"]]
)
def test_a_failing_line_of_the_prologue_is_quoted(local, prologue):
    flags = [word for line in prologue for word in ("--job-script-prologue", line)]
    local.leave_out_dask()
    run = local.submit("__import__('xaray')", *flags)
    until(lambda: local.status(run)["status"] == "FAILED")
    reason = local.status(run)["reason"]
    assert "line `conda activate lab` failed with status 127: conda: command not found." in reason
    assert (f"The interpreter was {sys.executable}; python= names" in reason) is (prologue[0] == "true")


def test_a_prologue_that_only_tests_things_raises_no_alarm(local):
    local.leave_out_dask()
    local.write("profile", "false\ntrue")
    lines = [
        "[ -e nothing ] && echo there",
        "if false; then",
        "echo",
        "fi",
        "source ./profile",
        "false || true",
    ]
    flags = [word for line in lines for word in ("--job-script-prologue", line)]
    assert local.finish(local.submit("", *flags))["warnings"] == []


@pytest.mark.long
def test_output_and_work_elsewhere_are_no_stall(local):
    source = """
        import os, time
        from distributed import Client

        def report(times):
            for _ in range(times):
                print("step", flush=True)
                time.sleep(0.3)

        client = Client()
        client.submit(report, 15).result()
        report(15)
        os.system("setsid sh -c 'for i in $(seq 15); do echo >>steps; sleep 0.3; done; touch done' &")
        while not os.path.exists("done"):
            time.sleep(0.1)
    """
    assert local.finish(local.submit(source, "--cores", 1, "--stall-warning", "2s"))["warnings"] == []


@pytest.mark.long
def test_a_stall_is_not_told_to_book_longer(local):
    source = "import time\nfrom distributed import Client\nClient().submit(time.sleep, 600).result()"
    run = local.submit(
        source, "--cores", 1, "--stall-warning", "1s", "--walltime", "32s", "--stop-margin", "3s"
    )
    assert "it had stalled" in local.finish(run, "TIMED_OUT")["reason"]
    story = local.oarnight("status", run).stdout
    assert "--walltime" not in story
    assert "Work left" not in story
