"""OAR, through its commands."""

import os
import re
import shutil
import socket
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timezone
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends import around_job, held_jobs
from dask_oarnight.backends.base import (
    CANCEL_SIGNAL,
    SUBMISSION_PATIENCE,
    Allocation,
    Backend,
    CommandTimeout,
    Fallback,
    HeldJob,
    Job,
    Submission,
    Unreadable,
    call,
    reading,
    refuse_job_mem,
    user_name,
    with_absolute_paths,
)
from dask_oarnight.backends.oar import commands, fallbacks, parsing
from dask_oarnight.backends.oar.api import Api, Unauthorized
from dask_oarnight.backends.oar.platform import Inventory
from dask_oarnight.errors import BackendDown, BadInput, Complaints, OARNightError, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period, named_zone
from dask_oarnight.planning.policy import PRODUCTION_QUEUES
from dask_oarnight.planning.slots import Availability

_OAR_SSHD_PORT = 6667
# Its first core stays the same when nodes are added or retired.
_FIRST_CORE = "resource_id = (SELECT MIN(resource_id) FROM resources WHERE type = 'default')"
_SSH_FAILURE = 255


def _environment(**changes: str) -> dict[str, str]:
    """OAR reads dates in the caller's TZ, and fails obscurely without PWD."""
    kept = {name: value for name, value in os.environ.items() if name not in ("TZ", "FORCE_COLOR")}
    return kept | {"PWD": "/"} | changes


def _output(*command: str) -> str:
    result = call(command, _environment())
    if result.returncode:
        raise BackendDown(f"{command[0]} failed: {parsing.words_of(result)[:300] or 'it printed nothing'}")
    return result.stdout


def _records(*selection: str) -> dict[str, Any]:
    """By job id."""
    output = _output("oarstat", "-J", *selection)
    with reading("oarstat", output):
        return dict(parsing.parse_json(output).items())


def _resources(*selection: str) -> dict[int, parsing.Record]:
    output = _output("oarnodes", "-J", *selection)
    if not output.strip():  # With no match it prints "{}".
        raise Unreadable("oarnodes", output)
    with reading("oarnodes", output):
        return parsing.resource_table(parsing.parse_json(output))


def _jobs(records: Mapping[str, Any]) -> dict[str, Job]:
    jobs = {}
    for job_id, record in records.items():
        with reading("oarstat", record):
            jobs[job_id] = parsing.job(job_id, record)
    return jobs


def _selecting(job_ids: Collection[str]) -> list[str]:
    return [word for job_id in sorted(job_ids) for word in ("-j", job_id)]


def _is_admitted(resource: parsing.Record, request: Request) -> bool:
    """Grid'5000's admission rules add these conditions to every request."""
    if resource.get("exotic") == "YES" and "exotic" not in commands.job_types(request):
        return False
    if request.booking == "besteffort":
        return True
    other_queue = "NO" if request.queue in PRODUCTION_QUEUES else "YES"
    return resource.get("production") != other_queue and parsing.allows_walltime(resource, request.walltime)


class OarBackend(Backend):
    """OAR through its commands."""

    name = "oar"
    title = "OAR"
    ends_what_is_left = False

    @cached_property
    def _domain(self) -> list[str]:
        return socket.getfqdn().split(".") if shutil.which("oarsub") else []

    @cached_property
    def _version(self) -> str:
        return parsing.version(_output("oarstat", "-V"))

    def version(self) -> str:
        return self._version

    def identity(self) -> str:
        if self._site_by_host_name:
            return f"Grid'5000 {self._site_by_host_name}"
        cores = _resources("--sql", _FIRST_CORE)
        with reading("oarnodes", cores):
            return f"the OAR of {cores[min(cores)]['network_address']}"

    @property
    def _site_by_host_name(self) -> str | None:
        return self._domain[-3] if self._domain[-2:] == ["grid5000", "fr"] and len(self._domain) > 3 else None

    def platform(self) -> str | None:
        return "grid5000" if self._site_by_host_name else None

    def site(self) -> str:
        return self._site_by_host_name or self.named_site or super().site()

    @cached_property
    def _api(self) -> Api:
        return Api(on_platform=bool(self._site_by_host_name))

    @cached_property
    def _hardware(self) -> Inventory:
        return Inventory(self._api, self.site())

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        request = with_absolute_paths(self._unreserved_if_night(request), "#OAR ", commands.LOG_OPTIONS)
        if not self.platform():
            return request, []
        try:
            return self._settle_on_platform(request)
        except (BackendDown, BadInput, Unauthorized) as error:
            # oarsub needs no API.
            queue = request.queue or (None if request.booking == "besteffort" else "default")
            return replace(request, queue=queue), [f"The site's hardware was not checked. {error}"]

    @staticmethod
    def _unreserved_if_night(request: Request) -> Request:
        is_night = commands.night_type(request) and request.booking == "auto"
        return replace(request, booking="batch") if is_night else request

    def _settle_on_platform(self, request: Request) -> tuple[Request, list[str]]:
        try:
            return self._hardware.settle(request)
        except Unauthorized as error:
            # The API knows a frontend's users without a password.
            self._api.forget_password()
            settled, notes = self._hardware.settle(request)
            return settled, [*notes, f"{error} It was asked without them."]

    def runs_on_frontend(self, request: Request) -> bool:
        return commands.runs_on_frontend(request)

    def has_foreign_nodes(self) -> bool:
        return "_hardware" in vars(self) and self._hardware.is_foreign

    def moves_job(self, request: Request) -> bool | None:
        own_type = commands.night_type(request)
        return own_type == "night" if own_type else None

    def check(self, request: Request) -> list[str]:
        complaints = Complaints()
        for check in (partial(refuse_job_mem, title=self.title), commands.job_types, commands.job_filter):
            with complaints.gathering():
                check(request)
        complaints.raise_any()
        notes = []
        if request.gpus and request.cores and not request.resource_spec:
            notes.append(
                "OAR gives each GPU its share of the node's cores, so cores does not change the booking."
            )
        if request.memory and request.memory_per_core_property_name and not request.cores:
            notes.append("Without cores, memory_per_core_property_name cannot select nodes by memory.")
        return notes

    def availability(self, request: Request, period: Period, excluded: Collection[str]) -> Availability:
        blind = None
        try:
            resources, jobs = self._gantt(period)
        except CommandTimeout:
            raise
        except BackendDown as error:
            resources, jobs, blind = _resources(), [], str(error)
        own = commands.own_filter(request) or ""
        is_short = commands.has_short_form(own)
        if is_short:
            jobs, blind = [], f"only oarsub can tell which nodes {own!r} means"
        condition = commands.node_filter(request, excluded, with_own=not is_short)
        matching = _resources("--sql", condition) if condition else resources
        # OAR 2 answers a filter that it cannot parse as one that matches nothing.
        if not matching and own and not is_short:
            raise Refused(f"No node matches {condition!r}. Check {own!r} against what 'oarnodes' lists.")
        with reading("oarnodes", resources):
            admitted = {number for number in matching if _is_admitted(resources.get(number, {}), request)}
            return parsing.availability(
                resources, jobs, admitted, commands.node_share(request), user_name(), blind
            )

    def _gantt(self, period: Period) -> tuple[dict[int, parsing.Record], list[parsing.Record]]:
        """The resources, and the jobs that hold them."""
        gantt = _records("--gantt", ",".join(commands.date(moment, named_zone(None)) for moment in period))
        if "resources" not in gantt:
            raise BackendDown("this OAR does not say which nodes jobs hold")
        with reading("oarstat --gantt", gantt):
            resources = parsing.resource_table(gantt["resources"])
            jobs = [job for job_id, job in gantt["jobs"].items() if job_id != self.leaving]
            if not all(job.keys() >= parsing.PLANNING_KEYS for job in jobs):
                raise BackendDown("this OAR does not say which nodes jobs hold")
        return resources, jobs

    def header(self, submission: Submission) -> str:
        options = commands.options(submission, named_zone(None), time.time())
        return "\n".join(f"#OAR {text.shell_line(option)}" for option in options)

    def submit(self, submission: Submission) -> str:
        zone, window = named_zone(None), submission.window
        options = commands.options(submission, zone, time.time())
        dated = any(option[-1].startswith(("postpone=", "deadline=")) for option in options)
        if dated and self._ignores_dates():
            raise Refused("OAR 3 has no job type postpone or deadline.")
        in_utc = commands.client_zone(window.start, zone) is timezone.utc
        command = [
            "oarsub",
            *(word for option in options for word in option),
            commands.inline_script(submission),
        ]
        environment = _environment(TZ="UTC") if in_utc else _environment()
        return parsing.accepted_job(call(command, environment, SUBMISSION_PATIENCE), zone)

    def _ignores_dates(self) -> bool:
        try:
            return self.version().startswith("3.")
        except BackendDown:
            return False  # As it ships, OAR 3 refuses them too.

    def fallbacks(self, refused: Submission, refusal: Refused) -> Iterable[Fallback]:
        return fallbacks.fallbacks(refused, str(refusal), time.time())

    def accepts_later(self, refused: Submission, refusal: Refused) -> bool:
        return fallbacks.needs_postponing(refused, str(refusal), time.time())

    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        records = _records("-f", *_selecting(job_ids))
        # OAR 3 hides a job that was deleted before it ran, and lists events apart.
        if hidden := set(job_ids) - records.keys():
            states = _records("-s", *_selecting(hidden))
            # Only an error is hidden. Another job's absence is a failure, and would cost its exit status.
            records |= {
                i: {"state": "Error", "user": user_name()} for i in hidden if states.get(i) == "Error"
            }
        with reading("oarstat", records):
            bare = [
                i for i, record in records.items() if record["state"] == "Error" and "events" not in record
            ]
        if bare:
            events = _records("-e", *_selecting(bare))
            records |= {job_id: records[job_id] | {"events": events.get(job_id)} for job_id in bare}
        jobs = _jobs(records)
        # OAR forgets no job, and OAR 2 answers a failed query with nothing.
        return {job_id: jobs.get(job_id) or Job.unlisted(job_id) for job_id in job_ids}

    def own_jobs(self) -> list[Job]:
        return [job for job in _jobs(_records("-f", "-u", user_name())).values() if job.phase != "ended"]

    def visible_jobs(self) -> list[Job]:
        return list(_jobs(_records()).values())

    def cancel(self, job_id: str) -> None:
        result = call(["oardel", job_id], _environment())
        words = parsing.words_of(result)
        failed = result.returncode and "already killed" not in words
        if failed and self.query([job_id])[job_id].phase != "ended":
            raise BackendDown(f"oardel {job_id} failed: {words}")

    def ask_to_stop(self, job_id: str) -> bool:
        return call(["oardel", "-s", CANCEL_SIGNAL.name[3:], job_id], _environment()).returncode == 0

    def hook_problem(self, hook: Sequence[str]) -> str | None:
        if not all(map(commands.PLAIN_PATH.fullmatch, hook)):
            return "OAR's --notify takes only letters, digits and '_./-' in the path of the state directory"
        tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
        if not re.search(rf":{_OAR_SSHD_PORT:04X} 0+:0000 0A", tables):
            return f"OAR's sshd, which runs --notify commands, is not listening on port {_OAR_SSHD_PORT} here"
        return None

    def held_job(self, job_id: str) -> HeldJob:
        granted = self.allocation() if around_job(job_id) else None
        # Nodes rarely have oarstat. The shell of a deploy job has the same variables, on the frontend.
        if granted and granted.here.partition(".")[0] == socket.gethostname().partition(".")[0]:
            hosts = sorted((node.name for node in granted.nodes), key=lambda host: host != granted.here)
            return HeldJob(job_id, tuple(hosts), granted.end or 0)
        record = _records("-f", "-j", job_id).get(job_id) if job_id.isdigit() else None
        if not record:
            raise held_jobs.unknown(self.title, job_id, "oarstat -u")
        with reading("oarstat", record):
            return parsing.held_job(job_id, record)

    def into_job(self, job: HeldJob, command: Sequence[str]) -> list[str]:
        # A job key in the environment would choose the job instead.
        choice = ["env", "-u", "OAR_JOB_KEY_FILE", f"OAR_JOB_ID={job.id}"]
        return [*choice, "oarsh", job.hosts[0], "exec " + text.shell_line(command)]

    def allocation(self) -> Allocation:
        environment = os.environ
        node_file = Path(environment["OAR_NODEFILE"])
        properties = Path(environment.get("OAR_RESOURCE_PROPERTIES_FILE", os.devnull))
        nodes = parsing.granted_nodes(node_file.read_text(), properties.read_text(errors="replace"))
        # The head is not always the first line of the node file.
        short = socket.gethostname().partition(".")[0]
        here = next((node.name for node in nodes if node.name.partition(".")[0] == short), nodes[0].name)
        # No variable gives the end. OAR writes the node file as it launches the job.
        end = node_file.stat().st_mtime + int(environment["OAR_JOB_WALLTIME_SECONDS"])
        return Allocation(environment["OAR_JOB_ID"], nodes, here, end, self._subnets())

    @staticmethod
    def _subnets() -> dict[str, list[str]]:
        try:
            listed = call(["g5k-subnets", "-p"], patience=1 / 6) if shutil.which("g5k-subnets") else None
        except OARNightError:
            return {}
        return {"subnets": listed.stdout.split()} if listed and listed.returncode == 0 else {}

    def on_node(self, node: str, command: Sequence[str], request: Request) -> list[str]:
        return ["oarsh", node, "exec " + text.shell_line(command)]

    def is_node_fault(self, status: int, output: str) -> bool:
        return status == _SSH_FAILURE and "ssh: connect to host" in output
