"""What the user's machine does for its runs at other sites: resume, spread, fetch, tunnel."""

import filecmp
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from dask_oarnight.errors import OARNightError, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder, newest_first
from dask_oarnight.runs.program import Program
from dask_oarnight.runs.snapshot import signature
from dask_oarnight.runs.states import Status
from dask_oarnight.sites import directory, dispatch, mirror, shipment
from dask_oarnight.tracking.refresh import refresh_status, refresh_statuses
from dask_oarnight.tracking.state import RunState


def _program(folder: RunFolder) -> Program:
    return Program.from_json(files.read_json(folder.order)["order"]["program"])


def resume(folder: RunFolder, **options: Any) -> tuple[RunState, str]:
    """The run's new state, and the site's receipt."""
    with tempfile.NamedTemporaryFile() as archive:
        if options["update_code"]:
            shipment.pack(shipment.code_of(_program(folder), folder.state_directory)[1], archive)
            archive.flush()
        receipt = mirror.resume(folder, Path(archive.name), **options)
    return RunState(folder, folder.history()), receipt


def deploy(state_directory: Path, problems: list[str], restrict_to: str | None) -> list[RunState]:
    """Have each site book its backlog, then move what still waits to another of its sites."""
    mirrors = [folder for folder in reversed(newest_first(state_directory)) if folder.is_mirror]
    waiting = [
        state.folder
        for state in refresh_statuses(mirrors, problems)
        if state.status is Status.QUEUED
        and restrict_to in (None, "INTERRUPTED" if state.history.previous else "QUEUED")
    ]
    for frontend in dict.fromkeys(map(mirror.frontend_of, waiting)):
        try:
            problems += frontend.ask("deploy", restrict_to=restrict_to)
        except OARNightError as error:
            problems.append(str(error))
    for state in refresh_statuses(waiting, []):
        if state.status is Status.QUEUED and not state.history.jobs:
            try:
                _move(state.folder)
            except OARNightError as error:
                problems.append(f"Run {state.folder.id} was not moved: {error}")
    return [RunState(folder := RunFolder(old.path), folder.history()) for old in waiting]


def _move(folder: RunFolder) -> None:
    stored, old = files.read_json(folder.order), mirror.frontend_of(folder)
    others = {
        site: Request.from_json(request)
        for site, request in stored["requests"].items()
        if site != old.site and directory.frontend(site)
    }
    with folder.claim():
        if not others or not folder.shipment.exists():
            return
        for outlook in dispatch.outlooks(others, stored["order"]["asked"])[0]:
            new = directory.required_frontend(outlook["site"])
            try:
                answer = dispatch.offer(new, folder.path, folder.id, may_queue=False)
            except Refused:
                continue
            # Booked first and withdrawn second: whatever breaks in between, the run is not lost.
            withdrawn = False
            try:
                withdrawn = old.ask("withdraw", run_id=folder.id)
            finally:
                if withdrawn:
                    dispatch.settle_mirror(folder.path, new, answer)
                else:
                    new.ask("withdraw", run_id=folder.id, even_if_booked=True)
            return


def fetch(folder: RunFolder) -> Iterator[str]:
    """Bring back what the run wrote, and say where each file went. A file changed here is never replaced."""
    mirror.refresh([folder], logs="*.log")
    ledger, program = files.read_json(folder.fetch_ledger), _program(folder)
    with tempfile.TemporaryFile() as archive:
        news = mirror.frontend_of(folder).ask(
            "fetch", receive=archive, run_id=folder.id, known=ledger["there"]
        )
        try:
            for path, member, content in shipment.members(archive):
                kind, name, there = news[path]
                target = _destination(folder, program, kind, name)
                shipment.write(draft := f"{target}.oarnight-{os.getpid()}", member, content)
                # Files of the run's own folder are the site's to change.
                final = target if kind == "run" else _free_name(target, draft, ledger["here"], folder.id)
                os.replace(draft, final)
                ledger["there"][path], ledger["here"][final] = there, signature(final)
                yield (
                    final
                    if final == target
                    else f"{final} (your own {os.path.basename(target)} differs, and is kept)"
                )
        finally:
            files.publish_json(folder.fetch_ledger, ledger)


def _destination(folder: RunFolder, program: Program, kind: str, name: str) -> str:
    """The site chooses names, but not places outside the project."""
    path = Path(os.path.normpath("/" + name.lstrip("/")))
    if kind == "project" and any(map(path.is_relative_to, (program.directory, *program.code_path))):
        return str(path)
    return f"{folder}/fetched{path}"


def _free_name(target: str, draft: str, ours: dict[str, Any], run_id: str) -> str:
    stem, suffix = os.path.splitext(target)
    names = (target if n == 0 else f"{stem}.{run_id}{f'.{n}' * (n > 1)}{suffix}" for n in count())
    return next(
        name
        for name in names
        if not os.path.lexists(name)
        or (
            os.path.isfile(name)
            and (signature(name) == ours.get(name) or filecmp.cmp(name, draft, shallow=False))
        )
    )


def tunnel(folder: RunFolder, port: int, print_only: bool) -> Iterator[str]:
    """Forward a local port to the site's own tunnel. Yields what to print."""
    if (status := refresh_status(folder).status) is not Status.RUNNING:
        raise Refused(f"Run {folder.id} is {status}: it has a dashboard only while it is RUNNING.")
    frontend = mirror.frontend_of(folder)
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    far = frontend.ask("free_port")
    # Not on the shared connection, where the forwarding would outlive this command.
    forward = ["-o", "ControlPath=none", "-o", "ExitOnForwardFailure=yes", "-L", f"{port}:127.0.0.1:{far}"]
    command = frontend.ssh(frontend.oarnight("dashboard", folder.id, "--port", str(far)), *forward)
    if print_only:
        yield shlex.join(command)
        return
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as ssh:
        for line in ssh.stdout or ():
            if not line.startswith("From your own machine"):
                yield line.rstrip().replace(f":{far}/", f":{port}/")
    if ssh.returncode:
        raise Refused(f"The tunnel to {frontend.site} ended with status {ssh.returncode}.")
