"""The arguments that we give OAR, and its captured answers in versions 2.5.9, 2.5.10 and 3."""

import json
import subprocess
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from dask_oarnight.backends import oar
from dask_oarnight.backends.base import Busy, Submission, TooManyReservations, Window
from dask_oarnight.backends.oar import commands, parsing
from dask_oarnight.errors import BadInput, Refused
from dask_oarnight.options import config
from dask_oarnight.planning.calendar import Period

FIXTURES = Path(__file__).parents[1] / "fixtures"
PARIS = ZoneInfo("Europe/Paris")
START = int(datetime(2027, 1, 5, 19, tzinfo=PARIS).timestamp())


def captured(name):
    if name.endswith(".txt"):
        return subprocess.CompletedProcess([], 10, (FIXTURES / name).read_text(), "")
    capture = json.loads((FIXTURES / f"{name}.json").read_text())
    return subprocess.CompletedProcess([], capture["exit_code"], capture["stdout"], capture["stderr"])


def arguments(sizes=(2,), **keywords):
    window = Window(START, START + 50100, sizes, "reserve")
    job = Submission("n", ["true"], config.resolve(keywords).request, window, Path("/home/é/batch.log"))
    return {option[0]: option[-1] for option in commands.options(job, PARIS, 0)}


def test_filters_from_everywhere_make_one_condition():
    given = arguments(
        properties="a='x' OR a='y'",
        cluster="gros",
        resource_spec="{gpu_count>0}/host=1/cpu=1/core=4",
        job_extra_directives=["-p eth='25'", "--project=lab -a 12"],
        cores=4,
        memory="8GiB",
        memory_per_core_property_name="memcore",
    )
    assert (
        given["-p"]
        == "(a='x' OR a='y') AND (gpu_count>0) AND (eth='25') AND (cluster='gros') AND (memcore>=2048)"
    )
    assert given["-l"] == "/nodes=2/cpu=1/core=4,walltime=13:55:00"
    assert [given[option] for option in ("-r", "--project", "-a", "-O")] == [
        "2027-01-05 19:00:00",
        "lab",
        "12",
        "/dev/null",
    ]


def test_several_clusters_and_subnets():
    given = arguments((4, 1), nodes="gros:4,grue:1", subnets=2)
    assert given["-l"] == "slash_22=2+{cluster='gros'}/nodes=4+{cluster='grue'}/nodes=1,walltime=13:55:00"


def test_with_subnets_the_filter_binds_the_nodes_alone():
    given = arguments((2,), nodes=2, subnets=1, cluster="gros", properties="eth='25'")
    assert given["-l"] == "slash_22=1+{(eth='25') AND (cluster='gros')}/nodes=2,walltime=13:55:00"
    assert "-p" not in given
    with pytest.raises(BadInput, match="With subnets"):
        arguments((2,), nodes=2, subnets=1, properties="a='}'")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"job_extra_directives": ["-r 2027-01-05 19:00:00"]}, "Use reservation"),
        ({"job_extra_directives": ["-lnodes=2"]}, "Use nodes"),
        ({"job_extra_directives": ["--project my lab"]}, "belongs to no option"),
        ({"job_extra_directives": ["-t noop"]}, "runs no command"),
        ({"resource_spec": "host=2"}, "give nodes=2"),
        ({"resource_spec": "core=1,walltime=2"}, "as walltime"),
    ],
)
def test_what_would_fight_the_booking(keywords, words):
    with pytest.raises(BadInput, match=words):
        arguments(**keywords)


def test_oar_3_grants():
    assert parsing.accepted_job(captured("oar3/oarsub-reservation-granted"), PARIS) == "2"


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("oar3/oarsub-reservation-rejected", Busy, "REJECTED"),
        ("oar3/oarsub-reservation-too-many-nodes", Refused, "not enough resources"),
        ("oar3/oarsub-admission-limit-rule-fixed", TooManyReservations, "cannot have more than"),
        ("oar3/oarsub-admission-type-night", Refused, "night"),
        ("oar3/oarsub-bad-property", Refused, "nosuch"),
        ("oar-2.5.10/oarsub-refused-busy.txt", Busy, "could run at 2026-12-29 08:56:01"),
        ("oar-2.5.10/oarsub-refused-past.txt", Refused, "too old"),
        ("oar-2.5.10/oarsub-refused-too-many-nodes.txt", Refused, "not enough resources"),
        ("oar-2.5.10/oarsub-refused-admission-rule.txt", TooManyReservations, "more than 2 waiting"),
        ("oar-2.5.10/oarsub-bad-queue.txt", Refused, "queue 'nosuch' does not exist"),
        ("oar-2.5.10/oarsub-bad-property.txt", Refused, "nosuch"),
    ],
)
def test_refusals(name, error, words):
    with pytest.raises(Refused, match=words) as refusal:
        parsing.accepted_job(captured(name), PARIS)
    assert refusal.type is error


@pytest.mark.parametrize("format_3", [False, True])
@pytest.mark.parametrize(
    ("name", "phase", "status"),
    [
        ("waiting-reservation", "waiting", None),
        ("waiting-batch", "waiting", None),
        ("running", "running", None),
        ("terminated-exit3", "ended", "FAILED"),
        ("walltime-killed", "ended", "TIMED_OUT"),
    ],
)
def test_oar_2_jobs(name, phase, status, format_3):
    ((job_id, record),) = json.loads((FIXTURES / f"oar2/oarstat-fJj-{name}.json").read_text()).items()
    start, walltime = record["startTime"] or record["scheduledStart"], record["walltime"]
    if format_3:
        renamed = {"startTime": "start_time", "stopTime": "stop_time", "scheduledStart": "scheduled_start"}
        record = {renamed.get(key, key): value for key, value in record.items()}
        record["walltime"] = f"{walltime // 3600}:{walltime // 60 % 60}:{walltime % 60}"
    job = parsing.job(job_id, record)
    assert (job.phase, job.start) == (phase, start)
    assert job.status == status if status else job.end == start + walltime


def test_oar_3_hides_a_deleted_job_from_its_full_listing(monkeypatch):
    replies = {
        "-f": captured("oar3/oarstat-json-error-deleted"),
        "-s": subprocess.CompletedProcess([], 0, '{"5": "Error"}', ""),
        "-e": captured("oar3/oarstat-events-json"),
    }
    monkeypatch.setattr(oar, "call", lambda command, *_: replies[command[2]])
    monkeypatch.setattr(oar, "user_name", lambda: "alice")
    job = oar.OarBackend().query(["5"])["5"]
    assert (job.phase, job.status, job.reason) == (
        "ended",
        "CANCELLED",
        "Job 5 was deleted with oardel by alice.",
    )


@pytest.mark.parametrize(
    ("name", "phase"),
    [("waiting-reservation", "waiting"), ("running", "running"), ("terminated-exit-3", "ended")],
)
def test_oar_3_jobs(name, phase):
    ((job_id, record),) = parsing.parse_json(captured(f"oar3/oarstat-json-{name}").stdout).items()
    job = parsing.job(job_id, record)
    assert (job.phase, job.start, job.name) == (phase, record["start_time"], "oarnight-demo")


def test_oar_3s_planning_has_hosts_but_no_bookings(monkeypatch):
    replies = {"oarstat": captured("oar3/oarstat-gantt-json"), "oarnodes": captured("oar3/oarnodes-json")}
    monkeypatch.setattr(oar, "call", lambda command, *_: replies[command[0]])
    availability = oar.OarBackend().availability(config.resolve({}).request, Period(START, START + 1), ())
    assert [host.name for host in availability.hosts] == ["alpha-1.oar.test", "alpha-2.oar.test"]
    assert availability.blind


def test_oar_2s_planning_counts_predicted_batch_jobs():
    gantt = json.loads((FIXTURES / "oar2/oarstat-J-gantt.json").read_text())
    resources = parsing.resource_table(gantt["resources"])
    availability = parsing.availability(resources, gantt["jobs"].values(), resources, commands.Share(), "bob")
    assert (1800554400, 1800561600) in availability.hosts[0].parts[0]
    assert (len(availability.hosts), availability.cluster_cores) == (6, {"alpha": 12, "beta": 12})
