"""Records progress and figures for ``status`` and the report, in memory that does not grow with the run."""

import asyncio
import json
import re
import time
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_oarnight.errors import DamagedRun
from dask_oarnight.gpus import USE_METRIC
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.metrics import ErrorGroup, Metrics, Progress
from dask_oarnight.runs.worker_names import node_of

_MOST_POINTS, _MOST_KINDS, _MOST_ERRORS = 240, 100, 30
_PROGRESS_PERIOD, _METRICS_PERIOD = 2, 20
_MOST_FORGOTTEN = 100_000
OTHER = "(other)"
# In the scheduler's metadata: by kind, how many tasks a script that submits them bit by bit will run in all.
PLANNED = "oarnight-planned"


class Series:
    """Averages over equal steps of time. When there are too many, the steps double."""

    def __init__(self) -> None:
        self.step = 1
        # By name, then by step: the sum and the number of samples.
        self._sums: defaultdict[str, dict[int, tuple[float, int]]] = defaultdict(dict)

    def add(self, elapsed: float, values: dict[str, float]) -> None:
        while elapsed >= self.step * _MOST_POINTS:
            self.step *= 2
            for name, steps in self._sums.items():
                self._sums[name] = {}
                for index, (total, samples) in steps.items():
                    self._accumulate(name, index // 2, total, samples)
        for name, value in values.items():
            self._accumulate(name, int(elapsed // self.step), value, 1)

    def _accumulate(self, name: str, index: int, total: float, samples: int) -> None:
        so_far, number = self._sums[name].get(index, (0.0, 0))
        self._sums[name][index] = (so_far + total, number + samples)

    def to_json(self) -> dict[str, list[float | None]]:
        return {
            name: [round(steps[i][0] / steps[i][1], 3) if i in steps else None for i in range(max(steps) + 1)]
            for name, steps in self._sums.items()
        }


class Tally:
    """Counts each task once, however often it runs. A task that is dropped stays in the total."""

    def __init__(self) -> None:
        self.total: Counter[str] = Counter()
        self.done: Counter[str] = Counter()
        self.failed = 0
        # The last outcome of each task that the scheduler holds, and of those that it forgot most recently.
        self._held: dict[Key, str] = {}
        self._forgotten: OrderedDict[Key, str] = OrderedDict()

    def add(self, key: Key, kind: str) -> None:
        if key not in self._held:
            outcome = self._forgotten.pop(key, None)
            self._held[key] = outcome or "pending"
            if outcome is None:
                self.total[kind] += 1

    def end(self, key: Key, kind: str, outcome: str) -> None:
        self.add(key, kind)
        before = self._held[key]
        if before not in (outcome, "memory"):
            self._held[key] = outcome
            if before == "erred":
                self.failed -= 1
            if outcome == "memory":
                self.done[kind] += 1
            else:
                self.failed += 1

    def forget(self, key: Key) -> None:
        outcome = self._held.pop(key, None)
        if outcome:
            self._forgotten[key] = outcome
            if len(self._forgotten) > _MOST_FORGOTTEN:
                self._forgotten.popitem(last=False)


class MetricsRecorder(SchedulerPlugin):
    """Writes an attempt's ``progress.json`` and ``metrics.json``."""

    name = "oarnight-recorder"

    def __init__(self, scheduler: Scheduler, folder: RunFolder, attempt: int) -> None:
        self._scheduler, self._folder, self._attempt = scheduler, folder, attempt
        self._start = time.time()
        self._series = Series()
        self._tally = Tally()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._errors: dict[str, ErrorGroup] = {}
        self._saved = self._reused = 0
        self._peak_memory = 0.0
        self._peaks: dict[str, tuple[int, int]] = {}
        self._retried: Counter[str] = Counter()
        self._last_progress: Progress | None = None
        self._writing = asyncio.Lock()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "forgotten":
            self._tally.forget(key)
        elif start == "released" and finish == "waiting":
            self._tally.add(key, self._kind(key))
        elif start == "processing" and finish == "memory":
            kind = self._kind(key)
            self._tally.end(key, kind, finish)
            for phase in kwargs.get("startstops", ()):
                if phase["action"] == "compute":
                    self._seconds[kind] += phase["stop"] - phase["start"]
        elif start == "processing" and finish == "erred":
            self._tally.end(key, self._kind(key), finish)
            self._record_error(key, kwargs.get("exception_text"), kwargs.get("traceback_text") or "")

    def _kind(self, key: Key) -> str:
        task = self._scheduler.tasks.get(key)
        kind = task.prefix.name[:80] if task else OTHER
        return kind if kind in self._tally.total or len(self._tally.total) < _MOST_KINDS else OTHER

    def _record_error(self, key: Key, message: str | None, traceback: str) -> None:
        message = message or "KilledWorker(): the task's workers kept dying"
        places = re.findall(r", line (\d+), in (\S+)", traceback)
        cause = message.partition("(")[0][:80] + (" in {1}, line {0}".format(*places[-1]) if places else "")
        if cause not in self._errors and len(self._errors) >= _MOST_ERRORS:
            cause = OTHER
        example = ErrorGroup(0, self._kind(key), message[:500], traceback[-2000:])
        self._errors.setdefault(cause, example).count += 1

    def count_retry(self, error: str) -> None:
        self._retried[error if error in self._retried or len(self._retried) < _MOST_ERRORS else OTHER] += 1

    def sample(self, now: float) -> None:
        totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 5)
        for worker in self._scheduler.workers.values():
            metrics, threads = worker.metrics, worker.nthreads
            memory, limit = metrics.get("memory", 0), worker.memory_limit or 1
            self._peak_memory = max(self._peak_memory, memory / limit)
            figures = (
                metrics.get("cpu", 0) / 100,
                min(len(worker.processing), threads),
                threads,
                memory,
                limit,
            )
            node = node_of(worker.name)
            totals[node] = [total + figure for total, figure in zip(totals[node], figures, strict=True)]
        values = {"done": float(self._tally.done.total())}
        for node, (cpu, busy, all_threads, used, available) in totals.items():
            values[f"cpu {node}"] = cpu / all_threads
            values[f"busy {node}"] = busy / all_threads
            values[f"memory {node}"] = used / available
            self._peaks[node] = max(self._peaks.get(node, (0, 0)), (int(used), int(available)))
        for gpu, (use, memory) in self._gpu_readings().items():
            values[f"gpu-memory {gpu}"] = memory
            if use is not None:
                values[f"gpu {gpu}"] = use
        self._series.add(now - self._start, values)

    def _gpu_readings(self) -> dict[str, tuple[float | None, float]]:
        """Workers that share a card report the same one."""
        return {
            f"{node_of(worker.name)}:{label}": reading
            for worker in self._scheduler.workers.values()
            for label, reading in worker.metrics.get(USE_METRIC, {}).items()
        }

    def progress(self) -> Progress:
        done = self._tally.done
        planned: Counter[str] = Counter(self._scheduler.get_metadata([PLANNED], {}))
        total = self._tally.total | planned
        kinds = {kind: (done[kind], number) for kind, number in total.most_common(8)}
        gpus = {
            gpu: (None if use is None else round(100 * use), round(100 * memory))
            for gpu, (use, memory) in sorted(self._gpu_readings().items())
        }
        counts = (total.total(), done.total(), self._tally.failed, self._saved, self._reused)
        return Progress(*counts, kinds, gpus, dict(self._retried.most_common()))

    def metrics(self) -> Metrics:
        return Metrics(
            start=self._start,
            end=time.time(),
            step=self._series.step,
            series=self._series.to_json(),
            kinds={kind: (number, self._seconds[kind]) for kind, number in self._tally.done.items()},
            errors=self._errors,
            reused=self._reused,
            peak_memory=self._peak_memory,
            peaks=self._peaks,
        )

    async def record(self) -> None:
        seconds = 0
        while True:
            self.sample(time.time())
            # Often at first, so that a short job that is killed has figures too.
            if seconds % _PROGRESS_PERIOD == 0:
                await self._write(with_metrics=seconds < _METRICS_PERIOD or seconds % _METRICS_PERIOD == 0)
            await asyncio.sleep(1)
            seconds += 1

    async def finish(self, reused: int) -> None:
        """``reused`` is the workers' own count, which holds even if the disk is full."""
        self._reused = max(self._reused, reused)
        self.sample(time.time())
        await self._write(with_metrics=True)

    async def _write(self, with_metrics: bool) -> None:
        """Files are used in a thread: a slow file server must not stall the scheduler."""
        async with self._writing:
            if with_metrics:
                with suppress(OSError, DamagedRun):  # The last counts stand.
                    saved, reused = await asyncio.to_thread(self._folder.result_counts, self._attempt)
                    self._saved, self._reused = max(self._saved, saved), max(self._reused, reused)
                await _publish(self._folder.metrics(self._attempt), self.metrics())
            progress = self.progress()
            if progress != self._last_progress:
                self._last_progress = progress
                await _publish(self._folder.progress_file(self._attempt), progress)


async def _publish(path: Path, content: Metrics | Progress) -> None:
    with suppress(OSError):  # The figures are not worth failing for.
        await asyncio.to_thread(files.publish, path, json.dumps(content, default=vars))
