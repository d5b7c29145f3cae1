"""A batch system for one machine: each job has a detached runner that waits, launches and kills."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dask_oarnight import processes, text
from dask_oarnight.backends.base import CANCEL_SIGNAL, Allocation, Backend, Job, Node, Submission
from dask_oarnight.errors import BackendDown
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period
from dask_oarnight.planning.slots import Availability, NodeSchedule
from dask_oarnight.runs import files
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import Status

_JOB_FILE = "OARNIGHT_LOCAL_JOB"
_MOST_NODES = 64
_CLUSTER_ONLY = (
    *("cluster", "properties", "job_types", "subnets", "queue", "project", "resource_spec"),
    *("job_cpu", "job_mem", "job_extra_directives"),
)
# A job's file is padded to this size, so that it can be rewritten on a full disk.
_JOB_FILE_SIZE = 4096


def _padded(job: dict[str, Any]) -> str:
    return json.dumps(job).ljust(_JOB_FILE_SIZE)


class LocalBackend(Backend):
    """Its nodes are all this machine, and each job is a file in the state directory."""

    name = "local"
    title = "local"
    real_nodes = False

    def __init__(self, state_directory: Path) -> None:
        self._jobs = StatePaths(state_directory).local_jobs

    def site(self) -> str:
        return "local"

    def version(self) -> str:
        return "built in"

    def identity(self) -> str:
        return "local"

    def check(self, request: Request) -> list[str]:
        unused = [name for name in _CLUSTER_ONLY if getattr(request, name)]
        unused += ["notify by mail"] if any(target.startswith("mail:") for target in request.notify) else []
        return [f"A local rehearsal has no use for {', '.join(unused)}."] if unused else []

    def availability(self, request: Request, period: Period, excluded: Collection[str]) -> Availability:
        sizes = request.nodes.by_cluster or ((request.cluster or "local", request.nodes.least),)
        return Availability(
            [
                NodeSchedule(f"{name}-{n}", name, [[]])
                for name, size in sizes
                for n in range(min(size, _MOST_NODES))
            ]
        )

    def header(self, submission: Submission) -> str:
        return f"# {text.count(submission.window.nodes, 'node')} on this machine"

    def submit(self, submission: Submission) -> str:
        job_id, window = os.urandom(3).hex(), submission.window
        self._jobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._jobs / f"{job_id}.json"
        job = {
            "name": submission.name,
            "start": window.start,
            "walltime": window.walltime,
            "host": files.HOST,
        }
        job |= {
            "reserved": window.booking == "reserve",
            "nodes": window.nodes,
            "cores": submission.request.cores,
        }
        files.publish(path, _padded(job | {"command": submission.command, "hook": submission.hook}))
        with open(submission.log, "ab", opener=files.private_opener) as log:
            command = [sys.executable, "-m", "dask_oarnight.backends.local", str(path)]
            started = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self._jobs
            )
        if started.returncode:
            raise BackendDown(f"The local job did not start: {files.tail(submission.log, 1)}")
        return job_id

    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        return {job_id: self._job(job_id) for job_id in job_ids}

    def _job(self, job_id: str) -> Job:
        # In this order: a runner writes its last word before it exits.
        alive = self._runner_pid(job_id) is not None
        path = self._jobs / f"{job_id}.json"
        job = files.read_json(path)
        if not job:
            return Job.unlisted(job_id) if os.path.lexists(path) else Job.forgotten(job_id, "This machine")
        if (alive or job["host"] != files.HOST) and "status" not in job:
            phase = job.get("phase", "waiting")
            return Job(
                job_id, job["name"], phase, job["start"], job["start"] + job["walltime"], job["reserved"]
            )
        reason = job.get("reason", "The local job's process is gone: was the machine restarted?")
        status = Status(job.get("status", "INTERRUPTED"))
        return Job(job_id, job["name"], "ended", job["start"], job.get("ended"), False, status, reason)

    def _runner_pid(self, job_id: str) -> int | None:
        import psutil

        path = self._jobs / f"{job_id}.json"
        with suppress(psutil.Error, KeyError):  # It has ended, or has not started.
            process = psutil.Process(files.read_json(path)["pid"])
            if process.cmdline()[-1:] == [str(path)]:
                return process.pid
        return None

    def own_jobs(self) -> list[Job]:
        jobs = self.query([path.stem for path in self._jobs.glob("*.json")])
        return [job for job in jobs.values() if job.phase != "ended"]

    def forget(self, job_id: str) -> None:
        (self._jobs / f"{job_id}.json").unlink(missing_ok=True)

    def _signal(self, job_id: str, number: int) -> bool:
        with suppress(ProcessLookupError):
            if pid := self._runner_pid(job_id):
                os.kill(pid, number)
                return True
        return False

    def cancel(self, job_id: str) -> None:
        self._signal(job_id, signal.SIGTERM)

    def ask_to_stop(self, job_id: str) -> bool:
        return self._signal(job_id, CANCEL_SIGNAL)

    def hook_problem(self, hook: Sequence[str]) -> str | None:
        return None

    def allocation(self) -> Allocation:
        import psutil

        path = Path(os.environ[_JOB_FILE])
        job = files.read_json(path)
        available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(job["cores"] or max(1, available // job["nodes"]), available)
        memory = psutil.virtual_memory().total // job["nodes"]
        nodes = [Node(f"local-{number + 1}", cores, memory) for number in range(job["nodes"])]
        return Allocation(path.stem, nodes, nodes[0].name, job["start"] + job["walltime"])

    def on_node(self, node: str, command: Sequence[str], request: Request) -> list[str]:
        return list(command)


class _JobRunner:
    """The detached process of one job, and the only writer of its file once it has started."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._job = files.read_json(path)
        self._process: subprocess.Popen[bytes] | None = None
        self._deleted = False
        # As under OAR, a job inherits next to nothing.
        self._environment = {
            name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ
        }

    def update(self, **changes: Any) -> None:
        self._job |= changes
        try:
            files.publish(self._path, _padded(self._job))
        except OSError:
            # A full disk still lets a file be rewritten in place.
            with suppress(OSError), self._path.open("r+") as file:
                file.write(_padded(self._job))

    def on_signal(self, number: int, _: object) -> None:
        if number == CANCEL_SIGNAL and self._process:
            self._process.send_signal(number)
        else:
            self._deleted = True

    def run(self) -> None:
        job = self._job
        while not self._deleted and (wait := job["start"] - time.time()) > 0:
            time.sleep(min(wait, 0.25))
        start = job["start"] if job["reserved"] else int(time.time())
        end, code = start + job["walltime"], None
        if not self._deleted and time.time() < end:
            self.update(phase="running", start=start)
            environment = self._environment | {_JOB_FILE: str(self._path)}
            self._process = subprocess.Popen(job["command"], env=environment)
            while code is None and not self._deleted and time.time() < end + 5:
                with suppress(subprocess.TimeoutExpired):
                    code = self._process.wait(0.25)
                self._reap_orphans()
        processes.signal_trees({os.getpid(), *processes.leaders_below(os.getpid())}, signal.SIGKILL)
        status, reason = self._verdict(code)
        self.update(status=status, reason=reason, ended=int(time.time()))
        if job["hook"]:
            subprocess.run([*job["hook"], self._path.stem, job["name"], "END"], env=self._environment)

    def _verdict(self, code: int | None) -> tuple[Status, str]:
        if self._deleted:
            return Status.CANCELLED, "The local job was stopped."
        if self._process is None:
            return (
                Status.INTERRUPTED,
                "The window was over before the job could start: was the machine asleep?",
            )
        if code is None:
            return Status.TIMED_OUT, "The job was killed at the end of its walltime."
        if code < 0:
            return Status.INTERRUPTED, f"The supervisor was killed by signal {-code}."
        return Status.FAILED, f"The job exited with status {code} and left no account."

    def _reap_orphans(self) -> None:
        """The supervisor's own status is left for ``wait``."""
        with suppress(ChildProcessError, AttributeError):  # macOS has no waitid, and gives us no orphans.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if self._process and ended.si_pid == self._process.pid:
                    return
                os.waitpid(ended.si_pid, 0)


def _detach(path: Path) -> None:
    runner = _JobRunner(path)
    for number in (signal.SIGTERM, CANCEL_SIGNAL):
        signal.signal(number, runner.on_signal)
    ready, tell_ready = os.pipe()
    if os.fork():
        os.close(tell_ready)
        sys.exit(0 if os.read(ready, 1) else 1)
    os.setsid()
    processes.adopt_orphans()
    runner.update(pid=os.getpid())
    os.write(tell_ready, b"1")
    runner.run()


if __name__ == "__main__":
    _detach(Path(sys.argv[1]))
