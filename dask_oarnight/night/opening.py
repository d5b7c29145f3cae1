"""The checks at the start of an attempt: what changed since the afternoon, and which results still hold."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from dask_oarnight import text
from dask_oarnight.request import Request
from dask_oarnight.runs.history import History
from dask_oarnight.runs.snapshot import Snapshot

# These cannot change what a task computes.
_TOOLS = {"dask-oarnight", "pip", "setuptools", "uv", "wheel"}


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _stats(paths: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    for top in paths:
        below = (
            os.path.join(root, name) for root, _, names in os.walk(top, followlinks=True) for name in names
        )
        for path in below if os.path.isdir(top) else [top]:
            try:
                stat = os.stat(path)
                yield path, stat.st_size, stat.st_mtime_ns
            except OSError:
                yield path, -1, -1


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
) -> tuple[dict[str, Any], str | None]:
    """What this attempt's results rest on, with their folder's name; and why earlier ones do not hold."""
    packages = {name: version for name, version in snapshot.changed_packages().items() if name not in _TOOLS}
    grounds: dict[str, Any] = {
        "code": history.code_version(number),
        "packages": _digest(packages),
        "inputs": _digest(sorted(_stats(request.inputs))),
    }
    # Code that is not frozen may differ from one attempt to the next.
    if snapshot.frozen(snapshot.program.script) == snapshot.program.script:
        grounds["code"] = _digest([grounds["code"], sorted(_stats(snapshot.live_code()))])
    earlier = [a for a in history.attempts if a.number < number and "started" in a.events]
    if not earlier:
        return grounds | {"folder": _digest(grounds)}, None
    before = earlier[-1].events["started"]["results"]
    resumes = [
        a.events["resumed"]
        for a in history.attempts
        if a.number > earlier[-1].number and "resumed" in a.events
    ]
    vouched = {"code", "packages"} if any(resume["keep_results"] for resume in resumes) else set()
    changed = [key for key in grounds if grounds[key] != before[key] and key not in vouched]
    if not changed:
        return grounds | {"folder": before["folder"]}, None
    return grounds | {
        "folder": _digest(grounds)
    }, f"Earlier results are not reused: the {' and '.join(changed)} changed."
