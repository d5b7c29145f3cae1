"""The process is the user's: its input, its variables and its place."""

import os
import subprocess
import sys

import pytest

from dask_oarnight.checks import launch_checks, preflight
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.program import Program
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.paths import RunPaths

CLUSTER = "OARNightCluster(backend='local', reservation='+1h')"


@pytest.mark.parametrize(
    ("source", "is_refused"),
    [
        ("numbers = sys.stdin.read().split()", True),
        ("for line in sys.stdin: pass", True),
        ("rows = [line for line in sys.stdin]", True),
        ("if __name__ == '__main__':\n    print(int(input()))", True),
        ("settings = json.load(sys.stdin)", True),
        ("text = open(0).read()", True),
        ("text = sys.stdin.read() if not sys.argv[1:] else ''", False),
        ("parser.add_argument('file', default=sys.stdin)", False),
        ("def input(): pass\ninput()", False),
        ("if sys.stdin.isatty():\n    input('Sure?')", False),
    ],
)
def test_a_script_that_is_sure_to_read_its_input_is_refused(tmp_path, source, is_refused):
    (tmp_path / "s.py").write_text(source)
    try:
        preflight.check_script(Program.of_script(tmp_path / "s.py"), True)
    except BadInput as error:
        assert (is_refused, "reads standard input" in str(error)) == (True, True)  # noqa: PT017
    else:
        assert not is_refused


def test_any_other_reading_fails_at_night_and_a_booking_reads_nothing(local):
    python = local.leave_out_dask()
    local.write(
        "../project-python", f'#!/bin/sh\ncat >/dev/null\nexec {sys.executable} "$@"', executable=True
    )
    local.write("s.py", "import sys\ndef read():\n    return sys.stdin.readlines()\nprint(read())")
    loop = f"oarnight submit --dry-run --backend local --python {python} s.py; cat"
    output = local.run("sh", "-c", loop, input="the rest\n").stdout
    assert "Standard input is not kept" in output
    assert output.endswith("the rest\n")

    local.leave_out_dask()
    status = local.finish(local.json("submit", *local.flags, "s.py")["id"], "FAILED")
    assert "Standard input is not kept for the night" in status["reason"]


@pytest.mark.parametrize(
    ("by_day", "in_the_job", "expected"),
    [
        ({"HOST": "db.lab", "LINES": "500", "MAIL": "me@lab"}, {}, {"HOST": "db.lab", "LINES": "500", "MAIL": "me@lab"}),
        ({"HOSTNAME": files.HOST, "SSH_TTY": "/dev/pts/1", "MAIL": "/var/mail/me"}, {}, {}),
        ({"SLURM_MPI_TYPE": "pmix", "SLURM_NTASKS": "9"}, {"SLURM_NTASKS": "2"},
         {"SLURM_MPI_TYPE": "pmix", "SLURM_NTASKS": "2"}),
        ({"OAR_JOB_ID": "1", "OAR_NODEFILE": "/old", "PBS_RATIO": "3"}, {}, {"PBS_RATIO": "3"}),
    ],
)  # fmt: skip
def test_only_the_logins_variables_are_dropped(tmp_path, monkeypatch, by_day, in_the_job, expected):
    monkeypatch.setattr(os, "environ", by_day)
    launcher.write(paths := RunPaths(tmp_path), tmp_path, Request(), str(tmp_path), by_day)
    output = subprocess.check_output(
        ["/bin/sh", "-c", f". {paths.environment}; env"], env=in_the_job, text=True
    )
    at_night = files.read_json(paths.odd_variables) | dict(line.split("=", 1) for line in output.splitlines())
    assert {name: value for name, value in at_night.items() if name in by_day} == expected


def test_a_project_that_has_moved_is_named_by_day_and_in_the_morning(local):
    local.leave_out_dask()
    local.write("inner/s.py", "pass")
    local.run("sh", "-c", 'cd inner && oarnight submit "$@" --reservation +1h s.py', "sh", *local.flags)
    run = local.runs()[0].id
    (local.directory / "inner").rename(local.directory / "moved")
    assert f"{local.directory}/inner, is gone" in local.status(run)["warnings"][0]
    local.oarnight("cancel", run)
    local.oarnight("resume", "--reservation", "now", run)
    assert f"{local.directory}/inner was moved or removed" in local.finish(run, "FAILED")["reason"]


def test_a_temporary_interpreter_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/home/me/.cache/uv/builds-v0/.tmpvNLXve")
    with pytest.raises(BadInput, match="is temporary"):
        launch_checks.check_python(Request(), nodes_are_foreign=False)
    assert launch_checks.check_python(Request(python=sys.executable), nodes_are_foreign=False) == []


@pytest.mark.parametrize(("maker", "is_refused"), [(CLUSTER, True), ("LocalCluster()", False)])
def test_a_helper_that_scales_needs_a_size(local, maker, is_refused):
    imports = f"from {'dask_oarnight' if is_refused else 'distributed'} import {maker.partition('(')[0]}"
    local.write(
        "tools/start.py", f"{imports}\ndef start():\n    cluster = {maker}\n    cluster.adapt(maximum=9)"
    )
    local.write("s.py", "from tools.start import start\nstart()")
    result = local.oarnight("submit", "--dry-run", *local.flags, "s.py", code=None)
    assert ("tools/start.py, line 4, scales the cluster" in result.stderr) is is_refused


def test_a_nannys_environ_sets_the_threads_as_in_stock_dask(local):
    local.configure("distributed: {nanny: {environ: {OMP_NUM_THREADS: 2}}}")
    source = "import os\nfrom distributed import Client\nprint([Client().submit(os.getenv, 'OMP_NUM_THREADS').result()])"
    run = local.submit(source, "--cores", 1)
    local.finish(run)
    assert local.log(run) == "['2']\n"


def test_a_childs_own_sitecustomize_still_runs(local):
    local.leave_out_dask()
    local.write("custom/sitecustomize.py", "import sys\nsys.customised = True")
    look = "import sys; print(sys.customised, [entry for entry in sys.path if 'startup' in entry])"
    source = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {look!r}])"
    run = local.submit(source, env={"PYTHONPATH": "custom"})
    local.finish(run)
    assert local.log(run) == "True []\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_booked_function_can_use_any_start_method(local, method):
    local.write(
        "s.py",
        f"""
        import dataclasses, multiprocessing, sys
        from dask_oarnight import OARNightCluster

        @dataclasses.dataclass
        class Twice:
            value: int

        def double(x):
            return Twice(2 * x)

        def work():
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                return [each.value for each in pool.map(double, [1, 2, 3])]

        run = OARNightCluster.book(work, backend="local", reservation="now", walltime="10m", python=sys.argv[1])
        print(run.result())
        """,
    )
    assert local.run("python", "s.py", local.leave_out_dask()).stdout.endswith("[2, 4, 6]\n")
