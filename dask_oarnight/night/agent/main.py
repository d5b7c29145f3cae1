"""A node's agent: it checks the node, keeps its workers up, and brings its files home."""

import asyncio
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_oarnight import gpus
from dask_oarnight.collector import lasting_objects
from dask_oarnight.freezing import view
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.gpus import Gpu, gpu_check
from dask_oarnight.machine_faults import Unhealthy
from dask_oarnight.night.agent import environment, fork_server, health
from dask_oarnight.night.agent.memory_watch import MemoryWatch
from dask_oarnight.night.agent.node_ranks import NodeRanks
from dask_oarnight.night.agent.task_watch import TaskWatch
from dask_oarnight.night.agent.worker_logs import WorkerLogs
from dask_oarnight.night.common import process, warning
from dask_oarnight.night.common.plan import Plan, forks_workers, free_port, scratch_notes, scratch_path
from dask_oarnight.night.staging.copies import CopyList
from dask_oarnight.night.staging.placement import Placement
from dask_oarnight.night.staging.scratch import Delivery, Staging
from dask_oarnight.observer import building
from dask_oarnight.runs import events, files, hardware, prologue_errors
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link

if TYPE_CHECKING:
    from dask_oarnight.night.agent.node_workers import NodeWorkers

# For the epilogue, beyond the start of the clean stop. The job's end may come first.
_EPILOGUE_OVERTIME = 3600
# A shared disk may be full for a moment only.
_PAUSES_FOR_ROOM = (2, 6, 16)


def serve_node(folder: RunFolder, attempt: int, node: str) -> None:
    plan, settings, request = Plan.read(folder, attempt), environment.dask_settings(folder), folder.request
    try:
        for_observer, no_observer = plan.observer_variables(folder), None
    except building.Unavailable as error:
        for_observer, no_observer = {}, error
    if request.dask:
        environment.prepare(folder, settings, plan.nodes[node][0], for_observer)
    scratch = plan.control_scratch if node == plan.control_node else scratch_path(folder.request, folder.id)
    process.announce(folder, attempt, scratch)
    environment.keep_launchers_here(folder, node, plan.nodes[node][0], Path(scratch))
    hardware.note(folder, attempt, node)
    inherited = fork_server.open_descriptors()
    loop = asyncio.new_event_loop()
    # Before the imports: the supervisor waits for the files of those agents only that have greeted it.
    link = loop.run_until_complete(Link.open(plan.supervisor, folder.certificate))
    link.send(messages.AgentGreeting(node))
    if no_observer and node != plan.control_node:
        link.send(messages.AddNote(f"On {node}: {building.consequence(no_observer, plan.saves_results)}"))
    has_forkserver = False
    method = settings.get("distributed.worker.multiprocessing-method", "forkserver")
    if request.dask and forks_workers(request) and method == "forkserver":
        # Without it, nannies spawn their workers. If it is Dask that fails, the agent's own import says so.
        with suppress(Exception):
            snapshot = Snapshot(folder.code(plan.code_version))
            script = files.read_bytes(snapshot.frozen(snapshot.program.script))
            fork_server.start(script, private=fork_server.open_descriptors() - inherited)
            has_forkserver = True
    asyncio.set_event_loop(loop)
    loop.run_until_complete(_Agent(folder, plan, node, Path(scratch), has_forkserver).serve(link))
    loop.run_until_complete(_cancel_other_tasks())


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def _forget_signals() -> None:
    """A worker that is forked from the agent would otherwise pass its own signals on to it."""
    signal.set_wakeup_fd(-1)
    for number in warning.SIGNALS:
        signal.signal(number, signal.SIG_DFL)


class _NotStaged(Exception):
    """The inputs could not be copied, which need not be the node's fault."""


class _Agent:
    """Serves one node for one attempt, at the supervisor's orders."""

    def __init__(self, folder: RunFolder, plan: Plan, node: str, scratch: Path, has_forkserver: bool) -> None:
        self._folder, self._plan, self._node, self._scratch = folder, plan, node, scratch
        self._attempt = int(os.environ[process.ATTEMPT])
        copies = CopyList(folder.copy_lists, self._attempt, node, process.worker_directory())
        self._staging = Staging(scratch, node, Placement(folder, self._attempt), copies)
        self._workers: NodeWorkers | None = None
        self._ranks: NodeRanks | None = None
        self._watch: TaskWatch | None = None
        self._memory: MemoryWatch | None = None
        self._logs: WorkerLogs | None = None
        self._gpus: list[Gpu] = []
        self._replies: set[asyncio.Task[None]] = set()
        self._checked = self._has_fast_network = False
        self._has_forkserver = has_forkserver

    async def serve(self, link: Link) -> None:
        request = self._folder.request
        own_log = self._folder.log(self._attempt, f"node-{self._node}")
        for words in (*scratch_notes(request), *prologue_errors.read(self._folder, own_log)):
            link.send(messages.AddNote(words))
        self._preparation = asyncio.create_task(self._prepare(link))
        orders = asyncio.create_task(self._obey(link))
        for number in warning.SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, link.send, messages.Warned(number, True))
        os.register_at_fork(after_in_child=_forget_signals)
        await asyncio.wait([orders])
        # Also reached when the supervisor has died: files still go home.
        self._preparation.cancel()
        await self._stop_workers()
        is_home = self._wrap_up(link, is_heard=orders.result())
        shutil.rmtree(process.worker_directory(), ignore_errors=True)
        if is_home:
            shutil.rmtree(self._scratch, ignore_errors=True)
        link.writer.close()
        with suppress(OSError, asyncio.TimeoutError):  # The supervisor may be gone.
            await asyncio.wait_for(link.writer.wait_closed(), 2)
        if not self._checked:
            os._exit(0)  # A normal exit would wait for the thread that is still checking or copying.

    async def _obey(self, link: Link) -> bool:
        """Returns whether the supervisor is still there."""
        async for message in link:
            match message:
                case messages.Finish():
                    return True
                case messages.KeepWorkers(names, enforce, fast) if self._workers:
                    self._workers.uses_fast_network = fast
                    self._workers.keep_up(names, enforce)
                case messages.Renew():
                    self._preparation = asyncio.create_task(self._renew(link, message, self._preparation))
                case messages.StartRanks() if self._ranks:
                    with self._reporting_trouble(link):
                        self._ranks.start(message)
                case messages.SignalRanks(number) if self._ranks:
                    self._ranks.signal(number)
                case messages.AskTasks():
                    self._reply(self._tell_tasks(link))
                case messages.CheckNode():
                    self._reply(self._check_again(link))
                case messages.Relieve(worker) if self._workers:
                    self._workers.relieve(worker)
                case messages.Relieved(worker) if self._workers:
                    self._workers.dismiss(worker)
                case messages.KillWorker(worker, pid) if self._workers and self._watch and self._memory:
                    self._memory.spared.add(pid)
                    self._workers.expect_death(worker)
                    self._watch.kill(pid)
        return False

    def _reply(self, work: Coroutine[Any, Any, None]) -> None:
        self._replies.add(reply := asyncio.create_task(work))
        reply.add_done_callback(self._replies.discard)

    async def _check_again(self, link: Link) -> None:
        def check() -> None:
            with view.suspended():
                gpu_check.check_again(self._gpus)
                if command := self._folder.request.health_check:
                    health.run_health_check(command, self._plan.directory, self._node)

        problem = ""
        try:
            await asyncio.to_thread(check)
        except Unhealthy as error:
            problem = str(error)
        finally:
            link.send(messages.NodeChecked(self._node, problem))

    async def _tell_tasks(self, link: Link) -> None:
        link.send(messages.RunningTasks(await asyncio.to_thread(self._watch.running) if self._watch else []))

    async def _stop_workers(self) -> None:
        if self._watch:
            self._watch.close()
        if self._memory:
            self._memory.close()
        if self._ranks:
            await self._ranks.close()
        if self._workers:
            await self._workers.close()
        if self._logs:
            await asyncio.to_thread(self._logs.close)

    def _wrap_up(self, link: Link, is_heard: bool) -> bool:
        """Bring files home and run the epilogue. Returns whether every named file is home."""
        request = self._folder.request

        def tell(notes: list[str]) -> None:
            for words in notes:
                link.send(messages.AddNote(words))

        # Before the epilogue, which may clear the disk; and again after it, for the files that it makes.
        delivery = self._bring_home()
        tell(delivery.notes)
        if request.job_script_epilogue:
            patience = int(max(self._plan.deadline - time.time(), 0)) + _EPILOGUE_OVERTIME
            tell(health.run_epilogue(request, self._plan.directory, self._node, patience))
            delivery = self._bring_home()
            tell(delivery.notes)
        link.send(messages.FilesHome(self._staging.unmatched(request.stage_out), delivery.failure))
        if request.stage_out and not delivery.failures and not is_heard:
            with suppress(OSError):  # What it did is then done again.
                self._folder.journal("agent").record(events.Staged(attempt=self._attempt, host=self._node))
        return not delivery.failures

    def _bring_home(self) -> Delivery:
        patterns, home = self._folder.request.stage_out, Path(self._plan.directory)
        delivery = self._staging.bring_home(patterns, home)
        for pause in _PAUSES_FOR_ROOM:
            if delivery.lacks_room and time.time() + pause < self._plan.deadline:
                time.sleep(pause)
                delivery = self._staging.bring_home(patterns, home)
        return delivery

    async def _prepare(self, link: Link) -> None:
        with self._reporting_trouble(link):
            # Not in the thread: the order to finish may have come already, and the epilogue needs the folder.
            health.check_scratch(self._scratch, is_new=self._node != self._plan.control_node)
            checks = asyncio.get_running_loop().run_in_executor(None, self._check)
            if self._folder.request.dask:
                with lasting_objects():
                    import_module("dask_oarnight.night.agent.node_workers")
            findings = await checks
            self._gpus, self._checked = findings.gpus, True
            for words in findings.notes(self._node):
                link.send(messages.AddNote(words))
            if self._folder.request.dask:
                self._set_dask_up(findings)
            self._offer(link)

    def _set_dask_up(self, findings: gpu_check.CheckedGpus) -> None:
        from dask_oarnight import dask_internals

        process.apply_dask_settings(self._folder)
        gpu_check.keep_dask_from_bad_cards(findings)
        if self._has_forkserver:
            dask_internals.use_running_forkserver()

    def _offer(self, link: Link) -> None:
        loop = asyncio.get_running_loop()

        def note(words: str) -> None:
            loop.call_soon_threadsafe(link.send, messages.AddNote(words))

        os.mkdir(process.worker_directory(), 0o700)
        if self._folder.request.dask:
            self._offer_workers(link, note)
        else:
            self._offer_node(link, note)

    def _offer_node(self, link: Link, note: Callable[[str], None]) -> None:
        folder, plan, meeting_point = self._folder, self._plan, None
        self._watch = TaskWatch(folder, Snapshot(folder.code(plan.code_version)), link, self._gpus)
        if folder.request.ranks_per_node:
            shared = gpus.variables(self._gpus)
            with suppress(building.Unavailable):  # It has been told.
                shared |= plan.observer_variables(folder)
            self._ranks = NodeRanks(folder, self._attempt, plan, self._node, link, shared, note)
            address = link.writer.get_extra_info("sockname")[0]
            meeting_point = address, free_port(address, hold=True)
        link.send(messages.Offer({}, self._has_fast_network, plan.restarts, meeting_point))

    def _offer_workers(self, link: Link, note: Callable[[str], None]) -> None:
        from dask_oarnight.night.agent.node_workers import NodeWorkers

        folder, plan = self._folder, self._plan
        snapshot = process.enter(folder, self._attempt, plan)
        self._workers = NodeWorkers(folder, plan, self._node, link, self._gpus, self._has_fast_network)
        self._watch = TaskWatch(folder, snapshot, link, self._gpus)
        self._memory = MemoryWatch(link, self._workers.limit_of)
        self._logs = WorkerLogs(folder, self._attempt, plan, self._workers.number, note)

    async def _renew(self, link: Link, order: messages.Renew, earlier: "asyncio.Task[None]") -> None:
        """Start afresh for the code that came during a hold. Scratch keeps what the first script left in it."""
        await earlier
        if not self._watch:
            return
        with self._reporting_trouble(link):
            await self._stop_workers()
            shutil.rmtree(process.worker_directory(), ignore_errors=True)
            if self._workers:
                process.leave()
            # The workers read the plan too, so none may start while NFS still shows this node the old one.
            while self._plan.restarts < order.restarts:
                await asyncio.sleep(0.05)
                files.see_new_files(self._folder.attempt(self._attempt))
                with suppress(TypeError):  # It could not be read this time.
                    self._plan = Plan.read(self._folder, self._attempt)
            if order.restage:
                await asyncio.to_thread(self._stage_in)
            self._offer(link)

    @contextmanager
    def _reporting_trouble(self, link: Link) -> Iterator[None]:
        try:
            yield
        except Unhealthy as error:
            link.send(messages.NodeTrouble("unhealthy", str(error)))
        except _NotStaged as error:
            link.send(messages.NodeTrouble("broken", str(error)))
        except Exception as error:
            traceback.print_exc()
            what = "Dask" if self._folder.request.dask else "Its agent"
            link.send(messages.NodeTrouble("broken", f"{what} cannot start in {sys.executable}: {error!r}"))

    def _check(self) -> gpu_check.CheckedGpus:
        request = self._folder.request
        if request.interface and self._plan.interface_probe:
            self._has_fast_network = health.reaches(request.interface, self._plan.interface_probe)
        findings = gpu_check.CheckedGpus()
        if request.gpus:
            _, gpus_per_task = self._folder.record.task_size or (1, 1)
            # A rank takes the card of its number, and a measurement needs the same cards everywhere.
            needed = request.gpus if request.one_per_node else request.ranks_per_node or gpus_per_task
            findings = gpu_check.check(self._node, request.gpus, least=min(needed, request.gpus))
            hardware.note(self._folder, self._attempt, self._node, findings.models)
        if request.health_check:
            health.run_health_check(request.health_check, self._plan.directory, self._node)
        self._stage_in()
        return findings

    def _stage_in(self) -> None:
        try:
            self._staging.remove_inputs()
            self._staging.bring_in(self._folder.request.stage_in)
        except OSError as error:
            raise _NotStaged(f"stage_in failed: {error}") from None
