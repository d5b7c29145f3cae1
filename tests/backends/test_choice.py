"""Which back end is used, and that nothing else needs to know."""

import ast

import pytest
from support.pbs_stand_in import captured
from support.site import ROOT

from dask_oarnight import OARNightCluster, backends
from dask_oarnight.errors import BackendDown, BadInput, Refused


@pytest.mark.parametrize(("command", "name"), [("oarsub", "oar"), ("sbatch", "slurm"), ("qsub", "pbs")])
def test_auto_goes_by_the_commands_present(commands, command, name):
    commands.answer(f"{command} *")
    assert backends.detect("auto") == backends.detect(name) == name
    assert commands.calls == []


@pytest.mark.parametrize("choice", ["auto", "oar", "slurm", "pbs"])
def test_with_no_batch_system_only_a_dry_run_works(commands, choice):
    with pytest.raises(Refused, match=r"not on PATH.*--backend local"):
        backends.detect(choice)
    header = OARNightCluster(backend=choice, nodes=3, reservation="+2h", dry_run=True).job_header
    expected = {"slurm": "#SBATCH --nodes=3\n", "pbs": "#PBS -l select=3:"}.get(choice, "#OAR -l /nodes=3")
    assert expected in header


def test_slurms_qsub_wrapper_is_not_pbs(commands, submission):
    commands.answer("sbatch *")
    commands.answer("qsub *")
    commands.answer("qstat --version", stderr="Unknown option: version\n", code=2)
    assert backends.detect("auto") == "slurm"
    with pytest.raises(Refused, match=r"Unknown option: version.*backend='slurm'"):
        backends.load("pbs", ROOT).submit(submission(cores=1))
    assert not any(call.startswith("qsub") for call in commands.calls)


def test_among_several_auto_takes_the_one_that_answers(commands):
    commands.answer("sbatch *")
    commands.answer("squeue *", stderr="slurm_load_jobs error: Unable to contact slurm controller\n", code=1)
    commands.answer("qsub *")
    commands.answer("qstat --version", captured("openpbs/version.txt", "qstat --version"))
    commands.answer("qselect *")
    assert backends.detect("auto") == "pbs"
    commands.answer("qselect *", stderr="cannot connect to server front\n", code=1)
    assert backends.detect("auto") == "slurm"


def test_a_broken_batch_system_speaks_for_itself(commands, tmp_path):
    commands.answer("sbatch *", stderr="sbatch: error: Munge encode failed\n", code=1)
    (tmp_path / "script.py").touch()
    with pytest.raises(BackendDown, match="sbatch: error: Munge encode failed"):
        OARNightCluster.book(tmp_path / "script.py", snapshot=False)


@pytest.mark.parametrize("backend", ["slurm", "pbs"])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("booking", "reserve"),
        ("booking", "besteffort"),
        ("cluster", "gros"),
        ("nodes", "gros:2,grue:1"),
        ("properties", "mem>1"),
        ("job_types", "exotic"),
        ("subnets", 1),
        ("memory_per_core_property_name", "memcore"),
        ("resource_spec", "/nodes=1/core=4"),
        ("job_extra_directives", "-N 4"),
        ("job_extra_directives", "-A two words"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(commands, backend, option, value):
    with pytest.raises((Refused, BadInput), match=option):
        OARNightCluster(backend=backend, dry_run=True, **{option: value})


def branches(source):
    """The lines that import one back end, or compare something with the name of one."""
    names = {"oar", "slurm", "pbs", "local"}
    packages = tuple(f"dask_oarnight.backends.{name}" for name in (*names, "grid5000", "queueing"))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            if any((prefix + alias.name).startswith(packages) for alias in node.names):
                yield node.lineno
        elif isinstance(node, ast.Compare | ast.MatchValue):
            words = {str(part.value).lower() for part in ast.walk(node) if isinstance(part, ast.Constant)}
            # "grid5000" also names a usage policy.
            if words & names or ("grid5000" in words and "backend" in ast.unparse(node)):
                yield node.lineno


def test_no_module_outside_backends_branches_on_the_batch_system():
    guilty = "from dask_oarnight.backends import slurm\nname in ('pbs', 'x')\nrequest.backend == 'grid5000'"
    assert sorted(branches(guilty)) == [1, 2, 3]
    package = ROOT / "dask_oarnight"
    outside = [path for path in package.rglob("*.py") if not path.is_relative_to(package / "backends")]
    assert outside
    assert [f"{path}:{line}" for path in outside for line in branches(path.read_text())] == []
