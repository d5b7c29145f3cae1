"""Slurm's rarer answers, which the testbeds cannot give. They follow its source and its manual pages."""

import re

import pytest

from dask_oarnight.backends.base import Node, OverLimit
from dask_oarnight.backends.slurm import SlurmBackend, parsing
from dask_oarnight.errors import BackendDown, BadInput, Refused
from dask_oarnight.options.request import Request


def header(submission):
    return {line.removeprefix("#SBATCH ") for line in SlurmBackend().header(submission).splitlines()}


def test_extra_directives_join_or_replace_ours(commands, submission):
    extra = ["--gres lscratch:10 -xn9", "--mem-per-cpu=1G", "#SBATCH --exclusive user", "-q long"]
    skip = ["--signal"]
    found = header(
        submission(("n1",), gpus=2, memory="4GB", job_extra_directives=extra, job_directives_skip=skip)
    )
    assert found >= {"--gres=gpu:2,lscratch:10", "--exclude=n1,n9", "--exclusive=user", "-q long"}
    assert not any(option.startswith(("--mem=", "--signal")) for option in found)
    found = header(submission(gpus=2, job_extra_directives="--gres=gpu:a100:2"))
    assert [option for option in found if "gres" in option] == ["--gres=gpu:a100:2"]


@pytest.mark.parametrize(
    "directive", ["-t10", "--dead=now", "--requeue", "--qos x -p y", "-Mother", "--cluster-constraint=x"]
)
def test_directives_that_fight_the_booking_are_refused(commands, submission, directive):
    with pytest.raises(BadInput, match="would fight"):
        SlurmBackend().check(submission(job_extra_directives=directive).request)


def test_the_warning_never_comes_before_the_clean_stop(commands, submission):
    assert "--signal=B:USR2@240" in header(submission(stop_margin="5m"))
    assert not any("signal" in option for option in header(submission(walltime="1m")))


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("Batch job submission failed: Unable to contact slurm controller (connect failure)", BackendDown),
        ("QOSMaxSubmitJobPerUserLimit", OverLimit),
        ("Invalid account or account/partition combination specified", Refused),
    ],
)
def test_a_refusal_keeps_slurms_words(commands, submission, words, error):
    commands.answer("sbatch *", stderr=f"sbatch: error: {words}\n", code=1)
    with pytest.raises(error) as raised:
        SlurmBackend().submit(submission())
    assert (raised.type, words in str(raised.value)) == (error, True)


def test_the_id_is_found_among_a_sites_chatter(commands, submission):
    commands.answer("sbatch *", stdout="You have 1200 hours left\n42;cluster\n")
    assert SlurmBackend().submit(submission()) == "42"


def test_endings_come_from_the_queue_and_then_from_accounting(commands):
    queue = ["1|FAILED|5|6|768|a|b", "2|FAILED|5|6|9|a", "3|FAILED|5|6|53|a", "4|DEADLINE|6|6|256|a"]
    commands.answer("squeue *", stdout="\n".join([*queue, "5|PENDING|N/A|N/A|0|a", "9|RUNNING|5|6|0|other"]))
    commands.answer(
        "sacct *", stdout="6|CANCELLED by 7|None|6|0:0|a\n7|NODE_FAIL|5|6|1:0|a\n8|RUNNING|5|Unknown|0:0|a"
    )
    commands.answer("scontrol *", stderr="slurm_load_jobs error: Invalid job id specified\n", code=1)
    jobs = SlurmBackend().query(list("12345678"))
    assert jobs.pop("8").reason == "Slurm no longer knows job 8."
    waiting = jobs.pop("5")
    assert (waiting.phase, waiting.start) == ("waiting", None)
    statuses = ["FAILED", "INTERRUPTED", "FAILED", "TIMED_OUT", "CANCELLED", "INTERRUPTED"]
    assert {job.id: job.status for job in jobs.values()} == dict(zip("123467", statuses, strict=True))
    assert (jobs["1"].name, jobs["1"].reason) == ("a|b", "Job 1 exited with status 3 and left no account.")


@pytest.mark.parametrize(
    ("line", "phase", "reason"),
    [
        ("1|PENDING|N/A|N/A|0:0|a", "waiting", ""),
        ("1|EXPEDITING|N/A|N/A||a", "waiting", ""),
        ("1|RUNNING|5|NONE|0:0|a", "running", ""),
        ("1|FAILED|5|6|137:0|a", "ended", "status 137"),
        ("1|FAILED|5|6|0:9|a", "ended", "signal 9"),
        ("1|HIBERNATING|5|6|0:0|a", "unknown", "'HIBERNATING', is new"),
        ("", "unknown", ""),
    ],
)
def test_what_other_releases_print_by_their_source(commands, line, phase, reason):
    commands.answer("squeue *", stdout=line)
    commands.answer("scontrol *", stdout="JobId=1 JobName=a")
    job = SlurmBackend().query(["1"])["1"]
    assert (job.phase, reason in job.reason) == (phase, True)


@pytest.mark.parametrize(
    "line", ["Welcome!", "1|PENDING|soon|N/A|0:0|a", "1|PENDING|N/A|N/A|0/0|a", "1|PENDING"]
)
def test_a_line_that_cannot_be_read_is_quoted(commands, line):
    for command in ("squeue", "sinfo"):
        commands.answer(f"{command} *", stdout=line)
    with pytest.raises(BackendDown, match=f"squeue printed '{re.escape(line)}'"):
        SlurmBackend().query(["1"])
    with pytest.raises(BackendDown, match=f"sinfo printed '{re.escape(line)}'"):
        SlurmBackend().availability(Request(), None, ())


def test_a_gpu_comes_with_its_share_of_the_cores_unless_they_are_given(commands, submission):
    commands.answer(
        "sinfo --all *", stdout="a|hidden|idle|64|1|infinite|gpu:4\nb|hidden|idle|48|1|infinite|gpu:4"
    )
    assert "--cpus-per-task=12" in header(submission(gpus=1, queue="hidden"))
    assert "--cpus-per-task=2" in header(submission(gpus=1, cores=2))
    assert header(submission(cores=2, memory="1GB", job_cpu=4, job_mem="3G")) >= {
        "--cpus-per-task=4",
        "--mem=3G",
    }
    assert not any(
        "per-task" in line for line in header(submission(gpus=1, job_extra_directives="--cpus-per-gpu=3"))
    )


def test_a_skipped_option_stays_out_of_srun_too(commands, submission):
    job = submission(job_directives_skip="--mem")
    assert "--mem=0" in SlurmBackend().on_node("n1", ["true"], Request())
    assert not [
        word
        for word in (*header(job), *SlurmBackend().on_node("n1", ["true"], job.request))
        if "--mem" in word
    ]


def test_a_silent_controller_does_not_end_jobs(commands):
    commands.answer("squeue *", stderr="slurm_load_jobs error: Socket timed out\n", code=1)
    with pytest.raises(BackendDown, match="Socket timed out"):
        SlurmBackend().query(["1"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("COMPLETING|None|N/A", "deleted"),
        ("COMPLETING|TimeLimit|N/A", None),
        ("COMPLETING|None|1798196070", "pre-empted"),
        ("NODE_FAIL|NodeDown|N/A", "node failed"),
        ("RUNNING|None|N/A", None),
    ],
)
def test_only_a_scancel_counts_as_one(line, cause):
    """All but the last are what Slurm 22.05 told a job that had just got SIGTERM."""
    assert parsing.stop_cause(line) == cause


def test_partitions_of_mixed_nodes():
    lines = [
        "a|p*|idle~|64|1|infinite|gpu:a100:4(S:0-1),gpu:1g.5gb:3,shard:8",
        "b|p*|drained*|8|9|infinite|(null)",
    ]
    first, second = parsing.partitions("\n".join([*lines, "c|q|mixed|8|1000|2-12:00:00|gpu:2"]))
    assert (first.name, first.is_default, first.limit, first.names) == ("p", True, None, ["a", "b"])
    assert [(m.name, m.memory, m.gpus) for m in first.machines] == [("a", None, 7)]
    assert (second.is_default, second.limit) == (False, 60 * 3600)


def test_a_grant_of_unlike_nodes():
    details = (
        "\n     Nodes=r[1-2]n[09-10] CPU_IDs=0-7 Mem=2048 GRES=\n     Nodes=big CPU_IDs=0-63 Mem=0 GRES="
    )
    nodes = parsing.granted_nodes("r[1-2]n[09-10],big,x[1,3]", "8(x4),64,2(x2)", details)
    racks = [Node(name, 8, 2**31) for name in ("r1n09", "r1n10", "r2n09", "r2n10")]
    assert nodes == [*racks, Node("big", 64), Node("x1", 2), Node("x3", 2)]
