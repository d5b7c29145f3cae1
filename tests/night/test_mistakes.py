"""Holds, hangs and ``freeze``, with whole processes on the local back end."""

import re

import pytest
from support.site import until

TELL = 'exec:printf "%s: %s\\0" "$OARNIGHT_EVENT" "$OARNIGHT_MESSAGE" >>told'


def told(site, event):
    path = site.directory / "told"
    messages = path.read_text().split("\0")[:-1] if path.exists() else []
    return [message for message in messages if message.startswith(f"{event}:")]


def held(site, times):
    """An update that comes before the notification has gone would make it needless."""
    until(lambda: len(told(site, "hold")) == times, what=site.account)


@pytest.mark.long
@pytest.mark.meets_dependencies
def test_a_hang_is_named_a_busy_task_is_not_and_task_timeout_ends_even_compiled_code(local):
    script = """
        import ctypes, json, time
        from distributed import Client
        import gate

        def work(number):
            gate.tally("ran", number)
            if number == 7:
                ctypes.PyDLL(None).sleep(10**6)  # It keeps Python's lock.
            return number

        def spin():
            end = time.monotonic() + 3.5
            while time.monotonic() < end:
                pass

        client = Client()
        impossible = client.submit(abs, -1, key="needs-a-gpu", resources={"GPU": 1})
        client.submit(spin).result()
        gate.wait_for("named")
        impossible.cancel()
        done = client.gather(client.map(work, [n for n in range(10) if n != 7]))
        error = client.submit(work, 7, key="asleep").exception()
        print(json.dumps([f"{type(error).__name__}: {error}", client.submit(sum, done).result()]))
    """
    flags = ["--cores", 1, "--stall-warning", "1s", "--task-timeout", "9s", "--notify", TELL]
    run = local.submit(script, *flags)
    assert "No worker can take needs-a-gpu" in until(lambda: told(local, "stall"), what=local.account)[0]
    local.write("named")
    warnings = local.finish(run)["warnings"]
    place = "script.py, line 8, in work (ctypes.PyDLL(None).sleep(10**6)"
    error, total = local.printed(run)
    assert (error.startswith("TimeoutError: Task asleep was ended on local-1"), total) == (True, 38)
    assert place in error
    assert sorted(local.lines("ran")) == list("0123456789")
    (stall,) = (message for message in told(local, "stall") if "Nothing has finished" in message)
    assert re.search(rf"Task asleep \(on local-1, for \d+ s\) is at {re.escape(place)}", stall)
    assert [warning.split()[0] for warning in warnings] == ["No", "Nothing", "task_timeout"]


@pytest.mark.long
def test_holds_follow_each_other_until_the_code_is_right_and_freeze_outlasts_edits(local):
    local.stand_in("sendmail", f"cat >>{local.directory}/mail")
    local.write("helper.py", "VALUE = 'first'")
    local.write("conf/a.txt", "1 2")
    local.write("run.yaml", "booked")
    local.write("staged/input.txt", "first")
    script = """
        import glob, json, os, pathlib, subprocess, sys
        import numpy
        from distributed import Client
        from dask_oarnight import current_run
        import gate, helper

        def look():
            staged = current_run().scratch_directory / "staged"
            return [
                numpy.loadtxt("conf/a.txt").tolist(),
                pathlib.Path("conf/a.txt").resolve().read_text(),
                subprocess.check_output(["cat", "conf/a.txt"], text=True),
                glob.glob("conf/*"),
                helper.VALUE,
                {path.name: path.read_text() for path in staged.iterdir()},
            ]

        client = Client()
        gate.wait_for("edited")
        assert open(sys.argv[1]).read() == {"first": "booked", "second": "3 4"}[helper.VALUE]
        print(json.dumps([look(), client.submit(look).result(), *client.run(os.getpid).values()]))
        gate.wait_for("go")
        sys.exit(3)
    """
    flags = ["--cores", 1, "--freeze", "conf", "--stage-in", "staged", "--hold-on-failure", "1h"]
    flags += ["--notify", "mail:me@example.org"]
    run = local.submit(script, *flags, "--stall-warning", "1s", "--notify", TELL, args=["run.yaml"])
    (stall,) = until(lambda: told(local, "stall"), what=local.account)
    assert 'called from script.py, line 19, in <module> (gate.wait_for("edited"))' in stall
    for name in ("conf/a.txt", "conf/b.txt", "run.yaml", "edited", "go"):
        local.write(name, "3 4")
    held(local, times=1)
    in_script, in_task, first_worker = local.printed(run)
    assert in_script == in_task == [[1, 2], "1 2", "1 2", ["conf/a.txt"], "first", {"input.txt": "first"}]
    changed = [words for words in local.status(run)["warnings"] if "Changed" in words]
    assert changed == [
        "Changed since the booking: run.yaml. Python reads the booked version. "
        "Compiled code and other programs may have read the new one."
    ]

    local.write("helper.py", "VALUE = 'second'")
    (local.directory / "conf/b.txt").unlink()
    (local.directory / "staged/input.txt").rename(local.directory / "staged/other.txt")
    assert local.json("update", run)["held_until"] is None
    held(local, times=2)
    in_script, in_task, second_worker = local.printed(run)
    assert in_script == in_task == [[3, 4], "3 4", "3 4", ["conf/a.txt"], "second", {"other.txt": "first"}]
    assert first_worker != second_worker
    assert "The script exited with status 3." in told(local, "hold")[1]
    until(lambda: "Subject: oarnight: script has failed, and waits for a fix" in local.lines("mail"))

    (status,) = local.json("cancel", run)
    assert (status["status"], status["held_until"], len(status["attempts"])) == ("CANCELLED", None, 1)


@pytest.mark.long
def test_a_sweep_reads_frozen_files_times_commands_out_and_fails_when_its_hold_is_over(local):
    local.write("my params.ini", "booked\n")
    commands = (
        "until [ -e go ]; do sleep 0.05; done; cat 'my params.ini' >>seen\nsleep 1000; echo late >>seen\n"
    )
    flags = ["--cores", 1, "--freeze", "my params.ini", "--task-timeout", 3, "--hold-on-failure", 1]
    run = local.json("sweep", *local.flags, *flags, "--file", "-", input=commands)
    local.write("my params.ini", "edited\n")
    local.write("go")
    status = local.finish(run["id"], "FAILED")
    assert (local.lines("seen"), status["exit_code"]) == (["booked"], 1)
    assert status["commands"][1]["error"] == "ran longer than task_timeout on local-1"
    assert local.folder(run["id"]).history().current.holds
