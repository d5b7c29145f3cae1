"""Whether a run may save results, which must be known before its processes start."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dask_oarnight.freezing.program import installed_records
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import CHECKPOINTED_MARK

_CHECKPOINTED = re.compile(rb"[cC]heckpointed|night\.checkpoint")
_REQUIRES_US = re.compile(rb"^Requires-Dist: dask[-_]oarnight", re.IGNORECASE | re.MULTILINE)


def saves_results(folder: RunFolder, snapshot: Snapshot) -> bool:
    if folder.uses_autosave or os.path.lexists(folder.results / CHECKPOINTED_MARK):
        return True
    if folder.record.campaign:
        return False
    return any(_holds(path, _CHECKPOINTED) for path in _sources(folder, snapshot)) or _has_dependent_package(
        snapshot
    )


def _sources(folder: RunFolder, snapshot: Snapshot) -> Iterator[str | Path]:
    program = snapshot.program
    yield snapshot.frozen(program.script)
    if program.function:
        yield from (program.call.function, folder.arguments_file)
    yield from (snapshot.tree + path for path in snapshot.copies if path.endswith(".py"))
    if snapshot.is_live:
        yield from (path for path in snapshot.live_code() if path.endswith(".py"))


def _has_dependent_package(snapshot: Snapshot) -> bool:
    """An installed package of the user's own may hold checkpointed functions."""
    records = installed_records(snapshot.program.package_path)
    others = (record.with_name("METADATA") for name, record in records.items() if name != "dask-oarnight")
    return any(_holds(path, _REQUIRES_US) for path in others)


def _holds(path: str | Path, pattern: re.Pattern[bytes]) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        # A function's arguments may be large.
        return any(pattern.search(block) for block in iter(lambda: file.read(2**22), b""))
    return False
