"""The table of runs whose nights the test plays itself, and of real ones on this machine."""

import errno
import functools
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.site import ROOT, until

from dask_oarnight import OARNightCluster, Run
from dask_oarnight.control import removal
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.functions import outcome
from dask_oarnight.night.common.plan import of_rank
from dask_oarnight.options import config
from dask_oarnight.report import computed
from dask_oarnight.report.rows import FACTS
from dask_oarnight.runs import campaign_files
from dask_oarnight.runs.campaign_files import GivenUp, TryEnded
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.journal import Journal
from dask_oarnight.runs.recorded import Recorder

GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]


@pytest.fixture
def site(simulated_slurm, monkeypatch, tmp_path):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(
        sys, "path", [entry for entry in sys.path if not entry.startswith(str(ROOT / "tests"))]
    )
    with config.dask_config().set({"jobqueue.oarnight.state-directory": str(simulated_slurm.state)}):
        yield simulated_slurm


def book(args=(), kwargs=None, prepare=lambda function: function):
    """As from a notebook, so that none of the tests' own code is frozen."""
    cell = {"__name__": "__main__"}
    exec("def train(lr, seed=0, *, layers=2): return lr", cell)
    options = {"backend": "slurm", "reservation": "now", "walltime": "1h"}
    return OARNightCluster.book(prepare(cell["train"]), args, kwargs, **options)


def start(site, run):
    folder = RunFolder(run.directory)
    site.start(folder, job := site.system.jobs[folder.history().current.job_id])
    return folder, job


def test_functions_in_a_loop_before_and_after_clean(site):
    runs = [book(args=[number / 10], kwargs={"layers": 3}) for number in range(10)]
    endings = ["FAILED", "TIMED_OUT", *["COMPLETED"] * 8]
    for number, (run, ending) in enumerate(zip(runs, endings, strict=True)):
        folder, job = start(site, run)
        Recorder(folder, 1, 1, "").add({"epoch": number, "loss": 99})
        outcome.keep_value(folder.returned(1, 1), {"loss": -number})
        site.pass_time(60)
        site.end(folder, job, ending)
    table = Run.table(experiment="train")
    assert list(table[0]) == [*FACTS, "lr", "seed", "layers", "epoch", "loss"]
    assert [
        (row["run"], row["status"], row["lr"], row["seed"], row["epoch"], row["loss"]) for row in table
    ] == [(runs[n].id, endings[n], n / 10, 0, n, -n if n > 1 else 99) for n in range(10)]
    assert (round(table[0]["duration"]), table[0]["nodes"]) == (60, 1)
    assert (runs[1].args, runs[1].kwargs, runs[1].recorded) == (
        [0.1],
        {"layers": 3},
        {"epoch": 1, "loss": 99},
    )
    assert (Run.all("tr*", status=["failed", "TIMED_OUT"]), Run.all("other")) == ([runs[1], runs[0]], [])
    with pytest.raises(BadInput, match="Choose among"):
        Run.all(status="done")
    assert re.findall(r"lr=\S+", site.oarnight("status").stdout)[:2] == [
        "lr=0.9",
        "lr=0.8",
    ]
    header = site.oarnight("results").stdout.split("\n")[0].split()
    assert [column for column in header if column != "duration"] == [
        "run",
        "status",
        "start",
        "lr",
        "epoch",
        "loss",
    ]

    site.oarnight("clean", "--yes", "--older-than", 0)
    assert (Run.all(), Run.table(), Run.table(runs), site.json("results")) == ([], table, table, table)
    assert Run.table("train") == site.json("results", runs[-1].id[:7]) == table[-1:]


def test_the_ranks_dicts_give_a_column_for_each_key(site):
    folder, job = start(site, book([1]))
    values = [{"loss": rank, "steps": 5} for rank in range(11)]
    for rank, value in (*enumerate(values), (None, values)):
        outcome.keep_value(of_rank(folder.returned(1, 1), rank), value)
    site.end(folder, job, "COMPLETED")
    assert [(row["loss"], row["steps"]) for row in Run.table()] == [(list(range(11)), 5)]


def test_a_partial_has_its_parameters_by_name(site):
    row = Run.table(book([7], prepare=lambda train: functools.partial(train, 0.5, layers=4)))[0]
    assert {name: row[name] for name in list(row)[len(FACTS) :]} == {"lr": 0.5, "seed": 7, "layers": 4}


@pytest.mark.parametrize("keep", [False, True])
def test_values_last_over_attempts_and_lapse_with_the_code(site, keep):
    run = Run(site.book())
    folder, job = start(site, run)
    Recorder(folder, 1, 1, "").add({"epoch": 1, "best": 0.5})
    site.end(folder, job)
    assert (run.status, run.recorded) == ("BOOKED", {"epoch": 1, "best": 0.5})
    folder, job = start(site, run)
    site.pass_time(-500)  # Another node's clock.
    Recorder(folder, 2, 1, "").add({"epoch": 2})
    site.pass_time(500)
    site.end(folder, job, "FAILED")
    assert run.recorded == {"epoch": 2, "best": 0.5}
    site.oarnight("resume", "--update-code", *["--keep-results"] * keep, run.id)
    assert run.recorded == ({"epoch": 2, "best": 0.5} if keep else {})


def test_a_thousand_commands_before_and_after_clean(site, monkeypatch):
    site.oarnight("sweep", "--backend", "slurm", "--reservation", "now", "--", "t", "--n", "[0:500]", "[a b]")
    folder, job = start(site, Run.get("last"))
    campaign_files.journals(folder).mkdir()
    journal, endings = (
        Journal(campaign_files.journals(folder), "node"),
        {1: "[1]", 2: '{"y": 1} and more', 3: "", 4: "[" * 10**5 + "}"},
    )
    for number in range(1, 1000):
        os.makedirs(os.path.dirname(output := campaign_files.command_output(folder, number)), exist_ok=True)
        with open(f"{output}.out", "w") as file:
            print(
                "noise" * 1000,
                endings.get(number, json.dumps({"y": number, "text": "x" * 5000 * (number == 6)})),
                "",
                sep="\n",
                file=file,
            )
        journal.append(
            vars(
                TryEnded(
                    event="erred" if number == 5 else "done",
                    attempt=1,
                    number=number,
                    node="node",
                    duration=2,
                )
            )
        )
    journal.append(vars(GivenUp(attempt=1, number=5, error="It failed.")))
    site.end(folder, job, "TIMED_OUT")
    table = Run.table()
    assert [(row["n"], row["arg1"]) for row in table] == [(n, letter) for n in range(500) for letter in "ab"]
    assert [row["y"] for row in table] == [None] * 4 + [*range(5, 1000), None]
    assert {n: row["status"] for n, row in enumerate(table, 1) if row["status"] != "COMPLETED"} == {
        5: "FAILED",
        1000: "TIMED_OUT",
    }
    assert (table[9]["command"], table[9]["duration"]) == ("t --n 4 b", 2)
    page = site.json("report", "last")["report"]
    assert "1 pending, 998 done, 1 failed." in Path(page).read_text()

    keep_rows, logs = removal._keep_rows, folder.log(1, "script")

    def on_a_full_disk(*arguments):
        if logs.exists():
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        keep_rows(*arguments)

    logs.touch()
    monkeypatch.setattr(removal, "_keep_rows", on_a_full_disk)
    site.oarnight("clean", "--yes", "last")
    assert (folder.path.exists(), Run.table()) == (False, table)


def test_a_run_of_the_first_release_has_its_row(site):
    stored = ROOT / "tests/fixtures/format-1"
    shutil.copytree(stored, site.state / "runs" / RunFolder(stored).id)
    (row,) = site.json("results")
    assert (list(row), row["run"], row["nodes"], row["duration"] > 0) == (
        list(FACTS),
        RunFolder(stored).id,
        1,
        True,
    )


def test_the_report_lists_the_files_left_and_marks_those_that_may_be_another_runs(site):
    def write(name):
        site.pass_time(60)
        Path(name).touch()
        os.utime(name, (site.now, site.now))
        site.pass_time(60)

    runs = book([1]), book([2])
    write("before")
    folder, job = start(site, runs[0])
    write("alone")
    start(site, runs[1])
    write("both")
    site.end(folder, job, "COMPLETED")
    write("after")
    assert computed.files_left(folder, folder.history()).shown == [("alone", 0, False), ("both", 0, True)]


def test_the_list_forgets_old_warnings_and_the_story_does_not(site):
    folder, job = start(site, Run(site.book(max_attempts=1)))
    site.end(folder, job)
    assert f"{folder.id}: " in site.oarnight("status").stdout
    site.pass_time(2 * 86400)
    assert f"{folder.id}: " not in site.oarnight("status").stdout
    story = site.oarnight("status", "last").stdout
    assert (f"Working directory: {os.getcwd()}" in story, "INTERRUPTED. " in story) == (True, True)


def test_a_notebook_gets_one_line_for_each_booking(site, monkeypatch, capsys):
    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1))
    )
    book([0])
    capsys.readouterr()
    runs = [book([1]), book([2])]
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(", ")[:2] for line in lines] == [
        [f"Booked run {run.id} (train): job {number}", "1 node"] for number, run in enumerate(runs, 2)
    ]


def test_the_common_options_come_first_in_the_help(site):
    page = site.oarnight("submit", "--help").stdout
    places = [
        page.index(words)
        for words in ("Common options:", "--nodes TEXT", "--json", "Where and how", "--shebang")
    ]
    assert places == sorted(places)


@pytest.mark.long
def test_a_real_night_records_at_once_names_its_commit_and_is_read_without_its_libraries(local):
    python = local.leave_out_dask()
    local.write("model.py", "class Model:\n    pass")
    local.write(
        "book.py",
        f"""
        import math, os, sys
        import numpy as np
        from dask_oarnight import OARNightCluster, current_run
        import gate, model

        def train(lr, net):
            run = current_run()
            run.record(step=np.int64(1), job=run.job_id, told=run.commit, net=net)
            run.record(step=2, loss=np.float32("nan"))
            gate.mark(f"recorded-{{lr}}", os.getpid())
            if lr > 1:
                gate.wait_for("never")
            return {{"loss": np.float32(lr), "weights": np.zeros(5000)}}

        for lr in (0.5, 2):
            OARNightCluster.book(train, [lr, model.Model()], backend="local", reservation="+5h", python={python!r})
        """,
    )
    for words in (["init"], ["add", "."], ["commit", "-m", "one"]):
        local.run(*GIT, *words)
    booked = local.run("git", "rev-parse", "HEAD").stdout.strip() + "-dirty"
    local.write("model.py", "class Model:\n    edited = True")
    local.run("python", "book.py")
    local.run(*GIT, "commit", "-am", "two")
    first, second = (row["run"] for row in local.json("results"))
    for run in (first, second):
        local.oarnight("change", run, "--reservation", "now", "--walltime", "10m")
    status, script = local.finish(first), psutil.Process(int(local.await_file("recorded-2")))
    assert [(row["status"], row["step"]) for row in local.json("results", second)] == [("RUNNING", 2)]
    script.send_signal(signal.SIGKILL)
    until(lambda: local.folder(second).history().status != "RUNNING")

    read = "import json, sys; from dask_oarnight import Run; sys.modules['pickle'].load = sys.modules['pickle'].loads = None"
    read = f"import pickle; {read}; print(json.dumps([Run.table(), list(sys.modules)]))"
    (done, killed), modules = json.loads(local.run("python", "-c", read).stdout)
    assert not {"numpy", "model", "distributed"} & set(modules)
    assert (done["lr"], done["net"], done["loss"], done["weights"]) == (0.5, "<Model>", 0.5, "<ndarray 5000>")
    assert (killed["step"], str(killed["loss"]), killed["weights"]) == (2, "nan", None)
    assert done["commit"] == done["told"] == killed["commit"] == status["commit"] == booked
    (attempt,) = status["attempts"]
    (node,) = attempt["hardware"].values()
    assert (done["job"], done["cpu"], node["kernel"]) == (attempt["job_id"], node["cpu"], os.uname().release)
    assert node["memory"] == psutil.virtual_memory().total
    assert [words[:24] for words in status["warnings"]] == [
        "The repository has moved",
        "record() kept only a des",
    ]
    page = local.folder(first).report.read_text()
    places = [
        page.index(words)
        for words in (booked, "<dt>lr", "<dt>loss", "recorded-0.5", ">Attempts<", node["kernel"])
    ]
    assert places == sorted(places)


def test_a_real_sweep_has_what_its_commands_print_or_record_and_can_be_booked_again(local):
    local.write(
        "t.py",
        """
        import json, sys
        from dask_oarnight import current_run
        current_run().record(seen=int(sys.argv[2]))
        sys.exit(1) if sys.argv[2] == "2" else print(json.dumps({"square": int(sys.argv[2]) ** 2}))
    """,
    )
    for words in (["init"], ["add", "."], ["commit", "-m", "one"]):
        local.run(*GIT, *words)
    booked = local.run("git", "rev-parse", "HEAD").stdout.strip()
    old = local.json(
        "sweep", *local.flags, "--reservation", "+5h", "--cores", 1, "--", "python", "t.py", "--x", "[2 3]"
    )["id"]
    local.oarnight("cancel", old)
    local.write("t.py", "raise SystemExit('edited')")
    local.finish(run := local.json("again", old, "--reservation", "now")["id"], "FAILED")
    rows = local.json("results", run)
    assert [(row["status"], row["x"], row["seen"], row["square"], row["commit"]) for row in rows] == [
        ("FAILED", 2, 2, None, booked),
        ("COMPLETED", 3, 3, 9, booked),
    ]
    assert all(row["cpu"] for row in rows)
