"""Whole nights on the stand-in driver. ``tests/test_real_gpu.py`` has their like on a real card."""

import io
import json
import re
import shlex

import pytest
from support.site import ROOT, until

from dask_oarnight.follow import LiveDisplay
from dask_oarnight.tracking.state import RunState

KERNELS = """
    import ctypes, json, multiprocessing, os
    from distributed import Client, wait
    from dask_oarnight import checkpointed, current_run
    import gate

    IS_AMD = "ROCR_VISIBLE_DEVICES" in os.environ

    def launch(error=0):
        code = ctypes.CDLL("libamdhip64.so" if IS_AMD else "libcuda.so.1").launch(error)
        if code:
            raise RuntimeError(f"{'HIP' if IS_AMD else 'CUDA'} error {code}")
"""


def add_variables(site, variables):
    site.environment |= variables | {"PATH": f"{variables['PATH']}:{site.environment['PATH']}"}


@pytest.fixture
def book(local, machine):
    def submit(source, cards, *flags, vendor="nvidia", **variables):
        add_variables(local, machine(cards, vendor) | variables)
        if vendor == "amd":  # As Slurm does.
            flags += ("--job-script-prologue", f"export ROCR_VISIBLE_DEVICES={','.join(cards)}")
        return local.submit(KERNELS + source, "--gpus", len(cards), *flags)

    return submit


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_workers_fit_the_cards_that_work_and_their_use_is_shown(local, book, monkeypatch):
    script = """
    def describe():
        # It could not use a driver that had been initialised before its fork.
        child = multiprocessing.Process(target=launch)
        child.start()
        child.join()
        names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
        return [*map(os.environ.get, names), child.exitcode]

    client = Client()
    client.wait_for_workers(2)
    wait(client.map(abs, range(10)))
    where = [{"workers": [worker], "resources": {"GPU": 1}, "pure": False} for worker in client.nthreads()]
    print(json.dumps([client.submit(describe, **options).result() for options in where]))
    gate.wait_for("seen")
    """
    local.draw_charts()
    # With job_cpu, cores counts however few this machine has.
    flags = ["--workers-per-gpu", 2, "--cores", 12, "--job-cpu", 1]
    run = book(script, {"0": "dead", "1": "works"}, *flags, MKL_NUM_THREADS="5")
    folder = local.folder(run)
    assert until(lambda: folder.progress(1).gpus, what=local.account) == {"local-1:1": (10, 25)}
    monkeypatch.setenv("TERM", "xterm")
    with LiveDisplay(screen := Terminal()) as display:
        display.show([RunState(folder, folder.history())])
    assert "local-1 GPU 1" in screen.getvalue()
    assert "10% busy, 25% of memory" in screen.getvalue()
    local.write("seen")

    status = local.finish(run)
    assert local.printed(run) == [["1", "3", "5", 0]] * 2
    assert "On local-1, GPU 0 does not work" in json.dumps(status)
    assert local.json("nodes") == []
    local.oarnight("report", run)
    page = folder.report.read_text()
    assert "1 of 1 GPU was idle 90% of the time (local-1 GPU 1)" in page
    assert "local-1 GPU 1" in page.partition("Use of each GPU")[2].partition("Memory of each GPU")[0]


@pytest.mark.parametrize(("vendor", "nodes"), [("nvidia", 1), ("nvidia", 2), ("amd", 1)])
def test_only_the_task_that_ruins_a_context_fails(local, book, vendor, nodes):
    script = """
    class OnCard:
        def __reduce__(self):
            launch()
            return int, (1,)

    def innocent(number):
        launch()
        return OnCard()

    def guilty(error, waits):
        gate.tally("guilty", os.getpid())
        launch(error)
        if waits:
            launch()
        if not error:
            raise MemoryError("CUDA out of memory")

    client, sums, errors = Client(), [], []
    for arguments in [(0, True), (710, True), (700, IS_AMD)]:
        before = client.map(innocent, range(4), pure=False)
        wait(before)
        culprit = client.submit(guilty, *arguments, priority=1)
        after = client.map(innocent, range(4), pure=False)
        errors.append(str(culprit.exception()))
        sums.append(sum(client.gather(before + after)))
    print(json.dumps([sums, errors]))
    """
    run = book(script, {"0": "works"}, "--nodes", nodes, vendor=vendor)
    status = local.finish(run)
    sums, errors = local.printed(run)
    assert sums == [8, 8, 8]
    last = "error 700" if vendor == "amd" else "an illegal memory access"
    assert all(
        words in error for words, error in zip(["out of memory", "error 710", last], errors, strict=True)
    )
    if nodes == 1:
        first, second, third = local.lines("guilty")
        assert first == second != third
    assert "with a device-side assertion: its worker was replaced" in json.dumps(status)
    assert local.json("nodes") == []


@pytest.mark.parametrize("how", ["checkpointed", "autosave"])
def test_what_was_returned_from_a_ruined_context_is_not_saved(local, book, how):
    script = """
    def compute(error):
        launch(error)
        return error

    def outcome(future):
        return "failed" if future.exception() else future.result()

    client = Client()
    function = checkpointed(compute) if os.environ["HOW"] == "checkpointed" else compute
    futures = [client.submit(function, error) for error in (0, 700)]
    outcomes = list(map(outcome, futures))
    # The script's own calls too. The next kernel tells whether this one ran.
    checkpointed(compute)(710)
    print(json.dumps([*outcomes, ctypes.CDLL("libcuda.so.1").launch(0)]))
    if current_run().attempt == 1:
        current_run().interrupt("the night is over")
    """
    flags = ["--max-attempts", 2, *(["--autosave"] if how == "autosave" else [])]
    run = book(script, {"0": "works"}, *flags, HOW=how)
    status = local.finish(run)
    assert local.printed(run, 1) == local.printed(run, 2) == [0, "failed", 710]
    assert "not saved: its work on the GPU ended in a device-side assertion" in json.dumps(status)
    # The innocent task's result, which the next worker may load too.
    assert status["attempts"][1]["tasks"]["reused"] in (1, 2)


def test_the_recipes_sweep_runs_one_command_on_each_card_that_works(local, machine):
    add_variables(local, machine({"0": "works", "1": "dead", "2": "works", "3": "works"}))
    script = """
        import os, pathlib, time, gate
        gate.tally("began", " ".join(map(os.environ.get, ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"])))
        while len(pathlib.Path("began").read_text().splitlines()) < 3:
            time.sleep(0.05)
    """
    local.write("train.py", script)
    line = re.search("^oarnight sweep (.*)", (ROOT / "docs/recipes/pytorch.md").read_text(), re.MULTILINE)[1]
    local.finish(local.json("sweep", *local.flags, "--cores", 8, "--job-cpu", 1, *shlex.split(line))["id"])
    began = local.lines("began")
    assert len(began) == 8
    assert sorted(began[:3]) == sorted(set(began)) == ["0 2", "2 2", "3 2"]
