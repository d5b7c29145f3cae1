"""``python -m dask_oarnight.night ROLE RUN ...``, as a run's launcher and its supervisor call it."""

import resource
import sys
from contextlib import suppress

from dask_oarnight.collector import lasting_objects
from dask_oarnight.night import hook, reaper
from dask_oarnight.night.common import process, warning
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.runs.folder import RunFolder

_DESCRIPTORS = 2**17


def _allow_many_connections() -> None:
    """The usual limit of 1,024 descriptors would stop the scheduler at a few hundred workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # A small job does well enough without.
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def main(role: str, run: str, *arguments: str) -> None:
    process.unbuffer_output()
    folder = RunFolder(run)
    if role == "wake":
        hook.let_the_batch_system_go(folder, arguments)
        from dask_oarnight.booking.backlog import wake

        wake(folder, arguments)
        return
    attempt = int(arguments[0])
    if role == "supervise":
        folder.await_change()
    if reaper.is_needed(folder, role):
        reaper.reap(folder, role, attempt)
    _allow_many_connections()
    if role == "supervise":
        from dask_oarnight.night.supervisor.main import supervise

        supervise(folder, attempt)
    elif role == "agent":
        from dask_oarnight.night.agent.main import serve_node

        serve_node(folder, attempt, arguments[1])
    elif role == "scheduler":
        with lasting_objects():
            from dask_oarnight.night.scheduler.main import serve_scheduler

        warning.heed(Plan.read(folder, attempt).supervisor, folder.certificate, is_vital=True)
        serve_scheduler(folder, attempt)
    elif role == "script":
        from dask_oarnight.night.script.main import run_script

        run_script(folder, attempt, *arguments[1:])
    elif role == "notify":
        from dask_oarnight.booking.backlog import tell_from_node

        tell_from_node(folder, attempt)
    else:
        sys.exit(f"Unknown role {role!r}. Was this run booked with a newer dask-oarnight?")


if __name__ == "__main__":
    main(*sys.argv[1:])
