"""A function means at night what it meant by day, whatever the cells did to the modules that it reads."""

import importlib
import os
import sys

import pytest

from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.functions import module_state

SETTINGS = """
import os, random, threading, types

RESOLUTION = 10
LIMITS = {"steps": 1, "names": {"a", "b", "c"}}
SHARED = types.SimpleNamespace(rate=1)
PLACE = os.environ.get("PLACE")
SEED = random.random()
LOCK = threading.Lock()
CONNECTION = UNREAD = None

class Model:
    width = 2

def configure(value):
    global RESOLUTION
    RESOLUTION = value

def step(shared=SHARED):
    return shared.rate

def connected():
    return bool(CONNECTION)
"""


@pytest.fixture
def cells(notebook):
    (notebook.directory / "settings.py").write_text(SETTINGS)
    (notebook.directory / "model.py").write_text(
        "import settings\ndef size():\n    return settings.RESOLUTION"
    )
    importlib.invalidate_caches()
    notebook("import model, settings, threading")
    return notebook


def at_night(notebook, run):
    for name in ("settings", "model"):
        del sys.modules[name]
    return notebook.night(run).result()


@pytest.mark.parametrize(
    ("cell", "expression", "expected"),
    [
        ("settings.RESOLUTION = 500", "settings.RESOLUTION", 500),
        ("settings.configure(500)", "model.size()", 500),
        ("settings.RESOLUTION = 500", "__import__('settings').RESOLUTION", 500),
        ("settings.ADDED = 3", "getattr(settings, 'ADD' + 'ed'.upper())", 3),
        ("settings.LIMITS['steps'] = 9", "settings.LIMITS['steps']", 9),
        ("settings.Model.width = 64", "settings.Model().width", 64),
        (
            "settings.SHARED.rate = 5",
            "(settings.step(), settings.step.__defaults__[0] is settings.SHARED)",
            (5, True),
        ),
        ("def fake(): return 7\nmodel.size = fake", "model.size()", 7),
        ("settings.SEED = 42", "settings.SEED", 42),
        ("settings.UNREAD = threading.Lock()", "settings.RESOLUTION", 10),
    ],
)
def test_what_a_cell_changed_is_frozen(cells, cell, expression, expected):
    cells(f"{cell}\ndef f():\n    return {expression}")
    assert at_night(cells, cells.book("f")) == expected


def test_the_rest_is_left_to_the_night(cells, monkeypatch, capsys):
    cells("def f():\n    return settings.PLACE, settings.SEED, settings.LIMITS, settings.LOCK.locked()")
    run = cells.book("f")
    receipt = capsys.readouterr().out
    assert "Frozen as" not in receipt
    assert "the night makes its own: settings.SEED." in receipt
    monkeypatch.setenv("PLACE", "node")
    place, seed, *_ = at_night(cells, run)
    assert (place, seed == cells["settings.SEED"]) == ("node", False)


def test_what_cannot_be_frozen_is_refused_by_name(cells):
    cells("settings.CONNECTION = threading.Lock()")
    with pytest.raises(BadInput, match=r"settings\.CONNECTION, of type lock"):
        cells.book("settings.connected")


def test_an_edit_of_the_file_is_not_undone_by_an_update(cells):
    cells("settings.Model.width = 64\ndef f():\n    return settings.RESOLUTION, settings.Model.width")
    run = cells.book("f")
    (cells.directory / "settings.py").write_text(SETTINGS.replace("= 10", "= 2000"))
    assert at_night(cells, run.update()) == (2000, 64)


def test_an_edit_before_the_first_booking_asks_for_a_reload(cells, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    cells("import importlib; importlib.reload(settings)")
    (cells.directory / "settings.py").write_text(SETTINGS.replace("= 10", "= 2000"))
    os.utime(cells.directory / "settings.py", (1, 1))
    with pytest.raises(BadInput, match=r"settings\.RESOLUTION.*importlib\.reload\(settings\)"):
        cells.book("model.size")


def test_a_module_is_imported_afresh_once_for_many_bookings(cells, monkeypatch):
    cells.book("model.size", dry_run=True)
    monkeypatch.setattr(module_state, "subprocess", None)
    cells("settings.RESOLUTION = 7")
    assert at_night(cells, cells.book("model.size")) == 7
