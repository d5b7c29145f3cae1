"""Sizing workers, and telling a faulty node from a faulty task."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_oarnight.night.agent.sizing import divide
from dask_oarnight.night.scheduler.fault_detector import FaultDetector
from dask_oarnight.night.scheduler.reroute import Rerouter
from dask_oarnight.options.request import Request

GIB = 2**30


@given(st.integers(1, 256), st.none() | st.integers(1, 64), st.booleans())
def test_workers_use_every_core_and_no_more_memory_than_there_is(cores, processes, is_control):
    sizes, _ = divide(Request(processes=processes), cores, 64 * GIB, [], is_control)
    assert sum(size.threads for size in sizes) == max(cores, processes or 0)
    assert min(size.threads for size in sizes) >= 1
    assert 47 * GIB < sum(size.memory for size in sizes) <= (48 if is_control else 64) * GIB


def condemned(fails, tasks=3000):
    """Tasks go to random workers of three nodes, and after a failure to another node."""
    chance, detector, nodes = random.Random(0), FaultDetector(), {"a", "b", "c"}
    for task in range(tasks):
        failures = []
        while left := sorted(nodes - {failure.node for failure in failures}):
            worker = f"{chance.choice(left)}-{chance.randrange(4)}"
            if not fails(worker, task, chance):
                detector.succeeded(worker, "train")
                nodes -= {failure.node for failure in failures if detector.confirm(failure)}
                break
            failures.append(detector.failed(worker, "train", "error"))
    return {"a", "b", "c"} - nodes


@pytest.mark.parametrize(
    ("fails", "nodes"),
    [
        (lambda worker, task, chance: worker[0] == "b", {"b"}),
        (lambda worker, task, chance: worker == "b-2", {"b"}),
        (lambda worker, task, chance: worker[0] != "a", {"b", "c"}),
        (lambda worker, task, chance: worker[0] == "b" and task > 1000, {"b"}),
        (lambda worker, task, chance: task % 2, set()),
        (lambda worker, task, chance: chance.random() < 0.2, set()),
        (lambda worker, task, chance: True, set()),
    ],
    ids=["node", "one GPU", "two nodes", "from midnight", "buggy inputs", "flaky", "buggy"],
)
def test_blame(fails, nodes):
    assert condemned(fails) == nodes


def test_a_node_that_kills_its_workers_is_retired_even_while_it_has_none():
    workers = {name: SimpleNamespace(name=name) for name in ("good-0", "bad-0")}
    free = dict.fromkeys(("worker_restrictions", "host_restrictions", "loose_restrictions"))
    tasks = {key: SimpleNamespace(key=key, prefix=SimpleNamespace(name="work"), **free) for key in range(20)}
    scheduler, retired = SimpleNamespace(workers=workers, tasks=tasks, valid_workers=lambda task: None), []
    rerouter = Rerouter(scheduler, Request(), None, lambda node, reason: retired.append(node), print)
    rerouter.add_worker(scheduler, "good-0")
    for key in tasks:
        rerouter.add_worker(scheduler, "bad-0")
        rerouter.log_event("all", {"action": "remove-worker", "worker": "bad-0", "processing-tasks": [key]})
        rerouter.transition(key, "processing", "memory", worker="good-0")
    assert retired == ["bad"]
