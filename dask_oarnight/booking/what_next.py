"""What to tell the user of a run that has stopped short: the work that is left, and the command to type."""

import math
from contextlib import suppress
from dataclasses import dataclass

from dask_oarnight import text
from dask_oarnight.errors import DamagedRun
from dask_oarnight.planning.durations import HOUR, MINUTE
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import LIVE, Status
from dask_oarnight.tracking.state import command_for

# Tasks differ, and a job has to start and to stop.
_HEADROOM = 1.25


@dataclass(frozen=True)
class WorkLeft:
    """What an attempt had not done when its time ran out. Tasks that the script had yet to submit are unknown."""

    tasks: int
    total: int
    # At the attempt's own pace. None if it finished no task.
    seconds: float | None
    # Whether the next attempt goes on from there. Otherwise ``seconds`` is for all of the tasks.
    is_kept: bool
    # For how long the oldest of them had run. If that is longer, the pace says nothing of it.
    longest: float

    @classmethod
    def of(cls, folder: RunFolder, attempt: Attempt) -> "WorkLeft | None":
        if attempt.status is not Status.TIMED_OUT or not attempt.started or _cause(attempt):
            return None
        counts = folder.task_counts(attempt.number)
        left = counts.total - counts.done - counts.failed
        if left <= 0:
            return None
        is_kept = bool(counts.saved or counts.reused or folder.record.campaign)
        began = attempt.restarts[-1].time if attempt.restarts else attempt.started.start
        # Results that were reused took no time.
        computed = (
            counts.done - counts.reused if counts.done > counts.reused else min(counts.saved, counts.done)
        )
        to_do = left if is_kept else counts.total
        seconds = ((attempt.end or began) - began) * to_do / computed if computed else None
        return cls(
            left, counts.total, seconds, is_kept, attempt.outcome.longest_task if attempt.outcome else 0
        )

    def __str__(self) -> str:
        left = f"Work left: {self.tasks:,} of {text.count(self.total, 'task')}"
        if self.longest > (self.seconds or 0):
            return (
                f"{left}, which need more than {text.duration(self.longest)}: one had already run that long."
            )
        if self.seconds is None:
            return f"{left}. None finished, so there is no estimate of the time that they need."
        if self.is_kept:
            return f"{left}, which need about {text.duration(self.seconds)} at this pace."
        return f"{left}. No result was saved, so all start again: about {text.duration(self.seconds)} at this pace."


def next_words(folder: RunFolder, history: History) -> tuple[str, str] | None:
    """What leads up to the command, and the command. None if the run needs nothing from the user."""
    if hold := history.current.hold:
        lead = f"The nodes are held until {text.moment(hold.until, folder.zone)}. After a fix"
        return lead, command_for(folder, "update", folder.id)
    if history.status in LIVE or history.status is Status.COMPLETED:
        return None
    attempt = history.previous if history.previous and history.superfluous else history.current
    lead, flags = "To go on", list[str]()
    if _cause(attempt) == "memory":
        lead, flags = _more_memory(folder)
    elif _cause(attempt) == "disk":
        lead = "Once there is room"
    elif _cause(attempt) == "stall":
        lead, flags = (
            "Once the cause of the stall is mended",
            [] if folder.record.campaign else ["--update-code"],
        )
    elif history.status is Status.TIMED_OUT and attempt.is_borrowed:
        flags = ["--reservation", "tonight"]
    elif history.status is Status.TIMED_OUT and attempt.started:
        flags = _more_room(folder, attempt)
    elif history.exit_code or attempt.unfixed:
        lead, flags = "After a fix", ["--failed" if folder.record.campaign else "--update-code"]
    elif history.status is Status.FAILED:
        lead = "Once the cause is mended"
    return lead, command_for(folder, "resume", *flags, folder.id)


def next_line(folder: RunFolder, history: History) -> str | None:
    words = next_words(folder, history)
    return ": ".join(words) if words else None


def _cause(attempt: Attempt) -> str:
    return attempt.outcome.cause if attempt.outcome else ""


def _more_memory(folder: RunFolder) -> tuple[str, list[str]]:
    again = ["--failed"] if folder.record.campaign else []
    with suppress(DamagedRun):  # The advice is then general.
        if memory := folder.request.memory:
            return "With more memory", [*again, "--memory", f"{math.ceil(2 * memory / 10**6)}MB"]
    return "It needs more memory, or smaller or fewer tasks at once. After that", again or ["--update-code"]


def _more_room(folder: RunFolder, attempt: Attempt) -> list[str]:
    """The flags with which the next attempt should finish, if it would not as it is."""
    assert attempt.started
    work, had = WorkLeft.of(folder, attempt), attempt.started.end - attempt.started.start
    needed = work.seconds * _HEADROOM if work and work.seconds else 2 * had
    needed = max(needed, 2 * work.longest if work else 0)
    try:
        walltime = folder.request.walltime
    except DamagedRun:
        return []
    if needed <= had:
        return []
    if walltime is None:
        # It had the whole window, which cannot grow.
        can_spread = work and work.seconds and not work.is_kept and not folder.request.nodes.by_cluster
        return ["--nodes", str(math.ceil(len(attempt.hosts) * needed / had))] if can_spread else []
    if needed > 2 * HOUR:
        return ["--walltime", f"{math.ceil(needed / HOUR)}h"]
    return ["--walltime", f"{math.ceil(needed / MINUTE)}m"]
