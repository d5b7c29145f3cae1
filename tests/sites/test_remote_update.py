"""``update``, ``freeze`` and a larger ``resume`` from a laptop, with the site's end in this process."""

import io
import json
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest

from dask_oarnight import Run
from dask_oarnight.errors import Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.options import config
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.sites import dispatch, server, shipment
from dask_oarnight.sites.ssh import Frontend


def test_the_site_gets_todays_files_for_the_same_job_and_a_new_size(
    simulated_slurm, monkeypatch, tmp_path, capsys
):
    site, project = simulated_slurm, tmp_path / "project"

    def ask(frontend, op, send=None, **arguments):
        monkeypatch.setattr(
            sys, "stdin", SimpleNamespace(buffer=io.BytesIO(send.read_bytes() if send else b""))
        )
        with dask.config.set({"jobqueue.oarnight.state-directory": None}):
            return json.loads(json.dumps(getattr(server.Site(str(site.state)), op)(**arguments)))

    monkeypatch.setattr(Frontend, "ask", ask)
    (project / "data").mkdir(parents=True)
    monkeypatch.chdir(project)
    for name in ("script.py", "data/kept.csv", "data/deleted.csv"):
        Path(name).write_text("old")
    options = {"site": "nancy", "backend": "slurm", "reservation": "now", "walltime": "1h", "freeze": "data"}
    with config.dask_config().set({"jobqueue.oarnight.sites": {"nancy": {"ssh": "nancy"}}}):
        resolved = config.resolve(options | {"state_directory": tmp_path / "laptop"})
        run = Run(dispatch.apply(resolved, Program.of_script("script.py", ["a"])).book().folder)
    mirror, (there,), (job,) = RunFolder(run.directory), own_runs(site.state), site.system.live()
    assert (mirror.arguments, len(mirror.history().notes)) == (["a"], 1)

    for name in ("script.py", "data/kept.csv"):
        (project / name).write_text("'new'")
    (project / "data/deleted.csv").unlink()
    run.update()
    assert (f"{job.id}, unchanged" in capsys.readouterr().out, mirror.history().notes) == (True, [])
    frozen = Snapshot(there.code(there.history().code_version(1)))
    copies = {Path(path).name: Path(frozen.tree + path).read_text() for path in frozen.copies}
    assert (copies, site.system.live()) == ({"script.py": "'new'", "kept.csv": "'new'"}, [job])

    site.start(there, job)
    with pytest.raises(Refused, match="has started"):
        run.update()
    site.end(there, job, "TIMED_OUT")
    run.resume(nodes=2)
    assert "--nodes=2" in site.system.live()[0].words


def test_the_archive_of_a_run_that_may_move_to_another_site_is_renewed(tmp_path):
    code, data, archive = (tmp_path / name for name in ("script.py", "input.csv", "shipment.tar"))
    for path in (code, data):
        path.write_text("old")
    with archive.open("wb") as output:
        shipment.pack([str(code), str(data)], output)
    for path in (code, data):
        path.write_text("new")
    shipment.renew(archive, [str(code)], "abc")
    with tarfile.open(archive) as packed:
        contents = sorted((Path(member.name).name, packed.extractfile(member).read()) for member in packed)
    assert contents == [(".oarnight-commit", b"abc"), ("input.csv", b"old"), ("script.py", b"new")]
