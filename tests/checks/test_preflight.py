"""What is refused by day, before any batch system is asked."""

import sys

import pytest

from dask_oarnight import OARNightCluster, OARNightError, OARNightJob
from dask_oarnight.checks import launch_checks, preflight
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "gros", "nodes": "grue:2"}, "Leave cluster out"),
        ({"gpus": 2, "processes": 3}, "one worker per GPU"),
        ({"gpus": 2, "workers_per_gpu": 3, "processes": 2}, "Leave processes out"),
        ({"workers_per_gpu": 3}, "none is booked. Set gpus"),
        ({"cores": 2, "processes": 3}, "Lower processes"),
        ({"protocol": "tcp"}, "needs security=False"),
        ({"protocol": "tls", "encryption": False}, "Leave protocol out"),
        ({"scheduler_options": {"protocol": "tcp"}}, "sets 'protocol' itself"),
        ({"scheduler_options": {"idle_timout": 5}}, "Did you mean 'idle_timeout'"),
        ({"worker_extra_args": "--nworkers=2"}, "Use processes"),
        ({"worker_extra_args": "--resources n=$(nproc)"}, "Export its value"),
        ({"scheduler_options": {"port": 10**400}}, "0 to 65535"),
        ({"stage_in": ["/usr/bin/env", "/bin/env"]}, "would collide"),
        ({"python": "env 'A=1 python"}, "python is not valid shell"),
        ({"job_script_epilogue": "if"}, "job_script_epilogue is not valid shell"),
        ({"notify": "nosuchservice://token"}, r"entry 1 \(nosuchservice://...\)"),
    ],
)
def test_options_that_cannot_work(options, words):
    with pytest.raises(BadInput, match=words):
        preflight.check_request(config.resolve(options).request)


@pytest.mark.parametrize(
    ("python", "words"),
    [
        ("no-such-python", "not on PATH"),
        ("/no/such/python", "No such file"),
        ("env A=1 /no/such/python", "No such file"),
        (f"{sys.executable} -IS", "it finds no dask_oarnight"),
    ],
)
def test_an_interpreter_that_cannot_work(python, words):
    with pytest.raises(BadInput, match=words):
        launch_checks.check_python(config.resolve({"python": python}).request, nodes_are_foreign=False)


def test_an_interpreter_for_other_nodes_is_not_held_against_the_run(tmp_path):
    def notes(python, nodes_are_foreign=False):
        return launch_checks.check_python(config.resolve({"python": python}).request, nodes_are_foreign)

    foreign = tmp_path / "my python"
    foreign.write_bytes(b"\x7fELF" + bytes(100))
    foreign.chmod(0o755)
    assert "was not checked" in notes(foreign)[0]
    assert "was not checked" in notes("/bin/false", nodes_are_foreign=True)[0]
    assert notes(f"A=1 {sys.executable}") == []


def test_a_notebook_is_refused_and_a_local_cluster_is_pointed_out(tmp_path):
    (tmp_path / "work.ipynb").write_text("{}")
    with pytest.raises(BadInput, match="nbconvert"):
        preflight.parse_script(str(tmp_path / "work.ipynb"))
    (tmp_path / "work.py").write_text("import distributed\ndistributed.Client(n_workers=4)")
    notes = preflight.check_script(Program.of_script(tmp_path / "work.py"), False)
    assert notes == ["Line 2 asks for a local cluster. Only a bare Client() finds the booked nodes."]


def test_the_job_class_shows_a_submission_and_makes_none():
    job = OARNightJob(backend="slurm", nodes=3, queue="long")
    assert "#SBATCH --partition=long" in job.job_header
    assert job.job_header in job.job_script()
    with pytest.raises(OARNightError, match="does not submit itself"):
        job.start().send(None)
    with pytest.raises(BadInput, match="through scheduler_options"):
        OARNightCluster(dashboard_address=":1", dry_run=True)
