"""``oarnight sweep``, on the local back end."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from support.site import until


def sweep(site, *words, **options):
    return site.json("sweep", *site.flags, *words, **options)["id"]


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_dry_run_lists_the_commands_and_leaves_nothing(local):
    flags = ["sweep", *local.flags, "--dry-run"]
    listed = local.oarnight(*flags, "--", "train", "--lr", "[0.1", "0.2]", "$HOME \x1b[2J").stdout
    assert listed.splitlines() == [f"train --lr {rate} '$HOME \\x1b[2J'" for rate in (0.1, 0.2)]
    as_it_is = local.oarnight(*flags, "--file", "-", input="a [1:3] {UID}\n")
    assert as_it_is.stdout == "a [1:3] {UID}\n"
    assert "--unfold" in as_it_is.stderr
    commands = local.json(*flags, "--file", "-", "--unfold", input="a [1:3] {UID}\n")["commands"]
    assert [c["command"] for c in commands] == [f"a {n} {c['uid']}" for n, c in enumerate(commands, 1)]
    assert len(commands) == 2
    assert not local.state.exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "in one way"),
        (["--file", "list", "--", "true"], "in one way"),
        (["--file", "absent"], "Cannot read absent"),
        (["--file", "list", "--unfold"], "list, line 3: [5:1] is empty"),
        (["--", "echo 'open"], "not valid shell"),
        (["--", "echo", "[0:1000000000000]"], "up to 1,000,000"),
        (["--cores", 2, "--cores-per-command", 3, "--", "true"], "Raise --cores"),
        (["--gpus", 1, "--gpus-per-command", 2, "--", "true"], "Raise --gpus"),
    ],
)
def test_bad_input_books_nothing(local, words, complaint):
    local.write("list", "true\n\necho [5:1]\n")
    assert complaint in local.oarnight("sweep", *local.flags, *words, code=2).stderr
    assert not local.runs()


def test_one_failure_stops_no_other_and_can_be_retried(local):
    lines = ["echo same >> ran", "cat missing && echo mended >> ran", "echo same >> ran"]
    lines += ['echo "é $OARNIGHT_UID"; echo [1:3] >&2; cat', "kill -SEGV $$"]
    (local.directory / "list.txt").write_bytes("\r\n".join(["# made on Windows", *lines]).encode("utf-16"))
    run = sweep(local, "--file", "list.txt")
    local.write("list.txt", "echo edited >> ran")
    status = local.finish(run, "FAILED")
    commands = status["commands"]
    assert [c["command"] for c in commands] == lines
    assert [c["exit_code"] for c in commands] == [0, 1, 0, 0, 139]
    assert [c["status"] for c in commands] == ["done", "failed", "done", "done", "failed"]
    assert all(c["node"] == "local-1" and c["duration"] >= 0 for c in commands)
    assert Path(commands[3]["stdout"]).read_text() == f"é {commands[3]['uid']}\n"
    assert Path(commands[3]["stderr"]).read_text() == "[1:3]\n"
    assert (status["exit_code"], local.lines("ran")) == (1, ["same", "same"])
    assert "2 failed commands of 5" in status["reason"]
    story = local.oarnight("status", run, env={"COLUMNS": 200}).stdout
    assert "0 pending, 0 running, 3 done, 2 failed" in story
    assert "status 1 on local-1: cat: missing" in story

    assert "pass --failed" in local.oarnight("resume", run, code=1).stderr
    local.write("missing")
    local.oarnight("resume", "--failed", run)
    commands = local.finish(run, "FAILED")["commands"]
    assert [c["attempt"] for c in commands] == [1, 2, 1, 1, 2]
    assert local.lines("ran") == ["same", "same", "mended"]
    assert Path(commands[1]["stderr"]).read_text() == ""
    assert "missing" in Path(commands[1]["stderr"] + ".previous").read_text()


def test_a_script_has_no_failed_commands_to_retry(local):
    run = local.submit("", "--reservation", "+2h")
    assert "not a sweep" in local.oarnight("resume", "--failed", run, code=2).stderr


@pytest.mark.long
def test_the_stop_reaches_children_and_only_unfinished_commands_run_again(local):
    local.write(
        "child.sh",
        """
        trap 'echo $1 >> saved; exit 0' TERM
        touch $1.ready
        while sleep 0.1 || true; do :; done
        """,
    )
    children = "sh child.sh plain & timeout 600 sh child.sh grouped & setsid sh child.sh stray & wait"
    long = f"test -e again || {{ trap 'exit 0' TERM; {children}; }}; echo long >> ran"
    local.write("list", f"echo first >> ran\n{long}\necho last >> ran\n")
    run = sweep(local, "--cores", 1, "--file", "list")
    for name in ("plain", "grouped", "stray"):
        local.await_file(f"{name}.ready")
    assert [c["status"] for c in local.status(run)["commands"]] == ["done", "running", "pending"]
    local.oarnight("cancel", run)
    status = local.finish(run, "CANCELLED")
    assert set(local.lines("saved")) == {"plain", "grouped", "stray"}
    # The long one left with status 0, and yet has not finished.
    assert [c["status"] for c in status["commands"]] == ["done", "pending", "pending"]
    local.write("again")
    local.oarnight("resume", run)
    local.finish(run)
    assert local.lines("ran") == ["first", "long", "last"]


def test_a_dead_worker_leaves_no_orphan_and_repeats_nothing_finished(local):
    hang = "timeout 600 sleep 600 & echo $PPID $$ $! > .pids; mv .pids pids; wait"
    local.write("list", f"echo first >> ran\ntest -e pids || {{ {hang}; }}; echo second >> ran\n")
    run = sweep(local, "--cores", 1, "--file", "list")
    worker, *family = local.await_file("pids").split()
    # The scheduler forgets a result once the driver has seen it, so the loss of one is staged by hand.
    again = f"""
        from distributed import fire_and_forget
        from dask_oarnight import Run
        from dask_oarnight.campaigns.sweep import run_command
        with Run.get({run!r}).connect() as client:
            fire_and_forget(client.submit(run_command, 1, "uid", "echo first >> ran", 1, priority=1))
            while not client.run_on_scheduler(lambda dask_scheduler: "run_command" in dask_scheduler.task_prefixes):
                pass
    """
    local.run("python", local.write("again.py", again))
    os.kill(int(worker), signal.SIGKILL)
    until(lambda: not any(map(is_running, family)))
    local.finish(run)
    assert local.lines("ran") == ["first", "second"]
    events = [
        json.loads(line) for path in local.folder(run).campaign.glob("journals/*") for line in path.open()
    ]
    assert [event["event"] for event in events if event["number"] == 1].count("done") == 2


def test_progress_counts_the_commands_that_dask_has_not_seen_yet(local):
    run = sweep(local, "--cores", 1, "--", "sleep 600 # [0:5000]")
    until(lambda: local.folder(run).progress(1).total == 5000, what=local.account)


def test_each_command_gets_its_own_gpus(local):
    local.list_gpus('for n in 0 1 2 3; do echo "GPU $n: stand-in"; done')
    meet = "echo $CUDA_VISIBLE_DEVICES >> seen; until test $(wc -l < seen) = 2; do sleep 0.1; done # [1 2]"
    local.finish(sweep(local, "--gpus", 4, "--gpus-per-command", 2, "--", meet))
    assert sorted(local.lines("seen")) == ["0,1", "2,3"]
