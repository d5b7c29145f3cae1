"""What the scheduler measured during an attempt: ``metrics.json`` for the report, and ``progress.json`` for ``status``."""

from dataclasses import dataclass, field


@dataclass
class ErrorGroup:
    """Failures with the same type and place: their number, and the first of them."""

    count: int
    kind: str
    message: str
    traceback: str


@dataclass
class Metrics:
    """Its fields are the file's keys."""

    start: float = 0
    end: float = 0
    # Averages over steps of that many seconds, named "done", "cpu NODE", "busy NODE" and "memory NODE";
    # and "gpu NODE:GPU" and "gpu-memory NODE:GPU".
    step: int = 1
    series: dict[str, list[float | None]] = field(default_factory=dict)
    # By kind of task: how many finished, and their seconds.
    kinds: dict[str, tuple[int, float]] = field(default_factory=dict)
    errors: dict[str, ErrorGroup] = field(default_factory=dict)
    reused: int = 0
    # The largest share of its limit that a worker used.
    peak_memory: float = 0
    # By node, in bytes: the most that its workers used together, and their limits together.
    peaks: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def gpus(self) -> list[str]:
        """Those that were measured, as ``NODE:GPU``."""
        return [name.partition(" ")[2] for name in self.series if name.startswith("gpu-memory ")]


def gpu_title(gpu: str) -> str:
    """``NODE:GPU``, for people."""
    node, _, label = gpu.rpartition(":")
    return f"{node.partition('.')[0]} {'GPU ' if label.isdigit() else ''}{label}"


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
