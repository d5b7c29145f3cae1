"""Each script of ``resumed.txt`` stops once and is resumed with ``autosave``. It must show what plain Dask shows.

Its comments give shell lines to run ``before`` the booking and ``between`` the attempts; how many results must be
``reused`` at least; and what ``status`` ``says``. Plain Dask runs it whole, after both lines.
"""

import json
import os
import re
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest
from support.site import local_site

SCRIPTS = dict(
    part.split("\n", 1) for part in Path(__file__).with_name("resumed.txt").read_text().split("=== ")[1:]
)
FRAME = """
import contextlib, dataclasses, json, os, random, shutil, subprocess, sys, tempfile, threading, time
from pathlib import Path
import dask, distributed{libraries}
from dask_oarnight import checkpointed, current_run, never_saved

def stop():
    if current_run() and current_run().attempt == 1:
        current_run().interrupt("the night is over")
        threading.Event().wait()

def each(function):
    first = client.gather(client.map(function, range(10)))
    stop()
    return first + client.gather(client.map(function, range(10, 16)))

def show(value):
    print(json.dumps([value]))

if __name__ == "__main__":
    alone = {{}} if current_run() else dict(n_workers=1, threads_per_worker=1, processes=False, dashboard_address=None)
    client = distributed.Client(**alone)
{body}
    client.close()
"""
# Imported only where they are used, since every process pays for them.
ALIASES = {"da": "dask.array", "np": "numpy"}
STATE = """
    import functools, os, pathlib
    TABLE, SCALE, _model = {}, 1, None

    @functools.lru_cache
    def cached(path):
        return pathlib.Path(path).read_text()

    def lazy(path):
        global _model
        _model = _model or pathlib.Path(path).read_text()
        return _model

    @functools.lru_cache
    def generator():
        import numpy
        return numpy.random.default_rng(0)

    @functools.cache
    def seen():
        return []

    @functools.cache
    def table():
        import pandas
        return pandas.DataFrame({"a": range(16), "b": 2.0})

    @functools.lru_cache
    def mapped(path):
        import numpy
        return numpy.load(path, mmap_mode="r+")

    @functools.lru_cache
    def connection():
        import psycopg2
        made = psycopg2.connect(os.environ["DATABASE"])
        made.autocommit = True
        return made
"""
INSTALL = """
    folder=$PWD/../site-packages
    rm -rf "$folder/$1"*
    mkdir -p "$folder/$1" "$folder/$1-$2.dist-info"
    echo "VERSION = $2" >"$folder/$1/__init__.py"
    echo "$1/__init__.py,sha256=$2,12" >"$folder/$1-$2.dist-info/RECORD"
"""
SIMULATOR = Path(__file__).parents[1] / "support/simulator.f90"


@pytest.fixture
def database():
    """A PostgreSQL server of the test's own, on a socket in its folder."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    as_owner = {"user": "postgres" if os.getuid() == 0 else None, "check": True, "cwd": "/"}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        subprocess.run(
            [programs / "initdb", "-N", "-A", "trust", "-U", "postgres", f"{folder}/data"], **as_owner
        )
        control = [programs / "pg_ctl", "-D", f"{folder}/data", "-l", f"{folder}/log"]
        subprocess.run([*control, "-o", f"-k {folder} -h ''", "start"], **as_owner)
        yield f"host={folder} user=postgres"
        subprocess.run([*control, "-m", "immediate", "stop"], **as_owner)


def setting(title, name):
    found = re.search(rf"^# {name}: (.*)", SCRIPTS[title], re.MULTILINE)
    return found[1] if found else ""


def prepare(site, title, request):
    if "PostgreSQL" in title:
        site.environment["DATABASE"] = request.getfixturevalue("database")
    if "install_package" in SCRIPTS[title]:
        site.environment["PYTHONPATH"] = str(site.directory.parent / "site-packages")
    site.stand_in("install_package", INSTALL)
    site.write("state.py", STATE)
    site.write("simulator.f90", SIMULATOR.read_text())
    body = textwrap.indent(SCRIPTS[title], "    ")
    libraries = "".join(f", {name} as {alias}" for alias, name in ALIASES.items() if f"{alias}." in body)
    site.write("script.py", FRAME.format(body=body, libraries=libraries))
    site.run("sh", "-ec", setting(title, "before"))


def change(site, title):
    site.run("sh", "-ec", setting(title, "between"))


@pytest.mark.parametrize("title", SCRIPTS)
def test_a_resumed_run_shows_what_an_uninterrupted_one_does(local, tmp_path, request, title):
    (tmp_path / "plain").mkdir()
    plain = local_site(tmp_path / "plain")
    for site in (plain, local):
        prepare(site, title, request)
    change(plain, title)
    expected = json.loads(plain.run("python", "script.py").stdout.splitlines()[-1])

    run = local.submit((local.directory / "script.py").read_text(), "--autosave", "--cores", 1)
    local.finish(run, "INTERRUPTED")
    change(local, title)
    local.oarnight("resume", run, *(["--update-code"] if "script.py" in setting(title, "between") else []))
    status = local.finish(run)

    story = local.oarnight("status", run, env={"COLUMNS": "300"}).stdout
    assert local.printed(run, attempt=2) == expected, story
    assert status["attempts"][1]["tasks"]["reused"] >= int(setting(title, "reused") or 0), story
    assert setting(title, "says") in story
