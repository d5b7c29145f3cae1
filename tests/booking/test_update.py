"""``update``, a larger ``resume`` and the morning's advice, on simulated batch systems."""

import json
import os
import pkgutil
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from dask_oarnight import Run
from dask_oarnight.cli import main
from dask_oarnight.errors import BadInput, Refused
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.supervisor import admission, validity
from dask_oarnight.runs import events, files
from dask_oarnight.runs.calls import ENTRY
from dask_oarnight.runs.folder import RunFolder, find
from dask_oarnight.runs.states import Status
from dask_oarnight.runs.update_log import UpdateLog

SCRIPT = """\
import os, helper
RATE = 1
MODE = "fast"
dask = helper.Client()
dask.run(helper.prepare, MODE)
class Model: ...
scale = lambda x: 2 * x
with dask:
    def fit(x):
        return x * RATE
    print(sorted([1], key=lambda r: r.score))
"""


class User:
    """In a project, at a terminal. The test plays the job's supervisor."""

    def __init__(self, simulation):
        self.simulation = simulation

    def types(self, command, *words, code=0):
        state = ["--state-directory", str(self.simulation.state)]
        result = CliRunner().invoke(main, [command, *state, *map(str, words)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def book(self, script=SCRIPT, *flags, args=()):
        Path("script.py").write_text(script)
        usual = ["--backend", self.simulation.system.name, "--reservation", "now", "--walltime", "1h"]
        self.receipt = self.types("submit", *usual, *flags, "script.py", *args)
        self.folder = find(self.simulation.state, "last")

    def status(self):
        return json.loads(self.types("status", "--json", "last"))[0]

    def choose(self):
        """The snapshot that the supervisor takes, what its results rest on, and why not the earlier ones."""
        folder, number = self.folder, self.folder.history().current.number
        history = admission.settle_code(folder, number, folder.journal("supervisor"))
        self.version = history.code_version(number)
        snapshot = Snapshot(folder.code(self.version))
        return snapshot, *validity.results_for(history, number, snapshot, folder.request)

    def start(self, saved=0):
        (self.job,) = self.simulation.system.live()
        self.job.state, now = "running", self.simulation.now
        _, results, why_not = self.choose()
        terms = {"start": now, "end": now + 3600, "hosts": ["a", "b"], "checkpoint": [0, 0, 0]}
        self.record(events.Started, job_id=self.job.id, results=results, code=self.version, **terms)
        (self.folder.results / results["folder"]).mkdir(exist_ok=True)
        if saved:
            (self.folder.results / results["folder"] / "1-a.index").write_bytes(bytes(ENTRY.size * saved))
        return why_not

    def record(self, kind, **fields):
        self.folder.journal("supervisor").record(kind(attempt=self.folder.history().current.number, **fields))

    def hold(self):
        UpdateLog(self.folder, 1).reopen()
        until = self.simulation.now + 600
        self.record(events.Held, code=self.version, until=until, reason="It failed.", exit_code=1)

    def end(self, status, **fields):
        number, journal = self.folder.history().current.number, self.folder.journal("supervisor")
        journal.record(events.Verdict(attempt=number, status=Status(status), **fields))
        journal.record(events.Ended(attempt=number))
        self.job.state = "failed"


@pytest.fixture
def user(simulated_slurm, monkeypatch, tmp_path):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("helper.py").write_text("")
    Path("settings.yaml").write_text("old")
    # The look-up of imports starts an interpreter, and has its own tests.
    monkeypatch.setattr("dask_oarnight.checks.code_check._Check._ask_interpreter", lambda *_: {})
    return User(simulated_slurm)


def edit(old, new, name="script.py"):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def frozen_script(snapshot):
    return Path(snapshot.frozen(snapshot.program.script)).read_text()


def test_a_mistake_is_warned_of_until_an_update_mends_it_in_the_same_job(user):
    user.book("print(reslt)")
    before = user.status()
    (warning,) = before["warnings"]
    assert warning.startswith(
        f"script.py, line 1: undefined name 'reslt'. After a fix: oarnight update {before['id']}"
    )
    assert f"WARNING: {warning}" in user.receipt
    edit("reslt)", "1")
    assert "line 1: SyntaxError" in user.types("update", "last", code=2)
    edit("1", "rslt)")
    assert "WARNING: script.py, line 1: undefined name 'rslt'" in user.types("update", "last")
    edit("rslt", "1")
    assert "version 3" in user.types("update", "last")
    assert user.status() == before | {"warnings": []}
    assert (frozen_script(user.choose()[0]), len(user.simulation.system.jobs)) == ("print(1)", 1)


def test_a_queued_run_is_updated_and_one_that_runs_or_has_ended_is_told_what_to_do(user, capsys):
    user.book("", "--max-attempts", 2)
    user.start()
    assert "oarnight cancel" in user.types("update", "last", code=1)
    user.end("INTERRUPTED")
    assert Run(user.folder).update().status == "QUEUED"
    assert "Updated run" in capsys.readouterr().out
    user.types("deploy")
    user.start()
    user.end("COMPLETED")
    assert "resume --update-code" in user.types("update", "last", code=1)
    story = user.types("status", "last")
    assert story.index("Code: version 1") < story.index("Attempt 2") < story.index("Code: version 2")


@pytest.mark.parametrize("step", ["freeze", "offer", "record"])
def test_a_job_that_starts_during_an_update_runs_the_code_that_the_user_is_told(user, monkeypatch, step):
    user.book("'old'")
    edit("old", "new")
    target = {
        "freeze": "dask_oarnight.freezing.snapshot.freeze",
        "offer": "dask_oarnight.runs.update_log.UpdateLog.offer",
        "record": "dask_oarnight.runs.journal.Journal.record",
    }[step]

    def start_first(*arguments):
        patch.undo()
        user.start()
        return pkgutil.resolve_name(target)(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(target, start_first)
        answer = user.types("update", "last", code=0 if step == "record" else 1)
    ran = frozen_script(Snapshot(user.folder.code(user.folder.history().current.started.code)))
    assert ran == ("'new'" if step == "record" else "'old'")
    assert ("which runs this version now" if step == "record" else "started with the old code") in answer
    assert user.folder.history().code_version(2) == user.version


def test_both_sides_of_a_real_race_agree(user):
    user.book()
    for attempt in range(1, 80):
        log, gate, taken = UpdateLog(user.folder, attempt), threading.Barrier(2), []
        supervisor = threading.Thread(target=lambda: (gate.wait(), taken.extend(log.close())))  # noqa: B023
        supervisor.start()
        gate.wait()
        offered = [events.Updated(attempt=attempt, code=code) for code in (2, 3, 4)]
        accepted = [update for update in offered if log.offer(update)]
        supervisor.join()
        assert taken == accepted


@pytest.mark.parametrize(
    ("old", "new", "name", "cause"),
    [
        ("r.score", "r.real", "script.py", None),
        ("RATE = 1", "# A remark.\n\nRATE = 2\nprint(os.environ['HOME'])", "script.py", None),
        ("x * RATE", "x + RATE", "script.py", "function fit"),
        ("2 * x", "3 * x", "script.py", "function scale"),
        ("Model:", "Model(int):", "script.py", "class Model"),
        ("os, helper", "os, re, helper", "script.py", "the imports"),
        # The night sees what these do to the workers.
        ("fast", "slow", "script.py", None),
        ("", "pass", "helper.py", "helper.py"),
        ("old", "new", "settings.yaml", "settings.yaml"),
    ],
)
def test_which_updates_keep_the_results(user, old, new, name, cause):
    user.book()
    user.start(saved=7)
    user.hold()
    edit(old, new, name)
    os.utime(name, (user.simulation.now + 1,) * 2)
    user.simulation.pass_time(2)
    answer = user.types("update", "last")
    if cause:
        told = answer.partition("Updated run")[0]
        assert f"(7) are set aside and computed again, since this changed: {cause}" in told
        assert "--keep-results" in told
    else:
        assert "are kept" in answer
    assert user.choose()[2] == (cause and "Earlier results are not reused: the code changed.")


def test_the_users_word_keeps_them_and_outlasts_a_typo_but_no_other_change(user):
    user.book()
    user.start(saved=1)
    user.end("FAILED", exit_code=1)
    edit("x * RATE", "RATE * x")
    answer = user.types("resume", "--update-code", "last")
    assert answer.index("set aside") < answer.index("Booked run")
    assert "are kept" in user.types("update", "--keep-results", "last")
    edit("r.score", "r")
    assert "are kept" in user.types("update", "last")
    assert user.start() is None
    user.end("FAILED", exit_code=1)
    edit("RATE * x", "x")
    assert "function fit" in user.types("resume", "--update-code", "last")
    assert "the code changed" in user.start()


def test_a_file_that_the_run_wrote_is_no_change_of_code(user):
    user.book()
    user.start(saved=1)
    Path("results.json").write_text("{}")
    os.utime("results.json", (user.simulation.now,) * 2)
    user.hold()
    assert "are kept" in user.types("update", "last")
    assert user.choose()[2] is None


def test_a_run_grows_and_keeps_its_results_and_a_refusal_changes_nothing(user):
    user.book()
    user.start(saved=1)
    user.end("TIMED_OUT")
    assert "not enough resources" in user.types("resume", "--nodes", 99, "last", code=1)
    assert "walltime: 'soon' is not a duration" in user.types("resume", "--walltime", "soon", "last", code=2)
    with pytest.raises(BadInput, match="memory"):
        Run(user.folder).resume(memory=3)
    assert RunFolder(user.folder.path).request == user.folder.request
    Run(user.folder).resume(walltime=2, nodes=2, memory="100MiB")
    (job,) = user.simulation.system.live()
    assert {"--nodes=2", "--mem=100M"} <= set(job.words)
    booked = user.folder.history().current.booked
    assert (booked.end - booked.start, RunFolder(user.folder.path).request.walltime) == (7200, 7200)
    assert user.start() is None
    with pytest.raises(Refused, match="is RUNNING"):
        Run(user.folder).resume(nodes=3)


@pytest.mark.parametrize(
    ("ending", "progress", "work", "flags"),
    [
        ("TIMED_OUT", {"done": 80, "saved": 80}, "20 of 100 tasks, which need about 15 min", ""),
        ("TIMED_OUT", {"done": 60, "saved": 10, "reused": 50}, "which need about 4 h", "--walltime 6h "),
        ("TIMED_OUT", {"done": 80}, "all start again: about 1 h 15", "--walltime 94m "),
        ("TIMED_OUT", {"done": 0}, "None finished", "--walltime 120m "),
        ("TIMED_OUT", {"done": 99, "saved": 99}, "need more than 40 min: one had", "--walltime 80m "),
        ("FAILED", {}, "", "--update-code "),
        ("INTERRUPTED", {}, "", ""),
        ("CANCELLED", {}, "", ""),
    ],
)
def test_each_ending_ends_with_the_next_command(user, ending, progress, work, flags):
    user.book()
    user.start()
    files.publish_json(user.folder.progress_file(1), {"total": 100} | progress)
    user.simulation.pass_time(3600)
    user.end(ending, exit_code=int(ending == "FAILED") or None, longest_task=2400 * ("one had" in work))
    command = f"oarnight resume {flags}{user.folder.id} --state-directory {user.simulation.state}\n"
    for output in (user.types("status", "last"), user.types("wait", "last", code=1)):
        assert output.endswith(command)
        assert work in " ".join(output.split())


def test_arguments_tell_variants_apart(user, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    for rate in ("0.1", "a b\n\x1b[2J"):
        user.book(args=["--rate", rate])
    assert user.status()["arguments"] == ["--rate", "a b\n\x1b[2J"]
    _, newer, older = user.types("status").splitlines()
    assert (newer.endswith(r"--rate 'a b\n\x1b[2J'"), older.endswith("--rate 0.1")) == (True, True)
    assert "Arguments: --rate 'a b" in user.types("status", "last")
    monkeypatch.setenv("COLUMNS", "70")
    lines = user.types("status").splitlines()
    assert (lines[-1], max(map(len, lines)) <= 70) == ("  --rate 0.1", True)
    # As an earlier release stored it.
    files.publish_json(
        user.folder.record_file, files.read_json(user.folder.record_file) | {"arguments": None}
    )
    assert user.status()["arguments"][0] == "--rate"
