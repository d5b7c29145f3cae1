"""``OARNightCluster``: by day it books and exits; inside its run it is the live cluster."""

# ruff: noqa: E402
from dask_oarnight.options import config

# Before Dask is imported, so that a configuration that it cannot load gets a plain refusal.
config.dask_config()

import asyncio
import math
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

from distributed import Scheduler, Security
from distributed.core import Status
from distributed.deploy import Adaptive, Cluster
from distributed.deploy.spec import ProcessInterface, SpecCluster
from distributed.utils import Logs, NoOpAwaitable

from dask_oarnight import by_day, dask_internals, text
from dask_oarnight.booking.booker import job_name
from dask_oarnight.checks import preflight
from dask_oarnight.errors import BadInput, OARNightError, Refused, without_inner_frames
from dask_oarnight.freezing.program import Program
from dask_oarnight.night.agent.sizing import Target, workers_for
from dask_oarnight.night.common.plan import LOOPBACK
from dask_oarnight.night.context import Session, session
from dask_oarnight.night.script import attach
from dask_oarnight.night.script.stand_ins import NodeJob, SchedulerStandIn
from dask_oarnight.run import Run
from dask_oarnight.runs import launcher
from dask_oarnight.runs.events import Changed
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.sites import dispatch
from dask_oarnight.transport.messages import Scale, WorkerSizes
from dask_oarnight.transport.tls import dask_security

# Importing dask-jobqueue makes Ctrl-C exit with status 0, which would pass for success.
_on_interrupt = signal.getsignal(signal.SIGINT)
from dask_jobqueue.core import Job, JobQueueCluster

if getattr(_on_interrupt, "__module__", None) == "dask_jobqueue.runner":
    _on_interrupt = signal.default_int_handler
with suppress(ValueError, TypeError):  # Not the main thread, or a handler that Python did not set.
    signal.signal(signal.SIGINT, _on_interrupt)

_NO_SCHEDULER = "A dry run has no scheduler. Leave dry_run out, or rehearse with backend='local'."
_NO_DASK = "This run has no Dask, so it has no scheduler or workers. current_run().nodes lists its nodes."
# These shape the object in this process, and are no part of the booking.
_PROCESS_ARGUMENTS = {"loop": None, "asynchronous": False, "silence_logs": "error"}


class OARNightJob(Job):
    """The one batch job of a run. The booking submits it; scaling the cluster never does."""

    config_name = config.SECTION
    submit_command = "oarsub"
    cancel_command = "oardel"

    @without_inner_frames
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


def _booking_options(job_cls: type, options: dict[str, Any]) -> config.Resolved:
    options = {name: value for name, value in options.items() if name not in _PROCESS_ARGUMENTS}
    if (options.pop("job_cls", None) or job_cls) is not OARNightJob:
        raise BadInput(
            "A custom job_cls cannot be frozen until the night. Leave it out, and use job_extra_directives, "
            "job_script_prologue or worker_command."
        )
    if options.pop("scheduler_cls", None) not in (None, Scheduler):
        raise BadInput(
            "A custom scheduler_cls cannot be frozen until the night. Leave it out, and use a plugin."
        )
    for name in ("dashboard_address", "host"):
        if options.pop(name, None) is not None:
            raise BadInput(f"Pass {name} through scheduler_options={{{name!r}: ...}}.")
    if options.get("after"):
        options["after"] = by_day.run_ids(options["after"])
    section = options.pop("config_name", None)
    return preflight.resolve(options, None if section == config.SECTION else section)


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
    # The workers that are wanted. None: all.
    _plan: list[str] | None = None

    def __new__(cls, *args: Any, **options: Any) -> "OARNightCluster":
        own = session()
        return object.__new__(cls if own and own.folder.request.dask else _unstarted(cls))

    @without_inner_frames
    def __init__(self, n_workers: int | None = None, **options: Any) -> None:
        self.status = Status.closed
        self._set_up(options | {"n_workers": n_workers})

    def _join(self, own: Session, options: dict[str, Any]) -> None:
        self._session, self._job_id = own, own.job_id
        self.shared_temp_directory = own.folder.request.shared_temp_directory
        self._warn_of_other_options(options)

    def _set_up(self, options: dict[str, Any]) -> None:
        own = cast(Session, session())
        self._join(own, options)
        self._scaling = asyncio.Lock()
        arguments = {name: options.get(name, default) for name, default in _PROCESS_ARGUMENTS.items()}
        # JobQueueCluster's constructor would prepare a scheduler of its own and a job per worker.
        SpecCluster.__init__(
            self,
            scheduler=self._scheduler_spec(own),
            worker={"cls": OARNightJob, "options": {}},
            security=dask_security(own.folder),
            name=own.folder.record.name,
            **arguments,
        )
        if not self.called_from_running_loop:
            self.sync(attach.prepare_client, own)

    def _scheduler_spec(self, own: Session | None) -> dict[str, Any]:
        return {"cls": SchedulerStandIn, "options": {"own": own, "identity": lambda: self.scheduler_info}}

    @classmethod
    @without_inner_frames
    def book(
        cls,
        script: by_day.Work | None = None,
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        function: Callable[..., Any] | None = None,
        **options: Any,
    ) -> Run:
        """Book a function or a script and return its ``Run``, without exiting: the way from a notebook or a loop.

        It may use a bare ``Client()``, or ``OARNightCluster(...)``. With ``dry_run=True`` nothing
        is booked, and the result has a ``job_header`` and a ``job_script()`` instead.
        """
        if script is not None and function is not None:
            raise BadInput("book() takes a function or a script, not both. Give arguments as args=[...].")
        work = function if script is None else script
        with by_day.noting_refusal(work, options):
            return by_day.book(work, args, kwargs, options, partial(_booking_options, cls.job_cls))

    def _warn_of_other_options(self, options: dict[str, Any]) -> None:
        folder = self._session.folder
        history = folder.history()
        resized = history.resized.union(*(e.options for e in history.events if isinstance(e, Changed)))
        options = {name: value for name, value in options.items() if name not in resized}
        if differing := config.differing_options(options, folder.request):
            self._session.note(
                f"The script's cluster asks for another {', '.join(differing)}. The booking's applies."
            )

    @property
    def job_header(self) -> str:
        return f"# job {self._job_id}"

    def job_script(self) -> str:
        """What is, or would be, submitted."""
        command = launcher.command(self._session.folder.launcher, "supervise", self._session.attempt)
        return f"{self.job_header}\nexec {text.shell_line(command)}\n"

    @property
    def job_name(self) -> str:
        return str(self._session.folder.history().attempt(self._session.attempt).job_name)

    def _done(self, value: object = None) -> Any:
        """The result of a call that has nothing to wait for."""
        if not self.asynchronous:
            return value
        return NoOpAwaitable() if value is None else asyncio.sleep(0, value)

    @property
    def workers(self) -> dict[str, NodeJob]:
        """One node stands for one job of dask-jobqueue: these are the nodes that have workers, by name."""
        if self.status != Status.running:
            return {}
        nodes = {node_of(worker.name) for worker in self.scheduler.workers.values()}
        return {node: NodeJob(node, self._job_id, self._stop_node) for node in sorted(nodes)}

    @workers.setter
    def workers(self, initial: object) -> None:
        """Dask's constructor assigns this and ``worker_spec``, but the supervisor decides both."""

    @property
    def worker_spec(self) -> dict[str, Any]:
        return dict.fromkeys(self.workers, self.new_spec)

    @worker_spec.setter
    def worker_spec(self, initial: object) -> None:
        """See ``workers``."""

    async def _stop_node(self, node: str) -> None:
        await self.scale_down([node])

    @property
    def dashboard_link(self) -> str:
        """On the control node. From elsewhere, use ``oarnight dashboard``."""
        dashboard = self.scheduler.roster.dashboard
        return f"http://{LOOPBACK}:{dashboard['port']}{dashboard['path']}" if dashboard else ""

    def _granted(self) -> WorkerSizes:
        """Threads and memory of each worker that the usable nodes offer."""
        self.scheduler.roster = self._session.roster()
        return dict(self.scheduler.roster.workers)

    @property
    def plan(self) -> set[str]:
        return set(self.scheduler.roster.workers if self._plan is None else self._plan)

    requested = plan

    def scale(
        self, n: int | None = None, jobs: int = 0, memory: str | None = None, cores: int | None = None
    ) -> Any:
        """Use ``n`` workers, ``jobs`` nodes, or enough workers for ``memory`` or ``cores``, of those granted."""
        # Closing scales to zero, but here it only detaches.
        if self.status not in (Status.closing, Status.closed):
            granted = self._granted()
            kept = self.plan if n is not None else set()
            order = sorted(granted, key=lambda name: name not in kept)
            self._replan(
                order[: self._size(order, granted, Target(n, jobs, memory, cores), warn=True)], granted
            )
        return self._done()

    scale_up = scale

    def _size(self, order: list[str], granted: WorkerSizes, target: Target, warn: bool = False) -> int:
        """How many workers, taken in that order, reach the target."""
        number = workers_for(target, order, granted)
        if number is None and warn:
            attach.warn(
                self._session,
                f"The script asks for more than was granted, and gets {text.count(len(order), 'worker')} on "
                f"{text.count(len(set(map(node_of, order))), 'node')}. Book more with nodes=.",
            )
        return len(order) if number is None else number

    async def scale_down(self, workers: Iterable[str]) -> None:
        """Stop those workers, or the workers of those nodes."""
        leaving = set(workers)
        kept = [name for name in self.plan if leaving.isdisjoint((name, node_of(name)))]
        self._replan(sorted(kept), self._granted())

    def _replan(self, names: list[str], granted: WorkerSizes) -> None:
        # None also takes in the nodes that are late.
        self._plan = None if set(names) >= granted.keys() else names
        self._session.tell(Scale(self._plan, enforce=False))
        self.loop.add_callback(self._retire_unplanned)

    async def _retire_unplanned(self) -> None:
        """Move their results to the workers that stay, before the agents stop them."""
        async with self._scaling:
            with suppress(OSError, RuntimeError, OARNightError):  # The cluster was closed meanwhile.
                leaving = self.observed - self.plan
                if self._plan and leaving:
                    await self.scheduler_comm.retire_workers(names=list(leaving), close_workers=True)
                if self.status == Status.running:
                    await asyncio.to_thread(self._session.tell, Scale(self._plan, enforce=True))

    def adapt(
        self, *args: Any, minimum: float = 0, maximum: float = math.inf, **options: Any
    ) -> Adaptive | None:
        """Follow the load, within the granted nodes. The nodes stay booked either way."""
        granted = self._granted()
        least, most = (
            {unit: options.pop(f"{bound}_{unit}", None) for unit in ("jobs", "memory", "cores")}
            for bound in ("minimum", "maximum")
        )
        minimum = self._size(list(granted), granted, Target(minimum, **least), warn=True)
        caps = [
            self._size(list(granted), granted, Target(**{unit: cap}))
            for unit, cap in most.items()
            if cap is not None
        ]
        maximum = max(min(maximum, len(granted), *caps), minimum)
        return SpecCluster.adapt(self, *args, minimum=minimum, maximum=maximum, **options)

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Wait for that many workers; if fewer were granted, warn and wait for those."""
        return self.sync(attach.wait_for_workers, self._session, n_workers, timeout)

    def close(self, timeout: float | None = None) -> Any:
        """Detach. The workers stay until the script ends, and a later constructor attaches again."""
        return super().close(timeout)

    def __await__(self) -> Generator[Any, Any, "OARNightCluster"]:
        yield from super().__await__()
        # Each new Client awaits its cluster too.
        yield from attach.prepare_client(self._session).__await__()
        return self

    def _ipython_display_(self, **options: Any) -> None:
        print(repr(self))


class UnstartedCluster(OARNightCluster):
    """What the constructor makes where there is no scheduler: by day, and in a run with no Dask.

    It has all of a cluster's attributes, with no thread, socket or worker behind them.
    """

    loop = None

    def _set_up(self, options: dict[str, Any]) -> None:
        self._is_asynchronous = bool(options.get("asynchronous"))
        if own := session():
            self._join(own, options)
            self._job_header, self._job_name = super().job_header, super().job_name
            self._job_script = super().job_script()
            self._summary, name = f"job {own.job_id}, no Dask", own.folder.record.name
        else:
            with by_day.noting_refusal(sys.argv[0], options):
                name = self._book_or_preview(_booking_options(self.job_cls, options))
        Cluster.__init__(self, name=name)
        self.status, self.security = Status.closed, Security()
        self.scheduler_spec, self.new_spec = self._scheduler_spec(None), {"cls": OARNightJob, "options": {}}
        self.scheduler = SchedulerStandIn(**self.scheduler_spec["options"])
        self.shutdown_on_close = self.shutdown_scheduler = False
        dask_internals.name_unstarted_cluster(self)

    def _book_or_preview(self, resolved: config.Resolved) -> str:
        """Returns the run's name, unless it books and exits."""
        request = resolved.request
        if not request.dry_run:
            sys.exit(by_day.carry_out(dispatch.apply(resolved, Program.running(), is_running=True))[1])
        program = Program.for_preview()
        submission, name = dispatch.apply(resolved, program, is_running=True), request.name or program.stem
        preview = submission.preview()
        self._job_header, self._job_script = preview.job_header, preview.job_script()
        self._job_name = job_name(request.job_name or name, submission.run_id, 1)
        self._summary, self.shared_temp_directory = (
            f"dry run: {preview.summary}",
            request.shared_temp_directory,
        )
        return name

    @property
    def job_header(self) -> str:
        return self._job_header

    def job_script(self) -> str:
        return self._job_script

    @property
    def job_name(self) -> str:
        return self._job_name

    @property
    def asynchronous(self) -> bool:
        return self._is_asynchronous

    @property
    def scheduler_address(self) -> str:
        raise Refused(_NO_DASK if session() else _NO_SCHEDULER)

    def sync(self, *args: Any, **options: Any) -> Any:
        return self.scheduler_address

    def get_logs(self, *args: Any, **options: Any) -> Any:
        return self._done(Logs())

    def scale(self, *args: Any, **options: Any) -> Any:
        """A dry run lets the script go on. A run with no Dask must not seem to have workers."""
        if session():
            raise Refused(_NO_DASK)
        return self._done()

    scale_up = wait_for_workers = scale

    def adapt(self, *args: Any, **options: Any) -> None:
        self.scale()

    async def scale_down(self, workers: Iterable[str]) -> None:
        pass

    def close(self, timeout: float | None = None) -> Any:
        return self._done()

    def __enter__(self) -> "UnstartedCluster":
        return self

    def __await__(self) -> Generator[Any, Any, "UnstartedCluster"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "UnstartedCluster":
        return self

    async def __aexit__(self, *error: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"OARNightCluster({self._summary})"


def _unstarted(cls: type[OARNightCluster]) -> type[OARNightCluster]:
    """A user's subclass keeps its own methods, in front of those."""
    if issubclass(cls, UnstartedCluster):
        return cls
    return UnstartedCluster if cls is OARNightCluster else type(cls.__name__, (cls, UnstartedCluster), {})
