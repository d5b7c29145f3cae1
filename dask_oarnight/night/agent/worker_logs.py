"""The logs of one node's workers, which each write to a file in the node's worker directory."""

import os
from collections.abc import Callable
from contextlib import suppress

from dask_oarnight.freezing import view
from dask_oarnight.night.common import logs, process
from dask_oarnight.night.common.logs import Copier, Spool
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.runs.folder import RunFolder


class WorkerLogs:
    """``note`` is called from another thread."""

    def __init__(
        self, folder: RunFolder, attempt: int, plan: Plan, workers: int, note: Callable[[str], None]
    ) -> None:
        self._folder, self._attempt, self._note = folder, attempt, note
        self._share = (
            plan.log_limit * logs.WORKERS_SHARE / len(plan.nodes) / workers / (plan.restarts + 1) ** 2
        )
        self._directory, self._spools = process.worker_directory(), dict[str, Spool]()
        self._copier = Copier(self._find)

    def _find(self) -> list[Spool]:
        with suppress(OSError), view.suspended():  # The next look may find it.
            for name in os.listdir(self._directory):
                if name.endswith(".log") and name not in self._spools:
                    source = os.open(self._directory / name, os.O_RDWR)
                    log = self._folder.log(self._attempt, f"worker-{name.removesuffix('.log')}")
                    self._spools[name] = Spool(source, log, self._share, self._note)
        return list(self._spools.values())

    def close(self) -> None:
        self._copier.close()
