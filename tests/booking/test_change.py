"""``change`` and ``again``, against a batch system in this process."""

import io
import re
import threading
from pathlib import Path

import pytest
from support.simulation import PlannedOar, reserved_window

from dask_oarnight import Run
from dask_oarnight.errors import BadInput, JobAtStake
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs import claims, launcher
from dask_oarnight.runs.folder import RunFolder, find, own_runs


class FullOar(PlannedOar):
    """The user's own reservations take nodes too."""

    def __init__(self):
        super().__init__()
        self.taken = {}

    def _own(self):
        return {job.id: self.taken[job.id] for job in self.live()}

    def oarsub(self, *words):
        if refusal := self.rule(words):
            return 254, "", f"[ADMISSION RULE] Error: {refusal}\n"
        others, self.bookings = self.bookings, [*self.bookings, *self._own().values()]
        answer, (start, end) = super().oarsub(*words), reserved_window(words)
        if not answer[0]:
            busy = {
                host for hosts, first, last in self.bookings if first < end and start < last for host in hosts
            }
            free = [host for host in self.hosts if host not in busy]
            self.taken[str(len(self.jobs))] = (free[: size_of(words)], int(start), int(end))
        self.bookings = others
        return answer

    def _planning(self):
        others, self.bookings = self.bookings, [*self._own().values(), *self.bookings]
        records, self.bookings = super()._planning(), others
        return dict(zip([*self._own(), *range(1000, 1000 + len(others))], records.values(), strict=True))


def size_of(words):
    return int(re.search(r"nodes=(\d+)", " ".join(words))[1])


@pytest.fixture
def site(simulated_oar, monkeypatch):
    simulated_oar.system = FullOar()
    monkeypatch.setattr("sys.stdin", io.StringIO())
    return simulated_oar


def tonight(site, **options):
    return site.book(**{"reservation": "tonight", "walltime": None, "nodes": 2} | options)


def held(site):
    return {job.id: size_of(job.words) for job in site.system.live()}


def test_the_new_job_is_booked_before_the_old_one_goes(simulated):
    run = simulated.book(reservation="+5h")
    (old,) = simulated.system.live()
    simulated.calls.clear()
    found = simulated.json("change", run.id, "--nodes", 2, "--walltime", "2h")
    (new,) = simulated.system.live()
    order = [words[0] for words in simulated.calls if words[0] in ("oarsub", "sbatch", "oardel", "scancel")]
    assert (order[0] in ("oarsub", "sbatch"), order[-1] in ("oardel", "scancel")) == (True, True)
    assert (found["id"], [attempt["job_id"] for attempt in found["attempts"]]) == (run.id, [new.id])
    assert (size_of(new.words), RunFolder(run.path).request.walltime) == (2, 7200)
    assert (simulated.start(run, old), simulated.start(run, new)) == (False, True)


def test_options_of_the_night_and_arguments_keep_the_job(site):
    run = tonight(site)
    frozen_at = (run.code(1) / "manifest.json").stat().st_mtime_ns
    variables = launcher.stored_variables(run)
    flags = ["--max-attempts", 5, "--name", "other", "--job-script-prologue", "module load x"]
    assert "It keeps job 1" in site.oarnight("change", run.id, *flags, "--", "--lr", "0.5").stdout
    run.reread()
    assert (held(site), run.record.max_attempts, run.record.name) == ({"1": 2}, 5, "other")
    assert Snapshot(run.code(1)).program.argv[1:] == run.arguments == ["--lr", "0.5"]
    assert (run.code(1) / "manifest.json").stat().st_mtime_ns == frozen_at
    assert ("module load x" in run.prologue.read_text(), launcher.stored_variables(run)) == (True, variables)
    assert site.json("results")[0]["lr"] == 0.5


def test_at_the_limit_it_asks_and_what_does_not_fit_is_never_at_stake(site, monkeypatch):
    site.system.limit_reservations(2)
    site.system.hold(["gamma-1", "beta-2"], site.moment(0, 19), 14)
    run, _ = tonight(site), tonight(site, reservation="tomorrow night")
    waiting = tonight(site, reservation="friday night")
    before = run.request_file.read_text()

    refusal = site.oarnight("change", run.id, "--nodes", 5, "--yes", code=1).stderr
    assert ("no room for 5 nodes" in refusal, "keeps job 1" in refusal) == (True, True)
    question = site.oarnight("change", run.id, "--nodes", 4, code=1).stderr
    for words in ("cannot have more than 2", "must give up job 1", "has room for 4 nodes", "--yes"):
        assert words in question
    with pytest.raises(JobAtStake, match="yes=True"):
        Run(run).change(nodes=4)
    assert (held(site), run.request_file.read_text()) == ({"1": 2, "2": 2}, before)

    was_held, delete = [], site.system.oardel
    site.system.oardel = lambda *words: was_held.append(waiting.is_claimed()) or delete(*words)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    site.oarnight("change", run.id, "--nodes", 4)
    assert (held(site), run.history().current.job_id, was_held) == ({"2": 2, "3": 4}, "3", [True])


def test_a_job_that_is_in_its_own_way_goes_only_with_consent(site):
    run = tonight(site, nodes=4)
    assert "must give up job 1" in site.oarnight("change", run.id, "--nodes", 6, code=1).stderr
    assert held(site) == {"1": 4}
    Run(run).change(nodes=6, yes=True)
    assert held(site) == {"2": 6}


def test_if_the_new_job_is_refused_after_all_the_old_window_is_booked_again(site):
    run = tonight(site, nodes=4)
    site.system.rule = lambda words: (
        "6 is too many" if size_of(words) == 6 and not site.system.live() else None
    )
    refusal = site.oarnight("change", run.id, "--nodes", 6, "--yes", code=1).stderr
    assert ("6 is too many" in refusal, "It now has job 2" in refusal, held(site)) == (True, True, {"2": 4})
    assert reserved_window(site.system.jobs["2"].words) == reserved_window(site.system.jobs["1"].words)
    assert RunFolder(run.path).request.nodes.least == 4


@pytest.mark.parametrize("has_effect", [True, False])
def test_a_submission_with_no_answer_is_found_or_leaves_the_old_job(site, has_effect):
    run = tonight(site)
    site.fault = lambda words: ("hang", has_effect) if words[0] == "oarsub" else None
    site.oarnight("change", run.id, "--nodes", 3, code=0 if has_effect else 1)
    assert held(site) == ({"2": 3} if has_effect else {"1": 2})
    assert [run.history().current.job_id] == list(held(site))


def test_a_dated_night_moves_a_booked_run_a_queued_one_and_a_later_attempt(site):
    def start_of(run):
        return run.history().current.start or run.history().current.queued.start

    run = tonight(site)
    site.oarnight("change", run.id, "--reservation", "2027-01-07 night")
    assert start_of(run) == site.moment(2, 19).timestamp()
    site.system.limit_reservations(1)
    queued = tonight(site, reservation="2027-01-08 night")
    site.oarnight("change", queued.id, "--reservation", "2027-01-11 night")
    assert (queued.history().status, start_of(queued)) == ("QUEUED", site.moment(6, 19).timestamp())
    assert queued.history().current.queued.expires > site.moment(6, 19).timestamp()
    site.oarnight("cancel", queued.id)

    site.system.limit_reservations(2)
    site.now = start_of(run)
    site.start(run, job := site.system.live()[0])
    site.end(run, job, "TIMED_OUT")
    assert "has already run with its arguments" in site.oarnight("change", run.id, "--", "x", code=1).stderr
    site.oarnight("change", run.id, "--reservation", "2027-01-12 night")
    assert (run.history().current.number, start_of(run)) == (2, site.moment(7, 19).timestamp())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to change"),
        ({"nodez": 3}, "Did you mean 'nodes'"),
        ({"backend": "local"}, "stays where it is"),
        ({"reservation": "2027-01-03 night"}, "in the past"),
        ({"reservation": "2027-02-30 night"}, "not a date that exists"),
        ({"inputs": "/nowhere"}, "does not exist"),
        ({"args": "--lr 1"}, "must be a list"),
    ],
)
def test_bad_input_changes_nothing(site, options, message):
    run = tonight(site)
    before = run.history().events
    with pytest.raises(BadInput, match=message):
        Run(run).change(**options)
    assert (held(site), run.history().events) == ({"1": 2}, before)


def test_a_run_that_has_started_or_is_in_doubt_is_not_changed(site):
    run = tonight(site)
    site.fault = lambda words: ("fail", False) if words[0] == "oarstat" else None
    assert (
        "not known whether its job still waits"
        in site.oarnight("change", run.id, "--nodes", 3, code=1).stderr
    )
    site.fault, site.system.jobs["1"].state = lambda words: None, "running"
    assert "has started" in site.oarnight("change", run.id, "--", "x", code=1).stderr
    assert (len(site.system.jobs), RunFolder(run.path).arguments) == (1, [])


def test_a_job_that_starts_during_a_change_waits_for_its_outcome(site, monkeypatch):
    at_night = RunFolder((run := tonight(site)).path)
    assert at_night.request.nodes.least == 2
    is_waiting = threading.Event()
    monkeypatch.setattr("time.sleep", lambda _: is_waiting.set())
    monkeypatch.setattr("dask_oarnight.runs.folder._LONGEST_CHANGE", float("inf"))
    supervisor = threading.Thread(target=at_night.await_change)
    with claims.claim(run.changing):
        supervisor.start()
        assert is_waiting.wait(60)
        run.request_file.write_text(run.request_file.read_text().replace('"nodes": "2"', '"nodes": "3"'))
    supervisor.join()
    assert at_night.request.nodes.least == 3


def test_again_books_the_frozen_code_with_nothing_of_the_old_runs_work(site, monkeypatch):
    site.script.write_text("print('booked')")
    monkeypatch.setenv("SETTING", "it's as booked")
    old = tonight(site, snapshot=True, reservation="2027-01-05 night", experiment="e")
    site.start(old, job := site.system.live()[0])
    (old.checkpoint / "weights").touch()
    site.end(old, job, "COMPLETED")
    site.script.unlink()
    monkeypatch.setenv("SETTING", "changed")
    site.pass_time(2 * 86400)

    receipt = site.oarnight("again", old.id, "--nodes", 3, "--", "--seed", 2).stdout
    new = find(site.state, "last")
    assert (new.id != old.id, "has passed" in receipt, held(site)) == (True, True, {"2": 3})
    assert (new.history().current.start, new.record.experiment) == (site.moment(2, 19).timestamp(), "e")
    code = Snapshot(new.code(1))
    assert (Path(code.frozen(code.program.script)).read_text(), code.program.argv[1:]) == (
        "print('booked')",
        ["--seed", "2"],
    )
    assert launcher.stored_variables(new)["SETTING"] == "it's as booked"
    assert old.id not in new.launcher.read_text() + new.prologue.read_text()
    assert (list(new.checkpoint.iterdir()), new.certificate.read_text() == old.certificate.read_text()) == (
        [],
        False,
    )
    assert (old.arguments, RunFolder(old.path).request.nodes.least) == ([], 2)

    site.oarnight("again", old.id, "--nodes", 7, code=1)
    assert len(own_runs(site.state)) == 2
