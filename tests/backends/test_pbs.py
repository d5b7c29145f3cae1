"""The PBS back end against captures of real servers. What is said to PBS Pro and Moab here is no capture."""

import json

import pytest
from support.pbs_stand_in import CAPTURES, captured

from dask_oarnight.backends.base import Node, NotSent, OverLimit
from dask_oarnight.backends.pbs import PbsBackend, parsing
from dask_oarnight.backends.queueing import Machine
from dask_oarnight.errors import BackendDown, BadInput, Refused


@pytest.fixture
def openpbs(commands):
    commands.answer("qstat --version", captured("openpbs/version.txt", "qstat --version"))
    commands.answer("pbsnodes -a -F json", stdout=(CAPTURES / "openpbs/pbsnodes.json").read_text())
    return PbsBackend()


@pytest.fixture
def torque(commands):
    commands.answer("qstat --version", captured("torque/version.txt", "qstat --version"))
    return PbsBackend()


def header(backend, submission):
    return {line.removeprefix("#PBS ") for line in backend.header(submission).splitlines()}


def test_openpbs_gets_whole_nodes_that_shrink_to_fit(openpbs, submission):
    assert openpbs.version() == "(OpenPBS 23.06.06)"
    assert header(openpbs, submission(nodes=2, queue="workq", project="p")) >= {
        *(
            "-l select=2:ncpus=2:ompthreads=1:mem=24102mb",
            "-l place=scatter:excl",
            "-a 210001011900.00",
            "-r n",
        ),
        *("-l min_walltime=05:00:00,max_walltime=10:00:00", "-q workq", "-A p"),
    }


def test_pbs_pro_is_told_by_its_version(commands):
    commands.answer("qstat --version", stdout="pbs_version = 2022.1.3.20230614134139\n")
    assert PbsBackend().version() == "(PBS Pro 2022.1.3.20230614134139)"


def test_a_share_of_each_node_in_both_dialects(openpbs, commands, submission):
    share = {"nodes": 2, "cores": 4, "gpus": 1, "memory": "1.5GiB", "walltime": "30:00"}
    found = header(openpbs, submission(**share, resource_spec="select=1:model=bro"))
    assert found >= {"-l select=2:ncpus=4:ompthreads=1:mem=1536mb:ngpus=1:model=bro", "-l place=scatter"}
    assert [option for option in found if "walltime" in option] == ["-l walltime=30:00:00"]

    commands.answer("qstat --version", captured("torque/version.txt", "qstat --version"))
    found = header(PbsBackend(), submission(**share, resource_spec="nodes=1:bigmem"))
    limits = {"-l nodes=2:ppn=4:gpus=1:bigmem", "-l mem=3072mb", "-l walltime=30:00:00"}
    assert {option for option in found if option.startswith("-l")} == limits


def test_a_bad_node_is_left_out_by_naming_the_others(openpbs, submission):
    assert "-l select=1:host=node2:ncpus=1:ompthreads=1:mem=12051mb" in header(
        openpbs, submission(("node1.site",), cores=1)
    )
    assert "-l select=1:ncpus=1:ompthreads=1:mem=12051mb" in header(
        openpbs, submission(("elsewhere",), cores=1)
    )


def test_the_vnodes_of_a_host_add_up():
    listing = json.loads((CAPTURES / "openpbs/pbsnodes.json").read_text())
    listing["nodes"]["node2"]["resources_available"] |= {"host": "node1", "ngpus": 1}
    assert parsing.machines(json.dumps(listing), None) == [Machine("node1", 4, 2 * 24681184 * 1024, 1)]


def test_whole_nodes_of_unknown_size_are_not_submitted(torque, submission):
    with pytest.raises(NotSent, match=r"pbsnodes.*Give cores"):
        torque.submit(submission())


@pytest.mark.parametrize(
    "options",
    [
        {"nodes": "2..4"},
        {"job_extra_directives": "-l mem=1gb,walltime=1"},
        {"resource_spec": "select=2:ncpus=1"},
    ],
)
def test_what_pbs_cannot_honour_is_refused(openpbs, submission, options):
    with pytest.raises((Refused, BadInput), match=next(iter(options))):
        openpbs.check(submission(**options).request)


@pytest.mark.parametrize(
    ("transcript", "command", "error", "ending"),
    [
        ("openpbs/qsub-refused.txt", "qsub -q closed true.sh", Refused, "Queue is not enabled"),
        ("openpbs/qsub-refused.txt", "qsub -N 'a b' true.sh", Refused, "illegal -N value"),
        ("openpbs/server-down.txt", "timeout 30 qsub true.sh", BackendDown, "server front (errno=15010)"),
        ("torque/qsub.txt", "qsub -l nodes=9 sleep.sh", Refused, "the requested feature))"),
        ("torque/job-environment.txt", "qsub ~/proj/true.sh", OverLimit, "on the frontend."),
    ],
)
def test_a_refusal_keeps_the_servers_words(transcript, command, error, ending):
    with pytest.raises(error) as raised:
        parsing.accepted_job(captured(transcript, command), on_node=True)
    assert (raised.type, str(raised.value)[-len(ending) :]) == (error, ending)


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("openpbs/qstat-waiting.json", ("waiting", 1798236000, 1798236000 + 9 * 3600)),
        ("openpbs/qstat-running.json", ("running", 1798190631, 1798190631 + 9 * 3600)),
        ("openpbs/qstat-odd-values.json", ("waiting", None, None)),
        ("openpbs/qstat-finished.json", "FAILED"),
        ("openpbs/qstat-over-walltime.json", "TIMED_OUT"),
        ("openpbs/qstat-deleted-running.json", "CANCELLED"),
        ("openpbs/qstat-deleted-waiting.json", "CANCELLED"),
        ("torque/qstat-waiting.xml", ("waiting", 1798236000, 1798236000 + 9 * 3600)),
        ("torque/qstat-running.xml", ("running", 1798190616, 1798190616 + 9 * 3600)),
        ("torque/qstat-finished.xml", "FAILED"),
    ],
)
def test_each_captured_state(capture, expected):
    (item,) = parsing.job_records((CAPTURES / capture).read_text()).items()
    job = parsing.job(*item)
    assert (job.status if job.phase == "ended" else (job.phase, job.start, job.end)) == expected


def test_unescaped_variables_do_not_spoil_the_record():
    output = (CAPTURES / "openpbs/qstat-running.json").read_text().replace("C.UTF-8", 'say "hi" \\q')
    assert parsing.job_records(output)["129.front"]["Submit_Host"] == "front"


def test_an_unknown_job_does_not_hide_the_others(openpbs, commands):
    commands.answer("qstat -f *", captured("openpbs/history-off.txt", "qstat -f -F json 9999.front 96.front"))
    jobs = openpbs.query(["9999.front", "96.front.site", "999.front"])
    assert [job.phase for job in jobs.values()] == ["ended", "waiting", "unknown"]


@pytest.mark.parametrize(
    ("deleter", "cause"), [("alice", "deleted"), ("Scheduler", "pre-empted"), (None, None)]
)
def test_a_sigterm_is_a_qdel_only_if_the_server_names_the_user(
    openpbs, commands, monkeypatch, deleter, cause
):
    monkeypatch.setattr("dask_oarnight.backends.pbs.user_name", lambda: "alice")
    listing = json.loads((CAPTURES / "openpbs/qstat-running.json").read_text())
    listing["Jobs"]["129.front"]["comment"] += f" and terminated by {deleter}@front" if deleter else ""
    commands.answer("qstat -f *", stdout=json.dumps(listing))
    assert openpbs.why_stopped("129.front") == cause


def test_a_gpu_comes_with_its_share_of_the_cores(openpbs, commands, submission):
    listing = json.loads((CAPTURES / "openpbs/pbsnodes.json").read_text())
    listing["nodes"]["node2"]["resources_available"] |= {"ncpus": 32, "ngpus": 4}
    commands.answer("pbsnodes -a -F json", stdout=json.dumps(listing))
    assert "-l select=1:ncpus=8:ompthreads=1:mem=6025mb:ngpus=1" in header(openpbs, submission(gpus=1))


def test_the_server_names_the_cluster(openpbs, commands):
    commands.answer("qstat -B -f -F json", stdout=(CAPTURES / "openpbs/qstat-server.json").read_text())
    assert openpbs.identity() == "front"


def test_history_is_asked_for_a_finished_job(openpbs, commands):
    for command in ("qstat -f -F json 42.front", "qstat -x -f -F json 42.front", "qdel 42.front"):
        commands.answer(command, captured("openpbs/history-on.txt", command))
    openpbs.cancel("42.front")
    assert "exited with status 3" in openpbs.query(["42.front"])["42.front"].reason


def test_torque_prints_a_document_per_job(torque, commands):
    commands.answer("qstat -f -x *", captured("torque/status.txt", "qstat -f -x 0.front 14.front"))
    assert [job.phase for job in torque.query(["0.front", "14.front"]).values()] == ["waiting", "running"]


@pytest.mark.parametrize(
    ("product", "transcript", "command"),
    [
        ("openpbs", "openpbs/server-down.txt", "timeout 30 qstat -f -F json 1.front"),
        ("torque", "torque/status.txt", "timeout 60 qstat -f -x 0.front"),
    ],
)
def test_a_stopped_server_does_not_end_jobs(request, commands, product, transcript, command):
    backend = request.getfixturevalue(product)
    commands.answer("qstat -f *", captured(transcript, command))
    with pytest.raises(BackendDown, match="cannot connect to server front"):
        backend.query(["1.front"])


def test_a_grant_is_read_from_the_record_or_else_the_node_file():
    (record,) = json.loads((CAPTURES / "openpbs/qstat-running.json").read_text())["Jobs"].values()
    record["exec_vnode"] = "(node1:ncpus=2:mem=1048576kb)+(node2[0]:ncpus=2+node2[1]:ncpus=1)"
    nodes = parsing.granted_nodes(["node1.site", "node2.site"], record, 1)
    assert nodes == [Node("node1.site", 2, 2**30), Node("node2.site", 3)]
    assert parsing.granted_nodes(["b", "b", "a", "a"], {}, 1) == [Node("b", 2), Node("a", 2)]


def test_behind_moab_its_own_commands_are_used(torque, commands, submission):
    commands.answer("msub *", stdout="\n9999\n")
    commands.answer("qstat -f -x 9999", captured("torque/status.txt", "qstat -f -x 9999.front"))
    commands.answer("checkjob 9999", stdout="job 9999\n\nAName: night.id.1\nState: Idle \n")
    commands.answer("canceljob 9999")
    job = submission(cores=2)
    assert torque.submit(job) == "9999"
    torque.attach_hook(job, "9999")
    assert "-l depend=afterany:9999" in commands.calls[-1]
    assert torque.query(["9999"])["9999"].phase == "waiting"
    torque.cancel("9999")
    assert commands.calls[-1] == "canceljob 9999"
    commands.answer("checkjob 9999", stderr="ERROR:  invalid job specified: 9999\n", code=1)
    assert torque.query(["9999"])["9999"].phase == "ended"


def test_a_job_asks_for_the_memory_that_goes_with_its_cores(openpbs, commands, submission):
    node = {"state": "free", "resources_available": {"ncpus": 8, "mem": "16gb"}}
    commands.answer("pbsnodes -a -F json", stdout=json.dumps({"nodes": {"n1": node}}))
    assert "-l select=1:ncpus=8:ompthreads=1:mem=16384mb" in header(openpbs, submission())
    assert "-l select=1:ncpus=2:ompthreads=1:mem=4096mb" in header(openpbs, submission(cores=2))
    assert "-l select=1:ncpus=2:ompthreads=1" in header(
        openpbs, submission(cores=2, job_directives_skip="mem")
    )


def test_a_start_that_was_printed_in_another_zone_does_not_move_the_end():
    used = {"resources_used": {"walltime": "00:00:10"}, "Resource_List": {"walltime": "06:00:00"}}
    noon = 1798200000
    for printed in (noon, noon - 7 * 3600):
        record = {"Job_Name": "a", "job_state": "R", "stime": printed, **used}
        assert parsing.end_of_running(parsing.job("1", record), record, noon + 10) == noon + 6 * 3600
