"""Preloaded in a worker that is a command line: it tells the agent that the worker's start succeeded."""

import asyncio
import os
from pathlib import Path

from distributed import Worker
from distributed.core import Status

MARK = "OARNIGHT_JOINED_FILE"
_tasks: set["asyncio.Task[None]"] = set()


def dask_setup(worker: Worker) -> None:
    async def mark_once_joined() -> None:
        while worker.status in (Status.init, Status.starting):
            await asyncio.sleep(0.05)
        if worker.status in (Status.running, Status.paused) and MARK in os.environ:
            Path(os.environ[MARK]).touch()

    _tasks.add(asyncio.create_task(mark_once_joined()))
