"""Commands that could do less, or more, than the user meant."""

import json
import tracemalloc

import pytest

from dask_oarnight.campaigns import unfolding
from dask_oarnight.cli import look


def completed(site):
    folder = site.book()
    (job,) = site.system.live()
    site.start(folder, job)
    site.end(folder, job, "COMPLETED")
    return folder


def test_a_bare_age_is_in_days(simulated_slurm):
    completed(simulated_slurm)
    for days, words in ((2, "Nothing to remove"), (29, "Removed 1 run")):
        simulated_slurm.pass_time(days * 86400)
        assert words in simulated_slurm.oarnight("clean", "--older-than", 30, "--yes").stdout


def test_cancelling_by_name_mentions_the_other_live_runs(simulated_slurm):
    *others, newest = (simulated_slurm.book(name="nightly").id for _ in range(5))
    result = simulated_slurm.oarnight("cancel", "nightly")
    assert newest in result.stdout
    assert "4 other runs named 'nightly' are still live" in result.stderr
    assert all(run in result.stderr for run in others)


def test_a_run_that_cannot_share_says_so(simulated_slurm):
    flags = ["--share-night", "--reservation", "now", "--walltime", "1h"]
    first, second = (simulated_slurm.submit(*flags).stdout for _ in range(2))
    assert "share_night" not in first
    assert "has no time or room for this run" in second


def test_logs_as_json_take_little_memory(tmp_path, monkeypatch):
    log = tmp_path / "1/logs/script.log"
    log.parent.mkdir(parents=True)
    log.write_text(content := 'é "line"\n' * 4 * 10**6)
    with open(tmp_path / "out", "w") as output:
        monkeypatch.setattr("sys.stdout", output)
        tracemalloc.start()
        look._print_as_json([log, log.with_name("absent.log")])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < log.stat().st_size / 2
    assert json.loads((tmp_path / "out").read_text()) == {"1/script.log": content, "1/absent.log": ""}


@pytest.mark.parametrize(
    ("words", "lines", "is_noted"),
    [
        (["bench", "[1, 2]"], ["bench 1", "bench 2"], False),
        (["bench", "[1,", "2]"], ["bench 1", "bench 2"], False),
        (["bench [1, 2, 4]"], ["bench 1", "bench 2", "bench 4"], False),
        (["bench", "[1,2 3,4]"], ["bench 1,2", "bench 3,4"], False),
        (["bench", "[1,2,4]"], ["bench '[1,2,4]'"], True),
    ],
)
def test_commas_in_a_sweeps_brackets(words, lines, is_noted):
    templates = [unfolding.Template(words)]
    assert [command.line for command in unfolding.unfold(templates)] == lines
    assert bool(unfolding.notes(templates)) is is_noted
