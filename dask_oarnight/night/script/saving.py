"""Readies the script's process for a run that saves results."""

from functools import cache
from typing import Any

from dask_oarnight import observer
from dask_oarnight.freezing import view
from dask_oarnight.night.common.places import witness_of
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.saving.dependencies.script_progress import ScriptProgress

_progress: list[ScriptProgress] = []


def begin(folder: RunFolder, attempt: int, plan: Plan) -> None:
    """Before the script's first line."""
    with view.suspended():
        witness = witness_of(folder, attempt, plan)
    if folder.uses_autosave and (attempt > 1 or plan.restarts):
        _progress.append(ScriptProgress(witness))


@cache
def before_first_client() -> None:
    from dask_oarnight.dask_internals import outside_tasks

    outside_tasks.wrap_own_connections(observer.hushed)
    if _progress:
        outside_tasks.before_client_calls("_send_to_scheduler", _before_message, "autosave reuses no draw")


def _before_message(message: dict[str, Any]) -> None:
    if message.get("op") == "update-graph":
        _progress[0].publish()
