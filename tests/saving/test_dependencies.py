"""A result is reused only while the files of its call are as it left them."""

import glob
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from support.attempts import script

from dask_oarnight.runs import events

HELPERS = {"os": os, "glob": glob, "Path": Path, "Pool": ThreadPoolExecutor, "Options": SimpleNamespace}


def unseen(command):
    """Python itself sees nothing of this."""
    import ctypes

    assert ctypes.CDLL(None).system(os.fsencode(command)) == 0


def write(path, content="old"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


def function_of(source):
    return script(source, unseen=unseen, subprocess=subprocess, **HELPERS)["f"]


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda path=Path('data/a'): path.read_text()",
        "f = lambda folder=Path('data'): (folder / 'a').read_text()",
        "f = lambda folder=Path('data'): [path.stat().st_size for path in folder.iterdir()]",
        "f = lambda folder=Path('data'): (folder / 'b').read_text() and (folder / 'a').stat().st_size",
        "FOLDER = Path('data')\nf = lambda: (FOLDER / 'a').stat().st_size",
        "FILE = Path('data/a')\nf = lambda: FILE.stat().st_size",
        "f = lambda options=Options(folder=Path('data')): (options.folder / 'a').stat().st_size",
        "f = lambda: os.path.getsize('data/a')",
        "f = lambda: open(os.path.join('data', 'a')).read()",
        "f = lambda: [os.path.getsize(name) for name in glob.glob('data/*')]",
        "f = lambda: Pool(1).submit(Path('data', 'a').read_text).result()",
        "f = lambda: subprocess.check_output(['cat', os.path.join('data', 'a')])",
    ],
)
def test_a_changed_input(run, source):
    write("data/a"), write("data/b")
    function = function_of(source)
    run.next()
    run.call(function)
    run.next()
    assert run.reuses(function)
    run.next(by_day=lambda: write("data/a", "newer"))
    assert not run.reuses(function)
    assert run.result == function()


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda: os.listdir('data')",
        "f = lambda folder=Path('data'): (folder / 'new').exists()",
        "f = lambda options=Options(folder=Path('data')): (options.folder / 'new').exists()",
        "f = lambda path=Path('data/new'): path.exists()",
        "def f():\n try: return open(os.path.join('data', 'new')).read()\n except OSError: return None",
    ],
)
def test_a_new_input(run, source):
    write("data/a")
    run.call(function := function_of(source))
    run.next(by_day=lambda: write("data/new"))
    assert not run.reuses(function)


def test_content_decides_whatever_the_date(run):
    read = function_of("f = lambda path: path.read_text()")
    path = Path("input")
    for content in "1231":
        path.write_text(content)
        os.utime(path, (0, 0))
        assert run.call(read, path) == content
    run.next(by_day=lambda: path.write_text("2"))
    assert (run.reuses(read, path), run.result) == (True, "2")


def test_a_relative_name_depends_on_the_working_directory(run):
    read = function_of("f = lambda name: open(name).read()")
    for folder in ("one", "other"):
        write(run.home / folder / "input", folder)
        os.chdir(run.home / folder)
        assert run.call(read, "input") == folder


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda n: Path('out', str(n)).write_text('x')",
        "f = lambda n, out=Path('out'): (out / str(n)).write_text('x')",
        "f = lambda n, out=Path('out'): unseen(f'echo x > {out}/{n}')",
        "f = lambda n, out=Path('out'): subprocess.call(f'echo x > {n}', shell=True, cwd=out)",
        "f = lambda n: subprocess.call(['touch', f'out/{n}'])",
        "f = lambda n, outputs=[Path('out/0'), Path('out/1')]: outputs[n].write_text('x')",
        "def f(n):\n Path('draft').write_text('x')\n os.replace('draft', f'out/{n}')",
        "def f(n):\n os.mkdir('draft')\n Path('draft', 'x').touch()\n os.rename('draft', f'out/{n}')",
    ],
)
def test_outputs_are_kept_apart_and_made_again_when_lost(run, source):
    os.mkdir("out")
    function = function_of(source)
    run.call(function, 0), run.call(function, 1)
    run.next()
    assert [run.reuses(function, 0), run.reuses(function, 1)] == [True, True]
    run.next(by_day=lambda: (shutil.rmtree("out"), os.mkdir("out")))
    run.call(function, 0), run.call(function, 1)
    assert sorted(os.listdir("out")) == ["0", "1"]


def test_a_zarr_store_that_the_script_makes_again_is_filled_again(run):
    def fill(row):
        zarr.open_array("store", mode="r+")[row] = row + 1

    for rows in (2, 4):
        zarr.open_array("store", mode="w", shape=(4, 2), chunks=(1, 2), dtype=float, fill_value=np.nan)
        for row in range(rows):
            run.call(fill, row)
        run.next()
    assert zarr.open_array("store", mode="r")[:, 0].tolist() == [1, 2, 3, 4]
    assert all(run.reuses(fill, row) for row in range(4))


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda n: open('log.txt', 'a').write('x')",
        "f = lambda n, log=Path('log.txt'): log.open('a').write('x')",
        "f = lambda n, log=Path('log.txt'): n and log.open('a').write('x')",
        "f = lambda n, here=Path('.'): (here / 'log.txt').open('a').write('x')",
        "f = lambda n, log='log.txt': unseen(f'echo x >> {log}')",
        "f = lambda n, options=Options(out=Path('.'), table=Path('table.csv')): n",
    ],
)
def test_logs_and_the_scripts_own_outputs_do_not_count(run, source):
    function = function_of(source)
    for number in range(3):
        run.call(function, number)
    run.pass_time()
    write("table.csv")
    run.next()
    assert [run.reuses(function, number) for number in range(3)] == [True] * 3


def test_temporary_and_scratch_files_do_not_count(run):
    def work(scratch=lambda: os.environ["OARNIGHT_SCRATCH"]):
        with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryFile():
            Path(folder, "part").write_text("x")
            Path(folder, "part").read_text()
        descriptor, left = tempfile.mkstemp()
        os.close(descriptor)
        Path(scratch(), "part").write_text("x")
        return left

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARNIGHT_SCRATCH", str(run.scratch))
        os.remove(run.call(work))
        shutil.rmtree(run.scratch)
        run.next()
        assert run.reuses(work)


@pytest.mark.parametrize(
    "how", ["open(path, 'w').write(n)", "open(path, 'a').write(n)", "unseen(f'echo {n} > {path}')"]
)
def test_a_staged_file_is_made_again_unless_it_came_home(run, monkeypatch, how):
    function = function_of(f"def f(n):\n path = os.environ['OARNIGHT_SCRATCH'] + f'/{{n}}.csv'\n {how}")
    run.stage_out = ["*.csv"]
    write("lost.csv", "from another run"), write("renamed.csv", "from another run")
    run.next()
    monkeypatch.setenv("OARNIGHT_SCRATCH", str(run.scratch))
    names = ["home", "renamed", "lost"]
    for name in names:
        run.call(function, name)
    shutil.copy2(run.scratch / "home.csv", "home.csv")
    shutil.copy2(run.scratch / "renamed.csv", "renamed.node-1.csv")
    run.next()
    monkeypatch.setenv("OARNIGHT_SCRATCH", str(run.scratch))
    assert [run.reuses(function, name) for name in names] == [True, True, False]
    (run.scratch / "lost.csv").unlink()
    run.call(function, "lost")
    assert os.listdir(run.scratch) == ["lost.csv"]


@pytest.mark.parametrize("folder", ["elsewhere", "site-packages"])
def test_a_module_outside_the_frozen_code(run, monkeypatch, folder):
    def install(rate):
        write(run.root / folder / "indirect.py", f"RATE = {rate}")
        for name in ("direct", "indirect"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()

    write(run.root / folder / "direct.py", "from indirect import RATE")
    monkeypatch.syspath_prepend(run.root / folder)
    function = function_of("def f(n):\n import direct\n return n * direct.RATE")
    install(1)
    run.call(function, 1), run.call(function, 2)
    run.next(by_day=lambda: install(1))
    assert run.reuses(function, 2)
    run.next(by_day=lambda: install(10))
    assert run.call(function, 2) == 20
    run.next(
        by_day=lambda: (
            install(100),
            run.journal.record(events.Resumed(attempt=4, code=1, keep_results=True)),
        )
    )
    assert run.call(function, 2) == 20


def test_a_call_rests_on_the_files_of_a_result_that_it_reused(run, monkeypatch):
    inner = function_of("f = lambda: open('input').read()")
    monkeypatch.setattr(os, "call_inner", lambda: run.call(inner), raising=False)
    outer = function_of("f = lambda: os.call_inner() * 2")
    write("input", "a")
    run.call(inner), run.call(outer)
    run.next(by_day=lambda: write("input", "b"))
    assert run.call(outer) == "bb"


def test_a_call_that_was_cut_short_is_not_saved(run):
    run.is_cut_short = True
    run.call(abs, 1)
    run.next()
    assert not run.reuses(abs, 1)
