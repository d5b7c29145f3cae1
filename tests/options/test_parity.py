"""Each argument, attribute and setting of dask-jobqueue and Dask is honoured, or spoken of by day."""

import asyncio
import inspect
import json
import traceback
from pathlib import Path
from types import SimpleNamespace

import dask.config
import distributed
import pytest
import yaml
from dask_jobqueue import JobQueueCluster, OARCluster, PBSCluster, SLURMCluster
from dask_jobqueue.core import Job
from dask_jobqueue.oar import OARJob

from dask_oarnight import OARNightCluster, OARNightError, cluster
from dask_oarnight.booking.submission import LocalSubmission
from dask_oarnight.checks import dask_settings, preflight
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.program import Program
from dask_oarnight.night.agent import node_workers
from dask_oarnight.night.agent.preloads import Preloads
from dask_oarnight.night.agent.sizing import WorkerSize, divide
from dask_oarnight.night.common import plan
from dask_oarnight.options import config, variables
from dask_oarnight.options.request import Request

# A value for each argument, other than its default.
SAMPLES = {
    **dict.fromkeys(["n_workers", "cores", "processes", "job_cpu", "death_timeout"], 3),
    **dict.fromkeys(["name", "job_name", "queue", "project", "account", "interface", "worker_command"], "x"),
    **dict.fromkeys(["python", "local_directory", "log_directory", "shared_temp_directory"], "/x"),
    **dict.fromkeys(["extra", "job_extra", "env_extra", "header_skip", "worker_extra_args"], ("-x",)),
    **dict.fromkeys(["job_extra_directives", "job_directives_skip"], ("-x",)),
    **dict.fromkeys(["job_script_prologue", "job_script_epilogue"], ("true",)),
    **dict.fromkeys(["memory", "job_mem"], "8GB"),
    **dict.fromkeys(["nanny", "security"], False),
    "walltime": "01:00:00",
    "protocol": "tcp",
    "shebang": "#!/bin/sh",
    "resource_spec": "/core=2",
    "memory_per_core_property_name": "memcore",
    "scheduler_options": {"worker_ttl": "7m"},
}
REFUSED = {"job_cls": OARJob, "scheduler_cls": dict, "dashboard_address": ":1", "host": "h"}
# They shape the object in the script's process, or choose a section.
NOT_BOOKED = {"loop", "asynchronous", "silence_logs", "config_name"}


def arguments_of(stock):
    constructors = (JobQueueCluster.__init__, Job.__init__, stock.job_cls.__init__)
    parameters = [each for one in constructors for each in inspect.signature(one).parameters.values()]
    return {each.name for each in parameters if each.kind != each.VAR_KEYWORD} - {"self", "scheduler"}


@pytest.mark.filterwarnings("ignore:.*has been renamed")
@pytest.mark.parametrize("stock", [OARCluster, SLURMCluster, PBSCluster])
def test_every_argument_changes_the_request_or_is_refused(stock):
    usual = config.resolve({}).request
    for name in arguments_of(stock) - NOT_BOOKED:
        if name in REFUSED:
            with pytest.raises(BadInput, match=name):
                OARNightCluster(dry_run=True, **{name: REFUSED[name]})
        else:
            options = {name: SAMPLES[name]}
            assert cluster._booking_options(OARNightCluster.job_cls, options).request != usual, name


@pytest.mark.parametrize("section", ["oar", "slurm", "pbs"])
def test_every_key_of_a_stock_section_is_taken_or_spoken_of(section):
    usual = config.resolve({"backend": section})
    for key in dask.config.get(f"jobqueue.{section}").keys() - {"shared-temp-directory"}:
        with dask.config.set({f"jobqueue.{section}.{key}": SAMPLES[key.replace("-", "_")]}):
            resolved = config.resolve({"backend": section})
        assert resolved.request != usual.request or key == "walltime", key
        assert f"jobqueue.{section}" in resolved.notes[0], key


def leaves(prefix, tree):
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(f"{prefix}.{key}", value)
        else:
            yield f"{prefix}.{key}", value


@pytest.mark.parametrize("role", ["nanny", "worker", "scheduler"])
def test_every_setting_of_dask_is_frozen_for_the_night(role):
    stock = yaml.safe_load(Path(distributed.__file__).with_name("distributed.yaml").read_text())
    for key, default in leaves(f"distributed.{role}", stock["distributed"][role]):
        for value in ["changed", None] if default not in (None, {}) else ["changed"]:
            with dask.config.set({key: value}):
                frozen = json.loads(json.dumps(config.distributed_settings()))
            assert frozen[key] == value
        notes = dask_settings.check(Request(), {key: "changed"})
        assert len(notes) == key.endswith(("idle-timeout", "contact-address", "worker.http.routes")), key


def test_settings_that_are_objects_or_contradict_the_request():
    with dask.config.set({"distributed.worker.preload": [Path("/a.py")], "temporary-directory": "/disk"}):
        submission = LocalSubmission(config.resolve({"dry_run": True}), Program.for_preview())
    assert submission.dask_settings["distributed.worker.preload"] == ["/a.py"]
    assert submission.request.local_directory == "/disk"
    (note,) = dask_settings.check(Request(worker_extra_args=("--preload=b",)), submission.dask_settings)
    assert "replaces distributed.worker.preload" in note
    with pytest.raises(BadInput, match="require-encryption"):
        dask_settings.check(Request(security=False), {"distributed.comm.require-encryption": True})
    with pytest.raises(BadInput, match="leave encryption=False out"):
        dask_settings.check(Request(encryption=False), {"distributed.comm.require-encryption": True})


def test_a_dry_run_has_every_attribute():
    dry = OARNightCluster(dry_run=True, name="trial", job_name="mine")
    with pytest.raises(OARNightError, match="no scheduler"):
        distributed.Client(dry)
    set_by_stock = "scheduler scheduler_spec new_spec worker_spec workers security shared_temp_directory"
    set_by_stock += " scheduler_info scheduler_comm periodic_callbacks quiet status shutdown_on_close"
    names = {name for name in dir(JobQueueCluster) if name[0] != "_"} | set(set_by_stock.split())
    values = {name: getattr(dry, name) for name in names - {"scheduler_address"}}
    assert (values["name"], values["job_name"][:4]) == ("trial", "mine")
    assert values["job_name"] in values["job_header"]
    assert values["workers"] == values["worker_spec"] == dry.scheduler.workers == dry.get_logs() == {}
    assert values["plan"] == values["requested"] == values["observed"] == set()
    assert [dry.scale(2), dry.adapt(), dry.wait_for_workers(2), dry.close()] == [None] * 4
    assert len(dry.new_worker_spec()) == 1
    assert "trial" in dry._repr_html_()

    async def rehearse():
        async with OARNightCluster(dry_run=True, asynchronous=True) as other:
            await other.scale(2)
            await other.scale_down(["node"])
            return await other.get_logs()

    assert asyncio.run(rehearse()) == {}


def test_a_subclass_with_its_own_job_class_is_refused():
    class Mine(OARNightCluster):
        job_cls = OARJob

    for attempt in (lambda: Mine(dry_run=True), lambda: Mine.book("script.py")):
        with pytest.raises(BadInput, match="custom job_cls"):
            attempt()


def test_a_refusal_has_a_short_traceback():
    with pytest.raises(OARNightError) as refusal:
        OARNightCluster(dry_run=True, reservation="2001-01-01 19:00")
    assert len(traceback.extract_tb(refusal.tb)) <= 2
    assert refusal.value.__suppress_context__
    with pytest.raises(BadInput, match="path of a script, not a list"):
        OARNightCluster.book([leaves])


def test_what_the_schedulers_stand_in_lacks_is_said_by_day(tmp_path):
    (tmp_path / "work.py").write_text("cluster.scheduler.workers\ncluster.scheduler.tasks")
    (note,) = preflight.check_script(Program.of_script(tmp_path / "work.py"), True)
    assert note.startswith("Line 2: the scheduler runs in another process")


@pytest.mark.parametrize(
    ("given", "parent", "unset"),
    [
        ("$NOWHERE", "/disk", True),
        ("/scratch/${NOWHERE}/x", "/disk", True),
        ("$EMPTY/x", "/disk", True),
        ("${NOWHERE:-$TMPDIR/x}", "/disk/x", False),
        ("/a/$TMPDIR", "/a/disk", False),
        ("spill", "/project/spill", False),
        ("", "/disk", False),
    ],
)
def test_where_scratch_goes(monkeypatch, given, parent, unset):
    for name, value in {"TMPDIR": "/disk", "EMPTY": "", "OARNIGHT_DIRECTORY": "/project"}.items():
        monkeypatch.setenv(name, value)
    request = config.resolve({"local_directory": given}).request
    assert Path(plan.scratch_path(request, "id")).parent == Path(parent)
    assert len(plan.scratch_notes(request)) == unset


def test_variables_in_a_workers_arguments_are_text(monkeypatch):
    monkeypatch.setenv("N", "2; 'x' $N")
    assert variables.split("""a=$N "it's $N" '$N' \\$N""") == ["a=2; 'x' $N", "it's 2; 'x' $N", "$N", "$N"]


def test_workers_follow_cores_and_memory_whatever_was_booked():
    def sizes(**options):
        return divide(Request(processes=2, **options), 4, 16 * 2**30, [], is_control=False)

    assert sizes(cores=8, job_cpu=4, memory=2**31, job_mem="16G") == ([WorkerSize(4, 2**30)] * 2, [])
    assert sizes(cores=2, job_cpu=4) == ([WorkerSize(1, 8 * 2**30)] * 2, [])
    assert sizes(job_cpu=4) == ([WorkerSize(2, 8 * 2**30)] * 2, [])


@pytest.mark.parametrize(
    ("preload", "argv", "arguments"),
    [("a", [], [[]]), (["a", "b"], ["-n", 1], [["-n", "1"]] * 2), (["a", "b"], [["-x"], []], [["-x"], []])],
)
def test_each_preload_keeps_its_arguments(preload, argv, arguments):
    with dask.config.set({"distributed.worker.preload": preload, "distributed.worker.preload-argv": argv}):
        assert Preloads.configured("worker").after(["ours"]) == Preloads(["ours", *preload], [[], *arguments])


def test_another_worker_command_gets_the_preloads_but_not_their_source(tmp_path):
    node = SimpleNamespace(_request=Request(worker_command="other"), _directory=str(tmp_path))
    with dask.config.set({"distributed.worker.preload": ["mine", "TOKEN = 's3cret'"]}):
        flags, _ = node_workers.NodeWorkers._preloads(node, set())
    assert flags[-4:-1] == ["--preload", "mine", "--preload"]
    assert Path(flags[-1]).read_text() == "TOKEN = 's3cret'"
