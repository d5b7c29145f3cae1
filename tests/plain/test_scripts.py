"""Each script of ``scripts.txt`` prints the same, and leaves the same files, under plain Python and as a night.

Where its title ends in "edited", a person spoils or removes the code and the settings after the booking.
"""

import os
import shutil
import textwrap
from pathlib import Path

import pytest

SCRIPTS = dict(
    part.split("\n", 1) for part in Path(__file__).with_name("scripts.txt").read_text().split("=== ")[1:]
)
FRAME = """
import json, os, shutil, subprocess, sys
from pathlib import Path

HERE = Path(__file__).parent

def of_the_script():
    return __file__, Path("config.yaml").read_text()

def busy_for_ever():
    Path("busy").touch()
    sum(range(10**15))

if __name__ == "__main__":
    if {uses_dask}:
        from distributed import Client, LocalCluster
        is_night = "DASK_SCHEDULER_ADDRESS" in os.environ
        client = Client() if is_night else Client(LocalCluster(n_workers=1, dashboard_address=None))
    sys.stdout = open("../printed", "w")
{body}
    sys.stdout.flush()
"""
FROZEN = {
    "config.yaml": "lr: 1\n",
    "best.json": '{"lr": 1}',
    "setup.ini": "[run]\nsteps = 3\n",
    "conf/base.yaml": "defaults: [{model: big}, _self_]\nseed: 4\n",
    "conf/model/big.yaml": "width: 8\n",
    "helper.py": """
        def double(x):
            return 2 * x

        def noisy(x):
            print("computing", x)
            return x

        def where():
            return __file__

        def fail():
            raise ValueError("as booked")
    """,
    "fast.py": "import numba\n\n@numba.njit(cache=True)\ndef triple(x):\n    return 3 * x\n",
    "child.py": "import sys, helper\nprint(__name__, __file__, sys.argv, sys.path[0], helper.double(5))",
    "pkg/__init__.py": "",
    "pkg/inner.py": "if __name__ == '__main__':\n    print('inner', __file__)",
    "pkg/defaults.toml": "size = 2",
    "lib/extra.py": "",
    "spaced/part.py": "VALUE = 6",
}
DATA = {
    "data/get.sh": "echo '[got]' >setup.ini",
    "data/top.csv": "x\n1\n",
    "data/train/a.csv": "x\n2\n",
    "out/old.txt": "old\n",
    "pkg/weights.bin": "weights",
    "z.zarr/old": "",
    "z.zarr/zarr.json": '{"zarr_format": 3, "node_type": "group"}',
}
REMOVED = ("conf/model/big.yaml", "child.py", "pkg/inner.py", "spaced/part.py", "setup.ini")
# A suite that runs in the background has some signals ignored, and would pass that on.
ENV = ("env", "--default-signal", "model.size=3")
VARIABLES = {"HOST": "db.lab", "LINES": 500, "SSH_KEY_FILE": "key", "PBS_RATIO": 0.1, "UID": 7}


def lay_out(site, source):
    import pandas as pd

    shutil.rmtree(site.directory)
    for name, content in (FROZEN | DATA | {"script.py": source}).items():
        site.write(name, content)
    (site.directory / "latest").symlink_to("config.yaml")
    (site.directory / "shortcut").symlink_to("conf")
    (site.directory / "table").mkdir()
    pd.DataFrame({"x": [1]}).to_parquet(site.directory / "table/part.5.parquet")


def spoil(site):
    for name in (*FROZEN, "script.py"):
        site.write(name, "spoilt (")
    for name in REMOVED:
        (site.directory / name).unlink()
    for name in ("conf/model", "spaced"):
        (site.directory / name).rmdir()
    for name in ("joblib.py", "pkg/unfinished.py"):
        site.write(name, "added (")


def outcome(site, leave_out):
    paths = (path for path in site.directory.rglob("*") if "__pycache__" not in path.parts)
    files = {
        str(path.relative_to(site.directory)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_symlink() or path.is_file()
    }
    printed = site.directory.with_name("printed")
    text = printed.read_text()
    printed.unlink()
    return text.splitlines(), {name: content for name, content in files.items() if name not in leave_out}


@pytest.mark.parametrize("title", SCRIPTS)
def test_the_night_is_plain_python(local, title):
    uses_dask, is_edited = "client" in SCRIPTS[title], title.endswith("edited")
    source = FRAME.format(uses_dask=uses_dask, body=textwrap.indent(SCRIPTS[title], "    "))
    persons = {*FROZEN, "script.py", "joblib.py", "pkg/unfinished.py"} if is_edited else set()
    local.environment |= VARIABLES | {"PYTHONDONTWRITEBYTECODE": 1}
    if not uses_dask:
        local.leave_out_dask()

    lay_out(local, source)
    local.run(*ENV, "python", "script.py")
    plain = outcome(local, persons)
    assert plain[0]

    lay_out(local, source)
    gate = ["--job-script-prologue", "until [ -e ../go ]; do sleep 0.05; done"]
    local.run(*ENV, "oarnight", "submit", *local.flags, "--cores", 1, *gate, "script.py")
    if is_edited:
        spoil(local)
    local.write("../go")
    (run,) = local.runs()
    local.finish(run.id)
    printed, files = outcome(local, persons)
    assert printed == plain[0]
    assert files == plain[1]
    links = (path for path in run.path.rglob("*") if path.is_symlink())
    assert [link for link in links if not link.resolve().is_relative_to(run.path)] == []
