"""What sets all of a run's results aside."""

import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot, freeze
from dask_oarnight.night.supervisor.validity import results_for
from dask_oarnight.runs import events

OLDER = "those of earlier releases, which do not say what packages they loaded"
RECORD = "tool/__init__.py,sha256={},9\n../../bin/tool,sha256={},9\ntool-1.0.dist-info/RECORD,,\n"


def write(name, content="new"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def install(content, installer="pip"):
    write("../site-packages/tool-1.0.dist-info/RECORD", RECORD.format(content, installer))


@pytest.fixture(params=[False, True], ids=["today", "first release"])
def complaint(run, request):
    """Runs an attempt with ``snapshot=False``, and gives the next one's reason to set its results aside."""
    install("a")
    for name in ("script.py", "settings.yaml", "results.json", "work/input.csv"):
        write(name, "")
    program = dataclasses.replace(
        Program.of_script("script.py"), package_path=[str(run.root / "site-packages")]
    )
    freeze(program, run.folder.code(2), run.folder.state_directory, copy=False)
    options = SimpleNamespace(inputs=[], stage_in=[os.path.abspath("work")], stage_out=["work/*.csv"])

    def opening():
        return results_for(run.folder.history(), run.number + 1, Snapshot(run.folder.code(2)), options)

    def complaint(at_night=lambda: None, by_day=lambda: None):
        run.end()
        conditions = opening()[0]
        run.start(
            {key: conditions[key] for key in ("code", "packages", "inputs", "folder")}
            if request.param
            else conditions
        )
        at_night()
        run.end()
        by_day()
        after, why = opening()
        assert (after["folder"] == conditions["folder"]) == (why is None)
        if after["packages since"] == run.number + 1:
            return OLDER
        return why and why.removeprefix("Earlier results are not reused: ")

    complaint.is_first_release = request.param
    return complaint


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: None, None),
        (lambda: install("b"), OLDER),
        (lambda: write("work/input.csv"), "the stage_in files changed."),
        (lambda: write("work/more.csv"), "the stage_in files changed."),
        (lambda: write("script.py"), "the code changed."),
        (lambda: write("settings.yaml"), "the code changed."),
    ],
)
def test_a_change_by_day(complaint, change, expected):
    assert complaint(by_day=change) == expected


def test_what_the_run_writes_is_neither_code_nor_input(complaint):
    assert complaint(at_night=lambda: write("work/output.csv")) is None
    # The first release kept one digest for code and settings.
    expected = "the code changed." if complaint.is_first_release else None
    assert complaint(at_night=lambda: (write("results.json"), write("more.json"))) == expected


def test_the_same_build_installed_again(complaint):
    expected = OLDER if complaint.is_first_release else None
    assert complaint(by_day=lambda: install("a", installer="uv")) == expected


@pytest.mark.parametrize(("later_code", "expected"), [(2, None), (3, "the code changed.")])
def test_the_users_word_holds_for_one_version_of_the_code(run, complaint, later_code, expected):
    def resume_twice():
        run.journal.record(events.Resumed(attempt=run.number + 1, code=2, keep_results=True))
        run.journal.record(events.Resumed(attempt=run.number + 2, code=later_code, keep_results=False))
        run.number += 1

    assert complaint(by_day=resume_twice) == expected
