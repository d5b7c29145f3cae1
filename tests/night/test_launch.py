"""How a night's processes start and end, on the local back end."""

import os

import psutil
import pytest
from support.site import until


def test_a_failed_script_ends_the_job_whatever_it_leaves_running(local):
    script = """
        import json, os, subprocess, threading, time
        import gate

        gate.mark("orphan", subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True))
        print(json.dumps([os.environ[name] for name in ("run", "role", "python", "WRAPPED")]))
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise ValueError("the real cause")
    """
    python = local.leave_out_dask()
    flags = ["--max-attempts", 2, "--python", f"env WRAPPED=$role {python}"]
    run = local.submit(script, *flags, env={"run": "a", "role": "b", "python": "c"})
    status = local.finish(run, "FAILED")
    assert (status["reason"], status["exit_code"]) == ("The script failed with ValueError: the real cause", 1)
    assert local.printed(run) == ["a", "b", "c", "b"]
    until(lambda: not psutil.pid_exists(int(local.await_file("orphan"))))


@pytest.mark.long
def test_runs_that_share_a_folder_start_their_scripts_in_different_seconds(local):
    script = "import gate, time\ngate.tally('starts', int(time.time()))\ngate.wait_for('both')"
    local.leave_out_dask()
    barrier = ["--job-script-prologue", "until [ -e go ]; do sleep 0.05; done", "--cores", 1]
    runs = [local.submit(script, *barrier) for _ in range(2)]
    local.write("go")
    until(lambda: len(local.lines("starts")) == 2, what=local.account)
    local.write("both")
    for run in runs:
        local.finish(run)
    assert len(set(local.lines("starts"))) == 2


needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Linux only")


@needs_full_device
def test_workers_start_although_no_log_can_be_written(local):
    script = """
        from distributed import Client
        import gate

        gate.mark("result", Client().submit(abs, -7).result())
        gate.wait_for("room again")
    """
    run = local.submit(script, "--cores", 1, "--job-script-prologue", "until [ -e go ]; do sleep 0.05; done")
    logs = [local.folder(run).log(1, name) for name in ("node-local-1", "scheduler")]
    for log in logs:
        log.symlink_to("/dev/full")
    local.write("go")
    until(lambda: local.lines("result") or local.folder(run).history().current.outcome)
    for log in logs:
        log.unlink()
    local.write("room again")
    local.finish(run)
    assert local.lines("result") == ["7"]


@needs_full_device
def test_the_booker_goes_on_although_it_cannot_log_a_problem(local):
    local.leave_out_dask()
    damaged, run = (local.submit("", "--reservation", "+9h") for _ in range(2))
    record = local.folder(damaged).record_file
    content = record.read_text()
    record.write_text("{")
    wake = f"python -m dask_oarnight.night wake {local.folder(run)}"
    assert damaged in local.run("sh", "-c", wake).stderr
    local.run("sh", "-c", f"{wake} 2>/dev/full")
    record.write_text(content)
    local.oarnight("cancel", "--all")
