"""The night is the afternoon's script."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.site import ROOT

LATER = ["--reservation", "+1h"]


def start_now(local, run):
    """Edits made between the booking and this call are sure to come before the night."""
    local.oarnight("cancel", run)
    local.oarnight("resume", "--reservation", "now", run)


@pytest.mark.meets_dependencies
def test_the_readmes_example(local):
    local.draw_charts()
    local.write("grid_search.py", (ROOT / "docs/examples/grid_search.py").read_text())
    result = local.run("python", "grid_search.py", "--rehearse")
    assert re.search(r"^Best: C=\d+, gamma=0.001, accuracy 0.97", result.stdout, re.MULTILINE)
    assert not (found := local.tracebacks(local.runs()[0].id)), found
    assert "<svg" in local.runs()[0].report.read_text()


@pytest.mark.long
def test_code_is_frozen_and_data_is_not(local):
    local.write("pyproject.toml")
    local.write("lib/extra.py", "VALUE = 'booked'")
    local.write("scripts/sibling.py", "VALUE = 'booked'")
    local.write("scripts/settings.yaml", "booked")
    local.write("data/table.csv", "old")
    local.write(
        "scripts/go.py",
        """
        import json, os, pathlib, subprocess, sys
        sys.path.insert(0, "lib")
        import extra, sibling
        from distributed import Client
        from dask_oarnight import OARNightCluster

        here = pathlib.Path(__file__).parent
        os.chdir("scripts")
        cluster = OARNightCluster(backend="local", reservation="+1h", job_script_prologue=["export LOADED=yes"])
        os.chdir("..")

        def look():
            files = [here / "settings.yaml", here / "../data/table.csv", pathlib.Path("data/table.csv")]
            variables = [os.environ.get(name) for name in ("MINE", "LOADED", "SSH_AUTH_SOCK")]
            return [extra.VALUE, sibling.VALUE, *(file.read_text() for file in files), *variables, os.getcwd(), sys.prefix]

        (here / "output.txt").write_text("precious")
        seen = {"script": look(), "worker": Client(cluster).submit(look).result(), "argv": sys.argv}
        print(json.dumps(seen | {"name": __name__, "optimised": sys.flags.optimize, "first": sys.path[1] == str(here)}))
        """,
    )
    local.run("git", "init", "-q")
    local.run(
        "git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qm", "c", "--allow-empty"
    )
    local.run("python", "-O", "scripts/go.py", "é 'a'", env={"MINE": "mine", "SSH_AUTH_SOCK": "/gone"})
    for name in ("lib/extra.py", "scripts/sibling.py", "scripts/go.py", "scripts/settings.yaml"):
        local.write(name, "broken (")
    local.write("data/table.csv", "new")
    local.write(
        "scripts/distributed.py", "raise SystemExit('a module written since the booking was imported')"
    )
    local.configure("jobqueue: {oarnight: {nodes: 3}}")
    run = local.runs()[0].id
    start_now(local, run)

    status = local.finish(run)
    same = ["booked", "booked", "booked", "new", "new", "mine", "yes", None, str(local.inside), sys.prefix]
    argv = ["scripts/go.py", "é 'a'"]
    assert local.printed(run, 2) == {
        "script": same,
        "worker": same,
        "argv": argv,
        "name": "__main__",
        "optimised": 1,
        "first": True,
    }
    assert status["attempts"][-1]["nodes"] == ["local-1"]
    assert status["warnings"] == []
    assert local.run("git", "rev-parse", "HEAD").stdout.strip() in local.folder(run).report.read_text()

    local.oarnight("clean", "--yes", run)
    assert not local.runs()
    assert local.lines("scripts/output.txt") == ["precious"]
    assert (local.directory / "data/table.csv").exists()


@pytest.mark.long
def test_a_module_an_editable_project_and_two_versions_waiting(local, tmp_path):
    packages = tmp_path / "site-packages"
    (info := packages / "mine-1.0.dist-info").mkdir(parents=True)
    (packages / "other-1.0.dist-info").mkdir()
    project = local.write("../elsewhere/pyproject.toml").parent.resolve()
    (info / "direct_url.json").write_text(
        json.dumps({"url": project.as_uri(), "dir_info": {"editable": True}})
    )
    (packages / "sitecustomize.py").write_text(f"import sys; sys.path.append({str(project / 'src')!r})")
    local.write("pkg/__init__.py")
    local.write(
        "pkg/main.py",
        """
        import json, subprocess, sys
        from distributed import Client
        from dask_oarnight import OARNightCluster
        import mine
        from . import local

        cluster = OARNightCluster(backend="local", reservation="+1h", name=sys.argv[1])
        child = subprocess.check_output([sys.executable, "-c", "import mine; print(mine.version())"])
        print(json.dumps([__name__, __spec__.name, local.V, Client(cluster).submit(mine.version).result(), int(child)]))
        """,
    )
    for version in (1, 2):
        local.write("../elsewhere/src/mine/__init__.py", f"def version():\n    return {version}")
        local.write("pkg/local.py", f"V = {version}")
        local.run("python", "-B", "-m", "pkg.main", f"v{version}", env={"PYTHONPATH": packages})
    local.write("../elsewhere/src/mine/__init__.py", "broken (")
    (packages / "other-1.0.dist-info").rename(packages / "other-2.0.dist-info")

    for version in (1, 2):
        run = local.status(f"v{version}")["id"]
        start_now(local, run)
        assert local.finish(run)["warnings"] == ["Packages changed since the booking: other 1.0 -> 2.0."]
        assert local.printed(run, 2) == ["__main__", "pkg.main", version, version, version]


def test_a_script_in_a_huge_home_freezes_only_its_code(local):
    home = Path(local.environment["HOME"])
    for folder in range(60):
        (home / f"old{folder}").mkdir()
        for number in range(20):
            (home / f"old{folder}/{number}.py").touch()
    for name in ("venv/pyvenv.cfg", "venv/lib/x.py", "tools/deep.py", ".cache/x.py"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()
    (home / "samples.json").write_bytes(bytes(10**6))
    (home / "script.py").write_text("import tools.deep")
    result = local.oarnight("submit", *local.flags, *LATER, home / "script.py")
    frozen = {path.name for path in (local.runs()[0].path / "code").rglob("*") if path.is_file()}
    assert {"script.py", "deep.py"} <= frozen
    assert not frozen & {"x.py", "samples.json"}
    assert len(list((local.runs()[0].path / "code").rglob("*.py"))) <= 302
    assert "Too large to search for code" in result.stdout


def test_book_returns_a_run_and_the_job_waits_for_its_start(local):
    local.write("work.py", "import sys, time\nprint(sys.argv[1], time.time())\nsys.exit(3)")
    notebook = """
import sys, time
from dask_oarnight import OARNightCluster, Run
before = time.time()
run = OARNightCluster.book("work.py", [7], backend="local", reservation="+4s", name="<b>", python=sys.argv[1])
assert [run] == Run.all() == [Run.get("<b>")] == [Run.get(run.id[:4])] and run.directory.is_dir()
try:
    run.wait(timeout=0)
except TimeoutError:
    print("patience")
assert run.wait() == "FAILED" == run.status == str(run.status)
word, started = run.logs().split()
assert word == "7" and float(started) >= int(before) + 4
assert "&lt;b&gt;" in run._repr_html_()
assert run.resume().status in ("BOOKED", "RUNNING")
run.cancel()
"""
    assert "patience" in local.run("python", "-c", notebook, local.leave_out_dask()).stdout


def test_importing_the_cluster_leaves_ctrl_c_alone_and_the_supervisor_needs_no_dask():
    check = """
import signal, sys
import dask_oarnight.night.supervisor.main, dask_oarnight.backends.oar
assert not {"dask", "distributed"} & set(sys.modules)
signal.signal(signal.SIGINT, signal.default_int_handler)
from dask_oarnight import OARNightCluster
from dask_jobqueue import JobQueueCluster
assert issubclass(OARNightCluster, JobQueueCluster)
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""
    subprocess.run([sys.executable, "-c", check], check=True)
