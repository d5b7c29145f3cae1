"""``doctor``: what would spoil tonight, found in seconds and without a job."""

import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil

from dask_oarnight import backends, text
from dask_oarnight.booking import triggers
from dask_oarnight.booking.submission import open_finder
from dask_oarnight.booking.window_finder import WindowFinder
from dask_oarnight.checks import launch_checks
from dask_oarnight.errors import BackendDown, DamagedRun, OARNightError
from dask_oarnight.observer import building
from dask_oarnight.options import config
from dask_oarnight.options.request import OPTIONS, Request, parse_option
from dask_oarnight.planning.calendar import named_zone
from dask_oarnight.runs import launcher
from dask_oarnight.runs.folder import newest_first
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.tracking.refresh import NO_TRACE, SHARING_ADVICE, read_status

_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "panfs",
    "wekafs",
    "fuse.glusterfs",
)
_PER_HOST = ("/tmp", "/var/tmp", "/dev/shm", "/run")
_RUNS_LOOKED_AT = 20
_LEAST_ROOM = 200 * 2**20


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    # "ok", "warning" or "problem".
    level: str
    detail: str
    fix: str | None = None


def _misplaced_settings() -> list[str]:
    problems = []
    for section in config.dask_config().get("jobqueue", {}):
        if section != config.SECTION and str(section).lower().replace("-", "").replace("_", "") in (
            "oarnight",
            "oarnigth",
        ):
            problems.append(f"Nothing reads jobqueue.{section}: the section is called {config.SECTION}.")
    if config.dask_config().get(config.SECTION, None):
        problems.append(f"The section {config.SECTION} belongs under jobqueue.")
    for name, value in config.user_settings(config.SECTION).items():
        try:
            config.parse_setting(name, value)
        except OARNightError as error:
            problems.append(str(error))
    return problems


def _configuration(problems: list[str]) -> Iterator[Finding]:
    for problem in dict.fromkeys(problems):
        yield Finding(
            "configuration",
            "problem",
            problem,
            "Mend it in ~/.config/dask/ or in the DASK_JOBQUEUE__ variables.",
        )
    if not problems:
        yield Finding("configuration", "ok", "every key is known")


def _batch_system(finder: WindowFinder) -> Iterator[Finding]:
    backend = finder.backend
    version, jobs = backend.version(), backend.own_jobs()
    yield Finding(
        "batch system", "ok", f"{backend.title} {version} answers; you have {text.count(len(jobs), 'job')}"
    )
    listed = backend.visible_jobs()
    for job in [job for job in listed if job.phase == "unknown"][:1]:
        yield Finding("batch answers", "warning", f"job {job.id}: {job.reason}", "Upgrade dask-oarnight.")
    if all(job.phase != "unknown" for job in listed):
        yield Finding("batch answers", "ok", f"{text.count(len(listed), 'job')} listed, and all understood")


def _cluster(finder: WindowFinder) -> Iterator[Finding]:
    try:
        yield Finding("cluster", "ok", f"runs booked here belong to {finder.backend.identity()}")
    except BackendDown as error:
        fix = "If another cluster shares this home, give each a state_directory of its own."
        yield Finding("cluster", "warning", f"it cannot be told from another: {error}", fix)


def _nodes(finder: WindowFinder) -> Iterator[Finding]:
    window = finder.find(finder.when(int(time.time())))
    found = f"{text.count(window.nodes, 'node')} from {text.moment(window.start, finder.zone)}"
    if finder.availability.blind and finder.availability.cluster_cores and not finder.backend.reserves:
        yield Finding(
            "nodes", "ok", f"{text.count(len(finder.availability.hosts), 'node')} would suit the job"
        )
    elif finder.availability.blind:
        yield Finding(
            "nodes",
            "warning",
            f"the planning is unknown: {finder.availability.blind}",
            "None: the batch system decides.",
        )
    else:
        yield Finding("nodes", "ok", f"there is room for {found}")


def _clock(finder: WindowFinder) -> Iterator[Finding]:
    now = time.time()
    site, machine, user = (
        datetime.fromtimestamp(now, zone) for zone in (finder.zone, named_zone(None), None)
    )
    told = f"times are the site's, where it is {text.moment(now, finder.zone)}"
    if site.utcoffset() != machine.utcoffset():
        yield Finding(
            "time zone",
            "warning",
            f"{told}; this machine's zone is {machine:%Z}",
            "Check the policy's timezone.",
        )
    elif site.utcoffset() != user.astimezone().utcoffset():
        yield Finding("time zone", "ok", f"{told}; your TZ is ignored")
    else:
        yield Finding("time zone", "ok", told)


def _policy(finder: WindowFinder) -> Iterator[Finding]:
    policy, calendar = finder.policy, finder.policy.calendar
    rules = "enforced" if policy.night_rule else "not enforced"
    yield Finding(
        "policy",
        "ok",
        f"{policy.name}: nights are {calendar.day_end:%H:%M} to {calendar.day_start:%H:%M}, {rules}",
    )


def _sharing(check: str, path: Path, finder: WindowFinder, fix: str) -> Finding:
    real = Path(os.path.realpath(path))
    if not finder.backend.real_nodes:
        return Finding(check, "ok", str(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
    if kind.startswith(_NETWORK_FILE_SYSTEMS):
        return Finding(check, "ok", f"{path} is on {kind}")
    if kind == "tmpfs" or any(map(real.is_relative_to, _PER_HOST)):
        return Finding(check, "problem", f"{path} is on this host alone: nodes will not see it", fix)
    proof = f"'oarnight verify' tells for sure. If they do not: {fix}"
    return Finding(
        check, "warning", f"{path} is on a local disk ({kind}), which nodes see only if it is exported", proof
    )


def _state_directory(finder: WindowFinder) -> Iterator[Finding]:
    from dask.utils import format_bytes

    state = finder.state_directory
    yield _sharing("state directory", state, finder, "Set state_directory to a folder in the shared home.")
    existing = next(folder for folder in (state, *state.parents) if folder.exists())
    fix = "Make room ('oarnight clean' may help), or set state_directory."
    try:
        # Only a real write finds an exceeded quota.
        with tempfile.TemporaryFile(dir=existing) as probe:
            probe.write(bytes(2**20))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        yield Finding("room", "problem", f"cannot write in {existing}: {error.strerror}", fix)
        return
    free = shutil.disk_usage(existing).free
    enough = free >= _LEAST_ROOM
    yield Finding(
        "room",
        "ok" if enough else "warning",
        f"{format_bytes(free)} free, quotas aside",
        None if enough else fix,
    )


def _writing_by_nodes(finder: WindowFinder) -> Iterator[Finding]:
    """Only a job can tell, so the latest one does."""
    for folder in newest_first(finder.state_directory, [])[:_RUNS_LOOKED_AT]:
        if folder.record.backend == finder.backend.name and not folder.record.remote:
            with suppress(DamagedRun):  # "status" says so.
                history = read_status(folder).history
                if any(attempt.started for attempt in history.attempts):
                    yield Finding("writing by nodes", "ok", f"the job of run {folder.id} wrote there")
                    return
                if NO_TRACE in (history.reason or ""):
                    detail = f"the job of run {folder.id} wrote nothing in {finder.state_directory}"
                    yield Finding("writing by nodes", "problem", detail, SHARING_ADVICE)
                    return
    if finder.backend.real_nodes:
        detail = "not known yet: nodes must be able to write in the state directory, and 'oarnight verify' tries it"
        yield Finding("writing by nodes", "ok", detail)


def _interpreter(finder: WindowFinder) -> Iterator[Finding]:
    for note in launch_checks.check_python(finder.request, finder.backend.has_foreign_nodes()):
        yield Finding("interpreter", "warning", note, "Run 'oarnight verify'.")
    python = Path(shutil.which(launcher.python_command(finder.request)[0]) or sys.executable)
    yield _sharing("interpreter", python.parent, finder, "Build the environment in the shared home.")


def _observer(finder: WindowFinder) -> Iterator[Finding]:
    try:
        building.ready(StatePaths(finder.state_directory).observer)
        yield Finding("observer library", "ok", "it is compiled, and loads")
    except building.Unavailable as error:
        loss = "Until then, autosave and checkpointed save nothing, and compiled code reads frozen files as they are."
        yield Finding("observer library", "warning", str(error), loss)


def _triggers(finder: WindowFinder) -> Iterator[Finding]:
    backend = finder.backend
    run_launcher = StatePaths(finder.state_directory).run("id").launcher
    has_hook = triggers.hook_command(backend, run_launcher, create=False)
    cron = "Until then, run 'oarnight deploy' from cron."
    if has_hook:
        yield Finding("rebooking hook", "ok", "the batch system can wake the booker")
    else:
        why = backend.hook_problem(launcher.command(run_launcher, "wake")) or ""
        yield Finding(
            "rebooking hook", "warning", why, f"Ask the site. A job that is killed cannot rebook. {cron}"
        )
    if backend.real_nodes and not backend.nodes_submit:
        host = socket.getfqdn()
        if problem := triggers.ssh_problem(host):
            fix = f"Add a key with no passphrase to ~/.ssh/authorized_keys, then run 'ssh {host}' once."
            yield Finding(
                "rebooking ssh",
                "warning" if has_hook else "problem",
                problem,
                fix if has_hook and not backend.hook_is_a_job else f"{fix} {cron}",
            )
        else:
            yield Finding("rebooking ssh", "ok", f"'ssh {host}' needs no password")


_CHECKS: list[tuple[str, Callable[[WindowFinder], Iterator[Finding]], str]] = [
    ("batch system", _batch_system, "Check its commands by hand, and tell the site if they fail."),
    ("cluster", _cluster, "Check the batch system's commands by hand."),
    ("time zone", _clock, "Mend the policy's timezone."),
    ("policy", _policy, "Mend the policy."),
    ("nodes", _nodes, "'oarnight plan' shows what is free."),
    ("state directory", _state_directory, "Set state_directory."),
    ("writing by nodes", _writing_by_nodes, "Set state_directory."),
    ("interpreter", _interpreter, "Mend the python option."),
    ("observer library", _observer, "Name a C compiler in CC."),
    ("rebooking", _triggers, "Run 'oarnight deploy' from cron."),
]


def examine(options: Mapping[str, object]) -> Iterator[Finding]:
    given = {name: parse_option(name, value) for name, value in options.items() if value is not None}
    problems: list[str] = []
    try:
        problems += _misplaced_settings()
        request = config.resolve(options).request
    except OARNightError as error:
        problems.append(str(error))
        # The other checks are still worth having.
        request = Request(**{name: given[name] for name in OPTIONS if name in given})
    yield from _configuration(problems)
    try:
        finder = WindowFinder(request, backends.detect(request.backend))
    except OARNightError as error:
        yield Finding("batch system", "problem", str(error), "Log in to the frontend, or pass --backend.")
        return
    try:
        finder, notes = open_finder(request, required=True)
        yield from (Finding("request", "ok", note) for note in notes)
    except OARNightError as error:
        yield Finding("request", "problem", str(error), "Mend that option.")
    for check, find, fix in _CHECKS:
        try:
            yield from find(finder)
        except (OARNightError, OSError) as error:
            yield Finding(check, "problem", str(error), fix)
