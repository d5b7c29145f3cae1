"""Records progress and figures for ``status`` and the report, in memory that does not grow with the run."""

import asyncio
import json
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_oarnight.night.roster import node_of
from dask_oarnight.runs import files

_MOST_POINTS, _MOST_KINDS, _MOST_ERRORS = 240, 100, 30
_PROGRESS_PERIOD, _METRICS_PERIOD = 2, 20
_PENDING = ("waiting", "queued", "no-worker", "processing")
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


class Recorder(SchedulerPlugin):
    name = "oarnight-recorder"

    def __init__(self, scheduler: Scheduler, directory: Path) -> None:
        self._scheduler, self._directory = scheduler, directory
        self._start = time.time()
        self._series = Series()
        self._done: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._errors: dict[str, dict[str, Any]] = {}
        self._erred = 0
        self._reused: dict[str, int] = {}
        self._reused_by_departed = 0
        self._peak_memory = 0.0
        self._last_progress: dict[str, Any] = {}
        self._writing = asyncio.Lock()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start != "processing":
            return
        if finish == "memory":
            kind = self._kind(key)
            self._done[kind] += 1
            for phase in kwargs.get("startstops", ()):
                if phase["action"] == "compute":
                    self._seconds[kind] += phase["stop"] - phase["start"]
        elif finish == "erred":
            self._record_error(key, kwargs.get("exception_text"), kwargs.get("traceback_text") or "")

    def _kind(self, key: Key) -> str:
        task = self._scheduler.tasks.get(key)
        kind = task.prefix.name[:80] if task else OTHER
        return kind if kind in self._done or len(self._done) < _MOST_KINDS else OTHER

    def _record_error(self, key: Key, message: str | None, traceback: str) -> None:
        self._erred += 1
        message = message or "KilledWorker(): the task's workers kept dying"
        places = re.findall(r", line (\d+), in (\S+)", traceback)
        cause = message.partition("(")[0][:80] + (" in {1}, line {0}".format(*places[-1]) if places else "")
        if cause not in self._errors and len(self._errors) >= _MOST_ERRORS:
            cause = OTHER
        example = {
            "count": 0,
            "kind": self._kind(key),
            "message": message[:500],
            "traceback": traceback[-2000:],
        }
        self._errors.setdefault(cause, example)["count"] += 1

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._reused_by_departed += self._reused.pop(worker, 0)

    def sample(self, now: float) -> None:
        totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 5)
        for address, worker in self._scheduler.workers.items():
            metrics, threads = worker.metrics, worker.nthreads
            memory, limit = metrics.get("memory", 0), worker.memory_limit or 1
            self._reused[address] = max(metrics.get("oarnight_reused", 0), self._reused.get(address, 0))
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
        values = {"done": float(self._done.total())}
        for node, (cpu, busy, all_threads, used, available) in totals.items():
            values[f"cpu {node}"] = cpu / all_threads
            values[f"busy {node}"] = busy / all_threads
            values[f"memory {node}"] = used / available
        self._series.add(now - self._start, values)

    def progress(self) -> dict[str, Any]:
        pending: Counter[str] = Counter()
        for group in self._scheduler.task_groups.values():
            pending[group.prefix.name[:80]] += sum(group.states.get(state, 0) for state in _PENDING)
        for kind, planned in self._scheduler.get_metadata([PLANNED], {}).items():
            pending[kind] = max(pending[kind], planned - self._done[kind] - self._erred)
        largest = [kind for kind, _ in (pending + self._done).most_common(8)]
        return {
            "done": self._done.total(),
            "failed": self._erred,
            "total": self._done.total() + self._erred + pending.total(),
            "kinds": {kind: [self._done[kind], self._done[kind] + pending[kind]] for kind in largest},
        }

    def metrics(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "end": time.time(),
            "step": self._series.step,
            "series": self._series.to_json(),
            "kinds": {kind: [number, self._seconds[kind]] for kind, number in self._done.items()},
            "errors": self._errors,
            "reused": self._reused_by_departed + sum(self._reused.values()),
            "peak_memory": self._peak_memory,
        }

    async def record(self) -> None:
        seconds = 0
        while True:
            self.sample(time.time())
            # Often at first, so that a short job that is killed has figures too.
            if seconds % _PROGRESS_PERIOD == 0:
                await self._write(with_metrics=seconds < _METRICS_PERIOD or seconds % _METRICS_PERIOD == 0)
            await asyncio.sleep(1)
            seconds += 1

    async def finish(self, reused: dict[str, int]) -> None:
        self._reused |= reused
        self.sample(time.time())
        await self._write(with_metrics=True)

    async def _write(self, with_metrics: bool) -> None:
        async with self._writing:
            contents = {"metrics.json": self.metrics()} if with_metrics else {}
            if (progress := self.progress()) != self._last_progress:
                contents["progress.json"] = self._last_progress = progress
            for name, content in contents.items():
                # In a thread: a slow file server must not stall the scheduler.
                with suppress(OSError):
                    await asyncio.to_thread(files.publish, self._directory / name, json.dumps(content))
