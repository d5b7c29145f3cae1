"""A batch system, a clock and a night's events, all in this process, for faults that cannot be provoked at will.

Answers take the form of real ones: see ``tests/fixtures/answers``. No job runs: the test plays the supervisor.
"""

import io
import json
import re
import subprocess
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from dask_oarnight import cli
from dask_oarnight.backends import base
from dask_oarnight.booking import backlog
from dask_oarnight.booking.submission import LocalSubmission
from dask_oarnight.freezing.program import Program
from dask_oarnight.night.supervisor import admission
from dask_oarnight.options import config
from dask_oarnight.planning.calendar import named_zone
from dask_oarnight.planning.durations import parse_duration
from dask_oarnight.runs import events
from dask_oarnight.runs.states import Status

ANSWERS = Path(__file__).parents[1] / "fixtures/answers"
FAULTS = {
    "fail": (1, "", "The server is having a bad day\n"),
    "hang": None,
    "nothing": (0, "", ""),
    "nonsense": (0, "<h1>Maintenance | tonight</h1>\n", ""),
}


@cache
def captures(version):
    return json.loads((ANSWERS / f"{version}.json").read_text())


def captured(version, title, position=0):
    """Status, output and errors."""
    return tuple(captures(version)[title]["calls"][position][1:])


@dataclass
class SimulatedJob:
    id: str
    name: str
    words: list
    # "waiting" or "running", or how it ended: "failed", "killed" or "deleted".
    state: str = "waiting"

    @property
    def is_live(self):
        return self.state in ("waiting", "running")


class BatchSystem:
    def __init__(self, identity="one"):
        self.identity, self.jobs = identity, {}
        # Returns the words with which the site refuses a submission.
        self.rule = lambda words: None

    def live(self, hooks=False):
        return [job for job in self.jobs.values() if job.is_live and job.name.startswith("after.") == hooks]

    def _add(self, name, words):
        job = SimulatedJob(str(len(self.jobs) + 1), name, words)
        self.jobs[job.id] = job
        return job.id

    def _delete(self, jobs):
        for job in jobs:
            job.state = "deleted" if job.is_live else job.state
        return 0, "", ""


class Slurm(BatchSystem):
    name, version = "slurm", "slurm-24.11"

    def __init__(self, identity="one"):
        super().__init__(identity)
        self.forgotten = set()

    def sbatch(self, *words):
        if refusal := self.rule(words):
            return 1, "", f"sbatch: error: {refusal}\n"
        name = next(word for word in words if word.startswith("--job-name=")).partition("=")[2]
        return 0, self._add(name, words) + "\n", ""

    def squeue(self, *words):
        lines = []
        for job in self.jobs.values():
            if job.id not in self.forgotten and (job.is_live or "--states=all" in words):
                listing = captured(self.version, job.state)[1]
                own = captures(self.version)[job.state]["job_id"]
                cells = next(line for line in listing.splitlines() if line.startswith(f"{own}|")).split("|")
                lines.append("|".join([job.id, *cells[1:-1], job.name]) + "\n")
        return 0, "".join(lines), ""

    def sinfo(self, *_):
        return captured(self.version, "planning")

    def sacct(self, *_):
        return 1, "", "Slurm accounting storage is disabled\n"

    def scontrol(self, *words):
        if "config" in words:
            return 0, f"ClusterName             = {self.identity}\n", ""
        job_id = words[-1]
        is_known = job_id in self.jobs.keys() - self.forgotten
        return (0, f"JobId={job_id}\n", "") if is_known else captured(self.version, "absent", 1)

    def scancel(self, *words):
        if "--batch" in words:
            return 0, "", ""
        waiting = [job for job in self.jobs.values() if job.state == "waiting"]
        by_name = [job for job in waiting if f"--name={job.name}" in words]
        return self._delete([*by_name, *(job for job in self.jobs.values() if job.id in words)])


class Oar(BatchSystem):
    name, version = "oar", "oar-2.6.1"

    def oarsub(self, *words):
        if refusal := self.rule(words):
            return 254, "", f"[ADMISSION RULE] Error: {refusal}\n"
        return 0, f"OAR_JOB_ID={self._add(words[words.index('--name') + 1], words)}\n", ""

    def oarstat(self, *words):
        if "-V" in words:
            return captured(self.version, "version")
        if "--gantt" in words:
            return 0, json.dumps({"resources": self._resources(), "jobs": self._planning()}), ""
        chosen = [job for job in self.jobs.values() if (job.id in words if "-j" in words else job.is_live)]
        records = {job.id: self._record(job) for job in chosen}
        if "-s" in words:
            return 0, json.dumps({job_id: record["state"] for job_id, record in records.items()}), ""
        return 0, json.dumps(records) if records else "", ""

    def _planning(self):
        return {}

    def _record(self, job):
        (record,) = json.loads(captured(self.version, job.state)[1]).values()
        return record | {"name": job.name}

    def oarnodes(self, *words):
        if "MIN(resource_id)" in words[-1]:
            return 0, captured(self.version, "identity")[1].replace("alpha-1", self.identity), ""
        if re.search(r"\bcluster=alpha|^alpha$", words[-1]):
            return 0, "{}", ""
        return 0, json.dumps(self._resources()), ""

    def _resources(self):
        """Each core has a GPU."""
        return [
            core | {"gpu": core["core"]}
            for core in json.loads(captured(self.version, "planning")[1])["resources"]
        ]

    def oardel(self, *words):
        return (0, "", "") if "-s" in words else self._delete([self.jobs[words[0]]])


class PlannedOar(Oar):
    """With the testbed's nodes, other users' bookings, and OAR's verdicts on reservations."""

    hosts = ("alpha-1", "alpha-2", "alpha-3", "beta-1", "beta-2", "gamma-1")
    # OAR keeps this many seconds between two jobs of a node.
    gap = 61

    def __init__(self, identity="one"):
        super().__init__(identity)
        # As (hosts, start, end).
        self.bookings = []

    def hold(self, hosts, start, hours):
        self.bookings.append((hosts, int(start.timestamp()), int(start.timestamp()) + hours * 3600))

    def limit_reservations(self, most):
        def rule(words):
            waiting = [job for job in self.live() if job.state == "waiting" and "-r" in job.words]
            if "-r" in words and len(waiting) >= most:
                return f"you cannot have more than {most} waiting advance reservations."
            return None

        self.rule = rule

    def oarsub(self, *words):
        if "-r" in words and (free := self._end_of_conflict(words)):
            verdict = f"This reservation could run at {datetime.fromtimestamp(free, named_zone(None)):%F %T}"
            return 10, f"OAR_JOB_ID=0\nReservation not valid --> KO ({verdict})\n", ""
        return super().oarsub(*words)

    def _end_of_conflict(self, words):
        start, end = reserved_window(words)
        in_the_way = [
            booking for booking in self.bookings if booking[1] < end and start < booking[2] + self.gap
        ]
        taken = {host for hosts, _, _ in in_the_way for host in hosts}
        wanted = int(re.search(r"nodes=(\d+)", words[words.index("-l") + 1])[1])
        if wanted > len(self.hosts) - len(taken):
            return max(end for _, _, end in in_the_way) + self.gap
        return None

    def oarnodes(self, *words):
        if cluster := re.search(r"cluster='(\w+)'", words[-1]):
            return 0, json.dumps([core for core in self._resources() if core["cluster"] == cluster[1]]), ""
        return super().oarnodes(*words)

    def _resources(self):
        """Each node has one core."""
        return [
            {"resource_id": number, "network_address": host, "cluster": host[:-2], "state": "Alive"}
            for number, host in enumerate(self.hosts, 1)
        ]

    def _planning(self):
        usual = {"state": "Waiting", "user": "bob", "submission_time": 0}
        return {
            number: {
                **usual,
                "start_time": start,
                "walltime": end - start,
                "resource_id": [self.hosts.index(host) + 1 for host in hosts],
            }
            for number, (hosts, start, end) in enumerate(self.bookings, 1000)
        }


def reserved_window(words):
    """The start and the end that these arguments of oarsub ask for."""
    start = datetime.fromisoformat(words[words.index("-r") + 1]).replace(tzinfo=named_zone(None)).timestamp()
    return start, start + parse_duration(words[words.index("-l") + 1].rpartition("walltime=")[2])


class Simulation:
    """A user, their state directory, and the cluster that they are logged in to."""

    def __init__(self, monkeypatch, directory, system):
        self.system, self.state, self.calls = system, directory / "state", []
        # Given each command. It returns a name from FAULTS, and whether the command has its effect all the same.
        self.fault = lambda words: None
        self.now = datetime(2027, 1, 5, 14).timestamp()
        self.script = directory / "script.py"
        self.script.touch()
        monkeypatch.setattr(time, "time", self._tick)
        monkeypatch.setattr(time, "monotonic", self._tick)
        monkeypatch.setattr(time, "sleep", self.pass_time)
        fake = SimpleNamespace(**vars(subprocess) | {"Popen": self._start})
        monkeypatch.setattr(base, "subprocess", fake)
        monkeypatch.setattr("shutil.which", lambda name, **_: name if hasattr(self.system, name) else None)
        monkeypatch.setattr("socket.getfqdn", lambda: "frontend")
        monkeypatch.setattr("dask_oarnight.backends.oar.OarBackend.hook_problem", lambda *_: None)
        monkeypatch.setattr(backlog, "subprocess", SimpleNamespace(run=lambda *_, **__: None))

    def _tick(self):
        self.now += 0.001
        return self.now

    def pass_time(self, seconds):
        self.now += seconds

    def _start(self, words, **_):
        self.calls.append(words)
        fault, has_effect = self.fault(words) or (None, True)
        answer = getattr(self.system, words[0])(*words[1:]) if has_effect else None
        answer = FAULTS[fault] if fault else answer

        def communicate(_, timeout):
            if answer is None:
                self.pass_time(timeout)
                raise subprocess.TimeoutExpired(words, timeout)
            return answer[1:]

        return SimpleNamespace(communicate=communicate, kill=lambda: None, returncode=answer and answer[0])

    def book(self, **options):
        usual = {"reservation": "now", "walltime": "1h", "max_attempts": 2, "snapshot": False}
        resolved = config.resolve(
            usual | options | {"backend": self.system.name, "state_directory": self.state}
        )
        # The script imports nothing, and listing the installed packages would be a third of a test's time.
        program = replace(Program.of_script(self.script), package_path=[])
        return LocalSubmission(resolved, program).book().folder

    def oarnight(self, command, *words, code=0):
        """Run a command in this process. ``code`` is the status to expect."""
        output, errors = io.StringIO(), io.StringIO()
        with redirect_stdout(output), redirect_stderr(errors), pytest.raises(SystemExit) as ending:
            cli.main([command, "--state-directory", str(self.state), *map(str, words)])
        assert ending.value.code == code, output.getvalue() + errors.getvalue()
        return SimpleNamespace(stdout=output.getvalue(), stderr=errors.getvalue())

    def json(self, command, *words):
        return json.loads(self.oarnight(command, "--json", *words).stdout)

    def submit(self, *flags, code=0):
        return self.oarnight("submit", "--no-snapshot", *flags, self.script, code=code)

    def moment(self, days, hour, minute=0):
        """On the site's clock, that many days after the day on which the simulation began."""
        return datetime(2027, 1, 5 + days, hour, minute, tzinfo=named_zone(None))

    def start(self, folder, job):
        """Whether the job's supervisor takes its attempt."""
        number, job.state = int(job.name.rpartition(".")[2]), "running"
        if admission.refusal(folder, number, job.id):
            job.state = "failed"
            return False
        journal = folder.journal("supervisor")
        admission.overrule(journal, folder.history().attempt(number))
        started = {"start": self.now, "end": self.now + 3600, "hosts": ["node"], "checkpoint": [0, 0, 0]}
        journal.record(events.Started(attempt=number, job_id=job.id, **started))
        return True

    def end(self, folder, job, status=None):
        """With no status, the job is killed. Then its hook runs, if it has one."""
        if status:
            journal, number = folder.journal("supervisor"), int(job.name.rpartition(".")[2])
            journal.record(events.Verdict(attempt=number, status=Status(status)))
            journal.record(events.Ended(attempt=number, reported=True))
        job.state = "failed" if status else "killed"
        hooks = [
            hook for hook in self.system.live(hooks=True) if f"--dependency=afterany:{job.id}" in hook.words
        ]
        for hook in hooks:
            hook.state = "failed"
        if hooks or "--notify" in job.words:
            backlog.wake(folder, [job.id, job.name, "END"])
        elif status:
            backlog.wake(folder, [])
