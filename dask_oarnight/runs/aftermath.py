"""What an attempt left behind, as judged by its supervisor or, if that died, from outside."""

import os
from itertools import islice

from dask_oarnight import text
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.snapshot import Snapshot

# Marks, among the results, a run that calls a checkpointed function.
CHECKPOINTED_MARK = "used"


def checkpoint_state(folder: RunFolder) -> list[int]:
    """A summary of the checkpoint directory that any write changes, whatever the file server's clock."""
    number = size = latest = 0
    for directory, _, names in os.walk(folder.checkpoint):
        for name in names:
            try:
                stat = os.lstat(os.path.join(directory, name))
            except OSError:
                continue
            number, size, latest = number + 1, size + stat.st_size, max(latest, stat.st_mtime_ns)
    return [number, size, latest]


def is_stalled(folder: RunFolder, attempt: int, checkpoint_at_start: list[int]) -> bool:
    """Whether a run that uses ``checkpointed`` saved nothing new in this attempt."""
    return (
        os.path.lexists(folder.results / CHECKPOINTED_MARK)
        and not any(index.stat().st_size for index in folder.results.glob(f"*/{attempt}-*.index"))
        and checkpoint_state(folder) == checkpoint_at_start
    )


def closing_notes(folder: RunFolder, attempt: int, snapshot: Snapshot) -> list[str]:
    """What the user should know of an attempt that has ended."""
    written = sorted(islice(snapshot.written_files(), 1000))
    if not written:
        return []
    return [f"The script wrote beside its frozen code, where the files are kept: {text.some_of(written, 3)}"]
