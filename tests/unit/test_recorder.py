"""The recording stays small whatever the size of the run."""

import json
import tracemalloc
from types import SimpleNamespace

import pytest

from dask_oarnight.night.recorder import Recorder, Series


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


def test_a_million_tasks(tmp_path):
    recorder = Recorder(SimpleNamespace(tasks=EveryTaskItsOwnKind()), tmp_path)
    timing = [{"action": "compute", "start": 0, "stop": 2}]
    for number in range(1_000_000):
        if number == 980_000:
            tracemalloc.start()
        recorder.transition(f"task{number}", "processing", "memory", startstops=timing)
        if number % 100 == 0:
            recorder.transition(
                "bad", "processing", "erred", exception_text=f"Error{number}()", traceback_text="x" * 9999
            )
    growth = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    metrics = recorder.metrics()
    assert growth < 10_000
    assert len(json.dumps(metrics)) < 100_000
    assert sum(number for number, _ in metrics["kinds"].values()) == 1_000_000
    assert sum(error["count"] for error in metrics["errors"].values()) == 10_000
