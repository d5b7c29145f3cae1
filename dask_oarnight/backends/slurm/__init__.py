"""Slurm, through its commands. It needs no accounting database."""

import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

from dask_oarnight import text
from dask_oarnight.backends import held_jobs, queueing
from dask_oarnight.backends.base import (
    SUBMISSION_PATIENCE,
    Allocation,
    HeldJob,
    Job,
    StopCause,
    Submission,
    call,
    hook_name,
    logger,
    user_name,
)
from dask_oarnight.backends.queueing import Option, QueueingBackend
from dask_oarnight.backends.slurm import commands, parsing
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period
from dask_oarnight.planning.slots import Availability

# A job inherits the environment of sbatch, and every command takes options from its own. So they get little:
# the launcher restores the rest, and a job's SLURM_* variables would cripple the job that it submits.
_PASSED_ON = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LD_LIBRARY_PATH|KRB5CCNAME|SLURM_CONF(_SERVER)?"
    r"|SBATCH_(ACCOUNT|PARTITION|QOS|CONSTRAINT|RESERVATION|WCKEY)"
)
_SELECT = "Select nodes with queue, or with job_extra_directives=['--constraint=FEATURE']."


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}


def _ask(*command: str, patience: float = 1) -> str:
    result = call(command, _environment() | {"SLURM_TIME_FORMAT": "%s"}, patience)
    if result.returncode:
        raise queueing.failure(result)
    return result.stdout


class SlurmBackend(QueueingBackend):
    """Slurm through its commands."""

    name = "slurm"
    title = "Slurm"
    warning_earliness = commands.WARNING_EARLINESS
    nodes_submit = True

    def version(self) -> str:
        return parsing.version(_ask("sbatch", "--version"))

    def identity(self) -> str:
        return parsing.identity(_ask("scontrol", "show", "config"))

    def check(self, request: Request) -> list[str]:
        self._refuse_what_only_oar_has(request, _SELECT)
        if request.resource_spec:
            raise Refused("Slurm has no resource_spec. Give one node's share as cores, memory and gpus.")
        commands.extras(request)
        notes = []
        if request.nodes.least != request.nodes.most:
            notes.append(
                f"Slurm grants the nodes that are free at the start: {request.nodes.least} at least."
            )
        for name in sorted(os.environ.keys() & {"SBATCH_CLUSTERS", "SLURM_CLUSTERS"}):
            notes.append(f"{name} is ignored: the job goes to this login node's own cluster.")
        return notes

    @cached_property
    def _all_partitions(self) -> list[parsing.Partition]:
        # Without --all, hidden partitions are left out.
        listing = _ask("sinfo", "--all", "--noheader", "--Node", f"--format={parsing.NODE_FORMAT}")
        return parsing.partitions(listing)

    def _partitions(self, request: Request) -> list[parsing.Partition]:
        """Those in which the job may run."""
        known = self._all_partitions
        if queue := request.queue or os.environ.get("SBATCH_PARTITION"):
            if named := [partition for partition in known if partition.name in queue.split(",")]:
                return named
            names = [partition.name for partition in known]
            hint = text.suggestion(queue, names) or f" It has {text.some_of(names, 20)}."
            raise Refused(f"queue: Slurm has no partition {queue!r}.{hint}")
        # Many sites send a job that the default partition cannot serve to one that can.
        return [p for p in known if p.is_default and any(m.suits(request) for m in p.machines)] or known

    def availability(self, request: Request, period: Period, excluded: Collection[str]) -> Availability:
        machines = {m.name: m for p in self._partitions(request) for m in p.machines}
        return self._availability(queueing.suitable(list(machines.values()), request), excluded)

    def _options(self, submission: Submission) -> list[Option]:
        request, excluded = submission.request, list(submission.window.excluded)
        machines: list[queueing.Machine] = []
        with suppress(BackendDown):  # sbatch will have the last word.
            partitions = self._partitions(request)
            machines = [m for partition in partitions for m in partition.machines if m.suits(request)]
            self._check_limit(submission, partitions)
            # Slurm refuses a name that it does not know.
            known = {name for partition in partitions for name in partition.names}
            excluded = [host for host in excluded if host in known]
        return commands.options(submission, excluded, machines, time.time())

    @staticmethod
    def _check_limit(submission: Submission, partitions: list[parsing.Partition]) -> None:
        """Slurm would accept the job, and leave it pending all night. A QOS can lift the limit."""
        if "--qos" in commands.extras(submission.request) or "SBATCH_QOS" in os.environ:
            return
        walltime = submission.window.walltime
        longest = max(partitions, key=lambda partition: partition.limit or walltime)
        if longest.limit and walltime > longest.limit:
            raise Refused(
                f"Partition {longest.name} allows {text.duration(longest.limit)}, not {text.duration(walltime)}. "
                f"Give walltime='{longest.limit // 3600}:{longest.limit // 60 % 60:02}' (max_attempts adds "
                "more jobs), or another queue."
            )

    def header(self, submission: Submission) -> str:
        return queueing.header(self._options(submission), commands.PREFIX)

    def _sbatch(self, options: list[Option], script: str) -> str:
        command = ["sbatch", "--parsable", *queueing.arguments(options), f"--wrap={script}"]
        return parsing.accepted_job(call(command, _environment(), SUBMISSION_PATIENCE), self.in_job())

    def submit(self, submission: Submission) -> str:
        return self._sbatch(self._options(submission), "exec " + text.shell_line(submission.command))

    def attach_hook(self, submission: Submission, job_id: str) -> None:
        self._sbatch(commands.hook_options(submission, job_id), queueing.hook_script(submission, job_id))

    def drop_hook(self, job_name: str) -> None:
        _ask("scancel", f"--user={user_name()}", "--state=PENDING", f"--name={hook_name(job_name)}")

    def _queue(self, *selection: str) -> dict[str, Job]:
        listing = _ask("squeue", "--noheader", "--all", *selection, f"--Format={parsing.QUEUE_FORMAT}")
        return parsing.jobs("squeue", listing)

    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        # By user, since squeue fails on an id that it has forgotten.
        jobs = self._queue(f"--user={user_name()}", "--states=all")
        # Slurm forgets a job minutes after its end. An empty list proves nothing, so it is asked to say so.
        forgotten = [
            job_id for job_id in sorted(job_ids) if job_id not in jobs and self._has_forgotten(job_id)
        ]
        accounted = self._accounted(forgotten) if forgotten else {}
        jobs |= {job_id: accounted.get(job_id) or Job.forgotten(job_id, self.title) for job_id in forgotten}
        return {job_id: jobs.get(job_id) or Job.unlisted(job_id) for job_id in job_ids}

    @staticmethod
    def _has_forgotten(job_id: str) -> bool:
        return parsing.is_forgotten(call(["scontrol", "show", "job", job_id], _environment()))

    @staticmethod
    def _accounted(job_ids: Sequence[str]) -> dict[str, Job]:
        """How they ended, where there is a database. It can list one as running long after Slurm has lost it."""
        selection = [f"--jobs={','.join(job_ids)}", f"--format={parsing.ACCOUNTING_FORMAT}"]
        try:
            jobs = parsing.jobs("sacct", _ask("sacct", "-n", "-X", "-P", *selection, patience=1 / 4))
        except BackendDown as error:
            logger.debug("%s", error)
            return {}
        return {job.id: job for job in jobs.values() if job.phase == "ended"}

    def own_jobs(self) -> list[Job]:
        return [job for job in self._queue(f"--user={user_name()}").values() if job.phase != "ended"]

    def visible_jobs(self) -> list[Job]:
        return list(self._queue("--states=all").values())

    def cancel(self, job_id: str) -> None:
        _ask("scancel", "--quiet", job_id)

    def ask_to_stop(self, job_id: str) -> bool:
        command = ["scancel", "--batch", f"--signal={self.cancel_signal.name[3:]}", job_id]
        return call(command, _environment()).returncode == 0

    def in_job(self) -> bool:
        return "SLURM_JOB_ID" in os.environ

    def why_stopped(self, job_id: str) -> StopCause | None:
        selection = ["--states=all", f"--jobs={job_id}", f"--Format={parsing.STOP_FORMAT}"]
        with suppress(BackendDown):  # In doubt, the run continues.
            return parsing.stop_cause(_ask("squeue", "--noheader", *selection, patience=1 / 12))
        return None

    def held_job(self, job_id: str) -> HeldJob:
        result = call(
            ["scontrol", "--details", "show", "job", job_id], _environment() | {"SLURM_TIME_FORMAT": "%s"}
        )
        if parsing.is_forgotten(result):
            raise held_jobs.unknown(self.title, job_id, "squeue --me")
        if result.returncode:
            raise queueing.failure(result)
        return parsing.held_job(result.stdout, time.time())

    def into_job(self, job: HeldJob, command: Sequence[str]) -> list[str]:
        return commands.entry(job, command, os.environ)

    def allocation(self) -> Allocation:
        environment, details = os.environ, ""
        job_id = environment["SLURM_JOB_ID"]
        with suppress(BackendDown):  # The booking gives a good enough end.
            details = _ask("scontrol", "--details", "show", "job", job_id, patience=1 / 3)
        nodes = parsing.granted_nodes(
            environment["SLURM_JOB_NODELIST"], environment["SLURM_JOB_CPUS_PER_NODE"], details
        )
        end = parsing.end_of(details) or int(environment.get("SLURM_JOB_END_TIME", 0)) or None
        return Allocation(job_id, nodes, environment["SLURMD_NODENAME"], end)

    def on_node(self, node: str, command: Sequence[str], request: Request) -> list[str]:
        return commands.step(node, command, request, os.environ)

    def is_node_fault(self, status: int, output: str) -> bool:
        return parsing.is_node_fault(output)
