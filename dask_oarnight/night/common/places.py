"""The folders that saved results are judged by, in one process of an attempt."""

from functools import partial

from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.common import staging
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.results.places import Places
from dask_oarnight.results.validity import Validity
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.past import Past


def places_for(folder: RunFolder, plan: Plan, scratch: str) -> Places:
    patterns = folder.request.stage_out
    snapshot = Snapshot(folder.code(plan.code_version))
    return Places(
        run=str(folder.path),
        code=str(folder.code(plan.code_version)),
        script=snapshot.frozen(snapshot.program.script),
        checkpoint=str(folder.checkpoint),
        results=str(folder.results / plan.results),
        home=plan.directory,
        scratch=scratch,
        is_staged_out=partial(staging.is_named, patterns=patterns) if patterns else None,
    )


def validity_for(folder: RunFolder, attempt: int, plan: Plan, scratch: str) -> Validity:
    return Validity(places_for(folder, plan, scratch), Past(folder.history, attempt))
