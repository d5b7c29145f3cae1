"""What ``setup`` sends to a site."""

import io
import tarfile
import zipfile

import pytest

from dask_oarnight.sites import setup


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_lose_this_package_and_gain_what_they_include(tmp_path, encoding):
    ours = [
        "Dask.OARnight[notify]>=0.1  # ours",
        "-e ../dask-oarnight",
        "git+https://x/dask-oarnight.git@main",
    ]
    others = ["dask-oarnight-plots", "numpy==2.0 # é", "--pre"]
    (tmp_path / "main.txt").write_text("\r\n".join([*ours, *others, "-r more.txt"]), encoding)
    (tmp_path / "more.txt").write_text("scipy\n-r more.txt")
    assert setup._requirements(tmp_path / "main.txt") == [*others, "scipy"]


def test_the_archive_holds_a_wheel_of_the_running_copy_and_the_project(tmp_path):
    for name in ("pyproject.toml", "model.py", "data.bin"):
        (tmp_path / name).touch()
    archive = io.BytesIO()
    setup._pack(archive, None, tmp_path)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        sent = {name.removeprefix("./project/") for name in tar.getnames() if "project/" in name}
        names = zipfile.ZipFile(tar.extractfile(f"./{setup._WHEEL}")).namelist()
    assert sent == {"pyproject.toml", "model.py"}
    assert "dask_oarnight/sites/server.py" in names
    assert {"RECORD", "entry_points.txt"} <= {name.rpartition("/")[2] for name in names}
