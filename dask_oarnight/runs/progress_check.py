"""What an attempt left behind, as judged by its supervisor or, if that died, from outside."""

import os

from dask_oarnight.errors import DamagedRun
from dask_oarnight.runs import calls
from dask_oarnight.runs.folder import RunFolder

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
    """Whether a run that uses ``checkpointed`` or ``autosave`` saved nothing in this attempt that the next could use."""
    autosave = folder.autosave_summary(attempt)
    if autosave.saved or not (autosave.is_on or os.path.lexists(folder.results / CHECKPOINTED_MARK)):
        return False
    if checkpoint_state(folder) != checkpoint_at_start:
        return False
    if not calls.count_saved(folder.results, attempt):
        return True
    made = calls.read_calls(folder.calls(attempt))
    saving = {function for function, own in made.items() if any(call.outcome == "saved" for call in own)}
    in_vain = {miss.function for miss in _misses(folder, attempt) if miss.will_repeat}
    return bool(saving) and saving <= in_vain


def _misses(folder: RunFolder, attempt: int) -> list[calls.Miss]:
    try:
        attempts = folder.history().attempts
    except DamagedRun:
        return []
    started = [own.started for own in attempts if own.number <= attempt and own.started]
    if len(started) < 2:
        return []
    before, now = started[-2:]
    # New code explains a miss by itself, and has its own warning.
    grounds = [own.results for own in (before, now)]
    if any(grounds[0].get(key) != grounds[1].get(key) for key in ("folder", "sources")):
        return []
    return list(calls.misses(*(calls.read_calls(folder.calls(own.attempt)) for own in (before, now))))


def closing_notes(folder: RunFolder, attempt: int) -> list[str]:
    """What the user should know of an attempt that has ended."""
    return [
        f"Attempt {attempt} reused none of the saved results of {miss.function}: {miss.cause}."
        for miss in _misses(folder, attempt)
    ]
