"""Counts of results, the explanation of a miss, and what counts as progress."""

from pathlib import Path

import pytest
from support.attempts import script

from dask_oarnight.tracking import progress_check


def verdict(run):
    notes = progress_check.closing_notes(run.folder, run.number)
    return notes, progress_check.is_stalled(
        run.folder, run.number, progress_check.checkpoint_state(run.folder)
    )


def counts(run, attempt):
    found = run.folder.task_counts(attempt)
    return found.saved, found.reused


def test_results_are_counted_once_by_attempt(run):
    for numbers in ([1, 2, 2], [1, 2, 1, 3, 3]):
        for number in numbers:
            run.call(abs, number)
        assert verdict(run) == ([], False)
        run.next()
    assert [counts(run, 1), counts(run, 2), counts(run, 3)] == [(2, 0), (1, 2), (0, 0)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(n, stamp): ...\nextra = [NOW]", "argument stamp"),
        ("def f(n): NOW\nextra = []", "global NOW"),
        ("def f(n): helper()\nhelper = lambda: NOW\nextra = []", "global NOW"),
        ("def f(n, when=NOW): ...\nextra = []", "default of when"),
        ("class Job: began = NOW\ndef f(n): Job\nextra = []", "class Job"),
    ],
)
def test_a_miss_that_will_repeat_is_explained_and_is_no_progress(run, source, cause):
    for now, numbers in ((1, range(5)), (2, range(3, 8))):
        run.next()
        variables = script(source, NOW=now)
        for number in numbers:
            run.call(variables["f"], number, *variables["extra"])
    assert verdict(run) == ([f"Attempt 3 reused none of the saved results of f: {cause} differs."], True)
    run.call(abs, 1)
    assert not verdict(run)[1]


def test_a_file_that_changes_is_explained_and_stalls_the_run_only_if_it_changes_again(run):
    function, found = script("def f(): return open('input').read()")["f"], []
    for content in "abc":
        Path("input").write_text(content)
        run.call(function)
        found.append(verdict(run))
        run.next()
    note = "Attempt {} reused none of the saved results of f: input changed."
    assert found == [([], False), ([note.format(2)], False), ([note.format(3)], True)]


def test_new_code_needs_no_other_explanation(run):
    run.call(abs, 1)
    run.end()
    run.start({"folder": "other"})
    run.call(abs, 2)
    assert verdict(run) == ([], False)
