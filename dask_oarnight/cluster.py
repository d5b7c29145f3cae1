"""``OARNightCluster``: by day it books and exits; inside its run it is the live cluster."""

import asyncio
import math
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, cast

from dask.utils import parse_bytes
from distributed.core import Status
from distributed.deploy import Adaptive
from distributed.deploy.spec import ProcessInterface, SpecCluster
from distributed.utils import NoOpAwaitable

from dask_oarnight import config, text
from dask_oarnight.booking.run import Run
from dask_oarnight.booking.submit import Application, Preview
from dask_oarnight.errors import BadInput, OARNightError, Refused
from dask_oarnight.night import attach
from dask_oarnight.night.context import Session, session
from dask_oarnight.night.plan import LOOPBACK
from dask_oarnight.night.roster import node_of
from dask_oarnight.runs import launcher
from dask_oarnight.runs.program import Program
from dask_oarnight.runs.tls import dask_security
from dask_oarnight.sites import dispatch

# Importing dask-jobqueue makes Ctrl-C exit with status 0, which would pass for success.
_on_interrupt = signal.getsignal(signal.SIGINT)
from dask_jobqueue.core import Job, JobQueueCluster  # noqa: E402

if getattr(_on_interrupt, "__module__", None) == "dask_jobqueue.runner":
    _on_interrupt = signal.default_int_handler
with suppress(ValueError, TypeError):
    signal.signal(signal.SIGINT, _on_interrupt)
config.dask_config()

# These shape the object in this process, and are no part of the booking.
_PROCESS_ARGUMENTS = {"loop": None, "asynchronous": False, "silence_logs": "error"}
# These are checked, or made absolute, as they are frozen.
_NOT_COMPARED = (
    "wait",
    "dry_run",
    "state_directory",
    "inputs",
    "stage_in",
    "policy",
    "site",
    "job_types",
    "python",
)


class OARNightJob(Job):
    """The one batch job of a run. The booking submits it; scaling the cluster never does."""

    config_name = config.SECTION
    submit_command = "oarsub"
    cancel_command = "oardel"

    def __init__(self, scheduler: str | None = None, name: str | None = None, **options: Any) -> None:
        ProcessInterface.__init__(self)
        self.scheduler, self.name, self.job_id = scheduler, name, None
        resolved = config.resolve(options | {"dry_run": True})
        self._preview = dispatch.apply(resolved, Program.for_preview(), is_running=True).preview()
        self.job_header = self._preview.job_header

    def job_script(self) -> str:
        """What would be submitted."""
        return self._preview.job_script()

    async def start(self) -> None:
        self.status = Status.failed
        raise Refused(
            "An OARNightJob does not submit itself. Use OARNightCluster, or OARNightCluster.book()."
        )


class _RunningScheduler(ProcessInterface):
    """Stands for the supervisor's scheduler, which this process neither starts nor stops."""

    def __init__(self, own: Session) -> None:
        super().__init__()
        self._session = own
        self.address = own.plan.scheduler
        self.roster: dict[str, Any] = {}

    async def start(self) -> None:
        self.roster = await asyncio.to_thread(self._session.ask, "roster")
        # An earlier cluster object of this script may have scaled down.
        if self.roster["scaled"]:
            await asyncio.to_thread(self._session.ask, "scale", names=None, enforce=True)
            await attach.wait_for_workers(self._session, len(self.roster["workers"]), None)
        await super().start()


def _booking_options(options: dict[str, Any]) -> config.Resolved:
    options = {name: value for name, value in options.items() if name not in _PROCESS_ARGUMENTS}
    for name in ("scheduler_cls", "job_cls"):
        given = options.pop(name, None)
        if given is not None and given is not OARNightJob and given.__module__ != "distributed.scheduler":
            raise BadInput(
                f"A custom {name} cannot be frozen until the night. Leave it out, and use a plugin."
            )
    for name in ("dashboard_address", "host"):
        if options.pop(name, None) is not None:
            raise BadInput(f"Pass {name} through scheduler_options={{{name!r}: ...}}.")
    section = options.pop("config_name", None)
    return config.resolve(options, "oar" if section in (None, config.SECTION) else section)


def _book(application: Application | dispatch.Tender) -> tuple[Run, int]:
    """Book, print the receipt, and wait if asked to. Returns the run and the status to exit with."""
    state = application.book()
    print(application.receipt(state), flush=True)
    if not application.request.wait:
        return Run(state.folder), 0
    from dask_oarnight.cli.follow import follow_to_end

    return Run(state.folder), follow_to_end(state.folder)


class OARNightCluster(JobQueueCluster):
    """A Dask cluster on nodes that are booked for later.

    By day, the constructor freezes the script, books the nodes, prints a receipt and ends the process with
    status 0. When the job starts, the script runs again, and the same line gives a live cluster with
    workers on every node. With ``dry_run=True`` it books nothing and returns an object to look at.

    It takes the options of ``oarnight submit`` as keywords, and the arguments of ``OARCluster``.

    Examples
    --------
    >>> with OARNightCluster(reservation="tonight", nodes=8) as cluster, Client(cluster) as client:
    ...     results = client.gather(client.map(simulate, range(10_000)))
    """

    job_cls = OARNightJob
    _supports_scaling = True
    _preview: Preview | None = None

    def __init__(self, n_workers: int | None = None, **options: Any) -> None:
        self.status = Status.closed
        options["n_workers"] = n_workers
        own = session()
        if own is None:
            self._book_or_preview(_booking_options(options))
            return
        self._session = own
        self._plan: list[str] | None = None
        self._scaling = asyncio.Lock()
        self._warn_of_other_options(options)
        arguments = {name: options.get(name, default) for name, default in _PROCESS_ARGUMENTS.items()}
        # JobQueueCluster's constructor would prepare a scheduler of its own and a job per worker.
        SpecCluster.__init__(
            self,
            scheduler={"cls": _RunningScheduler, "options": {"own": own}},
            security=dask_security(own.folder),
            name=own.folder.record["name"],
            **arguments,
        )

    def _book_or_preview(self, resolved: config.Resolved) -> None:
        if resolved.request.dry_run:
            self._preview = dispatch.apply(resolved, Program.for_preview(), is_running=True).preview()
            return
        _, status = _book(dispatch.apply(resolved, Program.running(), is_running=True))
        sys.exit(status)

    @classmethod
    def book(cls, script: str | os.PathLike[str], args: Iterable[object] = (), **options: Any) -> Run:
        """Book another script and return its ``Run``, without exiting: the way from a notebook or a loop.

        The script may use a bare ``Client()``, or ``OARNightCluster(...)``. With ``dry_run=True`` nothing
        is booked, and the result has a ``job_header`` and a ``job_script()`` instead.
        """
        resolved = _booking_options(options)
        application = dispatch.apply(resolved, Program.of_script(script, args))
        return cast(Run, application.preview()) if resolved.request.dry_run else _book(application)[0]

    def _warn_of_other_options(self, options: dict[str, Any]) -> None:
        frozen, differing = self._session.folder.request, []
        for name, value in options.items():
            # A date computed from the clock differs each time that the script runs.
            if name not in _NOT_COMPARED and not isinstance(value, datetime):
                with suppress(BadInput):
                    parsed = config.parse_keywords({name: value})
                    differing += [key for key, item in parsed.items() if item != getattr(frozen, key)]
        if differing:
            self._session.note(
                f"The script's cluster asks for another {', '.join(differing)}. The booking's applies."
            )

    @property
    def job_header(self) -> str:
        if self._preview:
            return self._preview.job_header
        return f"# job {self._session.folder.history().attempt(self._session.attempt).job_id}"

    def job_script(self) -> str:
        """What is, or would be, submitted."""
        if self._preview:
            return self._preview.job_script()
        command = launcher.command(self._session.folder.launcher, "supervise", self._session.attempt)
        return f"{self.job_header}\nexec {text.shell_line(command)}\n"

    @property
    def job_name(self) -> str:
        return str(self._session.folder.history().attempt(self._session.attempt).job.get("job_name"))

    @property
    def scheduler_address(self) -> str:
        if self._preview:
            raise Refused("A dry run has no scheduler. Leave dry_run out, or rehearse with backend='local'.")
        return str(super().scheduler_address)

    @property
    def dashboard_link(self) -> str:
        """On the control node. From elsewhere, use ``oarnight dashboard``."""
        dashboard = None if self._preview else self.scheduler.roster["dashboard"]
        return f"http://{LOOPBACK}:{dashboard['port']}{dashboard['path']}" if dashboard else ""

    def _granted(self) -> dict[str, list[int]]:
        """Threads and memory of each worker that the usable nodes offer."""
        self.scheduler.roster = self._session.ask("roster")
        return dict(self.scheduler.roster["workers"])

    @property
    def plan(self) -> set[str]:
        return set(self.scheduler.roster["workers"] if self._plan is None else self._plan)

    requested = plan

    def scale(
        self, n: int | None = None, jobs: int = 0, memory: str | None = None, cores: int | None = None
    ) -> Any:
        """Use ``n`` workers, ``jobs`` nodes, or enough workers for ``memory`` or ``cores``, of those granted."""
        # Closing scales to zero, but here it only detaches.
        if not self._preview and self.status not in (Status.closing, Status.closed):
            granted = self._granted()
            kept = self.plan if n is not None else set()
            order = sorted(granted, key=lambda name: name not in kept)
            self._replan(order[: self._size(order, granted, n, jobs, memory, cores, warn=True)], granted)
        return NoOpAwaitable() if not self._preview and self.asynchronous else None

    scale_up = scale

    def _size(
        self,
        order: list[str],
        granted: dict[str, list[int]],
        n: float | None = None,
        jobs: int | None = None,
        memory: str | None = None,
        cores: int | None = None,
        warn: bool = False,
    ) -> int:
        """How many workers, taken in that order, reach the target."""
        target = (n or 0, jobs or 0, cores or 0, parse_bytes(memory or 0))
        nodes: set[str] = set()
        threads = total_memory = 0
        for number, name in enumerate([*order, ""]):
            whole_nodes = len(nodes - {node_of(name)})
            if all(
                have >= want
                for have, want in zip((number, whole_nodes, threads, total_memory), target, strict=True)
            ):
                return number
            if name:
                nodes.add(node_of(name))
                threads, total_memory = threads + granted[name][0], total_memory + granted[name][1]
        if warn:
            attach.warn(
                self._session,
                f"The script asks for more than was granted, and gets {text.count(len(order), 'worker')} on "
                f"{text.count(len(nodes), 'node')}. Book more with nodes=.",
            )
        return len(order)

    async def scale_down(self, workers: Iterable[str]) -> None:
        self._replan(sorted(self.plan - set(workers)), self._granted())

    def _replan(self, names: list[str], granted: dict[str, list[int]]) -> None:
        # None also takes in the nodes that are late.
        self._plan = None if set(names) >= granted.keys() else names
        self._session.ask("scale", names=self._plan, enforce=False)
        self.loop.add_callback(self._retire_unplanned)

    async def _retire_unplanned(self) -> None:
        """Move their results to the workers that stay, before the agents stop them."""
        async with self._scaling:
            with suppress(OSError, RuntimeError, OARNightError):  # The cluster was closed meanwhile.
                if self._plan and (leaving := self.observed - self.plan):
                    await self.scheduler_comm.retire_workers(names=list(leaving), close_workers=True)
                if self.status == Status.running:
                    await asyncio.to_thread(self._session.ask, "scale", names=self._plan, enforce=True)

    def adapt(
        self, *args: Any, minimum: float = 0, maximum: float = math.inf, **options: Any
    ) -> Adaptive | None:
        """Follow the load, within the granted nodes. The nodes stay booked either way."""
        if self._preview:
            return None
        granted = self._granted()
        least, most = (
            {unit: options.pop(f"{bound}_{unit}", None) for unit in ("jobs", "memory", "cores")}
            for bound in ("minimum", "maximum")
        )
        minimum = self._size(list(granted), granted, minimum, **least, warn=True)
        caps = [
            self._size(list(granted), granted, **{unit: cap}) for unit, cap in most.items() if cap is not None
        ]
        maximum = max(min(maximum, len(granted), *caps), minimum)
        return SpecCluster.adapt(self, *args, minimum=minimum, maximum=maximum, **options)

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Wait for that many workers; if fewer were granted, warn and wait for those."""
        return self.sync(attach.wait_for_workers, self._session, n_workers, timeout)

    def close(self, timeout: float | None = None) -> Any:
        """Detach. The workers stay until the script ends, and a later constructor attaches again."""
        return None if self._preview else super().close(timeout)

    def __enter__(self) -> "OARNightCluster":
        return self if self._preview else cast(OARNightCluster, super().__enter__())

    def __await__(self) -> Any:
        return asyncio.sleep(0, self).__await__() if self._preview else super().__await__()

    async def __aenter__(self) -> Any:
        return self if self._preview else await super().__aenter__()

    async def __aexit__(self, *error: object) -> None:
        if not self._preview:
            await super().__aexit__(*error)

    def __repr__(self) -> str:
        return (
            f"OARNightCluster(dry run: {self._preview.summary})" if self._preview else str(super().__repr__())
        )

    def _ipython_display_(self, **options: Any) -> None:
        print(repr(self))
