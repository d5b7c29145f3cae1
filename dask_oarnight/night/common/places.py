"""What saved results are judged by, in one process of an attempt."""

import os
from functools import partial

from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.common import process
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.night.staging.patterns import is_named
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.past import Past
from dask_oarnight.saving.dependencies import watching
from dask_oarnight.saving.dependencies.observation import Witness
from dask_oarnight.saving.dependencies.places import Places
from dask_oarnight.saving.dependencies.validity import Validity


def _places(folder: RunFolder, attempt: int, plan: Plan, scratch: str) -> Places:
    patterns = folder.request.stage_out
    snapshot = Snapshot(folder.code(plan.code_version))
    return Places(
        run=str(folder.path),
        code=str(folder.code(plan.code_version)),
        script=snapshot.frozen(snapshot.program.script),
        checkpoint=str(folder.checkpoint),
        results=str(folder.results / plan.results),
        package_table=str(folder.package_table(attempt)),
        home=plan.directory,
        scratch=scratch,
        is_staged_out=partial(is_named, patterns=patterns) if patterns else None,
    )


def validity_for(folder: RunFolder, attempt: int, plan: Plan, scratch: str) -> Validity:
    return Validity(_places(folder, attempt, plan, scratch), Past(folder.history, attempt))


# A fork keeps its parent's, as it keeps its caches.
_witnesses: dict[tuple[str, int], Witness] = {}


def witness_of(folder: RunFolder, attempt: int, plan: Plan, is_worker: bool = False) -> Witness:
    """This process's."""
    with watching.lock:
        if (str(folder), attempt) not in _witnesses:
            places = _places(folder, attempt, plan, os.environ[process.SCRATCH])
            _witnesses[str(folder), attempt] = Witness(places, Past(folder.history, attempt), is_worker)
        return _witnesses[str(folder), attempt]
