"""Preloaded in a nanny that is a command line, which would close its worker at the batch system's warning."""

from dask_oarnight.night.common import warning
from dask_oarnight.night.context import session


def dask_setup(nanny: object) -> None:
    if own := session():
        warning.heed(own.plan.supervisor, own.folder.certificate)
