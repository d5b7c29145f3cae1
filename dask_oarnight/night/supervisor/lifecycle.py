"""One attempt from its start to its verdict."""

import asyncio
import os
import signal
import time
import traceback
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import text
from dask_oarnight.backends.base import WARNING_SIGNAL, Allocation, Backend
from dask_oarnight.booking import chains
from dask_oarnight.errors import DamagedRun, OARNightError
from dask_oarnight.freezing import changes
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.common import plan
from dask_oarnight.night.inspection import memory
from dask_oarnight.night.supervisor import admission, validity
from dask_oarnight.night.supervisor.account import Ending, logger
from dask_oarnight.night.supervisor.children import Child, settled
from dask_oarnight.night.supervisor.clean_stop import CleanStop
from dask_oarnight.night.supervisor.hold import Hold
from dask_oarnight.night.supervisor.node_table import NodeState
from dask_oarnight.night.supervisor.parts import Parts
from dask_oarnight.night.supervisor.rank_group import RankGroup
from dask_oarnight.night.supervisor.script_process import ScriptProcess
from dask_oarnight.night.supervisor.wind_up import Successor, WindUp
from dask_oarnight.processes import how_it_ended
from dask_oarnight.runs import events, files, hardware, launcher
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.transport import messages

# When a whole job is killed, its processes go one by one. Those that go first are no cause of anything.
_KILL_SPREAD = 1
# How often the run's folder is read for what other hosts have written there.
_FOLDER_PERIOD = 5


class Supervisor:
    """Starts the attempt's processes, reaches one verdict, and then tidies up."""

    _code: validity.CodeChoice
    _plan: plan.Plan

    def __init__(self, folder: RunFolder, number: int, backend: Backend, allocation: Allocation) -> None:
        self._folder, self._number, self._backend, self._allocation = folder, number, backend, allocation
        self._request = folder.request
        self._parts = parts = Parts(self, folder, number, backend, allocation)
        self._server, self._record = parts.server, parts.account.record
        self.hangs, self.causes = parts.hangs, parts.causes
        self._hold = Hold(folder, number, parts.account, parts.rebooking.notify)
        self._clean_stop, self._wind_up = CleanStop(parts), WindUp(parts)
        self._has_agents = not backend.runs_on_frontend(self._request)
        self._loop = asyncio.get_running_loop()
        self._tasks: list[asyncio.Task[None]] = []
        self._scheduler: Child | None = None
        self._memory_kills = memory.kills()
        # The script has ended well, and so have the tasks that it left to run.
        self._is_whole: asyncio.Future[None] = self._loop.create_future()
        self._stopping: Ending | None = None
        self._aborting = False
        self._verdict: asyncio.Future[Ending] = self._loop.create_future()
        self.successor: Successor | None = None

    async def run(self, spare: list[str]) -> Ending:
        cancel = self._backend.cancel_signal
        self._loop.add_signal_handler(cancel, self.stop, Status.CANCELLED, "Cancelled by the user.")
        for number in (WARNING_SIGNAL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(number, self.warned, number)
        self._spawn(self._start())
        self._spawn(self._follow_folder())
        verdict = await self._verdict
        for task in self._tasks:
            task.cancel()
        verdict, self.successor = await self._wind_up.carry_out(verdict, spare)
        return verdict

    def _spawn(self, work: Awaitable[None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                logger.exception("The supervisor failed")
                cause = str(error) if isinstance(error, OARNightError | OSError) else repr(error)
                self._decide(
                    Ending(Status.FAILED, f"The launch failed: {cause}", None, traceback.format_exc())
                )

        self._tasks.append(self._loop.create_task(guarded()))

    def note(self, words: str) -> None:
        self._parts.account.note(words)

    def hear(self, message: messages.Message) -> None:
        self._parts.script.hear(message)

    def nodes_settled(self) -> None:
        ready, granted = self._server.node_table.ready, self._plan.nodes
        lines = "".join(f"{node.name}\n" * granted[node.name][0] for node in ready)
        with suppress(OSError):  # A program that needs it says so.
            files.publish(plan.host_file(self._folder, self._number), lines)
        if not self._request.dask:
            # It has no cluster to call, and reads the clock as it starts.
            self._loop.call_later(1, self._server.script_called.set)
            if len(ready) < len(granted):
                self.note(f"The program has {len(ready)} of the job's {len(granted)} nodes.")

    async def _publish(self) -> None:
        """Nothing can start without the plan, and a shared disk may be full for a moment only."""
        self._plan, self._observer_variables = validity.with_observer(
            self._folder, self._number, self._code, self._plan
        )
        give_up = time.monotonic() + chains.patience(self._parts.booked)
        while True:
            try:
                return self._plan.write(self._folder, self._number)
            except OSError as error:
                if not files.is_lack_of_room(error) or time.monotonic() > give_up:
                    raise
                self.note(f"{files.no_room(self._folder.path, error)} The launch waited for room.")
            await asyncio.sleep(1)

    async def _start(self) -> None:
        folder, allocation, number = self._folder, self._allocation, self._number
        self._code = code = validity.choose_code(folder, number, self._parts.account.journal)
        host = plan.own_address(allocation, folder.record.frontend if self._has_agents else None)
        for_the_owner = for_the_nodes = await self._server.listen(host)
        # Some nodes may reach this one only through the interface that the user named, and the frontend only without.
        if self._request.interface and not folder.record.automatic_interface and host != plan.LOOPBACK:
            for_the_nodes = await self._server.listen(plan.interface_address(self._request.interface))
        self._plan = decided = plan.Plan(
            code_version=code.version,
            results=str(code.results["folder"]),
            former_tree=code.former_tree,
            deadline=self._parts.limits.end - self._parts.limits.margin,
            supervisor=for_the_nodes,
            scheduler=self._scheduler_address(host),
            control_node=allocation.here,
            control_scratch=self._parts.scratch,
            nodes={node.name: (node.cores, node.memory) for node in allocation.nodes},
            directory=os.environ["OARNIGHT_DIRECTORY"],
            interface_probe=self._server.fast_network.open_probe(allocation.here),
            log_limit=self._parts.logs.limit,
        )
        started = events.Started(
            attempt=number,
            job_id=allocation.job_id,
            start=time.time(),
            end=self._parts.limits.end,
            hosts=tuple(decided.nodes),
            control_node=allocation.here,
            supervisor=for_the_owner,
            scheduler=decided.scheduler,
            results=code.results,
            checkpoint=self._parts.first_checkpoint,
            details=dict(allocation.details),
            code=code.version,
            stages_out=bool(self._request.stage_out),
        )
        self._record(started)
        # A short script may end before this node's agent is up.
        if self._has_agents:
            hardware.note(folder, number, allocation.here)
        for words in self.causes.first_notes:
            self.note(words)
        await self._publish()
        with suppress(OSError):  # The agent says what is wrong with the scratch disk.
            os.makedirs(self._parts.scratch, mode=0o700)
        reason = f"The window of {text.duration(self._parts.limits.walltime)} came to its end."
        self._loop.call_later(decided.deadline - time.time(), self.stop, Status.TIMED_OUT, reason)
        self._launch()
        for node in self._server.node_table.nodes.values() if self._has_agents else ():
            is_local = node.name == allocation.here or not self._backend.real_nodes
            self._spawn(
                self._parts.agent_launcher.launch(
                    node, self._python("agent", node.name) if is_local else None
                )
            )
        if len(allocation.nodes) < self._parts.booked.nodes:
            self.note(
                f"{self._backend.title} granted {len(allocation.nodes)} of the {self._parts.booked.nodes} nodes booked."
            )
        await self._parts.rebooking.at_start()

    def _scheduler_address(self, host: str) -> str:
        if not self._request.dask:
            return ""
        return plan.scheduler_address(self._request, host, self._folder.record.automatic_interface)

    async def _restart(self) -> None:
        """Run the code that came during a hold, with a new scheduler and new workers."""
        folder, number, old_scheduler = self._folder, self._number, self._scheduler
        self._parts.script, self._scheduler = self._parts.new_script(), None
        before, code = self._code, validity.choose_code(folder, number, self._parts.account.journal)
        address = self._scheduler_address(self._plan.supervisor[0])
        self._code, self._plan = (
            code,
            replace(
                self._plan,
                code_version=code.version,
                results=str(code.results["folder"]),
                former_tree=code.former_tree,
                scheduler=address,
                restarts=self._plan.restarts + 1,
            ),
        )
        self._record(
            events.Restarted(attempt=number, code=code.version, scheduler=address, results=code.results)
        )
        await self._publish()
        self._parts.script.log(f"The script starts again, with version {code.version} of the code.")
        restage = code.results["staged"] != before.results["staged"]
        await self._server.renew(messages.Renew(self._plan.restarts, restage))
        if old_scheduler and not await settled([old_scheduler.exit], 5):
            old_scheduler.process.kill()
        first_node = next(iter(self._server.node_table.nodes.values()))
        self._abort_if_no_node_is_left(first_node)
        if not self._is_ending():
            self._launch()

    async def _follow_folder(self) -> None:
        """No signal comes when a batch command fails, or when an onlooker is mistaken."""
        while True:
            await asyncio.sleep(_FOLDER_PERIOD)
            with suppress(DamagedRun):  # The file server may answer next time.
                history = await asyncio.to_thread(self._folder.history)
                if order := admission.order_to_stop(history, self._number):
                    return self.stop(*order)
                if admission.overrule(self._parts.account.journal, history.attempt(self._number)):
                    await self._parts.rebooking.wake_booker()

    def _python(self, role: str, *arguments: str, flags: list[str] | None = None) -> list[str]:
        python = [*launcher.python_command(self._request), *(flags or [])]
        return [*python, "-m", "dask_oarnight.night", role, str(self._folder), str(self._number), *arguments]

    def _launch(self) -> None:
        logger.info("Running version %s of the code.", self._code.version)
        if self._request.dask:
            self._scheduler = scheduler = self._parts.children.start(
                self._python("scheduler"), self._parts.logs.scheduler
            )
            scheduler.exit.add_done_callback(lambda _: self._on_scheduler_exit(scheduler))
        if self._request.ranks_per_node:
            self._parts.script = RankGroup(
                self._folder,
                self._number,
                self._parts.children,
                self._parts.logs.script,
                self._server,
                self._code.version,
            )
        if not self._has_agents:
            self._server.do_without_agents()
        self._spawn(self._launch_script(self._code.snapshot))
        for words in self._code.notes:
            self.note(words)

    async def _launch_script(self, snapshot: Snapshot) -> None:
        script = self._parts.script
        if self._request.ranks_per_node:
            await self._server.settled.wait()
        elif self._request.stage_in:
            await self._server.prepared[self._allocation.here].wait()
        command = self._python("script", flags=snapshot.program.flags)
        # A campaign's script is ours, and names nothing by the clock.
        patience = 0 if self._folder.record.campaign else self._parts.limits.left() / 4
        variables = self._backend.for_the_script() | self._observer_variables
        self._spawn(
            script.start_in_turn(command, variables, patience, self._is_ending, self._server.script_called)
        )
        await asyncio.shield(script.started)
        if self._has_agents:  # Else work on the nodes cannot be seen.
            self._tasks.append(self._loop.create_task(self._watch_for_stalls(script)))
        code = await asyncio.shield(script.exit)
        if (
            code < 0
            or code == 128 + signal.SIGTERM
            or (code and len(self._plan.nodes) > 1 and not self._request.dask)
        ):
            await asyncio.sleep(_KILL_SPREAD)
        if code == 0 and not script.is_told_to_end:
            await self._server.tasks_ended(is_stopping=bool(self._stopping))
            self._is_whole.set_result(None)
        if self._is_ending():
            return
        if code == 0:
            self._decide(Ending(Status.COMPLETED, exit_code=0))
            return
        failure = script.failure(code)
        if lost := self._lost_node_behind(failure):
            failure = replace(failure, status=Status.INTERRUPTED, reason=f"{lost} was lost. {failure.reason}")
        if "KilledWorker" in f"{failure.reason}{failure.traceback}":
            await asyncio.sleep(_KILL_SPREAD)  # The agent is about to say why.
        failure = self.causes.explain(failure)
        if not self._hold.is_wanted or failure.status is not Status.FAILED:
            self._decide(failure)
            return
        await self._parts.script.end(patience=0)
        await asyncio.to_thread(self._parts.logs.script.copy, is_over=True)
        with suppress(OSError):  # After the fix, the edits of the hold would hide these.
            for words in changes.at_night(self._folder, self._code.version, self._number):
                self.note(words)
        if await self._hold.wait_for_fix(failure, self._plan, self._is_ending):
            if not self._is_ending():
                await self._restart()
        elif not self._is_ending():
            self._decide(failure)

    def _lost_node_behind(self, failure: Ending) -> str | None:
        """Dask does without a node. Another program seldom can."""
        if self._request.dask or failure.status is not Status.FAILED:
            return None
        nodes = self._server.node_table.nodes.values()
        return next((node.name for node in nodes if node.was_ready and node.trouble == "lost"), None)

    async def _watch_for_stalls(self, script: ScriptProcess) -> None:
        try:
            await self._server.settled.wait()
            await self.hangs.watch(script, self._parts.logs.script, self._code.snapshot, self._server.agents)
        except Exception:  # No warning is worth the run.
            logger.exception("Stalls are no longer watched for")

    def _is_ending(self) -> bool:
        return bool(self._stopping) or self._aborting or self._verdict.done()

    def _on_scheduler_exit(self, scheduler: Child) -> None:
        if scheduler is not self._scheduler:
            return
        code = scheduler.exit.result()
        output = self._parts.logs.scheduler.last_lines(20)
        killed = memory.kill_of_child(code, self._memory_kills)
        reason = f"The scheduler {killed or how_it_ended(code) + '.'}"
        if code > 0 and not self._server.node_table.any_was_ready:
            self.abort(Status.FAILED, f"{reason} {output.rpartition(chr(10))[2]}", output)
        else:
            self.abort(Status.INTERRUPTED, reason, output)

    def node_failed(self, node: NodeState) -> None:
        logger.warning("Node %s is %s: %s", node.name, node.trouble, node.reason)
        assert node.trouble
        self._record(
            events.NodeFailed(attempt=self._number, host=node.name, trouble=node.trouble, reason=node.reason)
        )
        self._parts.script.hear_of_failure(node)
        self._abort_if_no_node_is_left(node)

    def _abort_if_no_node_is_left(self, node: NodeState) -> None:
        """``node`` is the one whose trouble the reason tells."""
        node_table = self._server.node_table
        # A program that has started needs nothing more of the agents.
        if not node_table.usable and (self._request.dask or not self._server.settled.is_set()):
            is_broken = any(other.trouble == "broken" for other in node_table.nodes.values())
            never_started = is_broken and not node_table.any_was_ready
            self.abort(
                Status.FAILED if never_started else Status.INTERRUPTED,
                f"No {'worker' if self._request.dask else 'node'} is left. {node.name} is {node.trouble}: {node.reason}",
                files.tail(self._folder.log(self._number, f"node-{node.name}"), 20),
            )

    def node_staged(self, node: NodeState) -> None:
        if self._request.stage_out:
            self._record(events.Staged(attempt=self._number, host=node.name))

    def warned(self, number: int) -> None:
        self._wind_up.may_pass_job_on = False
        if meant := self._clean_stop.hear_warning(number):
            self._parts.stage_out.warning = meant.reason
            self.stop(meant.status, meant.reason)

    async def spares(self) -> bool:
        """Whether a process that was signalled is to live on. Its node's agent may be about to tell of a warning."""
        give_up = time.monotonic() + 2 * _KILL_SPREAD
        while not self._is_ending() and not self._parts.script.is_told_to_end and time.monotonic() < give_up:
            await asyncio.sleep(0.05)
        return bool(self._stopping) and not self._verdict.done() and not self._parts.script.is_told_to_end

    def stop(self, status: Status, reason: str, requested: bool = False) -> None:
        """Begin the clean stop. The batch system repeats its signal, so only the first call counts."""
        self._wind_up.was_stop_requested |= requested
        if self._verdict.done():
            return
        if not self._stopping:
            logger.info("Stopping: %s", reason)
            self._spawn(self._stop_cleanly(status))
        if not self._stopping or status is Status.CANCELLED:
            self._stopping = Ending(status, reason)

    async def _stop_cleanly(self, status: Status) -> None:
        if status is Status.TIMED_OUT:
            await self._wind_up.before_time_out()
        await self._clean_stop.give_time(status)
        assert self._stopping
        if self._parts.script.has_succeeded:
            await settled([self._is_whole], _KILL_SPREAD + 1)
        # After a callback, a status of 0 means "saved and left", not "finished".
        if self._is_whole.done() and not (
            self._wind_up.was_stop_requested or await self._server.callbacks_ran()
        ):
            self._decide(Ending(Status.COMPLETED, exit_code=0))
        else:
            self._decide(self._stopping)

    def abort(self, status: Status, reason: str, details: str | None = None) -> None:
        """End the attempt with no clean stop, unless one begins within a moment: that names the cause."""

        def conclude() -> None:
            if not self._stopping:
                self._decide(Ending(status, reason, None, details))

        if not self._aborting:
            self._aborting = True
            self._loop.call_later(_KILL_SPREAD, conclude)

    def _decide(self, verdict: Ending) -> None:
        if not self._verdict.done():
            self._verdict.set_result(self._hold.ending(verdict))
