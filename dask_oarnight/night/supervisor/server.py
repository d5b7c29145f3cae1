"""The supervisor's end of the links: it keeps the table of nodes, and answers the job's other processes."""

import asyncio
import asyncio.sslproto
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from dask_oarnight import text
from dask_oarnight.night.common.plan import LOOPBACK
from dask_oarnight.night.supervisor.causes import Causes
from dask_oarnight.night.supervisor.children import settled
from dask_oarnight.night.supervisor.fast_network import FastNetwork
from dask_oarnight.night.supervisor.hangs import Hangs
from dask_oarnight.night.supervisor.node_table import NodeState, NodeTable
from dask_oarnight.runs.events import Trouble
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import LONGEST_MESSAGE, Link, tls
from dask_oarnight.transport.messages import Message

# Once one node is at work, the script waits this long for the others.
STRAGGLER_WAIT = 20
# A first import over a cold NFS can take this long, so it is only worth a warning.
_SLOW_START = 300
_STARVATION = 30
_RENEWAL_WAIT = 10


class Owner(Protocol):
    """The supervisor, as its server sees it."""

    hangs: Hangs
    causes: Causes

    def hear(self, message: Message) -> None: ...
    def warned(self, number: int) -> None: ...
    async def spares(self) -> bool: ...
    def nodes_settled(self) -> None: ...
    def note(self, words: str) -> None: ...
    def node_failed(self, node: NodeState) -> None: ...
    def node_staged(self, node: NodeState) -> None: ...
    def stop(self, status: Status, reason: str, requested: bool = False) -> None: ...
    def abort(self, status: Status, reason: str) -> None: ...


@dataclass
class _Stoppable:
    """A process that runs ``on_interrupt`` callbacks, or the scheduler on behalf of the workers."""

    link: Link
    # Whether any callback ran; and that the process has nothing more to save.
    heard: "asyncio.Future[bool]"
    drained: "asyncio.Future[bool]"


class SupervisorServer:
    """Serves each link according to its first message."""

    def __init__(self, owner: Owner, folder: RunFolder, node_table: NodeTable, walltime: float) -> None:
        # A worker that comes late can still join. A rank cannot, nor a line of the host file.
        self._patience = STRAGGLER_WAIT if folder.request.dask else max(STRAGGLER_WAIT, walltime / 20)
        # The latest order to start afresh.
        self._renewal: messages.Renew | None = None
        self._owner, self._folder, self.node_table = owner, folder, node_table
        self._loop = asyncio.get_running_loop()
        self._agents: dict[str, Link] = {}
        self._stoppables: list[_Stoppable] = []
        self._scheduler: Link | None = None
        self._dashboard = messages.DashboardAddress()
        # The nodes are at work.
        self.settled = asyncio.Event()
        self._stragglers: asyncio.TimerHandle | None = None
        self._starvation: asyncio.TimerHandle | None = None
        self._stop_order: messages.Stop | None = None
        self._closing = False
        self._flushed: asyncio.Future[bool] = self._loop.create_future()
        self._tasks_ended: asyncio.Future[None] = self._loop.create_future()
        chosen = folder.request.interface if folder.record.automatic_interface else None
        self.fast_network = FastNetwork(chosen, owner.note, self._direct_all)
        self._began, self._first_start = self._loop.time(), 0.0
        # The script has got as far as its cluster.
        self.script_called = asyncio.Event()
        # Per node: it has been checked and staged, or never will be.
        self.prepared = {name: asyncio.Event() for name in node_table.nodes}
        self._listeners: list[asyncio.Server] = []
        self._loop.call_later(_SLOW_START, self._warn_of_slow_nodes)

    async def listen(self, host: str) -> tuple[str, int]:
        """It may be called for several addresses."""
        # asyncio would keep a buffer of 256 KiB for each node's link.
        asyncio.sslproto.SSLProtocol.max_size = 2**15  # type: ignore[attr-defined, unused-ignore]
        context = tls(self._folder.certificate, server=True)
        server = await asyncio.start_server(
            self._serve, host, 0, ssl=context, limit=LONGEST_MESSAGE, backlog=1024
        )
        self._listeners.append(server)
        return host, server.sockets[0].getsockname()[1]

    def do_without_agents(self) -> None:
        for node in self.node_table.usable:
            node.has_offered = True
            self._changed(node)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        match await link.receive():
            case messages.AgentGreeting(node):
                await self._serve_agent(link, self.node_table.nodes[node])
            case messages.SchedulerGreeting(dashboard):
                self._dashboard, self._scheduler = dashboard, link
                self._direct_all()
                await self._serve_stoppable(link)
                if self._scheduler is link:
                    self._scheduler = None
            case messages.ListenerGreeting():
                await self._serve_stoppable(link)
            case messages.DashboardGreeting() if self._dashboard:
                with suppress(OSError):  # The scheduler has gone, and the browser will show it.
                    await link.splice(*await asyncio.open_connection(LOOPBACK, self._dashboard["port"]))
            case messages.DashboardGreeting() | None:
                pass
            case question:
                link.send(await self._answer(question))
        writer.close()

    async def _answer(self, question: Message) -> messages.Answer:
        match question:
            case messages.AddNote(words):
                self._owner.note(words)
            case messages.OutOfMemory():
                self._owner.causes.hear(question)
            case messages.ScriptFailed():
                self._owner.hear(question)
            case messages.Warned(number, is_for_the_job):
                if is_for_the_job:
                    self._owner.warned(number)
                return messages.Spared(await self._owner.spares())
            case messages.Interrupt(reason):
                self._owner.stop(Status.INTERRUPTED, f"The run asked to stop: {reason}", requested=True)
            case messages.Scale(names, enforce):
                self.node_table.wanted = None if names is None else set(names)
                self._direct_all(enforce)
                self._changed()
            case messages.AskStopping():
                return messages.Stopping(self._stop_order is not None)
            case messages.AskRoster():
                if self._folder.request.dask:
                    self.script_called.set()
                await self.settled.wait()
                return self.node_table.roster(self._dashboard)
        return messages.Answer()

    async def _serve_agent(self, link: Link, node: NodeState) -> None:
        self._agents[node.name], node.was_linked = link, True
        if self._closing:
            link.send(messages.Finish())
        elif self._renewal:
            link.send(self._renewal)
        async for message in link:
            match message:
                case messages.Offer(workers, has_fast_network, restarts) if self._is_current(restarts):
                    node.workers, node.has_offered, node.meeting_point = workers, True, message.meeting_point
                    node.has_worked |= not workers
                    if not self.fast_network.admits(node.name, has_fast_network):
                        reason = "it came late, and cannot reach the network of the others"
                        self.fail_node(node, "broken", reason)
                    self.prepared[node.name].set()
                    self._direct(node)
                    self._changed(node)
                case messages.AddNote(words):
                    self._owner.note(words)
                case messages.FilesHome(unmatched, failure):
                    node.unmatched, node.undelivered = unmatched, failure
                    if not failure:
                        self._owner.node_staged(node)
                case messages.OutOfMemory():
                    self._owner.causes.hear(message)
                case messages.NodeTrouble(trouble, reason):
                    self.fail_node(node, trouble, reason)
                case messages.Warned(number):
                    self._owner.warned(number)
                case messages.Overdue() | messages.NodeChecked() if self._scheduler:
                    self._scheduler.send(message)
                case _:
                    self._owner.hangs.hear(link, message)
                    self._owner.hear(message)
        del self._agents[node.name]
        self.fail_node(node, "lost", "its agent died, or the node is cut off from the network")

    def _is_current(self, restarts: int) -> bool:
        return restarts >= (self._renewal.restarts if self._renewal else 0)

    async def _serve_stoppable(self, link: Link) -> None:
        peer = _Stoppable(link, self._loop.create_future(), self._loop.create_future())
        self._stoppables.append(peer)
        if self._stop_order:
            link.send(self._stop_order)
        async for message in link:
            match message:
                case messages.Heard(callbacks):
                    peer.heard.set_result(callbacks > 0)
                case messages.Drained():
                    peer.drained.set_result(True)
                case _ if link is self._scheduler:
                    self._hear_from_scheduler(message)
        for future in (peer.heard, peer.drained):
            if not future.done():
                future.set_result(False)
        if not self._stop_order:
            self._stoppables.remove(peer)

    def _hear_from_scheduler(self, message: Message) -> None:
        # The user may have added workers that are on no node of ours.
        nodes = self.node_table.nodes
        match message:
            case messages.Flushed() if not self._flushed.done():
                self._flushed.set_result(True)
            case messages.AddNote(words):
                self._owner.note(words)
            case messages.Unplaceable(words):
                self._owner.hangs.hear_of_unplaceable(words)
            case messages.TasksEnded() if not self._tasks_ended.done():
                self._tasks_ended.set_result(None)
            case messages.OutOfMemory():
                self._owner.causes.hear(message)
            case messages.KillWorker(worker) | messages.Relieve(worker) | messages.Relieved(worker):
                if agent := self._agents.get(node_of(worker)):
                    agent.send(message)
            case messages.CheckNode(name) if name in self._agents:
                self._agents[name].send(message)
            case messages.CheckNode(name) if self._scheduler:
                self._scheduler.send(messages.NodeChecked(name, ""))
            case messages.NodeFaulty(name, reason) if name in nodes:
                self.fail_node(nodes[name], "faulty", reason)
            case messages.NodeRetired(name) if name in nodes:
                self._direct(nodes[name])
            case messages.WorkerJoined(worker) if node := nodes.get(node_of(worker)):
                node.joined.add(worker)
                node.has_worked = True
                self._changed(node)
            case messages.WorkerLeft(worker) if node := nodes.get(node_of(worker)):
                node.joined.discard(worker)
                self._changed(node)

    def _direct_all(self, enforce: bool = True) -> None:
        for node in self.node_table.usable:
            self._direct(node, enforce)

    def _direct(self, node: NodeState, enforce: bool = True) -> None:
        """Tell the node's agent which workers to keep up; with ``enforce``, also to stop the others."""
        link, fast = self._agents.get(node.name), self.fast_network.is_used
        if link and node.workers and self._scheduler and fast is not None and not self._stop_order:
            link.send(messages.KeepWorkers(self.node_table.wanted_on(node), enforce, fast))

    def _changed(self, node: NodeState | None = None) -> None:
        node_table = self.node_table
        if self.fast_network.is_used is None and all(usable.has_offered for usable in node_table.usable):
            self.fast_network.choose()
        if node and not node.was_ready:
            first = not node_table.any_was_ready
            node_table.refresh(node)
            if first and node.was_ready:
                self._first_start = self._loop.time() - self._began
                self._stragglers = self._loop.call_later(self._patience, self._stop_waiting)
        if not self.settled.is_set() and node_table.is_settled:
            self._owner.nodes_settled()
            self.settled.set()
        if not node_table.is_starved and self._starvation:
            self._starvation.cancel()
            self._starvation = None
        elif not self._starvation and node_table.is_starved and node_table.any_was_ready:
            # Workers that restart may be as slow as the first ones.
            patience = max(_STARVATION, round(3 * self._first_start))
            reason = f"No worker has been connected for {patience} s. See the nodes' logs."
            self._starvation = self._loop.call_later(patience, self._owner.abort, Status.INTERRUPTED, reason)

    def _stop_waiting(self) -> None:
        self.node_table.patient = False
        self._changed()

    def _warn_of_slow_nodes(self) -> None:
        if slow := [node.name for node in self.node_table.usable if not node.was_ready]:
            self._owner.note(
                f"Still starting after {text.duration(_SLOW_START)}: {text.some_of(slow)}. The run waits for them."
            )

    def agents(self) -> list[Link]:
        return list(self._agents.values())

    async def renew(self, order: messages.Renew) -> None:
        """Have every worker stopped and the scheduler dismissed, and be as before the first had started."""
        await self.flush_figures()
        scheduler, self._scheduler, self._renewal = self._scheduler, None, order
        self.node_table.reset()
        self._began = self._loop.time()
        if self._stragglers:
            self._stragglers.cancel()
        usable = [self.prepared[node.name] for node in self.node_table.usable]
        for event in (self.settled, self.script_called, *usable):
            event.clear()
        self._changed()
        for link in self._agents.values():
            link.send(order)
        # Workers leave more quickly while their scheduler is there.
        with suppress(asyncio.TimeoutError):  # A slow node joins later.
            await asyncio.wait_for(asyncio.gather(*(event.wait() for event in usable)), _RENEWAL_WAIT)
        if scheduler:
            scheduler.writer.close()

    def tell_agent(self, node: NodeState, message: Message) -> None:
        if link := self._agents.get(node.name):
            link.send(message)

    def is_linked(self, node: NodeState) -> bool:
        return node.name in self._agents

    def fail_node(self, node: NodeState, trouble: Trouble, reason: str) -> None:
        if node.trouble or self._closing:
            return
        node.trouble, node.reason = trouble, reason
        self.prepared[node.name].set()
        # The scheduler is moving a faulty node's results elsewhere, and will say when it is done.
        self._direct(node, enforce=trouble != "faulty")
        if self._scheduler and trouble != "faulty":
            self._scheduler.send(messages.DropNode(node.name))
        self._owner.node_failed(node)
        self._changed()

    def order_stop(self, patience: float) -> None:
        self._stop_order = messages.Stop(patience)
        for peer in self._stoppables:
            peer.link.send(self._stop_order)

    async def drained(self, timeout: float) -> None:
        await settled([peer.drained for peer in self._stoppables], timeout)

    async def callbacks_ran(self) -> bool:
        answers = [peer.heard for peer in self._stoppables]
        return not await settled(answers, 5) or any(answer.result() for answer in answers)

    def dismiss_agents(self) -> None:
        for link in self._agents.values():
            link.send(messages.Finish())

    async def agents_gone(self) -> None:
        """An agent's last messages can arrive a moment after its command has ended."""
        give_up = self._loop.time() + 1
        while self._agents and self._loop.time() < give_up:
            await asyncio.sleep(0.02)

    def dismiss_scheduler(self) -> None:
        if self._scheduler:
            self._scheduler.writer.close()

    def ignore_node_failures(self) -> None:
        """From now on a node's end is expected."""
        self._closing = True

    async def tasks_ended(self, is_stopping: bool) -> None:
        """After a script that ended well. If the scheduler dies meanwhile, that ends the attempt."""
        if self._scheduler:
            self._scheduler.send(messages.AwaitTasks(is_stopping))
        if self._scheduler or (self.settled.is_set() and self._folder.request.dask):
            await asyncio.shield(self._tasks_ended)

    async def flush_figures(self) -> None:
        if self._scheduler:
            self._flushed = self._loop.create_future()
            self._scheduler.send(messages.Flush())
            await settled([self._flushed], 5)
