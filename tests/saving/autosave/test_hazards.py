"""Each way in which skipping a task could give a wrong result."""

import contextlib
import ctypes
import ctypes.util
import multiprocessing
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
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
from support.site import until

from dask_oarnight import checkpointed, never_saved
from dask_oarnight.night import checkpoint
from dask_oarnight.night.context import CurrentRun
from dask_oarnight.saving.dependencies import places, watching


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
    compute(run, da.from_array(LazyArray("a.txt"), name=False).sum())
    assert compute(run, da.from_array(LazyArray("a.txt"), name=False).sum()).ran.total() == 0
    write("a.txt", "b")
    assert compute(run, da.from_array(LazyArray("a.txt"), name=False).sum()).result == (ord("b"),)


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


def starts_an_unseen_process():
    return subprocess.run(["true"], env={}).returncode


def leaves_a_process_running():
    """It ends once the test has removed the file."""
    child = subprocess.Popen(
        ["sh", "-c", "echo; while [ -e input.txt ]; do sleep 0.05; done"], stdout=subprocess.PIPE
    )
    return len(child.stdout.readline())


def uses_the_network():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        return 1


def leaves_a_temporary_folder():
    return tempfile.mkdtemp(dir=os.environ["SCRATCH"])


def leaves_a_temporary_file():
    return Path(os.environ["SCRATCH"], "part").write_text("x")


def leaves_a_file_open():
    return os.open("rows.txt", os.O_WRONLY | os.O_CREAT)


def sets_a_variable():
    os.environ["SET_BY_A_TASK"] = os.urandom(4).hex()
    return 1


def walks_a_tree_in_c():
    return ctypes.CDLL(None).ftw(b"absent", None, 1)


def removes_a_file():
    os.remove("input.txt")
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
        (starts_an_unseen_process, "it starts true, which is static, setuid, or has lost LD_PRELOAD"),
        (leaves_a_process_running, "it leaves a process running"),
        (uses_the_network, "it connects to something"),
        (leaves_a_temporary_folder, "it leaves a temporary folder"),
        (leaves_a_temporary_file, "it leaves a temporary file"),
        (leaves_a_file_open, "rows.txt stays open in its process"),
        (sets_a_variable, "it sets an environment variable"),
        (walks_a_tree_in_c, "it uses ftw, which cannot be followed"),
        (removes_a_file, "it removes a file that was there"),
        (returns_nothing, "it returns None and writes no file"),
        (asks_the_attempt, "it uses current_run().attempt"),
        (calls_what_is_never_saved, "it is under never_saved"),
    ],
)
def test_an_effect_that_cannot_be_checked_runs_again_with_all_that_follows(run, monkeypatch, function, cause):
    for _ in range(2):
        monkeypatch.setenv("SCRATCH", str(run.scratch))
        write("input.txt", "a")
        night = compute(run, delayed(both)(delayed(function)(), delayed(abs)(-1)))
        Path("input.txt").unlink(missing_ok=True)
        assert f"Not saved: {function.__name__} (1): {cause}" in night.explanations
    assert (night.ran, night.loaded) == ({function.__name__: 1, "both": 1}, {"abs": 1})


def test_checkpointed_vouches_for_a_connection(run, monkeypatch):
    monkeypatch.setattr(checkpoint, "session", lambda: run)
    for _ in range(2):
        monkeypatch.setitem(checkpoint._savers, run, run.saver)
        night = compute(run, delayed(both)(delayed(checkpointed(uses_the_network))()))
    assert (night.result, night.ran.total()) == (([1],), 0)


def writes_from_c(name):
    libc = ctypes.CDLL(None)
    descriptor = libc.open(name.encode(), os.O_WRONLY | os.O_CREAT, 0o600)
    return libc.write(descriptor, b"x", 1) + libc.close(descriptor)


def writes_from_a_thread(name):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(writes_from_c, name).result()


def writes_a_dataset(name):
    pyarrow.dataset.write_dataset(
        pyarrow.table({"x": [1]}),
        ".",
        basename_template=name + "{i}",
        format="csv",
        existing_data_behavior="overwrite_or_ignore",
    )
    os.rename(f"{name}0", name)


def writes_from_a_shell(name):
    return os.system(f"echo x | sort >{name}")


def writes_from_a_fork(name):
    child = multiprocessing.get_context("fork").Process(target=writes_from_c, args=(name,))
    child.start()
    child.join()


def writes_to_sqlite(name):
    with contextlib.closing(sqlite3.connect(name)) as database:
        database.execute("create table rows (x)")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "function",
    [
        writes_from_c,
        writes_from_a_thread,
        writes_a_dataset,
        writes_from_a_shell,
        writes_from_a_fork,
        writes_to_sqlite,
    ],
)
def test_what_is_written_below_python_is_kept_and_put_back(run, function):
    compute(run, delayed(function)("output"))
    content = Path("output").read_bytes()
    os.remove("output")
    night = compute(run, delayed(function)("output"))
    assert (night.ran, Path("output").read_bytes()) == ({}, content), night.explanations


def set_byte(position):
    with open("shared", "r+") as file:
        file.seek(position)
        return file.write("1")


def test_a_file_that_tasks_change_in_place_is_never_put_back(run):
    for limit in (2, None):
        write("shared", "0000")
        compute(run, *map(delayed(set_byte), range(4)), limit=limit)
    assert read("shared") == "1111"


def read_through_link():
    return read(os.path.join(os.path.realpath("latest"), "a.txt"))


def test_a_link_that_is_pointed_elsewhere_counts(run):
    for version in ("v1", "v2"):
        write(f"{version}/a.txt", version)
        Path("latest").unlink(missing_ok=True)
        os.symlink(version, "latest")
        assert compute(run, delayed(read_through_link)()).result == (version,)


def first_byte(path):
    with open(path, "rb") as file:
        return file.read(1)


def test_a_large_file_that_is_replaced_with_its_size_and_date_counts(run):
    def put(start):
        write("large", start)
        os.truncate("large", 2**26)
        os.utime("large", (1, 1))

    put("a")
    delayed(first_byte)("large").compute(scheduler=Night(run).get)
    run.next(by_day=lambda: put("b"))
    assert compute(run, delayed(first_byte)("large")).result == (b"b",)


def flood():
    libc, name = ctypes.PyDLL(None), b"x" * 200
    # With the lock, nothing is taken from the ring meanwhile.
    with watching.lock:
        return sum(libc.access(name, 0) for _ in range(150_000))


def test_a_child_that_never_stops_reporting_blocks_nothing(run):
    with watching.Watch() as watch:
        child = subprocess.Popen(
            ["sh", "-c", "echo; while [ ! -e stop ]; do :; done"], stdout=subprocess.PIPE
        )
        child.stdout.readline()
        until(lambda: str(run.home / "stop") in watch.files)
    write("stop", "")
    assert child.wait() == 0


def test_a_lost_record_means_computing_again_and_the_next_task_is_seen(run):
    night = compute(run, delayed(flood)())
    assert "flood (1): it touches files faster, or more of them, than can be recorded" in night.explanations
    assert compute(run, delayed(abs)(-1)).summary.saved == 1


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


def look_up():
    with contextlib.closing(sqlite3.connect("rows.db")) as database:
        return database.execute("select count(*) from rows").fetchone()


def test_checking_a_database_drops_none_of_the_users_locks(run):
    writes_to_sqlite("rows.db")
    write_elsewhere = "import sqlite3; sqlite3.connect('rows.db', timeout=0).execute('begin immediate')"
    with contextlib.closing(sqlite3.connect("rows.db")) as beside:
        beside.execute("begin immediate")
        compute(run, delayed(look_up)())
        result = subprocess.run([sys.executable, "-c", write_elsewhere], capture_output=True, text=True)
    assert "database is locked" in result.stderr


def finds_a_library():
    return ctypes.util.find_library("c")


def test_asking_for_a_system_library_is_no_unseen_effect(run):
    assert compute(run, delayed(finds_a_library)()).summary.saved == 1


def test_a_program_that_names_its_file_after_the_job_runs_again(run, monkeypatch):
    def simulate():
        return subprocess.run("echo 1 >out.$OAR_JOB_ID", shell=True).returncode

    for job in ("41001", "41002"):
        monkeypatch.setenv("OAR_JOB_ID", job)
        compute(run, delayed(simulate)())
        assert Path(f"out.{job}").exists()


def test_a_sites_own_variable_for_the_job_voids_no_programs_result(run, monkeypatch):
    task, ran = delayed(subprocess.check_output)(["echo", "1"]), []
    for job in ("41001", "41002"):
        monkeypatch.setenv("OAR_JOB_ID", job)
        monkeypatch.setenv("JOBSCRATCH", f"/scratch/{job}")
        # Dask gives this to a worker that replaces another.
        monkeypatch.setenv("__DASK_PARENT_PID", f"7{len(ran)}")
        ran.append(compute(run, task).ran.total())
    assert ran == [1, 0]


def test_an_upgrade_of_the_systems_data_or_libraries_voids_what_used_them(run, monkeypatch, tmp_path_factory):
    system = tmp_path_factory.mktemp("usr")
    for name in ("_SOFTWARE", "_SYSTEM"):
        monkeypatch.setattr(places, name, (*getattr(places, name), f"{system}/"))
    write(system / "potential", "1")
    task = delayed(read)(f"{system}/potential")
    compute(run, task)
    # As on another node: the same package, installed at another time.
    shutil.copy2(system / "potential", system / "copy")
    os.replace(system / "copy", system / "potential")
    assert compute(run, task).ran.total() == 0
    write(system / "potential", "22")
    assert compute(run, task).result == ("22",)
