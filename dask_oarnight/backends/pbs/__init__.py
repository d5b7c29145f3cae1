"""OpenPBS, PBS Pro and Torque, with or without Moab, through their commands."""

import atexit
import os
import shutil
import signal
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timezone
from functools import cached_property
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.backends import queueing
from dask_oarnight.backends.base import (
    SUBMISSION_PATIENCE,
    Allocation,
    Job,
    NotSent,
    StopCause,
    Submission,
    Unreadable,
    Variables,
    booked_cores,
    call,
    hook_name,
    reading,
    refuse_job_mem,
    user_name,
    with_absolute_paths,
)
from dask_oarnight.backends.pbs import commands, parsing
from dask_oarnight.backends.queueing import Machine, Option, QueueingBackend
from dask_oarnight.errors import BackendDown, OARNightError, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period, named_zone
from dask_oarnight.planning.slots import Availability

_SELECT = (
    "Select nodes with queue, or with resource_spec='select=1:RESOURCE=VALUE' (Torque: 'nodes=1:FEATURE')."
)


def _environment() -> dict[str, str]:
    """Dates are read and printed on the caller's clock. Only UTC names every hour once."""
    # Some sites put qstat-cache in the place of qstat. It ignores TZ, and its answers are old.
    return os.environ | {"TZ": "UTC", "QSCACHE_BYPASS": "1"}


def _ask(*command: str) -> str:
    result = call(command, _environment())
    if result.returncode:
        raise queueing.failure(result)
    return result.stdout


def _node_file() -> list[str]:
    return Path(os.environ["PBS_NODEFILE"]).read_text().split()


class PbsBackend(QueueingBackend):
    """OpenPBS, PBS Pro or Torque through their commands."""

    name = "pbs"
    title = "PBS"
    # qsig signals every process of the job. Those that have no handler ignore this one.
    cancel_signal = signal.SIGURG
    kill_delay = 10

    @cached_property
    def _product(self) -> tuple[str, str]:
        result = call(["qstat", "--version"], _environment())
        if product := parsing.product(result):
            return product
        words = queueing.words_of(result)[:200]
        message = f"This is no working OpenPBS, PBS Pro or Torque. 'qstat --version' says: {words}"
        if shutil.which("sbatch") and "Unknown option" in words:
            raise Refused(f"{message} These look like Slurm's wrappers: use backend='slurm'.")
        raise BackendDown(message)

    @cached_property
    def _dialect(self) -> commands.Dialect:
        # With nothing installed, a dry run shows the commonest.
        if not shutil.which("qstat") or self._product[0] != "Torque":
            return "pro"
        return "moab" if shutil.which("msub") else "torque"

    def version(self) -> str:
        product, version = self._product
        return f"({product} {version}{', behind Moab' if self._dialect == 'moab' else ''})"

    def identity(self) -> str:
        listing = _ask("qstat", "-B", "-f", *(("-F", "json") if self._dialect == "pro" else ()))
        with reading("qstat -B", listing):
            return parsing.server_name(listing)

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        return with_absolute_paths(request, commands.PREFIX, commands.LOG_OPTIONS), []

    def check(self, request: Request) -> list[str]:
        complaints = self._what_only_oar_has(request, _SELECT)
        if request.nodes.least != request.nodes.most:
            complaints.add(
                Refused(f"PBS cannot honour nodes={str(request.nodes)!r}: it takes no range. Give a number.")
            )
        with complaints.gathering():
            refuse_job_mem(request, self.title)
        with complaints.gathering():
            commands.node_spec(request)
        with complaints.gathering():
            notes = queueing.output_notes(commands.extras(request), commands.LOG_OPTIONS)
        complaints.raise_any()
        return notes

    @cached_property
    def _node_listing(self) -> str:
        return _ask("pbsnodes", *(("-a", "-F", "json") if self._dialect == "pro" else ("-x",)))

    def _machines(self, request: Request) -> list[Machine]:
        with reading("pbsnodes", self._node_listing):
            listed = parsing.machines(self._node_listing, request.queue)
        if not listed:
            raise BackendDown("pbsnodes lists no node in service")
        return queueing.suitable(listed, request)

    def availability(self, request: Request, period: Period, excluded: Collection[str]) -> Availability:
        return self._availability(self._machines(request), excluded)

    def _options(self, submission: Submission) -> list[Option]:
        request, window = submission.request, submission.window
        cores, hosts = booked_cores(request) or request.gpus or 1, []
        whole = commands.takes_whole_nodes(request)
        by_gpus = request.gpus and not booked_cores(request) and not whole
        if whole or by_gpus or window.excluded:
            try:
                machines = self._machines(request)
            except BackendDown as error:
                if not request.dry_run:
                    raise NotSent(f"The nodes are unknown: {error} Give cores, or try again.") from None
                machines = []
            usable = queueing.without(machines, window.excluded)
            if whole and usable:
                # PBS has no word for "all the cores", so the site's commonest node sets the size.
                cores = Counter(machine.cores for machine in usable).most_common(1)[0][0]
            elif by_gpus:
                cores = queueing.cores_for_gpus(usable, request.gpus or 1)
            if len(usable) < len(machines):
                # Nor has it one for "not this host".
                usable.sort(key=lambda machine: not machine.idle)
                hosts = [machine.name for machine in usable if machine.cores >= cores][: window.nodes]
                if len(hosts) < window.nodes:
                    raise Refused(
                        f"Only {len(hosts)} nodes of {cores} cores are left without those of 'oarnight nodes'. "
                        "Ask for fewer nodes or cores."
                    )
        zone = named_zone(None) if self._dialect == "moab" else timezone.utc
        if self._dialect == "pro" and commands.leaves_memory_open(request):
            submission = replace(submission, request=replace(request, memory=self._memory_of(request, cores)))
        return commands.options(submission, self._dialect, cores, hosts, zone, time.time())

    def _memory_of(self, request: Request, cores: int) -> int | None:
        """The share that goes with those cores. A site's cgroups may give 256 MB to a job that asks for none."""
        asked = commands.node_spec(request).get("ncpus", "").partition("=")[2]
        cores = int(asked) if asked.isdigit() else cores
        with suppress(BackendDown):  # The site's default then applies.
            shares = [
                m.memory * cores // m.cores for m in self._machines(request) if m.memory and m.cores >= cores
            ]
            return min(shares, default=0) // 2**20 * 2**20
        return None

    def header(self, submission: Submission) -> str:
        header = queueing.header(self._options(submission), commands.PREFIX)
        dated = self._dialect != "moab" and f"\n{commands.PREFIX} -a " in header
        return f"{header}\n# -a is in UTC" if dated else header

    def _qsub(self, options: list[Option], script: str) -> str:
        command, environment = "qsub", _environment()
        if self._dialect == "moab":
            # Whether msub or its server reads the date, both are on the site's clock.
            command = "msub"
            del environment["TZ"]
        words = [command, *queueing.arguments(options)]
        result = call(words, environment, SUBMISSION_PATIENCE, f"#!/bin/sh\n{script}\n")
        return parsing.accepted_job(result, self.in_job())

    def submit(self, submission: Submission) -> str:
        try:
            options = self._options(submission)
        except BackendDown as error:
            raise NotSent(str(error)) from None
        return self._qsub(options, "exec " + text.shell_line(submission.command))

    def attach_hook(self, submission: Submission, job_id: str) -> None:
        options = commands.hook_options(submission, self._dialect, job_id)
        self._qsub(options, queueing.hook_script(submission, job_id))

    def drop_hook(self, job_name: str) -> None:
        for job_id in self._select("-s", "HQW", "-N", hook_name(job_name)):
            self.cancel(job_id)

    @staticmethod
    def _select(*conditions: str) -> list[str]:
        listing = _ask("qselect", "-u", user_name(), *conditions)
        if not all(word[0].isdigit() for word in listing.split()):
            raise Unreadable("qselect", listing)
        return listing.split()

    def _records(self, job_ids: Collection[str], *flags: str) -> dict[str, parsing.Record]:
        """A job that the server says is gone has an empty record. One that it only leaves out has none."""
        form = ["-F", "json"] if self._dialect == "pro" else ["-x"]
        result = call(["qstat", *flags, "-f", *form, *sorted(job_ids)], _environment())
        # One unknown id makes the status non-zero, and the others are still printed.
        complaints = [line for line in result.stderr.splitlines() if line.strip()]
        if result.returncode and not (complaints and all(map(parsing.GONE.search, complaints))):
            raise queueing.failure(result)
        with reading("qstat", result.stdout):
            printed = parsing.job_records(result.stdout)
        records: dict[str, parsing.Record] = {i: {} for i in job_ids if parsing.is_gone(i, result.stderr)}
        # Asked only now: on a server that keeps no history, -x hides even the jobs that run.
        if "has finished" in result.stderr and not flags:
            records |= self._records(list(records), "-x")
        # qstat may spell the server's name otherwise than qsub did.
        by_number = {job_id.partition(".")[0]: record for job_id, record in printed.items()}
        return records | {
            i: by_number[number] for i in job_ids if (number := i.partition(".")[0]) in by_number
        }

    def _job(self, job_id: str, record: parsing.Record | None) -> Job:
        if record:
            with reading("qstat", record):
                return parsing.job(job_id, record)
        if self._dialect == "moab":
            return self._moab_job(job_id)
        return Job.unlisted(job_id) if record is None else Job.forgotten(job_id, self.title)

    def _moab_job(self, job_id: str) -> Job:
        result = call(["checkjob", job_id], _environment())
        if result.returncode == 0:
            with reading("checkjob", result.stdout):
                return parsing.moab_job(job_id, result.stdout)
        if parsing.GONE.search(queueing.words_of(result)):
            return Job.forgotten(job_id, self.title)
        raise queueing.failure(result)

    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        # Moab may keep a job to itself until it starts, and may number it in its own way.
        numbered = [job_id for job_id in job_ids if job_id[0].isdigit()]
        records = self._records(numbered) if numbered else {}
        return {job_id: self._job(job_id, records.get(job_id)) for job_id in job_ids}

    def own_jobs(self) -> list[Job]:
        return [job for job in self.query(self._select()).values() if job.phase != "ended"]

    def cancel(self, job_id: str) -> None:
        result = call(["canceljob" if self._dialect == "moab" else "qdel", job_id], _environment())
        failed = result.returncode and not parsing.GONE.search(queueing.words_of(result))
        if failed and self.query([job_id])[job_id].phase != "ended":
            raise queueing.failure(result)

    def ask_to_stop(self, job_id: str) -> bool:
        return call(["qsig", "-s", self.cancel_signal.name, job_id], _environment()).returncode == 0

    def in_job(self) -> bool:
        return "PBS_JOBID" in os.environ

    def why_stopped(self, job_id: str) -> StopCause | None:
        # SIGTERM also comes with pre-emption, a node's shutdown and the end of a reservation.
        with suppress(OARNightError):  # In doubt, the run continues.
            return parsing.stop_cause(self._records([job_id]).get(job_id, {}), user_name())
        return None

    def allocation(self) -> Allocation:
        job_id = os.environ["PBS_JOBID"]
        record: parsing.Record = {}
        end = None
        with suppress(OARNightError):  # Not every site lets nodes ask. The booking gives a good enough end.
            record = self._records([job_id]).get(job_id, {})
            job = self._job(job_id, record)
            end = parsing.end_of_running(job, record, time.time()) if job.phase == "running" else None
        nodes = parsing.granted_nodes(_node_file(), record, int(os.environ.get("NCPUS", 1)))
        return Allocation(os.environ.get("MOAB_JOBID", job_id), nodes, nodes[0].name, end)

    def on_node(self, node: str, command: Sequence[str], request: Request) -> list[str]:
        return ["pbsdsh", "-n", str(_node_file().index(node)), "--", *command]

    def for_tasks(self, node: str, cores: int, scratch: Path) -> Variables:
        node_file = scratch.with_name(f"{scratch.name}-nodes")
        with node_file.open("x") as file:
            file.write(f"{node}\n" * cores)
        atexit.register(node_file.unlink, missing_ok=True)
        # Open MPI would ask PBS itself.
        return {"PBS_NODEFILE": str(node_file), "OMPI_MCA_ras": "^tm", "PRTE_MCA_ras": "^pbs,tm"}
