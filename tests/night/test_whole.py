"""``COMPLETED`` means that all is there: staged files, apart from older ones, and tasks that were left to run."""

import os
import signal

import psutil
import pytest
from support.site import until

TABLE = """
    import pandas as pd
    from distributed import Client
    from dask_oarnight import current_run

    def write(number):
        folder = current_run().scratch_directory / "out"
        folder.mkdir(exist_ok=True)
        pd.DataFrame({"x": [number]}).to_parquet(folder / f"part.{number}.parquet")

    client = Client()
    client.gather([client.submit(write, n, workers=[node]) for n, node in enumerate(current_run().nodes)])
"""
FILES = """
    import sys
    from dask_oarnight import current_run

    run = current_run()
    (run.scratch_directory / "out").mkdir()
    for name in sys.argv[run.attempt].split():
        (run.scratch_directory / "out" / name).write_text(f"attempt {run.attempt}")
    if run.attempt < len(sys.argv) - 1:
        run.interrupt("to be continued")
"""


def contents(folder):
    return {path.name: path.read_text() for path in folder.glob("*")}


def test_a_table_stays_apart_from_an_older_one(local):
    import pandas as pd

    (local.directory / "out").mkdir()
    pd.DataFrame({"x": [99]}).to_parquet(local.directory / "out/part.1.parquet")
    run = local.submit(TABLE, "--nodes", 2, "--cores", 1, "--stage-out", "out")
    (warning,) = local.finish(run)["warnings"]
    assert warning.endswith(f"this run's are in {local.directory}/out.{run}.")
    assert pd.read_parquet(local.directory / "out").x.tolist() == [99]
    assert pd.read_parquet(local.directory / f"out.{run}").x.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("attempts", "in_out", "beside"),
    [
        (["a", "b"], {"old": "old", "a": "attempt 1", "b": "attempt 2"}, {}),
        (["a", "b old"], {"old": "old"}, {"a": "attempt 1", "b": "attempt 2", "old": "attempt 2"}),
        (["part.0 part.1", "part.1"], {"old": "old", "part.0": "attempt 1", "part.1": "attempt 2"}, {}),
    ],
)
def test_the_attempts_of_a_run_merge_and_move_as_one(local, attempts, in_out, beside):
    local.leave_out_dask(["scheduler"])
    local.write("out/old", "old")
    run = local.submit(FILES, "--stage-out", "out", "--max-attempts", 2, args=attempts)
    local.finish(run)
    assert (contents(local.directory / "out"), contents(local.directory / f"out.{run}")) == (in_out, beside)


@pytest.mark.parametrize("fault", ["os._exit(1)", "raise OSError(5, 'Input/output error')"])
def test_a_task_that_runs_again_on_another_node_leaves_one_file(local, fault):
    source = f"""
        import gate, os
        from distributed import Client
        from dask_oarnight import current_run

        def log(row):
            gate.tally(current_run().scratch_directory / "log.txt", row)

        def draw():
            is_first = not os.path.exists("tried")
            (current_run().scratch_directory / "draw.txt").write_text("first\\n" if is_first else "second\\n")
            gate.mark("tried")
            if is_first:
                {fault}

        client, nodes = Client(), current_run().nodes
        client.gather([client.submit(log, node, workers=[node]) for node in nodes])
        client.submit(draw, workers=[nodes[0]], allow_other_workers=True).result()
    """
    run = local.submit(source, "--nodes", 2, "--cores", 1, "--stage-out", "*.txt")
    local.finish(run)
    found = {path.name: path.read_text() for path in local.directory.glob("*.txt")}
    assert found.pop("draw.txt") == "second\n"
    assert sorted(found.values()) == ["local-1\n", "local-2\n"]
    assert (local.directory / f"replaced.{run}/draw.txt.1-local-1").read_text() == "first\n"


def test_a_file_that_cannot_come_home_fails_the_run_and_its_follower_waits(local):
    local.leave_out_dask(["scheduler"])
    source = """
        import gate
        from dask_oarnight import current_run
        gate.wait_for("go")
        (current_run().scratch_directory / "large").write_bytes(b"")
        (current_run().scratch_directory / "unreadable").symlink_to("/proc/self/mem")
    """
    run = local.submit(source, "--stage-out", ".")
    follower = local.submit("", "--after", run, name="follower.py")
    local.write("go")
    status = local.finish(run, "FAILED")
    assert status["reason"].startswith(
        "The script ended well, but stage_out is not whole: on local-1, unreadable ("
    )
    assert "The files are kept in" in status["warnings"][0]
    assert not (local.directory / "unreadable").exists()
    assert "Once the cause is mended" in local.oarnight("wait", run, code=1).stdout
    until(lambda: local.status(follower)["status"] == "QUEUED")


def agent_of(local, run, node):
    def is_it(process):
        words = process.info["cmdline"] or []
        return (
            words[-4:] == ["agent", str(local.folder(run)), "1", node]
            and "agent" not in process.parent().cmdline()
        )

    return next(filter(is_it, psutil.process_iter(["cmdline"])))


@pytest.mark.parametrize(("victim", "ending"), [("supervisor", "INTERRUPTED"), (None, "TIMED_OUT")])
@pytest.mark.long
def test_a_job_that_ends_during_stage_out_is_not_complete(local, victim, ending):
    local.leave_out_dask(["scheduler"])
    flags = ["--job-script-epilogue", "touch copying; sleep 30", "--walltime", "10m" if victim else "12s"]
    run = local.submit("", "--stage-out", "*.txt", *flags)
    local.await_file("copying")
    agent = agent_of(local, run, "local-1")
    family = [agent, *agent.children(recursive=True)]
    if victim:
        agent.parent().kill()
        until(lambda: local.status(run)["status"] != "RUNNING")
    assert "stage_out is not whole" in local.finish(run, ending)["reason"]
    for process in family:
        if process.is_running():
            process.kill()


def test_a_warning_that_takes_a_node_during_stage_out_is_named(local):
    local.leave_out_dask(["scheduler"])
    run = local.submit("", "--stage-out", "*.txt", "--job-script-epilogue", "touch copying; sleep 30")
    local.await_file("copying")
    agent = agent_of(local, run, "local-1")
    agent.parent().send_signal(signal.SIGUSR2)
    for process in (agent, *agent.children(recursive=True)):
        process.kill()
    reason = local.finish(run, "INTERRUPTED")["reason"]
    assert "local-1 was lost with its files. The job was told to stop (SIGUSR2)" in reason


def test_a_sweep_does_again_the_commands_whose_files_were_lost_with_their_node(local):
    line = "echo $OARNIGHT_NODE >$OARNIGHT_SCRATCH/[a b].txt; echo $OARNIGHT_NODE >>ran; "
    line += "until [ $(wc -l <ran) -ge 2 ]; do sleep 0.05; done"
    local.write("commands", f"{line}\nuntil [ -e go ]; do sleep 0.05; done")
    flags = ["--nodes", 2, "--cores", 1, "--stage-out", "*.txt", "--max-attempts", 2]
    run = local.json("sweep", *local.flags, *flags, "--unfold", "--file", "commands")["id"]
    until(lambda: [each["status"] for each in local.status(run)["commands"][:2]] == ["done"] * 2)
    agent = agent_of(local, run, "local-2")
    for process in (agent, *agent.children(recursive=True)):
        os.kill(process.pid, signal.SIGKILL)
    until(lambda: local.folder(run).history().current.node_troubles)
    local.write("go")
    status = local.finish(run)
    assert [attempt["status"] for attempt in status["attempts"]] == ["INTERRUPTED", "COMPLETED"]
    assert sorted(path.name for path in local.directory.glob("*.txt")) == ["a.txt", "b.txt"]
    assert len(local.lines("ran")) == 3


def test_fire_and_forget_is_waited_for_and_other_tasks_are_named(local):
    source = """
        import os, time
        from distributed import Client, fire_and_forget
        import gate

        def late(number, script):
            while os.path.exists(f"/proc/{script}"):
                time.sleep(0.05)
            gate.tally("rows", 6 // number)

        with Client() as client:
            fire_and_forget(client.map(late, range(4), script=os.getpid()))
            forgotten = client.submit(abs, 1, workers=["nowhere"], key="forgotten-1")
            client.submit(abs, 2, workers=["nowhere"]).cancel()
    """
    failed, dropped = local.finish(local.submit(source, "--cores", 1))["warnings"]
    assert sorted(local.lines("rows")) == ["2", "3", "6"]
    assert failed.startswith("1 task of fire_and_forget failed, first late-")
    assert "ZeroDivisionError" in failed
    assert dropped.startswith("The script left tasks unfinished: 1 of forgotten (forgotten-1).")


@pytest.mark.long
def test_fire_and_forget_that_the_window_cuts_short_is_not_complete(local):
    source = """
        import time
        from distributed import Client, fire_and_forget
        from dask_oarnight import current_run
        fire_and_forget(Client().submit(time.sleep, 600))
    """
    local.finish(local.submit(source, "--cores", 1, "--walltime", "16s"), "TIMED_OUT")
