"""The ranks of one node."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from dask_oarnight import gpus, processes
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.common import logs, process
from dask_oarnight.night.common.logs import Copier, Spool
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.night.inspection import cgroups, memory
from dask_oarnight.runs.files import private_opener
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.worker_names import RANK
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link


class NodeRanks:
    """``shared`` are the variables that all of them get. ``note`` is called from another thread."""

    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        plan: Plan,
        node: str,
        link: Link,
        shared: Mapping[str, str],
        note: Callable[[str], None],
    ) -> None:
        self._folder, self._attempt, self._plan, self._link, self._note = folder, attempt, plan, link, note
        self._each = folder.request.ranks_per_node or 1
        cores = cgroups.usable_cores(min(plan.nodes[node][0], folder.request.cores or sys.maxsize))
        share = str(max(cores // self._each, 1))
        # PyTorch and OpenBLAS prefer the other two, which would then override the user's number.
        threads = dict.fromkeys(gpus.THREAD_POOLS, os.environ.get("OMP_NUM_THREADS", share))
        self._variables = {**threads, **os.environ, **shared, gpus.CORES: share, "OARNIGHT_NODE": node}
        if interface := not folder.record.automatic_interface and folder.request.interface:
            self._variables = {
                "GLOO_SOCKET_IFNAME": interface,
                "NCCL_SOCKET_IFNAME": interface,
            } | self._variables
        self._leaders: list[int] = []
        self._spools: list[Spool] = []
        self._copier = Copier(self._spools.copy)
        self._waits: list[asyncio.Task[None]] = []
        self._is_signalled = False

    def start(self, order: messages.StartRanks) -> None:
        size, (address, port) = order.nodes * self._each, order.meeting_point
        flags = Snapshot(self._folder.code(self._plan.code_version)).program.flags
        command = [
            sys.executable,
            *flags,
            "-m",
            "dask_oarnight.night",
            "script",
            str(self._folder),
            str(self._attempt),
        ]
        for local_rank in range(self._each):
            rank = order.position * self._each + local_rank
            own = {
                RANK: f"{rank}/{size}",
                "RANK": rank,
                "LOCAL_RANK": local_rank,
                "WORLD_SIZE": size,
                "LOCAL_WORLD_SIZE": self._each,
                "GROUP_RANK": order.position,
                "NODE_RANK": order.position,
                "MASTER_ADDR": address,
                "MASTER_PORT": port,
                "PYTHONUNBUFFERED": 1,
            }
            spool, kills = self._spool(rank, size), memory.kills()
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=spool.source,
                stderr=spool.source,
                cwd=self._folder.path,
                env=self._variables | {name: str(value) for name, value in own.items()},
                preexec_fn=os.setpgrp,
            )
            self._leaders.append(child.pid)
            self._waits.append(asyncio.create_task(self._tell_of_end(rank, child, spool, kills)))

    def _spool(self, rank: int, size: int) -> Spool:
        """The first rank's log is the script's."""
        source = private_opener(
            str(process.worker_directory() / f"rank-{rank}"), os.O_RDWR | os.O_CREAT | os.O_APPEND
        )
        part = logs.WORKERS_SHARE / (size - 1) if rank else logs.SCRIPT_SHARE
        log = self._folder.log(self._attempt, f"rank-{rank}" if rank else "script")
        share = self._plan.log_limit * part / (self._plan.restarts + 1) ** 2
        self._spools.append(spool := Spool(source, log, share, self._note))
        return spool

    async def _tell_of_end(
        self, rank: int, child: "subprocess.Popen[bytes]", spool: Spool, kills: int
    ) -> None:
        # Not in the loop's own pool, which has fewer threads than a node may have ranks.
        with ThreadPoolExecutor(1) as thread:
            code = await asyncio.get_running_loop().run_in_executor(thread, child.wait)
        # A shell dies at once, while its children may be saving their state.
        while self._is_signalled and processes.live_members([child.pid]):
            await asyncio.sleep(0.1)
        self._link.send(
            messages.RankEnded(rank, code, spool.last_lines(20), memory.kill_of_child(code, kills))
        )

    def signal(self, number: int) -> None:
        self._is_signalled = True
        processes.signal_trees(self._leaders, number)

    async def close(self) -> None:
        self.signal(signal.SIGKILL)
        if self._waits:
            await asyncio.wait(self._waits, timeout=5)
        await asyncio.to_thread(self._copier.close)
