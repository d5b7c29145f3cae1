"""Keywords, YAML and environment variables make one request."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import dask.config
import pytest
import yaml

import dask_oarnight
from dask_oarnight import config
from dask_oarnight.errors import BadInput
from dask_oarnight.request import OPTIONS, Nodes, Request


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
    packaged = yaml.safe_load(Path(dask_oarnight.__file__).with_name("oarnight.yaml").read_text())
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
    [({"n_workers": 3}, 3), ({"n_workers": 9, "processes": 4}, 3), ({"n_workers": 9, "nodes": 2}, 2)],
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
