"""``verify``: small real jobs, each checked against what it asked for."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dask_oarnight.backends.base import Phase
from dask_oarnight.booking.submission import LocalSubmission, open_finder
from dask_oarnight.control import actions, removal
from dask_oarnight.errors import OARNightError, Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config
from dask_oarnight.planning.policy import GRID5000
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.tracking.onlooker import backend_of, is_job_of
from dask_oarnight.tracking.refresh import refresh_statuses
from dask_oarnight.tracking.state import RunState

_MANY_TASKS = 20


@dataclass(frozen=True)
class Case:
    """One small run."""

    title: str
    options: Mapping[str, int | str] = field(default_factory=dict)
    tasks: int = 1
    interrupted: bool = False
    # Whether the batch system's answers about its job are checked too.
    watched: bool = False


CASES = [
    # The first takes the usual route, a reservation. The others queue, since sites allow few of those.
    Case("one core", {"booking": "auto"}, watched=True),
    Case("many cores", {"cores": 2}, _MANY_TASKS),
    Case("many nodes", {"nodes": 2}, _MANY_TASKS),
    Case("one GPU", {"gpus": 1}),
    Case("several GPUs", {"gpus": 2}),
    Case("resume unneeded, one task", {"max_attempts": 2}),
    Case("resume unneeded, many tasks", {"max_attempts": 2}, _MANY_TASKS),
    Case("resume needed, one task", {"max_attempts": 2}, 1, True),
    Case("resume needed, many tasks", {"max_attempts": 2}, _MANY_TASKS, True),
]
# Whatever the user's configuration says. Jobs this short are within any policy.
_BASE: dict[str, Any] = {
    "reservation": "earliest",
    "booking": "batch",
    "policy": "none",
    "walltime": "10m",
    "nodes": 1,
    "cores": 1,
    "workers_per_gpu": 1,
}
_BASE |= {"gpus": 0, "max_attempts": 1, "experiment": "oarnight-verify", "dry_run": False}
_BASE |= dict.fromkeys(("notify", "inputs", "stage_in", "stage_out"), ())


def shortfalls(case: Case, run: RunState) -> Iterator[str]:
    history, asked = run.history, {**_BASE, **case.options}
    for attempt in history.attempts:
        yield from (f"{node.host} was {node.trouble}: {node.reason}" for node in attempt.node_troubles)
    if run.status is not Status.COMPLETED:
        yield " ".join([f"the run is {run.status}.", history.reason or "", *history.notes])
        return
    files.see_new_files(run.folder.checkpoint)
    seen = files.read_json(run.folder.checkpoint / "seen.json")
    workers = seen["workers"]
    figures = {
        "nodes": (len({node_of(worker["name"]) for worker in workers}), asked["nodes"]),
        "threads": (
            sum(worker["threads"] for worker in workers),
            asked["gpus"] or asked["nodes"] * asked["cores"],
        ),
        "jobs": (len(history.jobs), 1 + case.interrupted),
        "task executions": (len(list(run.folder.checkpoint.glob("ran-*"))), case.tasks),
        "results": (seen["squares"], [number * number for number in range(case.tasks)]),
    }
    if asked["gpus"]:
        figures["GPUs"] = (len({worker["gpu"] for worker in workers} - {None}), asked["gpus"])
    yield from (
        f"{what}: {got} instead of {wanted}" for what, (got, wanted) in figures.items() if got != wanted
    )


def _has_gpus(resolved: config.Resolved) -> bool:
    try:
        finder, _ = open_finder(resolved.request, required=True)
        if not finder.backend.real_nodes:
            return bool(shutil.which("nvidia-smi")) or Path("/dev/kfd").exists()
        finder.find(finder.when(int(time.time())))
    except Refused:
        return False
    return bool(finder.availability.cluster_cores)


def _book(case: Case, state: Path, options: Mapping[str, object]) -> RunFolder | None:
    resolved = config.resolve(
        {**options, **_BASE, **case.options, "name": f"verify {case.title}", "state_directory": state}
    )
    if resolved.request.gpus and not _has_gpus(resolved):
        return None
    if resolved.request.booking == "auto":
        finder, _ = open_finder(resolved.request, required=True)
        if finder.request.queue in GRID5000.batch_queues and finder.backend.platform():
            resolved = replace(resolved, request=replace(resolved.request, booking="batch"))
    # A copy in a folder of its own, so that nothing else is frozen with it.
    script = StatePaths(state).probe
    script.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.publish(script, Path(__file__).with_name("probe.py").read_text())
    return (
        LocalSubmission(resolved, Program.of_script(script, [case.tasks, case.interrupted, case.watched]))
        .book()
        .folder
    )


def misreading(folder: RunFolder, expected: Phase) -> str | None:
    """How the batch system's answer about the run's job differs from what is known to be true."""
    backend, attempt = backend_of(folder), folder.history().current
    if not attempt.job_id:
        return f"no job was booked: {attempt.reason}"
    try:
        job = backend.query([attempt.job_id])[attempt.job_id]
        is_listed = any(is_job_of(attempt, own) for own in backend.own_jobs())
    except OARNightError as error:
        return f"while its job was {expected}: {error}"
    if job.phase != expected:
        return f"job {job.id} was {expected}, and {backend.title}'s answer reads as {job.phase}. {job.reason}"
    if expected != "ended" and not (is_job_of(attempt, job) and is_listed):
        return f"job {job.id} cannot be found by its name, {attempt.job_name}."
    return None


def _lasting_misreading(folder: RunFolder, expected: Phase) -> list[str]:
    """Servers take a moment to show a change."""
    for _ in range(3):
        if not (wrong := misreading(folder, expected)):
            return []
        time.sleep(2)
    return [wrong or ""]


def _cancel(folder: RunFolder) -> list[str]:
    try:
        actions.cancel(folder)
    except OARNightError as error:
        return [str(error)]
    return []


def _check_waiting_job(state: Path, options: Mapping[str, object]) -> list[str]:
    """A job for later is looked at while it waits, and once it has been cancelled."""
    folder = _book(Case("waiting job", {"reservation": "+50m"}), state, options)
    assert folder
    wrong: list[str] = []
    try:
        wrong += _lasting_misreading(folder, "waiting")
    finally:
        wrong += _cancel(folder)
    wrong = wrong or _lasting_misreading(folder, "ended")
    if not wrong:
        _discard(folder)
    return wrong


def _check_running_job(folder: RunFolder) -> list[str]:
    """Its script waits for this."""
    wrong = _lasting_misreading(folder, "running")
    (folder.checkpoint / "looked").touch()
    return wrong


def outcomes(
    state: Path, options: Mapping[str, object], patience: int, warn: Callable[[list[str]], None]
) -> Iterator[tuple[Case, str, str]]:
    """Each case as it ends: "passed", "failed" or "skipped", and why."""
    give_up = time.monotonic() + patience
    pending: dict[str, tuple[Case, RunFolder]] = {}
    misread: dict[str, list[str]] = {case.title: [] for case in CASES}
    try:
        for case in CASES:
            try:
                if case.watched:
                    misread[case.title] += _check_waiting_job(state, options)
                if folder := _book(case, state, options):
                    pending[folder.id] = case, folder
                else:
                    yield case, "skipped", "no node is known to have that many"
            except OARNightError as error:
                yield case, "failed", str(error)
                if not pending:
                    return
        while pending:
            for run in refresh_statuses([folder for _, folder in pending.values()], []):
                case, folder = pending[run.folder.id]
                if (
                    case.watched
                    and run.status is Status.RUNNING
                    and not (folder.checkpoint / "looked").exists()
                ):
                    misread[case.title] += _check_running_job(folder)
                if run.status not in LIVE or time.monotonic() > give_up:
                    wrong = [*misread[case.title], *shortfalls(case, run), *_cancel(folder)]
                    del pending[folder.id]
                    yield (
                        case,
                        "failed" if wrong else "passed",
                        f"{' '.join(wrong)} (run {folder.id})" if wrong else "",
                    )
                    if not wrong:
                        _discard(folder)
            time.sleep(2 if pending else 0)
    finally:
        for _, folder in pending.values():
            warn(_cancel(folder))


def _discard(folder: RunFolder) -> None:
    with suppress(OSError, OARNightError):  # The check has passed all the same.
        shutil.rmtree(folder.checkpoint)
        removal.remove(folder)
