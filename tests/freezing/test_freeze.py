"""``freeze``: what is copied, and which paths and words lead to the copy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import preloading

from dask_oarnight import observer
from dask_oarnight.checks import preflight
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing import booked_table, frozen_data
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot, freeze
from dask_oarnight.freezing.view import View
from dask_oarnight.options.request import Request


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Each file held 1 at booking, and holds 2 now."""
    names = [
        "conf/a.txt",
        "conf/deep/b.txt",
        "conf/.git/HEAD",
        "data/my table.csv",
        "data/live.csv",
        "v1.txt",
    ]
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("script.py", *names):
        write(name, "1")
    Path("latest.txt").symlink_to("v1.txt")
    Path("conf/loop").symlink_to(".")
    (tmp_path / "alias").symlink_to("project")
    named = [os.path.abspath(name) for name in ("conf", "data/my table.csv", "latest.txt")]
    freeze(
        Program.of_script("script.py"), tmp_path / "state/runs/run/code/1", tmp_path / "state", True, named
    )
    for name in (*names, "conf/added.txt", "v2.txt"):
        write(name, "2")
    shutil.rmtree("conf/deep")
    Path("conf/loop").unlink()
    Path("latest.txt").unlink()
    Path("latest.txt").symlink_to("v2.txt")
    return Snapshot(tmp_path / "state/runs/run/code/1")


@pytest.fixture
def with_observer(snapshot):
    """The environment of a program at night."""
    seen = View(str(snapshot.run), 1)
    seen.log.directory.mkdir(parents=True)
    return os.environ | preloading.VARIABLES | {observer.TABLE_VARIABLE: str(booked_table.write(seen))}


def test_each_way_of_reading_gets_the_booked_version(snapshot, with_observer):
    script = """
import glob, json, os, pathlib, pickle, shutil, subprocess, types
import numpy
from dask_oarnight.freezing import hooks, view

hooks.use(view.View(os.path.abspath("../state/runs/run"), 1))
paths = ["conf/a.txt", b"./conf//deep/b.txt", "../alias/data/my table.csv", "data/../latest.txt", os.path.abspath("v1.txt")]
shutil.copytree("conf/deep", "copy")
booked = [open(path).read() for path in paths] + [
    pathlib.Path("conf/a.txt").read_text(),
    open(file="copy/b.txt").read(),
    os.read(os.open("conf/a.txt", os.O_RDONLY), 9).decode(),
    f"{numpy.loadtxt('conf/a.txt'):.0f}",
    pickle.loads(pickle.dumps(open))("conf/a.txt").read(),
    subprocess.check_output(["cat", pathlib.Path("a.txt")], cwd="conf", text=True),
    subprocess.getoutput("cat conf/a.txt"),
    subprocess.check_output(["sh", "-c", "cat conf/a.txt"], text=True),
]
listings = [
    sorted(glob.glob("conf/**/*.txt", recursive=True)),
    sorted(map(str, pathlib.Path("conf").rglob("*.txt"))),
    sorted(f"{folder}/{name}" for folder, _, names in os.walk("conf") for name in names if name != "HEAD"),
]
pathlib.Path("conf/output.txt").write_text("2")
pathlib.Path("conf/a.txt").write_text("3")
assert open("conf/a.txt").read() == subprocess.getoutput("cat conf/a.txt") == "3"
live = [open(path).read() for path in ("data/live.csv", "conf/.git/HEAD", "conf/output.txt")]
print(json.dumps([booked, listings, live, os.path.exists("conf/added.txt")]))
"""
    output = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, check=True, env=with_observer
    ).stdout
    assert json.loads(output) == [["1"] * 13, [["conf/a.txt", "conf/deep/b.txt"]] * 3, ["2"] * 3, False]
    assert list(snapshot.written_files()) == []


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("cat conf/a.txt data/live.csv 'data/my table.csv' data/my\\ table.csv", "1211"),
        ('cat <latest.txt;cat "$PWD"/data/live.csv|cat', "12"),
        ("dd status=none 'if=data/my table.csv'", "1"),
        ("A='data/my table.csv' sh -c 'cat \"$A\"'", "1"),
        ("X=a; cat conf/*.txt conf/$X.txt", "11"),
        ("cd conf && cat a.txt ../data/live.csv && printf 3 >a.txt && cat a.txt", "123"),
        ("mkdir -p other/conf && (cd other; printf 3 >conf/a.txt; cat conf/a.txt)", "3"),
        ("echo -n conf conf/*; cat conf/deep/*", "conf conf/a.txt conf/deep1"),
        ("sed -i s/1/7/ conf/a.txt; cat conf/a.txt", "7"),
        ("cp data/live.csv conf/; rm conf/a.txt; cat conf/live.csv; test ! -e conf/a.txt", "2"),
        ("mkdir new; printf 5 >new/a.txt; mv conf old; mv new conf; cat conf/a.txt", "5"),
        ("ln -s conf/a.txt other; cat other", "1"),
        ("printf %s conf/out.txt 'see conf/a.txt'", "conf/out.txtsee conf/a.txt"),
    ],
)
def test_other_programs_get_the_booked_version(with_observer, line, output):
    assert subprocess.check_output(["bash", "-c", line], env=with_observer, text=True) == output


def test_what_cannot_be_frozen_is_refused_by_day(snapshot, monkeypatch):
    os.mkfifo("pipe")
    monkeypatch.setattr(frozen_data, "_MOST_FILES", 1)
    for name, words in {
        "absent": "does not exist",
        "pipe": "neither a file nor",
        "data": "in inputs",
    }.items():
        with pytest.raises(BadInput, match=f"freeze: .*{words}"):
            preflight.check_request(Request(freeze=(name,), state_directory="/state"))


def test_an_argument_that_names_a_live_config_file_is_pointed_out(snapshot):
    for name in ("my run.yaml", "conf/frozen.toml", "b.json", "c.ini"):
        write(name, "")
    program = Program.of_script(
        "script.py", ["--config=my run.yaml", "conf/frozen.toml", "absent.yaml", "v1.txt"]
    )
    request = Request(freeze=(os.path.abspath("conf"),), snapshot=False)
    (note,) = preflight.check_arguments(program, request, commands='["uid", "run --from=b.json"]')
    assert note.endswith("To keep today's version: --freeze 'my run.yaml' --freeze b.json")
    assert preflight.check_arguments(program, Request()) == []


def test_a_laptops_paths_name_the_copies_at_a_site(tmp_path):
    brought = tmp_path / "work/id/root/home/me/conf/a.txt"
    write(brought, "")
    write(script := tmp_path / "work/id/root/script.py", "")
    freeze(Program.of_script(script), tmp_path / "runs/id/code/1", tmp_path, True, [str(brought.parent)])
    seen = View(str(tmp_path / "runs/id"), 1)
    assert (seen.instead_of("/home/me/conf/a.txt"), seen.instead_of("/home/me/config")) == (
        str(brought),
        None,
    )
