"""Sweeps on real OAR."""

import re
from collections import Counter

from support.oar import ALPHA


def test_a_sweep_outlives_its_job_and_a_bad_node(oar, testbed):
    bad = ALPHA[2]
    oar.write(
        "work.sh",
        f"""
        echo $1 $(hostname) $OMP_NUM_THREADS >> tried
        test $(hostname) != {bad} || {{ echo "cat: data: Input/output error" >&2; exit 5; }}
        # The last ten last as long as the first job does.
        test $1 -lt 40 -o $OARNIGHT_ATTEMPT -gt 1 || {{ echo $1 >> cut; exec sleep 600; }}
        echo $1 >> finished
        """,
    )
    flags = ["--reservation", "now", "--walltime", "60s", "--stop-margin", "15s", "--max-attempts", 2]
    # With a range, the second job can do without the bad node.
    flags += ["--nodes", "2..3", "--cluster", "alpha", "--cores-per-command", 2]
    run = oar.json("sweep", *flags, "--", "sh", "work.sh", "[0:50]")["id"]
    status = oar.finish(run)

    assert Counter(map(int, oar.lines("finished"))) == Counter(range(50))
    assert [attempt["status"] for attempt in status["attempts"]] == ["TIMED_OUT", "COMPLETED"]
    assert [attempt["nodes"] for attempt in status["attempts"]] == [ALPHA, ALPHA[:2]]
    (warning,) = status["warnings"]
    assert re.match(
        r"Attempt 1 timed out, and these unfinished tasks .*\sTasks command-4\d \(on alpha-", warning
    )
    assert [node["host"] for node in oar.json("nodes")] == [bad]
    assert {line.split(maxsplit=1)[1] for line in oar.lines("tried")} == {f"{host} 2" for host in ALPHA}
    # Two good nodes of four cores, at two cores a command.
    assert len(oar.lines("cut")) == 4
    commands = status["commands"]
    assert {(c["status"], c["exit_code"]) for c in commands} == {("done", 0)}
    assert {c["node"] for c in commands} == set(ALPHA[:2])
    assert {c["attempt"] for c in commands} == {1, 2}
    testbed.assert_idle()
