"""The workers of one node."""

import asyncio
import logging
import os
import shlex
import sys
import time
import warnings
from contextlib import suppress

import dask.config
import distributed.utils
import psutil
from distributed import Nanny
from distributed.system import MEMORY_LIMIT

from dask_oarnight.night import process
from dask_oarnight.night.link import Link
from dask_oarnight.night.plan import LOOPBACK, Plan
from dask_oarnight.night.roster import worker_name
from dask_oarnight.night.sizing import WorkerSize, divide
from dask_oarnight.request import STOCK_WORKER
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.tls import dask_security

logger = logging.getLogger("dask_oarnight.agent")

_WORKER_SETUP = "dask_oarnight.night.worker"
# A worker command that fails sooner than this never worked.
_INFANCY = 30


def use_running_forkserver() -> None:
    """Keep Dask from importing, in this process too, all that the fork server has preloaded."""
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    if hasattr(distributed.utils, "_forkserver_preload_set"):
        distributed.utils._forkserver_preload_set = True
    else:
        warnings.warn("This version of Dask starts workers more slowly than it could.", stacklevel=1)


class Crew:
    def __init__(
        self, folder: RunFolder, plan: Plan, node: str, link: Link, gpus: list[str], fork: bool
    ) -> None:
        self._request, self._plan, self._link, self._fork = folder.request, plan, link, fork
        self._security = dask_security(folder)
        self._directory = f"{os.environ[process.SCRATCH]}-dask"
        os.mkdir(self._directory, 0o700)
        cores, granted = plan.nodes[node]
        share = min(cores / (psutil.cpu_count(logical=False) or cores), 1)
        memory = min(granted or int(psutil.virtual_memory().total * share), MEMORY_LIMIT)
        is_control = node == plan.control_node
        sizes, notes = divide(self._request, cores, memory, gpus, is_control, folder.record.get("task_size"))
        self._sizes = {worker_name(node, index): size for index, size in enumerate(sizes)}
        self._wanted: set[str] = set()
        self._keepers: dict[str, asyncio.Task[None]] = {}
        dask.config.set({"distributed.worker.http.routes": []})
        if fork:
            use_running_forkserver()
        for words in notes:
            link.send("note", text=words)
        self._offer()

    def _offer(self) -> None:
        self._link.send(
            "offer", workers={name: [size.threads, size.memory] for name, size in self._sizes.items()}
        )

    def keep_up(self, names: list[str], enforce: bool) -> None:
        self._wanted = set(names) & self._sizes.keys()
        for name, keeper in self._keepers.items():
            if enforce and name not in self._wanted:
                keeper.cancel()
        # Each on its own, so that one failed start takes no other down.
        for name in self._wanted:
            self._start_keeper(name)

    def _start_keeper(self, name: str) -> None:
        if name in self._wanted and name not in self._keepers:
            self._keepers[name] = keeper = asyncio.create_task(self._keep(name))
            keeper.add_done_callback(lambda _: self._on_keeper_done(name))

    def _on_keeper_done(self, name: str) -> None:
        del self._keepers[name]
        # The pause lets the order that follows a deliberate retirement arrive.
        asyncio.get_running_loop().call_later(1, self._start_keeper, name)

    async def _keep(self, name: str) -> None:
        try:
            await (self._run_nanny if self._fork else self._run_command)(name, self._sizes[name])
        except Exception as error:
            logger.exception("Worker %s failed", name)
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            self._wanted.discard(name)
            del self._sizes[name]
            if self._sizes:
                self._offer()
            else:
                self._link.send("trouble", trouble="broken", reason=f"its workers fail with {error!r}")

    def _environment(self, size: WorkerSize) -> dict[str, str]:
        if size.gpu is None:
            return {}
        return {
            "CUDA_VISIBLE_DEVICES": size.gpu,
            "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
        }

    def _interface(self) -> str | None:
        return None if self._plan.supervisor[0] == LOOPBACK else self._request.interface

    async def _run_nanny(self, name: str, size: WorkerSize) -> None:
        nanny = Nanny(
            self._plan.scheduler,
            name=name,
            nthreads=size.threads,
            memory_limit=size.memory,
            local_directory=self._directory,
            security=self._security,
            interface=self._interface(),
            death_timeout=self._request.death_timeout,
            env=self._environment(size),
            preload=[_WORKER_SETUP, *dask.config.get("distributed.worker.preload")],
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
        )
        try:
            await nanny
            await nanny.finished()
        finally:
            with suppress(Exception):
                await asyncio.shield(nanny.close(timeout=2))

    async def _run_command(self, name: str, size: WorkerSize) -> None:
        request = self._request
        options = {
            "--name": name,
            "--nthreads": size.threads,
            "--memory-limit": size.memory,
            "--death-timeout": request.death_timeout,
            "--local-directory": self._directory,
            "--interface": self._interface(),
            "--preload": _WORKER_SETUP,
            "--dashboard-address": f"{LOOPBACK}:0",
            "--tls-ca-file": self._security.tls_ca_file,
            "--tls-cert": self._security.tls_worker_cert,
            "--tls-key": self._security.tls_worker_key,
        }
        words = [str(word) for option in options.items() if option[1] for word in option]
        if request.worker_command == STOCK_WORKER:
            words += ["--no-dashboard", "--nanny" if request.nanny else "--no-nanny"]
        words += shlex.split(" ".join(request.worker_extra_args))
        environment = os.environ | self._environment(size) | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment["DASK_DISTRIBUTED__WORKER__HTTP__ROUTES"] = "[]"
        environment["DASK_INTERNAL_INHERIT_CONFIG"] = dask.config.serialize(dask.config.config)
        started = time.monotonic()
        command = [sys.executable, "-m", request.worker_command, self._plan.scheduler, *words]
        worker = await asyncio.create_subprocess_exec(*command, env=environment)
        try:
            code = await worker.wait()
        finally:
            with suppress(ProcessLookupError):
                worker.terminate()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(worker.wait(), 3)
                worker.kill()
        if code and (time.monotonic() - started < _INFANCY or not request.nanny):
            raise ChildProcessError(f"{request.worker_command} exited with status {code}")

    async def close(self) -> None:
        self.keep_up([], enforce=True)
        if self._keepers:
            await asyncio.wait(list(self._keepers.values()), timeout=5)
