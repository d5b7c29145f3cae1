"""What a worker that has GPUs does differently."""

import asyncio
import multiprocessing
import os
import re
import threading

from distributed import Worker
from distributed.core import Status

from dask_oarnight.dask_internals import gpu_work
from dask_oarnight.gpus import RUINED_TOPIC, driver, meter, own_gpus
from dask_oarnight.options.request import Request

_FROM_HIP = re.compile(r"\b(HIP|hip[A-Z]|roc[A-Z]|CUDA|MIOpen|miopen)")


class GpuGuard:
    """Notices the task that ruins its worker's GPU context, after which every call to the driver would fail.

    Make it on the worker's loop. The scheduler has the worker replaced once it hears from here.
    """

    def __init__(self, worker: Worker, vendor: str) -> None:
        self._worker, self._vendor = worker, vendor
        self._loop = asyncio.get_running_loop()
        self._is_ruined = False
        gpu_work.around_tasks(worker, self._hold_back, self._examine)
        gpu_work.withhold_lost_values(worker, lambda: self._is_ruined or bool(self._lasting_error()))

    def _hold_back(self) -> None:
        """A task that was already handed to a thread would fail for nothing. It runs in the next worker."""
        if self._is_ruined:
            threading.Event().wait()

    def _lasting_error(self) -> str | None:
        return driver.lasting_error(self._vendor)

    def _examine(self, execution: gpu_work.Execution, error: BaseException | None) -> Exception | None:
        """Kernels run behind the task's back, so one that has returned may be guilty too."""
        # Asking AMD's driver would initialise it, and break the forks of a task that has no use for it.
        if self._vendor == driver.AMD and not (error and _FROM_HIP.search(repr(error))):
            return None
        cause = self._lasting_error()
        if not cause:
            return None
        if not self._is_ruined:
            self._is_ruined = True
            # The loop gets this before the task's outcome, so no other task starts in between.
            self._loop.call_soon_threadsafe(self._give_up, execution, cause)
        return RuntimeError(f"The task returned, but its work on the GPU ended in {cause}.")

    def _give_up(self, execution: gpu_work.Execution, cause: str) -> None:
        self._worker.status = Status.closing_gracefully
        self._report = asyncio.create_task(self._report_after(execution, cause))

    async def _report_after(self, execution: gpu_work.Execution, cause: str) -> None:
        """The scheduler must hear of the failure first, or it would start the guilty task again and again."""
        await asyncio.wait([execution])
        self._worker.log_event(RUINED_TOPIC, {"name": self._worker.name, "pid": os.getpid(), "cause": cause})


def install(worker: Worker, request: Request) -> None:
    # With gpus=0 too, so that a script for GPUs can be rehearsed without one.
    if request.gpus is not None:
        _allow_processes()
    gpus = own_gpus()
    if not gpus:
        return
    gpu_work.declare_resource(worker, "GPU", len(gpus))
    gpu_work.send_any_tensor()
    GpuGuard(worker, gpus[0].vendor)
    meter.install(worker, gpus)


def _allow_processes() -> None:
    """As in a plain script. To its nanny the worker is still a daemon, and so ends with it."""
    multiprocessing.current_process().daemon = False
    # Dask's own method could not hand a child the classes of the user's script.
    multiprocessing.set_start_method(None, force=True)
