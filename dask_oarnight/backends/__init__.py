"""Batch systems. Nothing outside this package knows which one it is talking to."""

import shutil
from pathlib import Path

from dask_oarnight.backends.base import Backend
from dask_oarnight.errors import Refused


def detect(choice: str, required: bool = True) -> str:
    """The back end that the ``backend`` option means here. A dry run does not require it to be installed."""
    if choice in ("local", "grid5000") or shutil.which("oarsub") or not required:
        return "oar" if choice == "auto" else choice
    raise Refused(
        "No batch system was found: oarsub is not on PATH. Run this on the cluster's frontend, "
        "or rehearse on this machine with backend='local' (--backend local)."
    )


def load(name: str, state_directory: Path) -> Backend:
    if name == "local":
        from dask_oarnight.backends.local import LocalBackend

        return LocalBackend(state_directory)
    if name == "oar":
        from dask_oarnight.backends.oar import OarBackend

        return OarBackend()
    if name == "grid5000":
        from dask_oarnight.backends.grid5000 import Grid5000Backend

        return Grid5000Backend(state_directory)
    raise Refused(f"This release has no back end {name!r}. Upgrade dask-oarnight.")
