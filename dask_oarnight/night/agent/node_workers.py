"""The workers of one node."""

import asyncio
import logging
import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import dask.config
import psutil
from distributed import Nanny
from distributed.comm import get_address_host
from distributed.system import MEMORY_LIMIT
from distributed.utils import get_ip

from dask_oarnight import dask_internals
from dask_oarnight.freezing.commands import STARTUP
from dask_oarnight.gpus import Gpu
from dask_oarnight.gpus import variables as gpu_variables
from dask_oarnight.night.agent.preloads import Preloads
from dask_oarnight.night.agent.sizing import WorkerSize, divide
from dask_oarnight.night.common import joined, process
from dask_oarnight.night.common.plan import LOOPBACK, Plan, forks_workers
from dask_oarnight.night.inspection import cgroups
from dask_oarnight.options import variables
from dask_oarnight.options.request import STOCK_WORKER
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.worker_names import worker_name
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link
from dask_oarnight.transport.tls import CLEAR_PROTOCOL, dask_security

logger = logging.getLogger("dask_oarnight.agent")

_WORKER_SETUP = "dask_oarnight.night.worker.preload"
_NANNY_SETUP = "dask_oarnight.night.worker.nanny_preload"
# The command line has no way to say "no limit".
_A_YEAR = 365 * 86400


class _FailedStart(Exception):
    """A worker ended before it had joined the scheduler."""


class NodeWorkers:
    """Keeps up the workers that the supervisor wants on this node."""

    def __init__(
        self, folder: RunFolder, plan: Plan, node: str, link: Link, gpus: list[Gpu], has_fast_network: bool
    ) -> None:
        self._request, self._plan, self._link = folder.request, plan, link
        self._is_interface_ours = folder.record.automatic_interface
        self._has_fast_network, self.uses_fast_network = has_fast_network, False
        self._security = dask_security(folder)
        self._directory = str(process.worker_directory())
        cores, granted = plan.nodes[node]
        share = min(cores / (psutil.cpu_count(logical=False) or cores), 1)
        memory = int(
            min(granted or psutil.virtual_memory().total * share, MEMORY_LIMIT, cgroups.memory_limit())
        )
        cores = cgroups.usable_cores(cores)
        is_control = node == plan.control_node
        sizes, notes = divide(self._request, cores, memory, gpus, is_control, folder.record.task_size)
        self._sizes = {worker_name(node, index): size for index, size in enumerate(sizes)}
        self._wanted: set[str] = set()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._relieved: list[tuple[str, asyncio.Task[None]]] = []
        dask.config.set({"distributed.worker.http.routes": []})
        # Dask's death_timeout also counts imports and preloads, so these workers go without.
        self._failed_once: set[str] = set()
        for words in notes:
            link.send(messages.AddNote(words))
        self._offer()

    def _offer(self) -> None:
        workers = {name: (size.threads, size.memory) for name, size in self._sizes.items()}
        self._link.send(messages.Offer(workers, self._has_fast_network, self._plan.restarts))

    def keep_up(self, names: list[str], enforce: bool) -> None:
        self._wanted = set(names) & self._sizes.keys()
        for name, task in self._running.items():
            if enforce and name not in self._wanted:
                task.cancel()
        # Each on its own, so that one failed start takes no other down.
        for name in self._wanted:
            self._start(name)

    def expect_death(self, name: str) -> None:
        """A nanny replaces its worker by itself. One without would be given up."""
        if not self._request.nanny and name in self._running:
            self._running[name].cancel()

    @property
    def number(self) -> int:
        return len(self._sizes)

    def limit_of(self, name: str) -> int:
        return self._sizes[name].memory if name in self._sizes else 0

    def relieve(self, name: str) -> None:
        """Start another of that name, and keep this one until ``dismiss``."""
        if name in self._running:
            self._relieved.append((name, self._running.pop(name)))
        self._start(name)

    def dismiss(self, name: str) -> None:
        if first := next((each for each in self._relieved if each[0] == name), None):
            self._relieved.remove(first)
            first[1].cancel()

    def _start(self, name: str) -> None:
        if name in self._wanted and name not in self._running:
            self._running[name] = task = asyncio.create_task(self._run(name))
            task.add_done_callback(partial(self._on_worker_end, name))

    def _on_worker_end(self, name: str, task: "asyncio.Task[None]") -> None:
        if self._running.get(name) is task:
            del self._running[name]
        # The pause lets the order that follows a deliberate retirement arrive.
        asyncio.get_running_loop().call_later(1, self._start, name)

    async def _run(self, name: str) -> None:
        began = time.monotonic()
        try:
            run = self._run_nanny if forks_workers(self._request) else self._run_command
            await run(name, self._sizes[name])
        except Exception as error:
            logger.exception("Worker %s failed", name)
            if isinstance(error, _FailedStart) and self._deserves_another_start(name, error, began):
                return
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            self._wanted.discard(name)
            del self._sizes[name]
            if self._sizes:
                self._offer()
            else:
                self._link.send(messages.NodeTrouble("broken", f"its workers fail with {error!r}"))

    def _deserves_another_start(self, name: str, error: _FailedStart, began: float) -> bool:
        if name in self._failed_once:
            return dask_internals.is_connect_timeout(error)
        self._failed_once.add(name)
        if time.monotonic() - began >= self._request.death_timeout:
            words = "A worker took longer than death_timeout to start. It was started again, with no limit."
            self._link.send(messages.AddNote(words))
        return True

    def _interface(self) -> str | None:
        is_given_up = self._is_interface_ours and not self.uses_fast_network
        return None if is_given_up or self._plan.supervisor[0] == LOOPBACK else self._request.interface

    async def _run_nanny(self, name: str, size: WorkerSize) -> None:
        preloads = Preloads.configured("worker").after([_WORKER_SETUP])
        nanny = Nanny(
            self._plan.scheduler,
            name=name,
            nthreads=size.threads,
            memory_limit=size.memory,
            local_directory=self._directory,
            security=self._security,
            interface=self._interface(),
            env=gpu_variables(size.gpus),
            preload=preloads.names,
            preload_argv=preloads.arguments,
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
        )
        if name not in self._failed_once:
            # Only the worker gets it: a nanny that times out leaves its half-started process behind.
            dask_internals.limit_worker_start(nanny, self._request.death_timeout)
        try:
            try:
                await nanny
            except Exception as error:
                raise _FailedStart(f"{error} {error.__cause__}") from error
            await nanny.finished()
        finally:
            with suppress(Exception):  # It must not hide why the worker ended.
                await asyncio.shield(nanny.close(timeout=2))

    def _command(self, name: str, size: WorkerSize) -> tuple[list[str], dict[str, str]]:
        """The worker's command line, and its environment."""
        request = self._request
        options = {
            "--name": name,
            "--nthreads": size.threads,
            "--memory-limit": size.memory,
            "--death-timeout": request.death_timeout,
            "--local-directory": self._directory,
            "--interface": self._interface(),
            "--dashboard-address": f"{LOOPBACK}:0",
            "--tls-ca-file": self._security.tls_ca_file,
            "--tls-cert": self._security.tls_worker_cert,
            "--tls-key": self._security.tls_worker_key,
        }
        words = [str(word) for option in options.items() if option[1] for word in option]
        if request.worker_command == STOCK_WORKER:
            words += ["--no-dashboard", "--nanny" if request.nanny else "--no-nanny"]
        extra = variables.split(" ".join(request.worker_extra_args))
        user_flags = {word.partition("=")[0] for word in extra}
        is_clear = self._plan.scheduler.startswith(CLEAR_PROTOCOL)
        if is_clear and not (self._interface() or user_flags & {"--interface", "--listen-address"}):
            # Only for its own protocols does a lone worker pick the address that leads to the scheduler.
            words += ["--host", get_ip(get_address_host(self._plan.scheduler))]
        preload_flags, settings = self._preloads(user_flags)
        words += [*preload_flags, *extra]
        if name in self._failed_once:
            words += ["--death-timeout", str(_A_YEAR)]
        search_path = os.pathsep.join([STARTUP, *sys.path])
        environment = os.environ | gpu_variables(size.gpus) | {"PYTHONPATH": search_path}
        # These variables would win over the settings that are passed on, which already hold their values.
        environment = {
            variable: value
            for variable, value in environment.items()
            if not variable.upper().startswith("DASK_DISTRIBUTED__WORKER__PRELOAD")
        }
        environment["DASK_DISTRIBUTED__WORKER__HTTP__ROUTES"] = "[]"
        with dask.config.set(settings):
            environment |= dask_internals.settings_as_environment()
        return [sys.executable, "-m", request.worker_command, self._plan.scheduler, *words], environment

    def _preloads(self, user_flags: set[str]) -> tuple[list[str], dict[str, object]]:
        """Flags and settings that run our preloads, then the user's. Any ``--preload`` hides the setting."""
        ours = [_WORKER_SETUP, joined.__name__]
        every = Preloads.configured("worker").after(ours)
        is_stock = self._request.worker_command == STOCK_WORKER
        arguments = dask.config.get("distributed.worker.preload-argv")
        is_one_for_each = bool(arguments) and isinstance(arguments[0], list)
        settings: dict[str, object] = (
            {"distributed.worker.preload-argv": every.arguments} if is_one_for_each else {}
        )
        flags = ["--preload-nanny", _NANNY_SETUP] if is_stock and self._request.nanny else []
        if is_stock and self._request.nanny and "--preload-nanny" not in user_flags:
            flags += Preloads.configured("nanny").flags("--preload-nanny", self._directory)
        if "--preload" in user_flags:
            flags += Preloads(ours, []).flags("--preload", self._directory)
            return flags, settings
        if not is_stock:
            # Another command may add preloads of its own, which would hide the setting.
            return flags + every.flags("--preload", self._directory), settings
        return flags, {
            "distributed.worker.preload": every.names,
            "distributed.worker.preload-argv": every.arguments,
        }

    async def _run_command(self, name: str, size: WorkerSize) -> None:
        command, environment = self._command(name, size)
        mark = Path(self._directory, f"{name}.joined")
        mark.unlink(missing_ok=True)
        worker = await asyncio.create_subprocess_exec(*command, env=environment | {joined.MARK: str(mark)})
        try:
            code = await worker.wait()
        finally:
            with suppress(ProcessLookupError):  # It has ended already.
                worker.terminate()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(worker.wait(), 3)
                worker.kill()
        if not code:
            return
        failure = ChildProcessError(f"{self._request.worker_command} exited with status {code}")
        if not mark.exists():
            raise _FailedStart from failure
        if not self._request.nanny:
            raise failure
        self._failed_once.add(name)

    async def close(self) -> None:
        self.keep_up([], enforce=True)
        for _, task in self._relieved:
            task.cancel()
        if tasks := [*self._running.values(), *(task for _, task in self._relieved)]:
            await asyncio.wait(tasks, timeout=5)
