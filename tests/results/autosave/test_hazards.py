"""Each way in which skipping a task could give a wrong result."""

import ctypes
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import threading
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.dataset
import pytest
from dask import delayed
from support.attempts import script
from support.autosave import Killed, Night

from dask_oarnight import checkpointed, never_saved
from dask_oarnight.night import checkpoint
from dask_oarnight.night.context import CurrentRun
from dask_oarnight.saving.autosave.describing import content_digest


def compute(run, *collections, **options):
    """One attempt. The script is the graph, with new keys each time."""
    night = Night(run, **options)
    try:
        night.result = dask.compute(*collections, scheduler=night.get)
    except Killed:
        night.result = Killed
    run.next()
    return night


def read(path):
    return Path(path).read_text()


def write(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(content)


def both(*values):
    return list(values)


def draw(size=1):
    return np.full(size, random.random())


def first(values, tag=None):
    return float(values[0])


def test_a_changed_input_voids_what_follows_from_it_and_nothing_else(run):
    write("a.txt", "a")
    write("b.txt", "b")

    def graph():
        return delayed(both)(delayed(str.upper)(delayed(read)("a.txt")), delayed(read)("b.txt"))

    compute(run, graph())
    assert compute(run, graph()).ran.total() == 0
    write("a.txt", "c")
    night = compute(run, graph())
    assert (night.result, night.ran) == ((["C", "b"],), {"read": 1, "upper": 1, "both": 1})
    assert "Not reused: read (1): a.txt changed." in night.explanations


def read_in_c(path):
    with pyarrow.OSFile(path) as file:
        return file.read()


def test_a_file_that_compiled_code_reads_under_a_name_from_another_task_counts(run):
    write("a.txt", "a")
    compute(run, delayed(read_in_c)(delayed(str.lower)("A.TXT")))
    write("a.txt", "b")
    assert compute(run, delayed(read_in_c)(delayed(str.lower)("A.TXT"))).result == (b"b",)


class LazyArray:
    shape, ndim, dtype = (1,), 1, np.dtype("u1")

    def __init__(self, path):
        self.path = Path(path)

    def __getitem__(self, index):
        return np.frombuffer(read_in_c(str(self.path)), "u1")[index]


def test_the_file_behind_a_lazy_array_counts(run):
    write("a.txt", "a")
    scattered = content_digest(LazyArray("a.txt"))
    compute(run, da.from_array(LazyArray("a.txt"), name=False).sum())
    assert compute(run, da.from_array(LazyArray("a.txt"), name=False).sum()).ran.total() == 0
    write("a.txt", "b")
    assert compute(run, da.from_array(LazyArray("a.txt"), name=False).sum()).result == (ord("b"),)
    assert content_digest(LazyArray("a.txt")) != scattered


def write_all():
    return [delayed(write)(f"out/{number}.txt", str(number)) for number in range(6)]


def test_output_that_the_script_wipes_is_put_back(run):
    compute(run, *write_all(), limit=4)
    shutil.rmtree("out")
    assert compute(run, *write_all()).ran == {"write": 2}
    assert [read(f"out/{number}.txt") for number in range(6)] == list("012345")


@pytest.mark.parametrize("harm", ["the link is damaged", "the link is gone", "the script writes another"])
def test_output_that_cannot_be_put_back_is_written_again(run, harm):
    night = compute(run, *write_all())
    if harm == "the link is damaged":
        write("out/0.txt", "x")
    shutil.rmtree("out")
    if harm == "the link is gone":
        shutil.rmtree(night.directory / "links")
    if harm == "the script writes another":
        write("out/0.txt", "x")
    compute(run, *write_all())
    assert [read(f"out/{number}.txt") for number in range(6)] == list("012345")


def make_folder():
    os.mkdir("made")
    return 1


def test_a_folder_that_a_task_made_is_put_back(run):
    compute(run, delayed(make_folder)())
    os.rmdir("made")
    assert compute(run, delayed(make_folder)()).ran.total() == 0
    assert os.path.isdir("made")


def append(line):
    with open("rows.csv", "a") as file:
        file.write(f"{line}\n")


def test_an_appended_row_is_there_once_whether_or_not_the_script_empties_the_file(run):
    compute(run, *map(delayed(append), "abc"), limit=2)
    compute(run, *map(delayed(append), "abc"))
    assert sorted(read("rows.csv").split()) == list("abc")
    write("rows.csv", "")
    compute(run, *map(delayed(append), "abc"))
    assert sorted(read("rows.csv").split()) == list("abc")


def starts_a_process():
    return subprocess.run(["true"]).returncode


def uses_the_network():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        return 1


def uses_sqlite():
    sqlite3.connect(":memory:").close()
    return 1


def leaves_a_temporary_folder():
    return tempfile.mkdtemp(dir=os.environ["SCRATCH"])


def leaves_a_temporary_file():
    return Path(os.environ["SCRATCH"], "part").write_text("x")


def writes_in_place():
    with open("input.txt", "r+") as file:
        return file.write("a")


def removes_a_file():
    os.remove("input.txt")
    return 1


def writes_from_c():
    libc = ctypes.CDLL(None)
    descriptor = libc.open("".join("unseen").encode(), os.O_WRONLY | os.O_CREAT, 0o600)
    return libc.write(descriptor, b"x", 1) + libc.close(descriptor)


def writes_from_c_in_a_thread():
    thread = threading.Thread(target=writes_from_c)
    thread.start()
    thread.join()
    return 1


def writes_a_dataset():
    table = pyarrow.table({"x": [1, 2]})
    pyarrow.dataset.write_dataset(
        table, "".join("set"), format="parquet", existing_data_behavior="delete_matching"
    )
    return 1


def returns_nothing():
    pass


def asks_the_attempt():
    return CurrentRun(type("Session", (), {"attempt": 1})()).attempt


def calls_what_is_never_saved():
    return never_saved(abs)(-1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (starts_a_process, "it starts a process"),
        (uses_the_network, "it uses the network"),
        (uses_sqlite, "it uses SQLite"),
        (leaves_a_temporary_folder, "it leaves a temporary folder"),
        (leaves_a_temporary_file, "it leaves a temporary file"),
        (writes_in_place, "it changes or removes a file"),
        (removes_a_file, "it changes or removes a file"),
        (writes_from_c, "it writes to something that cannot be checked"),
        (writes_from_c_in_a_thread, "it writes to something that cannot be checked"),
        (writes_a_dataset, "it writes to something that cannot be checked"),
        (returns_nothing, "it returns None and writes no file"),
        (asks_the_attempt, "it uses current_run().attempt"),
        (calls_what_is_never_saved, "it is under never_saved"),
    ],
)
def test_an_effect_that_no_receipt_holds_runs_again_with_all_that_follows(run, monkeypatch, function, cause):
    for _ in range(2):
        monkeypatch.setenv("SCRATCH", str(run.scratch))
        write("input.txt", "a")
        night = compute(run, delayed(both)(delayed(function)(), delayed(abs)(-1)))
        assert f"Not saved: {function.__name__} (1): {cause}" in night.explanations
    assert (night.ran, night.loaded) == ({function.__name__: 1, "both": 1}, {"abs": 1})


def test_checkpointed_vouches_for_a_task_that_starts_a_process(run, monkeypatch):
    monkeypatch.setattr(checkpoint, "session", lambda: run)
    for _ in range(2):
        monkeypatch.setitem(checkpoint._savers, run, run.saver)
        night = compute(run, delayed(both)(delayed(checkpointed(starts_a_process))()))
    assert (night.result, night.ran.total()) == (([0],), 0)


def test_a_task_that_the_clean_stop_touched_is_not_saved(run):
    run.is_cut_short = True
    compute(run, delayed(abs)(-1))
    run.is_cut_short = False
    assert compute(run, delayed(abs)(-1)).ran == {"abs": 1}


def fan_out(source):
    return [delayed(first)(source, tag) for tag in range(10)]


SOURCES = {
    "the script's": lambda: delayed(draw)(10_000),
    "a library's": lambda: delayed(np.random.default_rng)().random(10_000),
    "a method's": lambda: delayed(pd.Series(np.arange(10_000.0))).sample(frac=1).to_numpy(),
    "behind a library's task": lambda: delayed(np.negative)(delayed(draw)(10_000)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("budget", [10**9, 20_000])
def test_two_attempts_draws_are_never_mixed(run, source, budget):
    compute(run, *fan_out(SOURCES[source]()), limit=6, budget=budget)
    night = compute(run, *fan_out(SOURCES[source]()), budget=budget)
    assert len(set(night.result)) == 1
    assert (night.ran["first"] < 10) == (budget > 80_000)


def test_identical_draws_stay_distinct_and_the_finished_ones_are_kept(run):
    compute(run, *(delayed(draw)() for _ in range(40)), limit=24)
    night = compute(run, *(delayed(draw)() for _ in range(40)))
    assert (len({float(value[0]) for value in night.result}), night.ran) == (40, {"draw": 16})


def test_a_graph_that_is_computed_twice_draws_twice_in_every_attempt(run):
    seen = []
    for _ in range(2):
        night, sample = Night(run), delayed(first)(delayed(draw)())
        seen.append([sample.compute(scheduler=night.get) for _ in range(2)])
        run.next()
    assert seen[0] == seen[1]
    assert seen[0][0] != seen[0][1]


def test_an_unseeded_array_is_computed_again_and_the_run_says_why(run):
    sums = [compute(run, da.random.default_rng().random(100, chunks=50).sum()) for _ in range(2)]
    assert sums[0].result != sums[1].result
    assert "its function or its arguments differ from the last attempt's" in sums[1].explanations


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            lambda: delayed(np.ravel)(np.arange(4).reshape(2, 2)),
            lambda: delayed(np.ravel)(np.arange(4).reshape(2, 2).T),
        ),
        (lambda: delayed(both)([delayed(abs)(1), 2]), lambda: delayed(both)([2, delayed(abs)(1)])),
        (lambda: delayed(repr)(1), lambda: delayed(repr)(True)),
        (
            lambda: delayed(script("RATE = 1\ndef rate(): return RATE")["rate"])(),
            lambda: delayed(script("RATE = 2\ndef rate(): return RATE")["rate"])(),
        ),
    ],
)
def test_work_that_looks_alike_is_told_apart(run, before, after):
    compute(run, before())
    assert repr(compute(run, after()).result) == repr(dask.compute(after(), scheduler="sync"))


def test_a_saved_value_comes_back_with_todays_class(run):
    for _ in range(2):
        namespace = script("class Model: pass\ndef fit(): return Model()")
        night = compute(run, delayed(namespace["fit"])())
    assert night.ran.total() == 0
    assert type(night.result[0]) is namespace["Model"]


def chain():
    return delayed(np.cumsum)(delayed(np.ones)(10_000))


@pytest.mark.parametrize("moment", ["between attempts", "just before it is loaded"])
def test_a_damaged_value_is_computed_again(run, moment):
    def damage():
        for path in run.folder.autosaved("saved").glob("*.values"):
            path.write_bytes(path.read_bytes().replace(b"\xf0?", b"\xf1?"))

    compute(run, chain(), seconds=1)
    night = Night(run)
    if moment == "between attempts":
        damage()
    else:
        night.before_tasks = damage
    assert np.array_equal(chain().compute(scheduler=night.get), np.arange(1, 10_001))
    assert night.ran == {"ones": 1, "cumsum": 1}


def test_a_draw_that_is_lost_under_results_already_loaded_is_not_drawn_again(run):
    compute(run, *fan_out(delayed(draw)(10_000)), limit=6)
    night = Night(run)
    night.before_tasks = lambda: [path.unlink() for path in night.directory.glob("*.values")]
    with pytest.raises(RuntimeError, match="other saved results rest on the random draw"):
        dask.compute(*fan_out(delayed(draw)(10_000)), scheduler=night.get)
    run.next()
    assert len(set(compute(run, *fan_out(delayed(draw)(10_000))).result)) == 1
