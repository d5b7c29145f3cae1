"""The checks at the start of an attempt: what changed since the afternoon, and which results still hold."""

import os

from dask_oarnight import text
from dask_oarnight.night.common import staging
from dask_oarnight.options.request import Request
from dask_oarnight.results.conditions import Conditions
from dask_oarnight.runs.history import History
from dask_oarnight.runs.snapshot import Snapshot


def changes(snapshot: Snapshot) -> list[str]:
    notes = []
    if changed := snapshot.changed_packages():
        listed = (f"{name} {snapshot.packages[name]} -> {version}" for name, version in changed.items())
        notes.append(f"Packages changed since the booking: {text.some_of(listed, 8)}.")
    if configs := snapshot.changed_configs():
        notes.append(
            f"Changed since the booking: {text.some_of(configs, 3)}. A path built from __file__ reads the "
            "booked version; a path relative to the working directory reads the new one."
        )
    return notes


def results_for(
    history: History, number: int, snapshot: Snapshot, request: Request
) -> tuple[dict[str, int | str], str | None]:
    """What this attempt's results rest on, as its journal records it; and why earlier ones do not hold."""
    home = os.environ.get("OARNIGHT_DIRECTORY", snapshot.program.directory)

    def came_home(path: str) -> bool:
        return staging.is_named(os.path.relpath(path, home), request.stage_out)

    conditions = Conditions(history, number, snapshot, request, came_home)
    folder, changed = conditions.choose_folder()
    why_not = f"Earlier results are not reused: the {' and '.join(changed)} changed." if changed else None
    return conditions.digests | {"folder": folder}, why_not
