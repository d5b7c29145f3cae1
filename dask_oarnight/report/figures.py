"""The numbers of each attempt, and the advice that follows from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dask_oarnight import text
from dask_oarnight.booking.what_next import WorkLeft, next_line
from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.autosave_summary import AutosaveSummary
from dask_oarnight.runs.metrics import Metrics, TaskCounts, gpu_title
from dask_oarnight.runs.states import CUT_SHORT, Status
from dask_oarnight.tracking.state import RunState

COLOURS = {
    Status.QUEUED: "#8a6d00",
    Status.BOOKED: "#00707a",
    Status.RUNNING: "#2563b0",
    Status.COMPLETED: "#1e7d46",
    Status.FAILED: "#c0322b",
    Status.INTERRUPTED: "#b85c00",
    Status.TIMED_OUT: "#6f52b5",
    Status.CANCELLED: "#667085",
}
_IDLE = 0.5
_TINY_TASK = 0.01


@dataclass(frozen=True)
class Figures:
    """One attempt's numbers."""

    attempt: Attempt
    metrics: Metrics
    counts: TaskCounts
    autosave: AutosaveSummary = field(default_factory=AutosaveSummary)
    retried: dict[str, int] = field(default_factory=dict)

    @property
    def start(self) -> float:
        return self.attempt.start or 0

    @property
    def end(self) -> float:
        ended = self.attempt.end if self.attempt.outcome else self.metrics.end
        return max(ended or 0, self.start + 1)

    @property
    def booked(self) -> float:
        return self.attempt.started.end - self.start if self.attempt.started else 0

    @property
    def tasks(self) -> int:
        return sum(number for number, _ in self.metrics.kinds.values())

    def series(self, name: str) -> list[float | None]:
        return self.metrics.series.get(name, [])

    def mean(self, name: str) -> float | None:
        known = [value for value in self.series(name) if value is not None]
        return sum(known) / len(known) if known else None


def collect(state: RunState) -> list[Figures]:
    folder = state.folder
    return [
        Figures(
            attempt,
            typed_json.load(Metrics, files.read_json(folder.metrics(attempt.number))),
            folder.task_counts(attempt.number),
            folder.autosave_summary(attempt.number),
            folder.progress(attempt.number).retried,
        )
        for attempt in state.history.attempts
        if attempt.hosts
    ]


def advice(state: RunState, attempts: list[Figures]) -> Iterator[str]:
    if work := WorkLeft.of(state.folder, state.history.current):
        yield str(work)
    if command := next_line(state.folder, state.history):
        yield command
    if not attempts:
        return
    last = attempts[-1]
    used = last.end - last.start
    shorter = (
        " A shorter walltime is easier to place."
        if state.status is Status.COMPLETED and used < last.booked / 2
        else ""
    )
    yield f"Attempt {last.attempt.number} used {text.duration(used)} of {text.duration(last.booked)}.{shorter}"
    was_cut_short = any(figures.attempt.status in CUT_SHORT for figures in attempts)
    has_saved = any(figures.counts.saved or figures.autosave.is_on for figures in attempts)
    keeps_own_state = any(state.folder.checkpoint.glob("*"))
    has_dask = state.folder.request.dask
    if was_cut_short and not has_dask and not has_saved and not keeps_own_state:
        yield "Nothing was saved in the checkpoint directory, so each attempt starts from the beginning."
    elif was_cut_short and not has_saved and not keeps_own_state:
        yield "No task result was saved, so each attempt starts its tasks again. autosave=True or @checkpointed keeps them."
    yield from _load_advice(last)
    if state.folder.request.gpus and has_dask:
        yield from gpu_advice(last)
    if troubles := {node.host for figures in attempts for node in figures.attempt.node_troubles}:
        yield f"The run lost {text.some_of(sorted(troubles))}. 'oarnight nodes' shows which nodes later bookings leave out."


def _load_advice(figures: Figures) -> Iterator[str]:
    hosts = figures.attempt.hosts
    busy = {host: share for host in hosts if (share := figures.mean(f"busy {host}")) is not None}
    if idle := [1 - share for share in busy.values() if share <= 1 - _IDLE]:
        yield (
            f"{len(idle)} of {text.count(len(hosts), 'node')} {'was' if len(idle) == 1 else 'were'} idle "
            f"{sum(idle) / len(idle):.0%} of the time. Submit more tasks at once, or book fewer nodes."
        )
    cpu = sum(figures.mean(f"cpu {host}") or 0 for host in busy)
    is_waiting = sum(busy.values()) > _IDLE * len(busy) and cpu < 0.4 * sum(busy.values())
    if is_waiting and not figures.metrics.gpus:
        yield (
            f"Busy threads used {cpu / sum(busy.values()):.0%} of a core. They wait for the disk, the network, a GPU or "
            "Python's lock; if it is the lock, raise processes."
        )
    peak = figures.metrics.peak_memory
    if peak > 0.8:
        yield f"A worker reached {peak:.0%} of its memory. Use fewer processes per node, or smaller chunks."
    seconds = sum(seconds for _, seconds in figures.metrics.kinds.values())
    if figures.tasks > 10_000 and seconds / figures.tasks < _TINY_TASK:
        yield f"Tasks took {1000 * seconds / figures.tasks:.1f} ms on average, close to Dask's own cost. Batch them."


def gpu_advice(figures: Figures) -> Iterator[str]:
    gpus = figures.metrics.gpus
    if not gpus:
        if figures.tasks:
            yield "The GPUs were not measured. For NVIDIA cards, install the extra 'gpu' (nvidia-ml-py)."
        return
    use = {gpu: share for gpu in gpus if (share := figures.mean(f"gpu {gpu}")) is not None}
    idle = sorted(gpu for gpu, share in use.items() if share <= 1 - _IDLE)
    if not idle:
        return
    share_idle = 1 - sum(use[gpu] for gpu in idle) / len(idle)
    verb = "was" if len(idle) == 1 else "were"
    finding = f"{len(idle)} of {text.count(len(gpus), 'GPU')} {verb} idle {share_idle:.0%} of the time"
    busy = sum(figures.mean(f"busy {gpu.rpartition(':')[0]}") or 0 for gpu in idle) / len(idle)
    memory = max(value or 0 for gpu in idle for value in figures.series(f"gpu-memory {gpu}"))
    if busy <= _IDLE:
        remedy = "Workers often had no task: submit more at once, or book fewer GPUs."
    elif memory < 0.5:
        remedy = (
            f"Tasks used at most {memory:.0%} of a card's memory: raise workers_per_gpu, or the batch size."
        )
    else:
        remedy = "Tasks did other work meanwhile: load the data in more processes, or stage it in."
    yield f"{finding} ({text.some_of([gpu_title(gpu) for gpu in idle])}). {remedy}"
