"""Each worker's first preload. Importing it enters the run, so that the user's preloads are the booked ones."""

from dask_oarnight.night.common import process
from dask_oarnight.night.context import session
from dask_oarnight.night.worker.main import dask_setup
from dask_oarnight.saving.dependencies import watching

__all__ = ["dask_setup"]

if own := session():
    process.enter(own.folder, own.attempt, own.plan)
    if own.plan.saves_results:
        watching.begin()
