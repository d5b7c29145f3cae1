"""``progress.json``: how far an attempt's tasks have got."""

from dataclasses import dataclass, field


@dataclass
class TaskCounts:
    """Each task counts once."""

    total: int = 0
    done: int = 0
    failed: int = 0
    # Results of checkpointed calls, and of tasks under autosave.
    saved: int = 0
    reused: int = 0


@dataclass
class Progress(TaskCounts):
    """Its fields are the file's keys."""

    # For the largest kinds of task: how many are done, and how many there are.
    kinds: dict[str, tuple[int, int]] = field(default_factory=dict)
    # By NODE:GPU, the latest percentages of time at work, if the card tells it, and of memory in use.
    gpus: dict[str, tuple[int | None, int]] = field(default_factory=dict)
    # By the error's text: how many times it had a task try another node.
    retried: dict[str, int] = field(default_factory=dict)
