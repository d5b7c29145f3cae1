"""What is refused by day, before any batch system is asked."""

import pytest

from dask_oarnight import OARNightCluster, OARNightError, OARNightJob, config
from dask_oarnight.booking import preflight
from dask_oarnight.errors import BadInput
from dask_oarnight.runs.program import Program


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "gros", "nodes": "grue:2"}, "Leave cluster out"),
        ({"gpus": 2, "processes": 3}, "one worker per GPU"),
        ({"cores": 2, "processes": 3}, "Lower processes"),
        ({"protocol": "tcp"}, "needs security=False"),
        ({"scheduler_options": {"protocol": "tcp"}}, "sets 'protocol' itself"),
        ({"scheduler_options": {"idle_timout": 5}}, "Did you mean 'idle_timeout'"),
        ({"worker_extra_args": "--nworkers=2"}, "Use processes"),
        ({"worker_extra_args": "--resources n=$(nproc)"}, "Export its value"),
        ({"scheduler_options": {"port": 10**400}}, "0 to 65535"),
        ({"stage_in": ["/usr/bin/env", "/bin/env"]}, "would collide"),
        ({"python": "no-such-python"}, "not on PATH"),
        ({"python": "/no/such/python"}, "No such file"),
        ({"notify": "nosuchservice://token"}, r"entry 1 \(nosuchservice://...\)"),
    ],
)
def test_options_that_cannot_work(options, words):
    with pytest.raises(BadInput, match=words):
        preflight.check_request(config.resolve(options).request)


def test_a_notebook_is_refused_and_a_local_cluster_is_pointed_out(tmp_path):
    (tmp_path / "work.ipynb").write_text("{}")
    with pytest.raises(BadInput, match="nbconvert"):
        preflight.parse_script(str(tmp_path / "work.ipynb"))
    (tmp_path / "work.py").write_text("import distributed\ndistributed.Client(n_workers=4)")
    notes = preflight.check_script(Program.of_script(tmp_path / "work.py"), config.resolve({}), False)
    assert notes == ["Line 2 asks for a local cluster. Only a bare Client() finds the booked nodes."]


def test_the_job_class_shows_a_submission_and_makes_none():
    job = OARNightJob(backend="slurm", nodes=3, queue="long")
    assert "#SBATCH --partition=long" in job.job_header
    assert job.job_header in job.job_script()
    with pytest.raises(OARNightError, match="does not submit itself"):
        job.start().send(None)
    with pytest.raises(BadInput, match="through scheduler_options"):
        OARNightCluster(dashboard_address=":1", dry_run=True)
