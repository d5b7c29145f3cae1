"""What an attempt left behind, as judged by its supervisor or, if that died, from outside."""

import os

from dask_oarnight.errors import DamagedRun
from dask_oarnight.runs import calls
from dask_oarnight.runs.autosave_summary import DIFFERS
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import CHECKPOINTED_MARK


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
    if (autosave.saved and not _saves_in_vain(folder, attempt)) or not (
        autosave.is_on or os.path.lexists(folder.results / CHECKPOINTED_MARK)
    ):
        return False
    if checkpoint_state(folder) != checkpoint_at_start:
        return False
    if not calls.count_saved(folder.results, attempt):
        return True
    made = calls.read_calls(folder.calls(attempt))
    saving = {function for function, own in made.items() if any(call.outcome == "saved" for call in own)}
    in_vain = {miss.function for miss in _misses(folder, attempt) if miss.will_repeat}
    return bool(saving) and saving <= in_vain


def _last_two_starts(folder: RunFolder, attempt: int) -> tuple[Started, Started] | None:
    """None unless they had the same code and inputs. A change explains a miss by itself, and has its own warning."""
    try:
        attempts = folder.history().attempts
    except DamagedRun:
        return None
    started = [own.started for own in attempts if own.number <= attempt and own.started]
    if len(started) < 2:
        return None
    before, now = started[-2:]
    is_same = all(before.results.get(key) == now.results.get(key) for key in ("folder", "sources"))
    return (before, now) if is_same else None


def _saves_in_vain(folder: RunFolder, attempt: int) -> bool:
    """Tasks that differ in each attempt will differ again. A file may have changed just once."""
    starts = _last_two_starts(folder, attempt)
    if not starts:
        return False
    before, now = (folder.autosave_summary(own.attempt).misses() for own in starts)
    return DIFFERS in now or bool(before and now)


def _misses(folder: RunFolder, attempt: int) -> list[calls.Miss]:
    starts = _last_two_starts(folder, attempt)
    return (
        list(calls.misses(*(calls.read_calls(folder.calls(own.attempt)) for own in starts))) if starts else []
    )


def closing_notes(folder: RunFolder, attempt: int) -> list[str]:
    """What the user should know of an attempt that has ended."""
    return [
        f"Attempt {attempt} reused none of the saved results of {miss.function}: {miss.cause}."
        for miss in _misses(folder, attempt)
    ]
