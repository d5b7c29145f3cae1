"""Other options or arguments for a run that exists: for ``change``, ``again`` and ``resume``."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dask_oarnight import text
from dask_oarnight.booking.window_finder import WindowFinder
from dask_oarnight.checks import launch_checks, preflight, programs
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing import snapshot
from dask_oarnight.freezing.selection import settings_at_hand
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.options import config
from dask_oarnight.options.request import OPTIONS, Request, parse_option
from dask_oarnight.runs import files, launcher
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import MANIFEST, RunPaths
from dask_oarnight.runs.record import RunRecord

# The options that stay as they were booked, each with the way out.
FIXED = {
    **dict.fromkeys(("snapshot", "freeze"), "the files were frozen at the booking. Submit it anew"),
    **dict.fromkeys(("site", "backend", "state_directory"), "a run stays where it is. Submit it anew"),
    **dict.fromkeys(("after", "job"), "it is settled by the booking. Submit it anew"),
    "log_directory": "its link was made by the booking. Submit it anew",
    "n_workers": "give nodes instead",
    "dry_run": "'oarnight plan' shows what a booking would get",
    "wait": "'oarnight wait' or Run.wait() does that",
}
_IN_THE_LAUNCHER = (
    "python",
    "shebang",
    "job_script_prologue",
    "job_extra_directives",
    "gpus",
    "dask",
    "ranks_per_node",
    "one_per_node",
)


@dataclass(frozen=True)
class Revision:
    """What is to differ. A site takes it under these names."""

    # As ``request.json`` holds them.
    options: dict[str, Any] = field(default_factory=dict)
    arguments: list[str] | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, object], arguments: Iterable[object] | None = None) -> "Revision":
        """From values in any form that the options take. Raises ``BadInput``."""
        given = {name: value for name, value in keywords.items() if value is not None or name not in OPTIONS}
        for name in given.keys() & FIXED.keys():
            raise BadInput(f"{name} cannot be given here: {FIXED[name]}.")
        if isinstance(arguments, str) or not isinstance(arguments, Iterable | None):
            raise BadInput("args must be a list of the script's arguments, like ['--rate', 0.1].")
        request = replace(Request(), **{name: parse_option(name, value) for name, value in given.items()})
        stored = request.to_json()
        return cls(
            {name: stored[name] for name in given}, None if arguments is None else list(map(str, arguments))
        )


def with_options(old: Request, options: Mapping[str, Any]) -> tuple[Request, list[str]]:
    """``options`` are parsed. Returns the request with them and what follows from them, and what the user should know."""
    request, notes = replace(old, **options), []
    if "nodes" in options and "cluster" not in options:
        if request.nodes.by_cluster:
            request = replace(request, cluster=None)
        elif len(old.nodes.by_cluster) == 1:
            request = replace(request, cluster=old.nodes.by_cluster[0][0])
        elif old.nodes.by_cluster:
            raise BadInput(
                f"nodes: this run has {old.nodes}. Give the number for each cluster in the same way."
            )
    if "memory" in options and "job_mem" not in options and old.job_mem:
        request = replace(request, job_mem=None)
        notes.append(f"The new memory is booked, and no longer job_mem={old.job_mem}.")
    if options.keys() & {"account", "project"}:
        request = replace(
            request, account=options.get("account"), project=options.get("account") or request.project
        )
    if request.booking == "auto" and "besteffort" in (request.queue, *request.job_types):
        request = replace(request, booking="besteffort")
    if options.keys() & {"walltime", "stop_margin"} and request.walltime:
        preflight.check_margin(request, request.walltime)
    if options.keys() & {"reservation", "nodes", "walltime"}:
        request = replace(request, job=None)
    return request, notes


class Revised:
    """A run as it would be, after the checks that need no booking. ``version`` is that of its code."""

    def __init__(self, folder: RunFolder, version: int, revision: Revision) -> None:
        self._old, self._code, self._arguments = (
            folder.request,
            Snapshot(folder.code(version)),
            revision.arguments,
        )
        if unknown := revision.options.keys() - OPTIONS.keys():
            raise BadInput(
                f"This site's release has no option {text.some_of(unknown)}. Run 'oarnight setup'."
            )
        parsed = Request.from_json(self._old.to_json() | revision.options)
        request, self.notes = with_options(
            self._old, {name: getattr(parsed, name) for name in revision.options}
        )
        is_interface_ours = folder.record.automatic_interface and "interface" not in revision.options
        if is_interface_ours:
            request = replace(request, interface=None)
        self.finder = self._checked(request, folder.record, revision.options)
        self.request = settled = self.finder.request
        self.record = replace(
            folder.record,
            name=settled.name or folder.record.name,
            experiment=settled.experiment or folder.record.experiment,
            max_attempts=settled.max_attempts,
            share_night=settled.share_night,
            cluster=settled.cluster or ",".join(name for name, _ in settled.nodes.by_cluster) or None,
            automatic_interface=settled.interface != request.interface,
            arguments=folder.arguments if self._arguments is None else self._arguments,
            task_size=_task_size(folder.record, settled),
        )
        if self._arguments is not None:
            self.notes += self._check_arguments(folder.record, self._arguments)

    def _checked(self, request: Request, record: RunRecord, given: Collection[str]) -> WindowFinder:
        # What a measurement was booked with was typed for it.
        typed = [*given, *(("autosave", "retry_elsewhere") if self._old.one_per_node else ())]
        keywords = {name: getattr(request, name) for name in typed}
        resolved = config.Resolved(request, frozenset(OPTIONS), (), keywords)
        request = (settled := programs.settle(resolved, self._code.program)).request
        self.notes += [note.replace(" from your configuration", " any more") for note in settled.notes]
        if record.campaign and (not request.dask or request.one_per_node != self._old.one_per_node):
            raise BadInput(
                f"Run {record.id} is a campaign, whose commands keep their share of a node. Book it anew."
            )
        # The live files that were frozen need not exist any more.
        request = replace(preflight.check_request(replace(request, freeze=())), freeze=request.freeze)
        backend = WindowFinder(request, record.backend).backend
        if not request.job:
            request, notes = backend.settle(request)
            self.notes += notes + backend.check(request)
        if "python" in given:
            self.notes += launch_checks.check_python(request, backend.has_foreign_nodes())
            launch_checks.check_bytecode(self._code.program, request)
        policy = (
            WindowFinder(request, record.backend, backend).policy.name
            if request.policy == "auto"
            else request.policy
        )
        return WindowFinder(replace(request, policy=policy), record.backend, backend)

    def _check_arguments(self, record: RunRecord, arguments: list[str]) -> list[str]:
        if record.function or record.campaign:
            kind = "a function" if record.function else "a campaign"
            raise BadInput(
                f"Run {record.id} is {kind}, and only a script takes other arguments. Book it anew."
            )
        directory = os.path.realpath(record.directory)
        named = set(settings_at_hand(directory, arguments)) - set(settings_at_hand(directory, []))
        live = sorted(os.path.relpath(path, directory) for path in named - self._code.copies.keys())
        return (
            [f"Not frozen with the code, so read as it is at night: {text.some_of(live, 3)}."] if live else []
        )

    @property
    def differences(self) -> list[str]:
        """The options that have another value."""
        return [name for name in OPTIONS if getattr(self.request, name) != getattr(self._old, name)]

    def store(self, place: RunPaths, run: RunPaths, version: int) -> None:
        """In ``place``, a copy or the original of a run that lives at ``run``."""
        if not set(self.differences).isdisjoint(_IN_THE_LAUNCHER):
            launcher.write(
                place, run.path, self.request, self.record.directory, launcher.stored_variables(place)
            )
        # What a later release has stored stays.
        files.publish_json(place.request_file, files.read_json(place.request_file) | self.request.to_json())
        if self._arguments is not None:
            program = files.read_json(place.code(version) / MANIFEST)["program"]
            snapshot.amend(
                place.code(version), program=program | {"argv": [program["argv"][0], *self._arguments]}
            )
        files.publish_json(place.record_file, files.read_json(place.record_file) | self.record.to_json())


def _task_size(record: RunRecord, request: Request) -> tuple[int, int] | None:
    if not record.task_size:
        return None
    cores, gpus = record.task_size
    if gpus > (request.gpus or 0):
        raise BadInput(f"A command's {text.count(gpus, 'GPU')} would not fit in a node. Raise gpus.")
    if request.cores and cores > request.cores and not request.gpus:
        raise BadInput(f"A command's {cores} cores do not fit in a node's {request.cores}. Raise cores.")
    return cores, gpus or (1 if request.gpus else 0)
