"""OAR, through its commands."""

import os
import re
import shutil
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.base import (
    CANCEL_SIGNAL,
    Allocation,
    Backend,
    Job,
    Silent,
    Submission,
    call,
    user_name,
)
from dask_oarnight.backends.oar import answers, commands
from dask_oarnight.backends.oar.api import Api
from dask_oarnight.backends.oar.platform import PRODUCTION_QUEUES, Hardware
from dask_oarnight.errors import BackendDown, OARNightError, Refused
from dask_oarnight.planning.calendar import Period, named_zone
from dask_oarnight.planning.slots import Planning
from dask_oarnight.request import Request

_OAR_SSHD_PORT = 6667
_SUBMISSION_TIMEOUT = 300


def _environment(**changes: str) -> dict[str, str]:
    """OAR reads dates in the caller's TZ, and fails obscurely without PWD."""
    kept = {name: value for name, value in os.environ.items() if name not in ("TZ", "FORCE_COLOR")}
    return kept | {"PWD": "/"} | changes


def _ask(*command: str) -> Any:
    result = call(command, _environment())
    try:
        if result.returncode == 0:
            return answers.parse_json(result.stdout)
    except ValueError:
        pass
    raise BackendDown(f"{command[0]} failed: {answers.words_of(result)[:300] or 'it printed nothing'}")


def _selecting(job_ids: Collection[str]) -> list[str]:
    return [word for job_id in sorted(job_ids) for word in ("-j", job_id)]


class OarBackend(Backend):
    name = "oar"
    title = "OAR"
    remembers_jobs = True

    @cached_property
    def _domain(self) -> list[str]:
        return socket.getfqdn().split(".") if shutil.which("oarsub") else []

    @cached_property
    def _version(self) -> str:
        result = call(["oarstat", "-V"], _environment())
        if match := re.search(r"version : (\S+)", result.stdout):
            return match[1]
        raise BackendDown(f"oarstat -V failed: {answers.words_of(result)}")

    def version(self) -> str:
        return self._version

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
    def _hardware(self) -> Hardware:
        return Hardware(self._api, self.site())

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        if not self.platform():
            return request, []
        try:
            return self._hardware.settle(request)
        except BackendDown as error:
            queue = request.queue or (None if request.booking == "besteffort" else "default")
            return replace(request, queue=queue), [f"The site's hardware was not checked. {error}"]

    def check(self, request: Request) -> list[str]:
        commands.job_types(request)
        commands.job_filter(request)
        notes = []
        if request.gpus and request.cores and not request.resource_spec:
            notes.append(
                "OAR gives each GPU its share of the node's cores, so cores does not change the booking."
            )
        if request.memory and request.memory_per_core_property_name and not request.cores:
            notes.append("Without cores, memory_per_core_property_name cannot select nodes by memory.")
        return notes

    def planning(self, request: Request, period: Period, excluded: Collection[str]) -> Planning:
        zone, blind, jobs = named_zone(None), None, []
        try:
            gantt = _ask("oarstat", "-J", "--gantt", ",".join(commands.date(t, zone) for t in period))
            resources, jobs = answers.resource_table(gantt["resources"]), list(gantt["jobs"].values())
            if not all(job.keys() >= answers.PLANNING_KEYS for job in jobs):
                raise KeyError
        except Silent:
            raise
        except (BackendDown, KeyError, TypeError) as error:
            blind = (
                str(error)
                if isinstance(error, BackendDown)
                else "this OAR does not say which nodes jobs hold"
            )
            resources, jobs = answers.resource_table(_ask("oarnodes", "-J")), []
        matching: Collection[int] = resources
        if condition := commands.node_filter(request, excluded):
            try:
                matching = answers.resource_table(_ask("oarnodes", "-J", "--sql", condition))
            except BackendDown as error:
                raise Refused(
                    f"OAR cannot apply the filter {condition!r}. Check properties. {error}"
                ) from None
        # OAR 2 answers a filter that it cannot parse as one that matches nothing.
        if not matching and (own := request.properties or " ".join(commands.extras(request).conditions)):
            raise Refused(f"No node matches {condition!r}. Check {own!r} against what 'oarnodes' lists.")
        # Grid'5000's admission rules add these conditions to every request.
        exotic, production = "exotic" in commands.job_types(request), request.queue in PRODUCTION_QUEUES
        matching = {
            number
            for number, resource in resources.items()
            if number in matching and (exotic or resource.get("exotic") != "YES")
            if request.booking == "besteffort"
            or resource.get("production") != ("NO" if production else "YES")
        }
        return answers.planning(resources, jobs, matching, commands.node_share(request), user_name(), blind)

    def header(self, submission: Submission) -> str:
        options = commands.options(submission, named_zone(None), time.time())
        return "\n".join(f"#OAR {text.shell_line(option)}" for option in options)

    def submit(self, submission: Submission) -> str:
        zone, window = named_zone(None), submission.window
        options = commands.options(submission, zone, time.time())
        dated = any(option[-1].startswith(("postpone=", "deadline=")) for option in options)
        if dated and self.version().startswith("3"):
            raise Refused("OAR 3 cannot hold an unreserved job to a window. Use booking='reserve'.")
        in_utc = commands.client_zone(window.start, zone) is timezone.utc
        command = [
            "oarsub",
            *(word for option in options for word in option),
            commands.inline_script(submission),
        ]
        environment = _environment(TZ="UTC") if in_utc else _environment()
        return answers.accepted_job(call(command, environment, _SUBMISSION_TIMEOUT), zone)

    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        records = _ask("oarstat", "-f", "-J", *_selecting(job_ids))
        # OAR 3 hides a job that was deleted before it ran, and lists events apart.
        if hidden := set(job_ids) - records.keys():
            states = _ask("oarstat", "-s", "-J", *_selecting(hidden))
            records |= {job_id: {"state": state, "user": user_name()} for job_id, state in states.items()}
        if bare := [job_id for job_id, r in records.items() if r["state"] == "Error" and "events" not in r]:
            events = _ask("oarstat", "-e", "-J", *_selecting(bare))
            records |= {job_id: records[job_id] | {"events": events.get(job_id)} for job_id in bare}
        return {job_id: answers.job(job_id, record) for job_id, record in records.items()}

    def own_jobs(self) -> list[Job]:
        jobs = (answers.job(*item) for item in _ask("oarstat", "-f", "-J", "-u", user_name()).items())
        return [job for job in jobs if job.phase != "ended"]

    def cancel(self, job_id: str) -> None:
        result = call(["oardel", job_id], _environment())
        if result.returncode and "already killed" not in (words := answers.words_of(result)):
            job = self.query([job_id]).get(job_id)
            if job and job.phase != "ended":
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

    def allocation(self) -> Allocation:
        environment = os.environ
        node_file = Path(environment["OAR_NODEFILE"])
        properties = Path(environment.get("OAR_RESOURCE_PROPERTIES_FILE", os.devnull))
        nodes = answers.granted_nodes(node_file.read_text(), properties.read_text(errors="replace"))
        # The head is not always the first line of the node file.
        short = socket.gethostname().partition(".")[0]
        here = next((node.name for node in nodes if node.name.partition(".")[0] == short), nodes[0].name)
        # No variable gives the end. OAR writes the node file as it launches the job.
        end = node_file.stat().st_mtime + int(environment["OAR_JOB_WALLTIME_SECONDS"])
        return Allocation(environment["OAR_JOB_ID"], nodes, here, end, self._subnets())

    @staticmethod
    def _subnets() -> dict[str, object]:
        try:
            listed = call(["g5k-subnets", "-p"], timeout=10) if shutil.which("g5k-subnets") else None
        except OARNightError:
            return {}
        return {"subnets": listed.stdout.split()} if listed and listed.returncode == 0 else {}

    def on_node(self, node: str, command: Sequence[str]) -> list[str]:
        return ["oarsh", node, "exec " + text.shell_line(command)]
