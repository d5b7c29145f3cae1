"""One run through random orders of events, with two onlookers and a batch system that fails or lies."""

import re
import shutil
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.simulation import FAULTS

from dask_oarnight.backends.base import Job
from dask_oarnight.booking import backlog
from dask_oarnight.booking.booker import Booker
from dask_oarnight.control import actions, changing, new_code
from dask_oarnight.control.revision import Revision
from dask_oarnight.errors import BackendDown, OARNightError, Refused
from dask_oarnight.night.supervisor import admission
from dask_oarnight.runs import events, files
from dask_oarnight.runs.states import LIVE
from dask_oarnight.runs.update_log import UpdateLog
from dask_oarnight.tracking.onlooker import Onlooker
from dask_oarnight.tracking.refresh import refresh_status

MAX_ATTEMPTS = 2
# Both batch systems take these words for a limit on the user's jobs.
LIMIT = "QOSMaxSubmitJobPerUserLimit: you cannot have more than 1 waiting advance reservations."
# What befalls the Nth batch command of a step: a fault, with or without its effect, or a second onlooker's look.
MISHAPS = [(fault, has_effect) for fault in FAULTS for has_effect in (False, True)] + ["rival"]
mishaps = st.sampled_from([None] * 12 + [(position, mishap) for position in range(4) for mishap in MISHAPS])


def forget(folder):
    for place in (folder.events, folder.claims, folder.attempts):
        shutil.rmtree(place)
        place.mkdir()
    files.publish_json(folder.request_file, folder.request.to_json() | {"nodes": "1"})
    folder.reread()


class OneRun(RuleBasedStateMachine):
    def __init__(self, simulation, folder):
        super().__init__()
        self.simulation, self.folder = simulation, folder
        self.system = simulation.system = type(simulation.system)()
        forget(folder)
        self.admitted, self.resumes = [], 0
        # The version of the code that the user was last told would run.
        self.promised = 1
        self.is_cancelled = self.has_hidden_a_job = False

    def arrange(self, plan):
        first = len(self.simulation.calls) + 1

        def decide(words):
            if not plan or len(self.simulation.calls) != first + plan[0]:
                return None
            if plan[1] == "rival":
                refresh_status(self.folder)
                return None
            # An empty list of jobs cannot be told from the truth.
            self.has_hidden_a_job |= plan[1][0] == "nothing" and bool(
                self.folder.history().current.unanswered
            )
            return plan[1]

        self.simulation.fault = decide

    def live(self, folder=None):
        return [job for job in self.system.live() if (folder or self.folder).id in job.name]

    def jobs(self, state, folder=None):
        return [job for job in self.live(folder) if job.state == state]

    @initialize(plan=mishaps)
    def book(self, plan):
        self.arrange(plan)
        with suppress(BackendDown), self.folder.claim():
            Booker(self.folder, self.folder.journal("day")).book_now()

    @rule(position=st.sampled_from([0, -1]))
    def start(self, position):
        if waiting := self.jobs("waiting"):
            job = waiting[position]
            if self.simulation.start(self.folder, job):
                assert not self.is_cancelled
                self.admitted.append(job)
                nodes = re.search(r"nodes=(\d+)", " ".join(job.words))[1]
                assert self.has_hidden_a_job or int(nodes) == self.folder.request.nodes.least
                assert self.choose_code(job) == self.promised

    def choose_code(self, job):
        number = int(job.name.rpartition(".")[2])
        return admission.settle_code(self.folder, number, self.folder.journal("supervisor")).code_version(
            number
        )

    @rule()
    def hold(self):
        attempt = self.folder.history().current
        if self.jobs("running") and attempt.started and not attempt.hold:
            UpdateLog(self.folder, attempt.number).reopen()
            held = events.Held(
                attempt=attempt.number, code=self.promised, until=attempt.end, reason="A typo."
            )
            self.folder.journal("supervisor").record(held)

    @rule(plan=mishaps)
    def update(self, plan):
        self.arrange(plan)
        before, jobs = self.folder.history().current, len(self.system.jobs)
        with suppress(Refused):
            history = new_code.update(self.folder, keep_results=False)[0].history
            assert history.code_version(history.current.number) > self.promised
            self.promised = history.code_version(history.current.number)
            for job in self.jobs("running"):
                assert before.hold
                assert self.choose_code(job) == self.promised
        assert len(self.system.jobs) == jobs

    @rule(plan=mishaps, is_at_limit=st.booleans(), may_give_up=st.booleans())
    def change(self, plan, is_at_limit, may_give_up):
        self.arrange(plan)
        nodes, held = self.folder.request.nodes.least, self.folder.history().current.job_id
        was_waiting = any(job.id == held for job in self.jobs("waiting"))
        self.system.rule = lambda words: LIMIT if is_at_limit and self.live() else None
        try:
            changing.change(self.folder, Revision.of({"nodes": 3 - nodes}), may_give_up)
            assert self.folder.request.nodes.least == 3 - nodes
        except (Refused, BackendDown):
            assert self.folder.request.nodes.least == nodes
            if was_waiting and not (is_at_limit and may_give_up):
                assert (self.folder.history().current.job_id, self.system.jobs[held].state) == (
                    held,
                    "waiting",
                )
        finally:
            self.system.rule = lambda words: None
        # A fault may leave the old job or the new one behind. At most one of them runs.
        self.has_hidden_a_job |= bool(plan) and plan[1] != "rival" and was_waiting

    @rule(ending=st.sampled_from([None, "INTERRUPTED", "COMPLETED", "FAILED"]), plan=mishaps)
    def end(self, ending, plan):
        self.arrange(plan)
        for job in self.jobs("running"):
            self.simulation.end(self.folder, job, ending)

    @rule()
    def kill_unnoticed(self):
        for job in self.jobs("running"):
            job.state = "killed"

    @rule(plan=mishaps)
    def look(self, plan):
        self.arrange(plan)
        refresh_status(self.folder)

    @rule()
    def look_from_another_cluster(self):
        self.arrange(None)
        elsewhere = self.simulation.system = type(self.system)("two")
        for _ in self.system.jobs:
            elsewhere.jobs[elsewhere._add("a stranger's", [])].state = "deleted"
        refresh_status(self.folder)
        self.simulation.system = self.system
        assert not elsewhere.live()

    @rule(plan=mishaps)
    def deploy(self, plan):
        self.arrange(plan)
        self.simulation.pass_time(70)
        backlog.deploy(self.simulation.state, [])

    @rule(plan=mishaps)
    def cancel(self, plan):
        self.arrange(plan)
        with suppress(BackendDown):
            actions.cancel(self.folder)
            assert self.has_hidden_a_job or not self.live()
        self.is_cancelled = bool(self.folder.history().current.cancelled)

    @rule(plan=mishaps)
    def resume(self, plan):
        self.arrange(plan)
        with suppress(Refused):
            with suppress(BackendDown):
                actions.resume(self.folder, actions.Resumption())
            self.resumes, self.is_cancelled = self.resumes + 1, False

    @invariant()
    def never_two_jobs(self):
        assert len(self.jobs("running")) <= 1
        assert self.has_hidden_a_job or len(self.live()) <= 1

    @invariant()
    def no_more_attempts_than_allowed(self):
        assert len(self.admitted) <= MAX_ATTEMPTS + self.resumes
        assert len({job.name for job in self.admitted}) == len(self.admitted)

    @invariant()
    def nothing_final_from_doubt(self):
        for attempt in self.folder.history().jobs:
            if self.system.jobs[attempt.job_id].is_live and not attempt.cancelled:
                assert attempt.status in LIVE

    def teardown(self):
        """With the batch system well again, the run ends and leaves no job."""
        for _ in range(2 * MAX_ATTEMPTS + 2):
            self.start(0)
            self.end("COMPLETED", None)
            self.deploy(None)
            if not self.live() and self.folder.history().status not in LIVE:
                return
        pytest.fail(f"The run is {self.folder.history().status}, with jobs {self.system.live()}.")


class FollowedRun(OneRun):
    """The same, with a second run after it, whose job may start at any moment."""

    def __init__(self, simulation, folder, follower):
        super().__init__(simulation, folder)
        self.follower, self.followed = follower, []
        forget(follower)

    @initialize(plan=mishaps, then=mishaps)
    def book(self, plan, then):
        super().book(plan)
        self.arrange(then)
        with suppress(BackendDown), self.follower.claim():
            Booker(self.follower, self.follower.journal("day")).book_now()

    def arrange(self, plan):
        # An empty list may also hide a job that the follower has given back.
        self.has_hidden_a_job |= bool(plan) and plan[1][0] == "nothing"
        super().arrange(plan)

    @rule(plan=mishaps)
    def start_follower(self, plan):
        self.arrange(plan)
        for job in self.jobs("waiting", self.follower)[:1]:
            if self.simulation.start(self.follower, job):
                assert self.folder.history().status == "COMPLETED"
                self.followed.append(job)
                self.simulation.end(self.follower, job, "COMPLETED")

    @invariant()
    def the_follower_has_one_job_and_runs_once(self):
        assert self.has_hidden_a_job or len(self.live(self.follower)) <= 1
        assert len(self.followed) <= 1

    def teardown(self):
        """The follower runs if the other has completed. Else it holds no job, and waits or is cancelled."""
        super().teardown()
        for _ in range(3):
            self.start_follower(None)
            self.deploy(None)
        assert not self.system.live()
        status, other = self.follower.history().status, self.folder.history().status
        expected = {"COMPLETED": "COMPLETED", "CANCELLED": "CANCELLED"}.get(other, "QUEUED")
        assert status == expected or (status == "CANCELLED" and self.resumes)


@pytest.fixture
def tmp_path(memory_path):
    return memory_path


@pytest.fixture
def drive(simulated, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    # No supervisor runs here, so none stops cleanly.
    monkeypatch.setattr(actions, "_CLEAN_STOP", 0)
    folder = simulated.book(max_attempts=MAX_ATTEMPTS)

    def drive(followed=False, **options):
        machine = partial(OneRun, simulated, folder)
        if followed:
            machine = partial(FollowedRun, simulated, folder, simulated.book(after=folder.id))
        chosen = settings(max_examples=100 if followed else 500, stateful_step_count=8, **options)
        run_state_machine_as_test(machine, settings=chosen)

    return drive


@pytest.mark.long
def test_500_histories(drive):
    drive()


def test_100_histories_with_a_follower(drive):
    drive(followed=True)


def test_the_histories_find_a_follower_that_starts_too_soon(drive, monkeypatch):
    monkeypatch.setattr("dask_oarnight.tracking.predecessors.awaited", lambda *_: [])
    with pytest.raises(AssertionError):
        drive(followed=True, phases=[Phase.generate], report_multiple_bugs=False)


def trust_any_cluster(monkeypatch):
    monkeypatch.setattr(Onlooker, "_weigh", lambda self, history, answer: answer)


def take_a_failure_for_an_ending(monkeypatch):
    ask = Onlooker.jobs

    def jobs(self, histories):
        try:
            return ask(self, histories)
        except OARNightError:
            return [Job.forgotten(history.current.job_id, "It") for history in histories]

    monkeypatch.setattr(Onlooker, "jobs", jobs)


@pytest.mark.parametrize("put_back", [trust_any_cluster, take_a_failure_for_an_ending])
def test_the_histories_find_a_fault(drive, monkeypatch, put_back):
    put_back(monkeypatch)
    with pytest.raises(AssertionError):
        drive(phases=[Phase.generate], report_multiple_bugs=False)
