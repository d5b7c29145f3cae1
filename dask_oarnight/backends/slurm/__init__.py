"""Slurm, through its commands. It needs no accounting database."""

import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import tzinfo
from functools import cached_property, partial
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.backends import held_jobs, queueing
from dask_oarnight.backends.base import (
    SUBMISSION_PATIENCE,
    Allocation,
    HeldJob,
    Job,
    StopCause,
    Submission,
    Variables,
    Window,
    booked_cores,
    call,
    hook_name,
    logger,
    user_name,
    with_absolute_paths,
)
from dask_oarnight.backends.queueing import Machine, Option, QueueingBackend
from dask_oarnight.backends.slurm import closures, commands, limits, parsing, surroundings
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


def _guesses(request: Request) -> list[str]:
    """What follows where the site hides its nodes."""
    notes = []
    if request.gpus and not booked_cores(request):
        notes.append("Slurm does not show its nodes, so each GPU gets one core. Give cores for more.")
    if request.nodes.most is None:
        least = text.count(request.nodes.least, "node")
        notes.append(f"Slurm does not show its nodes, so 'max' is {least}. Give a range, like nodes='1..16'.")
    return notes


class SlurmBackend(QueueingBackend):
    """Slurm through its commands."""

    name = "slurm"
    title = "Slurm"
    warning_earliness = commands.WARNING_EARLINESS
    nodes_submit = True
    kill_delay = 30

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], list[dict[str, str]]] = {}

    def version(self) -> str:
        return parsing.version(_ask("sbatch", "--version"))

    def identity(self) -> str:
        return parsing.identity(_ask("scontrol", "show", "config"))

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        return with_absolute_paths(request, commands.PREFIX, commands.LOG_OPTIONS), []

    def check(self, request: Request) -> list[str]:
        complaints = self._what_only_oar_has(request, _SELECT)
        if request.resource_spec:
            complaints.add(
                Refused("Slurm has no resource_spec. Give one node's share as cores, memory and gpus.")
            )
        with complaints.gathering():
            notes = queueing.output_notes(commands.extras(request).values(), commands.LOG_OPTIONS)
        complaints.raise_any()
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

    def _machines(self, request: Request, partitions: Sequence[parsing.Partition]) -> list[Machine]:
        """Those that suit the job, with the cores that it can have. sinfo counts reserved cores and threads too."""
        machines = [m for partition in partitions for m in partition.machines if m.suits(request)]
        samples = {(machine.cores, machine.gpus): machine.name for machine in machines}
        usable, one_thread = {}, commands.has_one_thread_per_core(request)
        for node in self._shown("node", ",".join(samples.values())) if samples else ():
            with suppress(KeyError, ValueError):  # sinfo's count stands.
                usable[node["NodeName"]] = parsing.usable_cores(node, one_thread)
        return [replace(m, cores=usable.get(samples[m.cores, m.gpus], m.cores)) for m in machines]

    def _shown(self, *what: str) -> list[dict[str, str]]:
        """Nothing, where the site keeps it private."""
        if what not in self._answers:
            try:
                self._answers[what] = parsing.records(
                    _ask("scontrol", "--oneliner", "--all", "show", *what, patience=1 / 4)
                )
            except BackendDown as error:
                logger.debug("%s", error)
                return []
        return self._answers[what]

    @cached_property
    def _accounting(self) -> limits.Accounting | None:
        """None where limits may apply that we cannot read."""
        try:
            settings = parsing.configuration_settings(_ask("scontrol", "show", "config", patience=1 / 4))
            if "limits" not in settings.get("AccountingStorageEnforce", ""):
                return limits.Accounting({}, [])
            show = partial(_ask, "sacctmgr", "--noheader", "--parsable2", "show", patience=1 / 4)
            qualities = show("qos", f"format={limits.QOS_FORMAT}")
            user = show("user", user_name(), "withassoc", f"format={limits.USER_FORMAT}")
            return limits.accounting(qualities, user, settings["ClusterName"])
        except BackendDown as error:
            logger.debug("%s", error)
            return None

    def _limits(self, request: Request, partition: parsing.Partition) -> list[limits.Limit]:
        given = {name: option[-1] for name, option in commands.extras(request).items()}
        account = given.get("--account") or request.project or os.environ.get("SBATCH_ACCOUNT")
        qos = given.get("--qos") or os.environ.get("SBATCH_QOS")
        settings = (each for each in self._shown("partition") if each.get("PartitionName") == partition.name)
        return limits.in_force(partition, next(settings, {}), self._accounting, account, qos)

    def _known_partitions(self, request: Request) -> list[parsing.Partition]:
        """Where sinfo tells nothing, one that stands for any. sbatch will have the last word."""
        try:
            return self._partitions(request)
        except BackendDown:
            return [parsing.Partition(request.queue or "", True, None, [], [])]

    def fit(self, request: Request, window: Window, zone: tzinfo) -> Window:
        """The job may run in any of its partitions, so the one that allows most counts."""
        partitions = self._known_partitions(request)
        fitted, refusals = [], []
        for partition in partitions:
            share = commands.known_share(request, self._machines(request, [partition]))
            try:
                fitted.append(limits.fit(window, request, share, self._limits(request, partition)))
            except Refused as error:
                refusals.append(error)
        if not fitted:
            raise refusals[0]
        window = max(fitted, key=lambda each: (each.walltime, each.nodes))
        hosts = {machine.name for machine in self._machines(request, partitions)}
        if not hosts:
            return replace(window, notes=(*window.notes, *_guesses(request)))
        if "--reservation" in commands.extras(request) or "SBATCH_RESERVATION" in os.environ:
            return window
        reservations = self._shown("reservation")
        with suppress(KeyError, ValueError):  # Slurm's own prediction will show it.
            window = closures.fit(
                window, request, closures.closures(reservations, hosts, request.nodes.least), zone
            )
        return window

    def _options(self, submission: Submission) -> list[Option]:
        partitions = self._known_partitions(submission.request)
        # Slurm refuses a name that it does not know.
        known = {name for partition in partitions for name in partition.names}
        excluded = [host for host in submission.window.excluded if host in known or not known]
        return commands.options(
            submission, excluded, self._machines(submission.request, partitions), time.time()
        )

    def header(self, submission: Submission) -> str:
        return queueing.header(self._options(submission), commands.PREFIX)

    def _sbatch(self, options: list[Option], script: str) -> str:
        command = ["sbatch", "--parsable", *queueing.arguments(options), f"--wrap={script}"]
        return parsing.accepted_job(call(command, _environment(), SUBMISSION_PATIENCE), self.in_job())

    def submit(self, submission: Submission) -> str:
        return self._sbatch(self._options(submission), "exec " + text.shell_line(submission.command))

    def attach_hook(self, submission: Submission, job_id: str) -> None:
        request = submission.request
        least = limits.smallest_job(self._limits(request, self._known_partitions(request)[0]))
        if request.gpus and not self._accounting:
            least[limits.GPU] = 1  # Many a QOS for GPUs starts no job without one.
        late_check = commands.late_check(submission)
        if not late_check or request.max_attempts > 1 or request.notify:
            options = commands.hook_options(submission, ("--dependency", f"afterany:{job_id}"), least)
            self._sbatch(options, queueing.hook_script(submission, job_id))
        if late_check:
            with suppress(Refused):  # A job that starts too late books the next night by itself.
                options = commands.hook_options(submission, late_check, least)
                self._sbatch(options, "exec " + text.shell_line(submission.hook or ()))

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
        # Slurm signals the steps first. If one has told us, the signal to this step may kill the first squeue.
        for _ in range(2):
            with suppress(BackendDown):  # In doubt, the run continues.
                return parsing.stop_cause(_ask("squeue", "--noheader", *selection, patience=1 / 20))
        return None

    def end_of_grace(self) -> float:
        return self.allocation().end or 0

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

    def for_the_script(self) -> Variables:
        return surroundings.of_the_script(os.environ)

    def for_tasks(self, node: str, cores: int, scratch: Path) -> Variables:
        return surroundings.of_a_task(os.environ, node, cores)

    def is_node_fault(self, status: int, output: str) -> bool:
        return parsing.is_node_fault(output)
