"""A run at another site, with the site's end in this process and its batch system simulated."""

import io
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest

from dask_oarnight import OARNightCluster, Run
from dask_oarnight.control.actions import Resumption
from dask_oarnight.errors import BackendDown, BadInput, Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.options import config
from dask_oarnight.runs import hardware
from dask_oarnight.runs.folder import RunFolder, own_runs
from dask_oarnight.runs.recorded import Recorder
from dask_oarnight.sites import catalog, dispatch, server
from dask_oarnight.sites.ssh import Frontend

# The simulation replaces it.
WHICH = shutil.which


@pytest.fixture
def site(simulated_slurm, monkeypatch, tmp_path):
    one_at_a_time = threading.Lock()

    def ask(frontend, op, send=None, **arguments):
        monkeypatch.setattr(
            sys, "stdin", SimpleNamespace(buffer=io.BytesIO(send.read_bytes() if send else b""))
        )
        # Sites are asked side by side, and here they share one configuration.
        with one_at_a_time, dask.config.set({"jobqueue.oarnight.state-directory": None}):
            answer = getattr(server.Site(frontend.state_directory), op)(**json.loads(json.dumps(arguments)))
        return json.loads(json.dumps(answer))

    monkeypatch.setattr(Frontend, "ask", ask)
    monkeypatch.chdir(tmp_path)
    sites = {"nancy": {"ssh": "nancy", "state-directory": str(simulated_slurm.state)}}
    with config.dask_config().set({"jobqueue.oarnight.sites": sites}):
        yield simulated_slurm


@pytest.fixture
def run(site, tmp_path):
    script = tmp_path / "project/script.py"
    script.parent.mkdir()
    script.touch()
    options = {"site": "nancy", "backend": "slurm", "reservation": "now", "walltime": "1h", "max_attempts": 1}
    resolved = config.resolve(options | {"state_directory": tmp_path / "laptop"})
    return catalog.open_run(dispatch.apply(resolved, Program.of_script(script)).book().folder)


def test_each_action_reaches_the_site_and_the_mirror_follows(site, run):
    (there,), (job,) = own_runs(site.state), site.system.live()
    assert (own_runs(run.folder.state_directory), run.refresh().job.id) == ([], job.id)
    site.start(there, job)
    assert (run.glance().status, run.status()) == ("BOOKED", "RUNNING")
    with pytest.raises(Refused, match="from that site's frontend"):
        run.live_cluster()
    for content in ("one\n", "one\ntwo\n"):
        there.log(1, "script").write_text(content)
        run.update_logs("script.log")
        assert run.folder.log(1, "script").read_text() == content
    site.end(there, job, "FAILED")
    state, receipt = run.resume(Resumption())
    assert (state.status, "oarnight fetch" in receipt) == ("BOOKED", True)
    assert (run.cancel(), run.glance().status, site.system.live()) == (True, "CANCELLED", [])
    run.remove()
    assert (run.folder.path.exists(), own_runs(site.state)) == (False, [])


def test_a_site_that_cannot_be_reached_ends_nothing(site, run, monkeypatch):
    def unreachable(*_, **__):
        raise BackendDown("Cannot reach nancy.")

    monkeypatch.setattr(Frontend, "ask", unreachable)
    site.pass_time(7 * 86400)
    site.calls.clear()
    problems = []
    (state,) = catalog.refresh_all([RunFolder(run.folder.path)], problems)
    assert (state.status, site.calls, "Cannot reach nancy" in problems[0]) == ("BOOKED", [], True)


def test_a_run_whose_folder_is_gone_from_its_site_has_failed(site, run):
    shutil.rmtree(site.state / "runs" / run.folder.id)
    assert run.refresh().history.reason == "Its folder is gone from nancy."


def test_a_plan_reads_the_sites_own_section_of_dask_jobqueue(site):
    request = config.resolve({"backend": "slurm", "walltime": "1h"}).request.to_json()
    with dask.config.set({"jobqueue.slurm.queue": "absent"}), pytest.raises(Refused, match="absent"):
        Frontend("nancy", "nancy", state_directory=str(site.state)).ask(
            "plan", request=request, asked=site.now
        )


def test_the_table_change_and_again_work_from_a_laptop_over_two_sites(site, tmp_path, monkeypatch):
    (script := tmp_path / "project/script.py").parent.mkdir()
    script.touch()
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "one"],
    ):
        subprocess.run(["git", *words], cwd=script.parent, check=True, capture_output=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=script.parent, text=True).strip()
    lyon = {"ssh": "lyon", "state-directory": str(tmp_path / "lyon")}
    settings = {
        "jobqueue.oarnight.sites.lyon": lyon,
        "jobqueue.oarnight.state-directory": str(tmp_path / "laptop"),
    }
    with dask.config.set(settings):
        options = {"backend": "slurm", "reservation": "now", "walltime": "1h"}
        first, second = (
            OARNightCluster.book(script, ["--n", 1], site=name, **options) for name in ("nancy", "lyon")
        )
        second.change(nodes=2, args=["--n", 2])
        (there,), job = own_runs(site.state), site.system.jobs["1"]
        site.start(there, job)
        hardware.note(there, 1, "node", ["A100"])
        Recorder(there, 1, 1, "").add({"loss": 0.5})
        site.end(there, job, "COMPLETED")
        third = first.again(args=["--n", 3])
        table = Run.table()
        assert [
            (row["run"], row["status"], row["n"], row["loss"], row["gpu"], row["commit"]) for row in table
        ] == [
            (first.id, "COMPLETED", 1, 0.5, "A100", commit),
            (second.id, "BOOKED", 2, None, None, commit),
            (third.id, "BOOKED", 3, None, None, commit),
        ]
        assert (first.recorded, second.args, third.status) == ({"loss": 0.5}, ["--n", "2"], "BOOKED")
        status = catalog.open_run(RunFolder(first.directory)).refresh().to_json()
        assert (status["commit"], status["working_directory"]) == (commit, str(tmp_path))
        assert status["attempts"][0]["hardware"]["node"]["gpus"] == ["A100"]
        script.write_text("edited = True")
        third.update()
        table[2]["commit"] += "-dirty"
        catalog.open_run(RunFolder(first.directory)).remove()
        assert Run.table() == table

        def unreachable(*_, **__):
            raise BackendDown("Cannot reach it.")

        monkeypatch.setattr(Frontend, "ask", unreachable)
        with pytest.warns(UserWarning, match="as last seen"):
            assert Run.table() == table


@pytest.mark.parametrize("program", ["run.sh", "./compiled", "printf"])
def test_any_program_travels_and_can_be_updated_changed_and_booked_again(
    site, tmp_path, monkeypatch, program
):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setattr(
        "shutil.which", lambda name, **options: WHICH(name, **options) or (name if name == "sbatch" else None)
    )
    (project / "run.sh").write_text("echo $1")
    shutil.copy("/bin/true", project / "compiled")
    run = OARNightCluster.book(
        program, ["n=1"], site="nancy", backend="slurm", state_directory=tmp_path / "laptop"
    )
    new = run.update().change(args=["n=2"]).again()
    assert [row["n"] for row in Run.table([run, new])] == [2, 2]
    for there, version in zip(own_runs(site.state), (2, 1), strict=True):
        code = Snapshot(there.code(version))
        assert (there.request.dask, code.program.is_python, code.is_live) == (False, False, False)
        assert (code.program.argv, code.program.script in code.copies) == (
            [program, "n=2"],
            program != "printf",
        )
        assert Path(code.program.script).is_file()
    with pytest.raises(BadInput, match="no Dask"):
        run.change(autosave=True)
