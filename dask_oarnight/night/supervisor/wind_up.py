"""The end of an attempt: from its verdict to the last process."""

import asyncio
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from dask_oarnight import text
from dask_oarnight.booking import backlog, sharing
from dask_oarnight.errors import DamagedRun, OARNightError
from dask_oarnight.freezing import changes
from dask_oarnight.night.supervisor.account import Ending, logger
from dask_oarnight.night.supervisor.children import Child, settled
from dask_oarnight.night.supervisor.hangs import describe
from dask_oarnight.night.supervisor.parts import Parts
from dask_oarnight.runs import events
from dask_oarnight.runs.bad_nodes import BadNodes
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking import progress_check
from dask_oarnight.transport.messages import RunningTask

_SHORTEST_REPORT = 3
# For the verdict, once the nodes have had all the rest.
_LAST_WORDS = 1

# The run that takes the job over, and its attempt.
Successor = tuple[RunFolder, int]


class WindUp:
    """Records the verdict, dismisses every process, has the report written, and passes the job on."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._folder, self._number = parts, parts.folder, parts.number
        self._account, self._server, self._limits = parts.account, parts.server, parts.limits
        # The supervisor sets these two as things happen.
        self.may_pass_job_on, self.was_stop_requested = True, False
        self._longest_task = 0.0
        self._cut_commands: list[RunningTask] = []

    async def before_time_out(self) -> None:
        """The clean stop ends a campaign's commands at once, so afterwards none would be left to name."""
        if self._folder.record.campaign:
            # Their stacks hold only our own wait for a process.
            self._cut_commands = [replace(task, stack=None) for task in await self._running_tasks()]

    async def carry_out(self, verdict: Ending, spare: list[str]) -> tuple[Ending, Successor | None]:
        """Returns the final verdict. ``spare`` names the job's nodes that this run did not use."""
        verdict = self._parts.causes.explain(verdict, self._parts.hangs.is_stalled)
        logger.info("%s. %s", verdict.status, verdict.reason or "")
        verdict = replace(verdict, traceback=(verdict.traceback or "")[-4000:] or None)
        stage_out = self._parts.stage_out
        # Recorded before the slow part, in case the walltime strikes during it.
        self._record_verdict(stage_out.for_now(verdict))
        if verdict.status is Status.TIMED_OUT:
            await self._name_unfinished_tasks()
        await self._parts.script.end(patience=min(max(self._limits.margin / 10, 1), 5))
        self._server.ignore_node_failures()
        await asyncio.gather(self._server.flush_figures(), asyncio.to_thread(self._parts.logs.close))
        with suppress(DamagedRun, OSError):  # The agents must be dismissed all the same.
            self._record_findings()
        await stage_out.prepare()
        self._server.dismiss_agents()
        if self._folder.request.stage_out:
            verdict = await stage_out.conclude(verdict, in_time=await self._wait_for_agents())
            self._record_verdict(verdict)
            report = self._start_report()
        else:
            report = self._start_report()
            await self._wait_for_agents()
        self._server.dismiss_scheduler()
        if verdict.status is not Status.COMPLETED:
            self._record_verdict(verdict)  # Tasks may have saved results since.
        else:
            await self._free_autosaved()
        # Its first version, without charts, needs a moment even when the window is over.
        reported = await settled([report.exit], min(max(self._limits.left(), _SHORTEST_REPORT), 120))
        # Before "ended": after it, a booker would give the waiting runs jobs of their own.
        successor = None
        if (
            self._folder.request.share_night
            and self.may_pass_job_on
            and verdict.status is not Status.CANCELLED
        ):
            successor = self._pass_job_on(spare)
        self._account.record(events.Ended(attempt=self._number, reported=reported))
        with suppress(OSError):  # Readers skip the padding that stays.
            self._account.journal.release()
        await self._parts.rebooking.at_end(job_goes_on=bool(successor))
        self._parts.children.kill_all()
        if not self._folder.request.stage_out:  # Else the agent alone knows whether the files are safe.
            shutil.rmtree(self._parts.scratch, ignore_errors=True)
        return verdict, successor

    async def _running_tasks(self) -> list[RunningTask]:
        return await self._parts.hangs.running_tasks(
            self._server.agents(), timeout=min(self._limits.left() / 4, 3)
        )

    async def _name_unfinished_tasks(self) -> None:
        tasks = self._cut_commands or await self._running_tasks()
        if tasks:
            self._longest_task = tasks[0].seconds
            lead = f"Attempt {self._number} timed out, and these unfinished tasks had run longest."
            self._account.note("\n".join([lead, *describe(tasks)]))

    async def _free_autosaved(self) -> None:
        for directory in self._folder.all_autosaved():
            await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)

    def _start_report(self) -> Child:
        return self._parts.children.start(
            backlog.report_command(self._folder), self._folder.log(self._number, "supervisor")
        )

    async def _wait_for_agents(self) -> bool:
        """Returns whether they ended in time."""
        request, nodes = self._folder.request, self._server.node_table.nodes.values()
        # The control node has the script's files, even if its agent is only starting.
        awaited = (
            n
            for n in nodes
            if self._server.is_linked(n) or (request.stage_out and n.name == self._parts.allocation.here)
        )
        agents = self._parts.agent_launcher.agents
        exits = [agents[node.name].exit for node in awaited if node.name in agents]
        has_work = request.stage_out or request.job_script_epilogue
        give_up = time.monotonic() + (self._limits.left() - _LAST_WORDS if has_work else 10)
        # The command that started an agent on a lost node may never end.
        while not await settled(exits, min(give_up - time.monotonic(), 1)):
            if (
                not self._server.agents()
                and self._server.node_table.nodes[self._parts.allocation.here].was_linked
            ):
                break
            if time.monotonic() >= give_up:
                self._account.note("Some nodes had not finished when the job ended.")
                return False
        return True

    def _pass_job_on(self, spare: list[str]) -> Successor | None:
        hosts = [*(node.name for node in self._server.node_table.usable), *spare]
        if self._parts.allocation.here in hosts:
            hosts.sort(key=lambda host: host != self._parts.allocation.here)
            with suppress(OARNightError, OSError):  # The waiting runs then get jobs of their own.
                return sharing.hand_over(self._folder, self._parts.booked, hosts, self._limits.job_end)
        return None

    def _record_verdict(self, verdict: Ending) -> None:
        # An attempt that a fault or another job cut short has not had its chance.
        had_its_time = verdict.status is Status.TIMED_OUT or self.was_stop_requested
        stalled = had_its_time and progress_check.is_stalled(
            self._folder, self._number, self._parts.first_checkpoint
        )
        event = events.Verdict(attempt=self._number, **vars(verdict), stalled=stalled)
        self._account.record(replace(event, longest_task=self._longest_task))

    def _record_findings(self) -> None:
        folder, node_table = self._folder, self._server.node_table
        if node_table.overdue:
            self._account.note(f"Never came to work: {text.some_of(node_table.overdue)}.")
        for note in progress_check.closing_notes(folder, self._number):
            self._account.note(note)
        if started := folder.history().attempt(self._number).started:
            for note in changes.at_night(folder, started.code or 1, self._number):
                self._account.note(note)
        for node in (
            node_table.to_blame(self._parts.allocation.here) if self._parts.backend.real_nodes else ()
        ):
            BadNodes(folder.state_directory).add(node.name, f"{node.reason} (run {folder.id})")
