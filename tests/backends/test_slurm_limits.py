"""Limits, closures and reasons that the testbed with rules does not have. The listings are in sacctmgr's form."""

from datetime import timezone

import pytest

from dask_oarnight.backends.base import Busy
from dask_oarnight.backends.slurm import SlurmBackend
from dask_oarnight.errors import Refused

HOUR = 3600


@pytest.fixture
def fitted(commands, submission):
    def fit(qos="|||||||||", account="||||", partition="", reservation=None, **options):
        job = submission(**options)
        nodes = "".join(f"n{number}|main*|idle|8|16000|infinite|gpu:2\n" for number in range(4))
        commands.answer("sinfo *", stdout=nodes)
        commands.answer("scontrol *", code=1)
        commands.answer(
            "scontrol show config", stdout="ClusterName = c\nAccountingStorageEnforce = limits,qos\n"
        )
        commands.answer("scontrol --oneliner --all show partition", stdout=f"PartitionName=main {partition}")
        if reservation:
            hosts, start, end = reservation
            times = f"StartTime={job.window.start + start * HOUR} EndTime={job.window.start + end * HOUR}"
            listing = f"ReservationName=work {times} Nodes={hosts}"
            commands.answer("scontrol --oneliner --all show reservation", stdout=listing)
        commands.answer(
            "sacctmgr --noheader --parsable2 show qos *", stdout=f"normal{qos}\npart||2:00:00|||||||"
        )
        commands.answer("sacctmgr --noheader --parsable2 show user *", stdout=f"lab|c|lab||normal||{account}")
        window = SlurmBackend().fit(job.request, job.window, timezone.utc)
        return (window.start - job.window.start) / HOUR, window.walltime / HOUR, window.nodes

    return fit


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ({}, (0, 10, 4)),
        ({"qos": "||1-00:00:00|||||||"}, (0, 10, 4)),
        ({"account": "03:00:00||||"}, (0, 3, 4)),
        ({"qos": "||05:00:00|||||||", "account": "03:00:00||||"}, (0, 5, 4)),
        ({"qos": "||05:00:00|||||||", "partition": "QoS=part"}, (0, 2, 4)),
        ({"qos": "|OverPartQOS|05:00:00|||||||", "partition": "QoS=part"}, (0, 5, 4)),
        ({"qos": "|||cpu=24||cpu=1440||||"}, (0, 1, 3)),
        ({"partition": "MaxNodes=2"}, (0, 10, 2)),
        ({"qos": "|PartitionMaxNodes||||||||", "partition": "MaxNodes=2"}, (0, 10, 4)),
        ({"reservation": ("n[0-1]", 2, 20)}, (0, 10, 4)),
        ({"reservation": ("n[0-2]", 2, 20)}, (0, 2, 4)),
        ({"reservation": ("n[0-3]", -1, 1)}, (1, 9 + 5 / 60, 4)),
    ],
)
def test_what_the_user_left_open_fits_itself(fitted, site, expected):
    assert fitted(**site, nodes="2..4") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("qos", "options", "words"),
    [
        (
            "||||gres/gpu=1|||||",
            {"gpus": 2},
            "MaxTRESPerNode=gres/gpu=1, and the job asks for 2.*Lower gpus,",
        ),
        ("||||||||mem=1.50G|", {"memory": "2GiB"}, "MaxTRESPerUser=mem=1.50G, and the job asks for 2048 MiB"),
        ("||||||cpu=4|||", {}, "GrpTRES=cpu=4, and the job asks for 8.*Lower cores or nodes"),
        ("|||||||node=2||", {}, "MinTRESPerJob=node=2, and the job asks for 1.*Raise nodes"),
    ],
)
def test_what_would_wait_for_ever_is_refused(fitted, qos, options, words):
    with pytest.raises(Refused, match=words):
        fitted(qos, **options)


def test_a_closed_night_is_refused_and_a_model_of_gpu_counts(fitted):
    with pytest.raises(Busy, match="Reservation work takes the nodes"):
        fitted(reservation=("n[0-3]", -1, 20))
    assert fitted("|||||||gres/gpu=2||", job_extra_directives="--gres=gpu:a100:2") == (0, 10, 1)


def test_hidden_nodes_are_told_of(commands, submission):
    commands.answer("sinfo *")
    job = submission(gpus=2, nodes=1)
    notes = SlurmBackend().fit(submission(gpus=2, nodes="max").request, job.window, timezone.utc).notes
    assert [note.partition(", so ")[2][:22] for note in notes] == [
        "each GPU gets one core",
        "'max' is 1 node. Give ",
    ]


@pytest.mark.parametrize(
    ("reason", "start"),
    [
        ("BeginTime", ""),
        ("QOSMaxWallDurationPerJobLimit", "Slurm will not start it as it is: it is outside a limit"),
        ("QOSMinGRES", "Slurm will not start it as it is: it is outside a limit"),
        ("AssocGrpCPUMinutesLimit", "Slurm will not start it as it is: the account's hours"),
        ("QOSMaxJobsPerUserLimit", "It waits: you or your group"),
        ("ReqNodeNotAvail, Reserved for maintenance", "It waits: its nodes are reserved"),
        ("Novel", "It waits, and Slurm gives this reason: Novel."),
    ],
)
def test_a_reason_in_plain_words(commands, reason, start):
    commands.answer("squeue *", stdout=f"1|PENDING {reason}|N/A|N/A|0:0|a")
    said = SlurmBackend().query(["1"])["1"].reason
    assert (said.startswith(start), bool(said)) == (True, bool(start))
