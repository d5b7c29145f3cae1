"""The observer reports each of the user's paths that strace does."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import preloading

SIMULATOR = Path(__file__).parents[1] / "support/simulator.f90"
WORK = {
    "NumPy": """
        np.save("a.npy", [1]), np.load("a.npy", mmap_mode="r+")
        np.savez("b", [1]), np.ones(2).tofile("c"), np.loadtxt("input.txt")
    """,
    "h5py": """
        import h5py
        h5py.File("a.h5", "w").close()
        file = h5py.File("b.h5", "a")
        file["link"] = h5py.ExternalLink("a.h5", "/")
        file["link"]
    """,
    "netCDF4": """
        import netCDF4
        for name, kind in (("a.nc", "NETCDF4"), ("b.nc", "NETCDF3_CLASSIC")):
            netCDF4.Dataset(name, "w", format=kind).close()
            netCDF4.Dataset(name).close()
    """,
    "Arrow": """
        import pyarrow, pyarrow.dataset as ds, pyarrow.parquet as pq
        table = pyarrow.table({"x": [1, 2], "y": [3, 4]})
        for _ in range(2):
            ds.write_dataset(table, "set", format="parquet", partitioning=["x"], existing_data_behavior="delete_matching")
        pq.read_table("set"), pq.write_table(table, "a.parquet"), pq.read_table("a.parquet", memory_map=True)
    """,
    "zarr": """
        import zarr
        for _ in range(2):
            zarr.open_array("a.zarr", mode="w", shape=4, chunks=1, dtype="f4")[:2] = 1
        zarr.open_array("a.zarr")[:]
    """,
    "SQLite": """
        import sqlite3
        for name, mode in (("a.db", "wal"), ("b.db", "delete")):
            database = sqlite3.connect(name)
            database.executescript(f"pragma journal_mode={mode}; create table t (x)")
            database.close()
    """,
    "PyTorch": """
        import torch
        torch.save(torch.ones(2), "a.pt"), torch.load("a.pt", mmap=True)
        torch.from_file("input.txt", size=1, dtype=torch.uint8)
    """,
    "Fortran": 'subprocess.run(["./simulator"], check=True)',
    "a shell pipeline": """
        line = "mkdir a a/b; cat input.txt | sort >a/b/c; cp -r a d; mv d e; sed -i s/3/4/ e/b/c; ln -s e f; "
        line += "tar cf g.tar e; gzip g.tar; find . -name c | xargs wc -l; awk 1 a/*/c; touch h; rm -r a; [ ! -e absent ]"
        subprocess.run(["sh", "-ec", line], check=True)
    """,
}
FRAME = """
import json, os, subprocess, sys
import numpy as np
from dask_oarnight.saving.dependencies import watching
with watching.Watch() as watch:
    os.chdir("project")
    exec(sys.argv[1])
print(json.dumps([watch.blindness, *watch.files, *watch.listed]))
"""
_PATH = re.compile(r'(?:(?:\d+|AT_FDCWD)<([^>]*)>, )?"([^"]+)"')


def traced_paths(log, project):
    """strace has put each descriptor's path after it. Other relative names are the working directory's."""
    lines = log.partition('chdir("project")')[2].splitlines()
    for line in lines:
        call = re.match(r"\d+ +(\w+)\(", line)
        if call and call[1] != "getcwd":
            found = _PATH.findall(line)
            # The other strings of these are a program's words, or what a link holds.
            found = found[:1] if call[1].startswith(("exec", "readlink")) or "xattr" in call[1] else found
            found = found[-1:] if call[1].startswith("symlink") else found
            yield from (os.path.normpath(os.path.join(folder or project, name)) for folder, name in found)


@pytest.mark.parametrize("name", WORK)
def test_no_path_is_missed(tmp_path, name):
    project = tmp_path / "project"
    project.mkdir()
    (project / "input.txt").write_text("3\n")
    if name == "Fortran":
        subprocess.run(["gfortran", SIMULATOR, "-o", project / "simulator"], check=True)
    variables = [word for pair in preloading.VARIABLES.items() for word in ("-E", "=".join(pair))]
    strace = ["strace", "-f", "-y", "-s", "4096", "-e", "trace=%file", "-o", tmp_path / "log", *variables]
    output = subprocess.check_output(
        [*strace, sys.executable, "-c", FRAME, textwrap.dedent(WORK[name])], cwd=tmp_path, text=True
    )

    blindness, *reported = json.loads(output.splitlines()[-1])
    traced = {path for path in traced_paths((tmp_path / "log").read_text(), project) if f"{project}/" in path}
    assert traced
    assert (blindness, traced - set(reported)) == (None, set())
