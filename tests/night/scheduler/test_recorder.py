"""The recording stays small whatever the size of the run."""

import json
import tracemalloc
from itertools import pairwise
from types import SimpleNamespace

import pytest

from dask_oarnight.night.scheduler.recorder import MetricsRecorder, Series


def test_a_series_keeps_its_averages_in_bounded_room():
    series = Series()
    for second in range(100_000):
        series.add(second, {"ramp": second})
    points = series.to_json()["ramp"]
    assert 120 <= len(points) <= 240
    assert points[3] == pytest.approx(3.5 * series.step, abs=1)


class EveryTaskItsOwnKind:
    def get(self, key):
        return SimpleNamespace(prefix=SimpleNamespace(name=key))


def test_many_tasks(monkeypatch):
    monkeypatch.setattr("dask_oarnight.night.scheduler.recorder._MOST_FORGOTTEN", 10)
    recorder = MetricsRecorder(SimpleNamespace(tasks=EveryTaskItsOwnKind()), None, 1)
    timing = [{"action": "compute", "start": 0, "stop": 2}]
    for number in range(100_000):
        if number == 80_000:
            tracemalloc.start()
        recorder.transition(f"task{number}", "processing", "memory", startstops=timing)
        recorder.transition(f"task{number}", "released", "forgotten")
        if number % 100 == 0:
            recorder.transition(
                "bad", "processing", "erred", exception_text=f"Error{number}()", traceback_text="x" * 9999
            )
    growth = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    metrics = recorder.metrics()
    assert growth < 10_000
    assert len(json.dumps(metrics, default=vars)) < 100_000
    assert sum(number for number, _ in metrics.kinds.values()) == 100_000
    assert sum(error.count for error in metrics.errors.values()) == 1000


def test_each_task_counts_once_and_those_that_are_dropped_stay_in_the_total():
    scheduler = SimpleNamespace(tasks={}, workers={}, get_metadata=lambda keys, default: default)
    recorder = MetricsRecorder(scheduler, None, 1)

    def move(keys, states):
        for key in keys:
            for start, finish in pairwise(states.split()):
                recorder.transition(key, start, finish)
        return [getattr(recorder.progress(), name) for name in ("done", "failed", "total")]

    assert move(range(500), "released waiting queued") == [0, 0, 500]
    assert move(range(12), "queued processing memory") == [12, 0, 500]
    assert move(range(12), "memory released waiting processing memory") == [12, 0, 500]
    assert move([12], "queued processing erred released waiting processing erred") == [12, 1, 500]
    assert move([12], "erred released waiting processing memory") == [13, 0, 500]
    assert move(range(13), "memory released forgotten") == [13, 0, 500]
    assert move(range(13), "released waiting processing memory") == [13, 0, 500]
    assert move(range(13, 500), "queued released forgotten") == [13, 0, 500]
