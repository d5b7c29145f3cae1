"""Options as users of sbatch and submitit type them."""

import pytest

from dask_oarnight.checks import preflight
from dask_oarnight.errors import BadInput, OARNightError
from dask_oarnight.options import config


@pytest.mark.parametrize(
    ("keywords", "hint"),
    [
        ({"timeout_min": 60}, "Use walltime"),
        ({"slurm_partition": "gpu"}, "Use queue"),
        ({"slurm_account": "lab"}, "Did you mean 'account'"),
        ({"tasks_per_node": 4}, "Use ranks_per_node"),
    ],
)
def test_another_tools_name_gets_ours(keywords, hint):
    with pytest.raises(BadInput, match=hint):
        config.resolve(keywords)


def test_one_message_names_every_option_that_is_refused():
    keywords = {"timeout_min": 60, "nodes": "many", "cluster": "gros", "subnets": 1, "stage_in": "/no/such"}
    directives = ["--ntasks-per-node=4", "-t 10"]
    with pytest.raises(OARNightError) as raised:
        preflight.resolve({**keywords, "backend": "slurm", "job_extra_directives": directives})
    lines = str(raised.value).splitlines()
    named = [*keywords, "Use ranks_per_node", "-t would fight"]
    assert ([any(name in line for line in lines) for name in named], len(lines)) == ([True] * 7, 7)


def test_a_shebang_may_ask_for_a_login_shell(local):
    local.write("../home/.bash_profile", "export FROM_PROFILE=yes")
    run = local.submit('echo "$FROM_PROFILE"', "--shebang", "/bin/bash -l", name="run.sh")
    local.finish(run)
    assert local.log(run) == "yes\n"
