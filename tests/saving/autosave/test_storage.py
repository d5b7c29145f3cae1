"""What is stored, and for how long."""

import errno
import os
import shutil
from dataclasses import asdict
from itertools import count

import dask
import numpy as np
import pytest
from dask import delayed
from dask._task_spec import Task
from support.autosave import Killed, Night
from support.site import ROOT

from dask_oarnight.runs import files
from dask_oarnight.saving.store.records import TaskJournal
from dask_oarnight.tracking import progress_check

MB = 10**6


def steps(number, size=MB):
    value = delayed(np.ones)(size // 8)
    for _ in range(number):
        value = delayed(np.negative)(value)
    return value


def test_a_value_that_is_quicker_to_compute_is_not_stored_until_the_clean_stop(run):
    for stops_cleanly, left in ((False, 6), (True, 3)):
        night = Night(run, limit=3, stops_cleanly=stops_cleanly)
        night.saver._storing_seconds *= 10**4
        with pytest.raises(Killed):
            steps(5).compute(scheduler=night.get)
        assert "it is quicker to compute than to store" in night.explanations
        run.next()
        night = Night(run)
        night.saver._storing_seconds *= 10**4
        steps(5).compute(scheduler=night.get)
        assert night.ran.total() == left
        run.next()


def test_a_value_is_deleted_once_what_follows_from_it_is_stored(run):
    night = Night(run, seconds=100)
    steps(6, 5 * MB).compute(scheduler=night.get)
    assert night.summary.saved == 7
    assert 5 * MB < night.stored_bytes() < 6 * MB


def write_into(path, block):
    with open(path, "r+b") as file:
        file.write(block[:1].tobytes())
    return 1


def test_a_value_is_kept_if_it_only_went_into_a_file_that_the_script_makes_anew(run):
    path = run.home / "out.nc"
    for expected in (1, 0):
        path.write_text("a header")
        night = Night(run, seconds=100)
        delayed(abs)(delayed(write_into)(str(path), steps(0, 5 * MB))).compute(scheduler=night.get)
        assert (night.ran["ones"], night.ran["write_into"]) == (expected, 1)
        run.next()


def test_small_values_share_a_file(run):
    night = Night(run, seconds=100)
    dask.compute(*(delayed(np.full)(1000, number) for number in range(200)), scheduler=night.get)
    assert (night.summary.saved, len(list(night.directory.iterdir()))) == (200, 2)


@pytest.mark.parametrize("size", [20_000, MB])
def test_the_budget_is_kept_and_what_it_holds_is_reused(run, size):
    def blocks():
        return [delayed(np.full)(size // 8, number) for number in range(6 * MB // size)]

    night = Night(run, seconds=100, budget=4 * MB)
    dask.compute(*blocks(), scheduler=night.get)
    assert 2 * MB < night.stored_bytes() <= night.summary.disk <= 4 * MB
    assert "autosave_budget is used up" in night.explanations
    run.next()
    later = Night(run, budget=4 * MB)
    dask.compute(*blocks(), scheduler=later.get)
    assert later.loaded.total() == night.summary.saved


def test_a_dear_value_takes_the_place_of_a_cheap_one(run):
    cheap, dear = delayed(np.zeros)(MB // 8), delayed(np.ones)(MB // 8)
    night = Night(run, seconds=1, limit=1, budget=1.5 * MB)
    with pytest.raises(Killed):
        delayed(len)(cheap).compute(scheduler=night.get)
    night.seconds, night.limit = 100, None
    dear.compute(scheduler=night.get)
    run.next()
    later = Night(run)
    dask.compute(delayed(np.zeros)(MB // 8), delayed(np.ones)(MB // 8), scheduler=later.get)
    assert (later.ran, later.loaded) == ({"zeros": 1}, {"ones": 1})


def numbers():
    yield from range(4)


def test_a_value_that_cannot_be_pickled_is_named_and_what_follows_is_still_saved(run):
    for _ in range(2):
        night = Night(run)
        assert delayed(sum)(delayed(numbers)()).compute(scheduler=night.get) == 6
        run.next()
        if night.ran:
            assert "Not saved: numbers (1): its value cannot be pickled" in night.explanations
    assert night.ran.total() == 0


def test_a_damaged_line_of_the_journal_costs_only_its_task(run):
    night = Night(run)
    dask.compute(*map(delayed(abs), range(5)), scheduler=night.get)
    (journal,) = night.directory.glob("*.journal")
    journal.write_bytes(journal.read_bytes().replace(b'"abs"', b'"abz"', 1)[:-5])
    run.next()
    night = Night(run)
    assert dask.compute(*map(delayed(abs), range(5)), scheduler=night.get) == (0, 1, 2, 3, 4)
    assert night.ran == {"abs": 2}


def stored_graph():
    return delayed(bytes)(delayed(abs)(-2000))


def test_a_journal_and_values_that_were_stored_earlier_are_reused(run):
    shutil.copytree(ROOT / "tests/fixtures/autosave-1", run.folder.results / "saved")
    night = Night(run)
    assert stored_graph().compute(scheduler=night.get) == bytes(2000)
    assert (night.ran, night.loaded) == ({}, {"bytes": 1})


def test_an_attempt_that_stores_nothing_new_has_stalled(run):
    (run.folder.results / progress_check.CHECKPOINTED_MARK).unlink()
    stalled = []
    for is_on in (True, True, False):
        night = Night(run, limit=2 if run.number == 1 else 0)
        with pytest.raises(Killed):
            steps(5, size=8).compute(scheduler=night.get)
        summary = asdict(night.summary) | {"is_on": is_on}
        files.publish_json(run.folder.autosave_summary_file(run.number), summary)
        stalled.append(progress_check.is_stalled(run.folder, run.number, [0, 0, 0]))
        run.next()
    assert stalled == [False, True, False]


def test_a_journal_write_that_fails_loses_nothing(run, monkeypatch):
    night, append, writes = Night(run, seconds=100, limit=20), TaskJournal.append, count()

    def append_but_once(journal, lines):
        if next(writes) in (18, 19):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        append(journal, lines)

    monkeypatch.setattr(TaskJournal, "append", append_but_once)
    with pytest.raises(Killed):
        steps(20).compute(scheduler=night.get)
    assert next(writes) > 20
    run.next()
    night = Night(run)
    steps(20).compute(scheduler=night.get)
    assert night.ran.total() == 1


def test_planning_changes_no_vertex_that_the_ledger_has(run):
    night, graph = Night(run), {"a": Task("a", abs, -1)}
    night.get(graph, "a")
    run.next()
    night = Night(run)
    plan = night.planner.plan(graph, {"a"}, {})
    (vertex,) = plan.vertices
    assert (vertex.record, vertex.version, vertex.given, vertex.is_wanted) == (None, None, None, False)
    night.ledger.settle(plan)
    assert all((vertex.record, vertex.version, vertex.is_loaded, vertex.is_wanted))


def observed_graph():
    return delayed(bytes)(delayed(len)(delayed(os.getenv)("SIZE")))


@pytest.mark.parametrize(("size", "loaded"), [("x" * 2000, {"bytes": 1}), ("x", {})])
def test_a_journal_that_was_stored_with_the_observer_is_checked_and_reused(run, monkeypatch, size, loaded):
    shutil.copytree(ROOT / "tests/fixtures/autosave-2", run.folder.results / "saved")
    monkeypatch.setenv("SIZE", size)
    night = Night(run)
    assert observed_graph().compute(scheduler=night.get) == bytes(len(size))
    assert night.loaded == loaded
