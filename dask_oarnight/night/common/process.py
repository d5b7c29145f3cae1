"""Makes a night process resemble the afternoon's: its imports, its Dask settings, its output."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Any

from dask_oarnight import observer
from dask_oarnight.freezing import hooks
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.freezing.view import View, booked_code
from dask_oarnight.night.common.plan import Plan, host_file
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RUN_VARIABLE, RunFolder
from dask_oarnight.transport.openssl import isolate_socket_errors

RUN, ATTEMPT, SCRATCH = RUN_VARIABLE, "OARNIGHT_ATTEMPT", "OARNIGHT_SCRATCH"


def announce(folder: RunFolder, attempt: int, scratch: str) -> None:
    """Let ``current_run()`` work here and in every child."""
    os.environ.update({RUN: str(folder), ATTEMPT: str(attempt), SCRATCH: scratch})
    # For programs that have no ``current_run()``.
    os.environ["OARNIGHT_CHECKPOINT_DIRECTORY"] = str(folder.checkpoint)
    os.environ["OARNIGHT_HOSTFILE"] = str(host_file(folder, attempt))


def worker_directory() -> Path:
    """Beside this node's scratch: for Dask's own files, and for what workers tell their agent."""
    return Path(f"{os.environ[SCRATCH]}-dask")


def enter(folder: RunFolder, attempt: int, plan: Plan, with_code: bool = True) -> Snapshot:
    """Go to the working directory, and see the user's files as they were booked."""
    isolate_socket_errors()
    snapshot = Snapshot(folder.code(plan.code_version))
    os.chdir(plan.directory)
    os.environ["PWD"] = plan.directory
    for name, value in files.read_json(folder.odd_variables).items():
        os.environ.setdefault(name, value)
    first, *others = snapshot.import_roots
    # What PYTHONPATH or an editable install has put there keeps its place, as under plain Python.
    usual = [entry for entry in sys.path if entry != os.path.realpath(folder.path)]
    known = set(map(os.path.realpath, usual))
    start = [first, *(root for root in others if root not in known)]
    sys.path[:] = usual if usual[: len(start)] == start else [*start, *usual]
    hooks.use(View(str(folder), plan.code_version, attempt, plan.former_tree, with_code))
    observer.use_booked_table(plan.booked_table if with_code else "")
    return snapshot


def leave() -> None:
    """Undo ``enter``, so that nothing of that version reaches the workers of the next."""
    for name, module in sys.modules.copy().items():
        if booked_code(str(getattr(module, "__dict__", {}).get("__file__"))):
            del sys.modules[name]
    hooks.use(None)


def apply_dask_settings(folder: RunFolder) -> None:
    import dask.config

    dask.config.set(files.read_json(folder.dask_settings))
    if folder.request.one_per_node:
        # The agent's own variables are the user's. And a task whose worker died is not started again.
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}})
        if not folder.request.retry_elsewhere:
            dask.config.set({"distributed.scheduler.allowed-failures": 0})


def hush_closed_connections() -> None:
    """Dask logs a traceback whenever a peer leaves with a message on its way, as at the end of every run."""

    def without_traceback(record: logging.LogRecord) -> bool:
        if record.exc_info and getattr(record.exc_info[0], "__name__", "") == "CommClosedError":
            record.exc_info = None
        return True

    for name in ("batched", "core", "nanny", "scheduler", "worker"):
        logging.getLogger(f"distributed.{name}").addFilter(without_traceback)


class _Log(io.FileIO):
    """Output that a full disk drops."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not files.is_lack_of_room(error):
                raise
            return len(data)


def unbuffer_output() -> None:
    """Write each print at once; and on a full disk drop it, rather than fail the computation."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            _Log(descriptor, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )
        for descriptor in (1, 2)
    )
