"""Keywords, YAML and environment variables make one request."""

import json
import os
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import dask.config
import pytest
import yaml

from dask_oarnight.booking.submission import LocalSubmission
from dask_oarnight.errors import BadInput, OARNightError
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config
from dask_oarnight.options.request import OPTIONS, Request
from dask_oarnight.options.values import Nodes


@pytest.fixture
def configured(tmp_path, monkeypatch):
    def resolve(content="", variables=None, **keywords):
        (tmp_path / "mine.yaml").write_text(content)
        for name, value in (variables or {}).items():
            monkeypatch.setenv(f"DASK_JOBQUEUE__OARNIGHT__{name}", value)
        config.dask_config().refresh(paths=[str(tmp_path)])
        return config.resolve(keywords)

    monkeypatch.setattr(dask.config, "paths", [str(tmp_path)])
    yield resolve
    monkeypatch.undo()
    dask.config.refresh()


def section(line):
    return f"jobqueue:\n  oarnight:\n    {line}\n"


def test_the_packaged_yaml_holds_each_option_with_its_default():
    packaged = yaml.safe_load(Path(config.__file__).with_name("oarnight.yaml").read_text())
    defaults = json.loads(json.dumps(Request().to_json())) | {"nodes": 1, "sites": {}}
    assert packaged["jobqueue"]["oarnight"] == {
        name.replace("_", "-"): defaults[name] for name in [*OPTIONS, "sites"]
    }


def test_keywords_beat_our_section_which_beats_jobqueue_oar(configured):
    content = """
jobqueue:
  oar: {queue: stock, project: lab, cores: 8, walltime: "00:10:00", name: dask-worker, job-extra: ["-t exotic"]}
  oarnight: {queue: ours, cores: 4}
"""
    resolved = configured(content, cores=2)
    request = resolved.request
    assert (request.cores, request.queue, request.project, request.walltime) == (2, "ours", "lab", None)
    assert sorted(resolved.inherited) == ["job_extra_directives", "project"]


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("2:30", 9000), ("61:55", 222900), ("1:01:55", 3715), ("72", 259200), ("010", 36000), ("'2:30'", 9000)],
)
def test_a_walltime_is_read_as_it_was_typed(configured, typed, seconds):
    assert configured(section(f"walltime: {typed}")).request.walltime == seconds


def test_a_large_number_of_unknown_origin_is_refused(configured):
    assert configured(variables={"WALLTIME": "72"}).request.walltime == 72 * 3600
    with dask.config.set({"jobqueue.oarnight.walltime": 150}), pytest.raises(BadInput, match="Quote it"):
        config.resolve({})


def test_yamls_other_guesses_are_undone(configured):
    content = section(
        "{reservation: 19:30, name: 1.10, policy: {day-end: 20:00, holidays: NO, max-walltime: 12:30}}"
    )
    request = configured(content).request
    assert (request.reservation, request.name) == ("19:30", "1.10")
    assert request.policy == {"day-end": "20:00", "holidays": "NO", "max-walltime": "12:30"}
    assert configured(variables={"POLICY": "none"}).request.policy == "none"


def test_a_misspelt_key_is_refused_with_the_right_one(configured):
    with pytest.raises(BadInput, match=r"jobqueue.oarnight.waltime.*Did you mean 'walltime'"):
        configured(section("waltime: 2"))


@pytest.mark.parametrize(
    ("value", "nodes"),
    [
        (8, Nodes(8, 8)),
        ("4 .. 16", Nodes(4, 16)),
        ("MAX", Nodes(1, None)),
        ("4..max", Nodes(4, None)),
        ({"gros": 4, "grue": 1}, Nodes(5, 5, (("gros", 4), ("grue", 1)))),
        ("gros:4, grue:1", Nodes(5, 5, (("gros", 4), ("grue", 1)))),
    ],
)
def test_nodes_survive_the_run_folder(value, nodes):
    request = config.resolve({"nodes": value, "job_types": "exotic", "walltime": timedelta(hours=1)}).request
    assert request.nodes == nodes
    assert Request.from_json(json.loads(json.dumps(request.to_json()))) == request


@pytest.mark.parametrize(
    ("keywords", "nodes"),
    [
        ({"n_workers": 3}, 3),
        ({"n_workers": 9, "processes": 4}, 3),
        ({"n_workers": 9, "nodes": 2}, 2),
        ({"n_workers": 9, "gpus": 2, "workers_per_gpu": 3}, 2),
    ],
)
def test_n_workers_sets_nodes(keywords, nodes):
    assert config.resolve(keywords).request.nodes == Nodes(nodes, nodes)


def test_besteffort_starts_now_unless_told_otherwise():
    request = config.resolve({"job_extra_directives": ["-t besteffort"]}).request
    assert (request.booking, request.reservation) == ("besteffort", "now")
    moment = datetime(2030, 1, 1, 19)
    assert (
        config.resolve({"booking": "besteffort", "reservation": moment}).request.reservation
        == moment.isoformat()
    )


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"node": 2}, "Did you mean 'nodes'"),
        ({"nodes": 0}, "1 or more"),
        ({"nodes": True}, "not a size"),
        ({"nodes": "16..4"}, "empty range"),
        ({"nodes": "a:1,a:2"}, "once"),
        ({"cluster": "x' OR '1'='1"}, "only letters"),
        ({"name": "a\x1b[2J"}, "control character"),
        ({"memory": 16}, "16GB"),
        ({"scheduler_options": {"plugins": [object()]}}, "plain values"),
        ({"stage_out": "../x"}, "under the scratch"),
        ({"stage_out": "$OARNIGHT_SCRATCH/out"}, "under the scratch"),
        ({"stage_out": "{a,b}" * 30}, "too many choices"),
        ({"local_directory": "$(mktemp -d)"}, "needs a shell"),
        ({"nodes": "9" * 400}, r"'9{20}\.\.\.' is too large"),
        ({"shebang": "#!/bin/tcsh"}, "sh family"),
        ({"backend": "slrum"}, "Did you mean 'slurm'"),
    ],
)
def test_bad_options(keywords, words):
    with pytest.raises(BadInput, match=words):
        config.resolve(keywords)


def test_a_bad_notification_is_not_repeated():
    with pytest.raises(BadInput) as refusal:
        config.resolve({"notify": "slack:/s3cret"})
    assert "s3cret" not in str(refusal.value)


SECTIONS = """
jobqueue:
  oar: {queue: of-oar, interface: ib0}
  slurm: {queue: "a,b", account: lab, job-cpu: 4, job-mem: 0, local-directory: '', walltime: "01:00:00"}
  pbs: {queue: of-pbs, job-extra-directives: [-V], job-extra: [-old]}
  mine: {account: other, job-mem: 8G}
"""


def preview(resolved):
    return LocalSubmission(resolved, Program.for_preview(), is_running=True).preview().job_script()


def test_each_batch_system_reads_its_own_section(configured, tmp_path, monkeypatch):
    slurm = configured(SECTIONS, backend="slurm", dry_run=True)
    assert slurm.request == Request(
        backend="slurm",
        dry_run=True,
        state_directory=slurm.request.state_directory,
        queue="a,b",
        account="lab",
        project="lab",
        job_cpu=4,
        job_mem="0",
    )
    for words in (
        "--account=lab",
        "from jobqueue.slurm: queue, account, job_cpu, job_mem.",
        "walltime is one",
    ):
        assert words in preview(slurm)
    named = config.resolve({"backend": "slurm"}, "mine").on_system("slurm").request
    assert (named.project, named.job_mem, named.queue) == ("other", "8G", None)

    (tmp_path / "qsub").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PBS_ACCOUNT", "from-env")
    guessed = config.resolve({})
    pbs, oar = guessed.request, guessed.on_system("oar").request
    assert (pbs.queue, pbs.job_extra_directives, pbs.project) == ("of-pbs", ("-V",), "from-env")
    assert (oar.queue, oar.job_extra_directives, oar.project) == ("of-oar", (), None)


def test_a_site_fills_the_gaps_of_a_request_from_its_own_section(configured):
    configured(SECTIONS)
    sent = config.Resolved(Request(queue="mine", cores=2), frozenset({"queue", "cores"}), ("oar.cores",))
    there = sent.on_system("slurm")
    assert (there.request.queue, there.request.cores, there.request.project) == ("mine", 2, "lab")
    assert there.notes[:2] == (
        "Taken from the machine that sent the run: jobqueue.oar.cores.",
        "Taken from jobqueue.slurm: account, job_cpu, job_mem.",
    )


def test_jobqueue_oar_serves_a_system_that_has_no_section(configured):
    assert configured("jobqueue: {oar: {cores: 3}}", backend="slurm").request.cores == 3


@pytest.mark.filterwarnings("ignore:.*has been renamed")
def test_new_names_win_over_old_ones():
    resolved = config.resolve(
        {"project": "old", "account": "new", "env_extra": ["a"], "job_script_prologue": []}
    )
    assert (resolved.request.project, resolved.request.job_script_prologue) == ("new", ("a",))
    assert resolved.notes == ("The account new is charged, not the project old.",)
    assert config.resolve({"job_script_prologue": ["b"], "env_extra": ["a"]}).request.job_script_prologue == (
        "b",
    )


def test_log_directory_is_expanded_by_day(configured, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", str(tmp_path))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/work.py").touch()
    options = {"backend": "local", "reservation": "+9h", "state_directory": tmp_path / "state"}
    program = Program.of_script(tmp_path / "code/work.py")
    monkeypatch.setattr("dask_oarnight.booking.submission.Booker.book_now", lambda booker: None)
    run = LocalSubmission(configured(log_directory="${PLACE}/logs", **options), program).book().folder
    assert os.readlink(tmp_path / f"logs/oarnight-{run.id}") == str(run.path / "attempts")
    with pytest.raises(BadInput, match=r"\$NO_PLACE is not set"):
        LocalSubmission(configured(log_directory="/$NO_PLACE/logs", **options), program)


HUGE = "9" * 400
ABSURD = [10**400, 10**5000, 1e300, float("inf"), float("nan"), -(10**400), HUGE, "9" * 5000, "1e999"]
ABSURD += [form.format(HUGE) for form in ("1..{}", "a:{}", "+{}h", "{}GB", "{}:00", "{}-01-01", "friday {}")]
ABSURD += ["9999-12-31", "0001-01-01", {"a": 10**400}]
NUMBERS = "reservation nodes walltime cores memory processes gpus subnets max_attempts stop_margin"
NUMBERS += " retry_elsewhere n_workers job_cpu death_timeout"


@pytest.mark.parametrize("name", OPTIONS)
def test_an_absurd_number_is_text_or_gets_a_short_refusal(name):
    for number, value in enumerate(ABSURD):
        try:
            resolved = config.resolve({"dry_run": True, "backend": "oar", name: value})
            if name in NUMBERS.split():
                preview(resolved)
        except OARNightError as error:
            refusal = str(error)
        else:
            refusal = ""
        assert len(refusal) < 600, number
        assert refusal or name not in NUMBERS.split() or name == "reservation", number


@pytest.mark.parametrize("form", ["[{0}, {0}, {0}]", "{{a: {0}, b: {0}, c: {0}}}", "{{<<: [{0}, {0}, {0}]}}"])
def test_an_alias_bomb_is_refused_before_dask_reads_it(tmp_path, form):
    levels = [f"v{n}: &v{n} " + form.format(f"*v{n - 1}") for n in range(1, 30)]
    (tmp_path / "bomb.yaml").write_text("\n".join(["v0: &v0 {x: 1}", *levels]))
    command = [sys.executable, "-m", "dask_oarnight", "plan"]
    environment = os.environ | {"DASK_CONFIG": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "bomb.yaml: its aliases" in result.stderr


def test_plain_aliases_still_work(configured):
    assert configured("usual: &usual {cores: 3}\njobqueue: {oarnight: *usual}").request.cores == 3
