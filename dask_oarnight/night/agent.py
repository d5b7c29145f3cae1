"""A node's agent: it checks the node, keeps its workers up, and brings its files home."""

import asyncio
import os
import re
import shutil
import sys
import traceback
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from typing import TYPE_CHECKING

from dask_oarnight.night import health, process
from dask_oarnight.night.link import Link
from dask_oarnight.night.plan import Plan, scratch_path
from dask_oarnight.night.staging import Staging
from dask_oarnight.request import STOCK_WORKER, Request
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.snapshot import Snapshot

if TYPE_CHECKING:
    from dask_oarnight.night.crew import Crew

# What a nanny sets before it spawns a worker. A forked worker needs it set before the fork server starts.
_WORKER_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "6640",
}
_PRELOAD = ["dask_oarnight.night.template"]
# Half a second that each worker would spend otherwise, and that a script without it should not.
_NEEDS_PANDAS = re.compile(rb"\b(pandas|dataframe|xarray)\b")


def forks_workers(request: Request) -> bool:
    """Otherwise each worker is a command line, which starts more slowly but can take any argument."""
    return request.nanny and request.worker_command == STOCK_WORKER and not request.worker_extra_args


def serve_node(folder: RunFolder, attempt: int, node: str) -> None:
    plan = Plan.read(folder, attempt)
    scratch = plan.control_scratch if node == plan.control_node else scratch_path(folder.request, folder.id)
    process.announce(folder, attempt, scratch)
    settings = files.read_json(folder.path / "dask.json")
    prefix = "distributed.nanny.pre-spawn-environ."
    chosen = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    for name, value in (_WORKER_ENVIRONMENT | chosen).items():
        if value is not None:
            os.environ.setdefault(name, str(value))
    os.environ["PYTHONUNBUFFERED"] = "1"
    if forks_workers(folder.request):
        # Started first, so that its imports and ours overlap.
        with suppress(OSError):  # The scratch check explains a full disk better.
            snapshot = Snapshot(folder.code(plan.code_version))
            script = files.read_bytes(snapshot.frozen(snapshot.program.script))
            forkserver.set_forkserver_preload(_PRELOAD + ["pandas"] * bool(_NEEDS_PANDAS.search(script)))
            forkserver.ensure_running()
    asyncio.run(_Agent(folder, attempt, plan, node, Path(scratch)).serve())


class _Agent:
    def __init__(self, folder: RunFolder, attempt: int, plan: Plan, node: str, scratch: Path) -> None:
        self._folder, self._attempt, self._plan, self._node, self._scratch = (
            folder,
            attempt,
            plan,
            node,
            scratch,
        )
        self._staging = Staging(scratch, node)
        self._crew: Crew | None = None
        self._checked = False

    async def serve(self) -> None:
        link = await Link.open(self._plan.supervisor, self._folder.certificate)
        link.send("agent", node=self._node)
        preparation = asyncio.create_task(self._prepare(link))
        async for message in link:
            if message["op"] == "finish":
                break
            if self._crew:
                self._crew.keep_up(message["names"], message["enforce"])
        # Also reached when the supervisor has died: files still go home.
        preparation.cancel()
        if self._crew:
            await self._crew.close()
        patterns = self._folder.request.stage_out
        delivery = self._staging.bring_home(patterns, Path(self._plan.directory))
        for words in delivery.notes:
            link.send("note", text=words)
        link.send("staged", unmatched=self._staging.unmatched(patterns))
        shutil.rmtree(f"{self._scratch}-dask", ignore_errors=True)
        if not delivery.failures:
            shutil.rmtree(self._scratch, ignore_errors=True)
        link.writer.close()
        with suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(link.writer.wait_closed(), 2)
        if not self._checked:
            os._exit(0)  # A normal exit would wait for the thread that is still checking or copying.

    async def _prepare(self, link: Link) -> None:
        checks = asyncio.get_running_loop().run_in_executor(None, self._check)
        try:
            with process.lasting_imports():
                from dask_oarnight.night.crew import Crew

            gpus = await checks
            self._checked = True
            process.enter(self._folder, self._plan)
            process.apply_dask_settings(self._folder)
            self._crew = Crew(
                self._folder, self._plan, self._node, link, gpus, forks_workers(self._folder.request)
            )
        except health.Unhealthy as error:
            link.send("trouble", trouble="unhealthy", reason=str(error))
        except Exception as error:
            traceback.print_exc()
            link.send(
                "trouble", trouble="unhealthy", reason=f"Dask cannot start in {sys.executable}: {error!r}"
            )

    def _check(self) -> list[str]:
        request = self._folder.request
        health.check_scratch(self._scratch, is_new=self._node != self._plan.control_node)
        gpus = health.working_gpus(request.gpus) if request.gpus else []
        if request.health_check:
            health.run_health_check(request.health_check, self._plan.directory, self._node)
        try:
            self._staging.bring_in(request.stage_in)
        except OSError as error:
            raise health.Unhealthy(f"stage_in failed: {error}") from None
        return gpus
