"""From objects and command lines to cells, and from rows to a table."""

import argparse
import csv
import dataclasses
import enum
import io
import json
import math
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_oarnight.campaigns.unfolding import Template, unfold
from dask_oarnight.report import parameters
from dask_oarnight.report.rows import FACTS
from dask_oarnight.report.table import Table
from dask_oarnight.runs import cells, hardware
from dask_oarnight.runs.autosave_summary import AutosaveSummary


@dataclasses.dataclass
class Settings:
    rate: float
    layers: tuple


class Hostile:
    def __getattr__(self, name):
        raise RuntimeError(name)

    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.array(2.0), 2.0),
        (np.arange(3), [0, 1, 2]),
        (np.zeros((100, 100)), "<ndarray 100 x 100>"),
        (dask.array.ones(3), "<Array 3>"),
        (Path("a/b"), "a/b"),
        (enum.Enum("Mode", "FAST").FAST, "FAST"),
        (list(range(5000)), "<list of 5,000>"),
        ("x" * 20_000, "<str of 20,000>"),
        (math.sqrt, "sqrt"),
        (object(), "<object>"),
        (1 + 2j, "(1+2j)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_cell(value, expected):
    found = cells.cell(value)
    assert (found, type(found)) == (expected, type(expected))


def test_no_object_makes_a_cell_fail():
    endless = []
    endless.append(endless)
    for value in (Hostile(), endless, 10**5000):
        for convert in (cells.cell, cells.of_result, lambda value: cells.of_arguments({"x": value})):
            assert len(json.dumps(convert(value))) < 100


def test_settings_get_a_column_each_and_a_result_one_for_each_key():
    arguments = {"config": Settings(0.1, (8, 4)), "args": argparse.Namespace(seed=1), "none": {}}
    assert cells.of_arguments(arguments) == {
        "config.rate": 0.1,
        "config.layers": [8, 4],
        "args.seed": 1,
        "none": {},
    }
    assert cells.of_result({"loss": np.float32(1), 5: np.zeros(2000)}) == {"loss": 1.0, "5": "<ndarray 2000>"}
    assert cells.of_result(pd.Series({"a": 1.5})) == {"a": 1.5}
    assert [cells.of_result(value) for value in (0, None, np.zeros(2000))] == [{"value": 0}, {}, {}]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--lr 1e-3 --batch-size=32 -n 4", {"lr": 0.001, "batch-size": 32, "n": 4}),
        ("--shift -1.5 --fast --id 007", {"shift": -1.5, "fast": True, "id": "007"}),
        (
            "model.lr=0.1 +seed=2 db/engine=sql --fast on=false",
            {"model.lr": 0.1, "seed": 2, "db/engine": "sql", "fast": True, "on": False},
        ),
        (
            "in.csv 3 --layers 64 32 --tag a --tag b",
            {"arg1": "in.csv", "arg2": 3, "layers": [64, 32], "tag": ["a", "b"]},
        ),
    ],
)
def test_a_scripts_parameters(line, expected):
    assert parameters.of_arguments(line.split()) == expected


@pytest.mark.parametrize(
    ("words", "last"),
    [
        (
            ["python", "-u", "t.py", "--lr", "[0.1 0.01]", "-n", "[1:3]", "--epochs", "5"],
            {"lr": 0.01, "n": 2, "epochs": 5},
        ),
        (["simulate [1:4] seed=[1 2] | gzip -9 > {UID}.gz"], {"arg1": 3, "seed": 2}),
        (
            ["t --lr 1e-[3 4] [--fast --slow] \\[x]"],
            {"arg1": 4, "arg2": "--slow", "lr": 0.0001, "slow": "[x]"},
        ),
        (["t --title ['a b' 'c d']"], {"title": "c d"}),
        (["--file", "commands.txt"], {"file": "commands.txt"}),
    ],
)
def test_a_sweeps_parameters(words, last):
    *others, command = unfold([Template(words)])
    assert parameters.SweepParameters(words).of(len(others) + 1, command, {}) == last | {
        "command": command.line
    }


def row(given, values=(), **facts):
    return {"facts": dict.fromkeys(FACTS) | facts, "parameters": given, "values": dict(values)}


def test_no_name_hides_another_and_a_terminal_gets_what_differs():
    table = Table(
        [
            row({"gpu": 0, "lr": 0.1, "n": 1}, {"lr": 0.1, "n": 5, "duration": 2}, run="a", duration=9),
            row({"gpu": 0, "lr": 0.2, "n": 1}, {"loss": math.nan}, run="b", duration=9),
        ]
    )
    assert table.columns == [*FACTS, "parameter.gpu", "lr", "n", "value.n", "value.duration", "loss"]
    assert [list(own.values())[len(FACTS) :] for own in table.to_json()] == [
        [0, 0.1, 1, 5, 2, None],
        [0, 0.2, 1, None, None, None],
    ]
    assert Table([row({"gpu": 0}, {"gpu": 0})]).columns == [*FACTS, "parameter.gpu"]
    assert table.telling_columns() == ["run", "status", "lr", "value.n", "value.duration", "loss"]


@given(st.text(st.sampled_from('=+-@ \t\r\n,"a1'), min_size=1), st.integers() | st.floats(allow_nan=False))
def test_in_csv_text_is_no_formula_and_a_number_is_a_number(words, number):
    Table([row({words: words}, {"number": number})]).write_csv(output := io.StringIO(newline=""))
    header, line = csv.reader(io.StringIO(output.getvalue(), newline=""))
    for cell in (header[-2], line[-2]):
        assert cell in (words, f"'{words}")
        assert not cell.lstrip().startswith(tuple("=+-@"))
    assert type(number)(line[-1]) == number


def test_the_model_of_a_card_or_a_slice():
    listing = "GPU 0: Tesla T4 (UUID: GPU-aa)\nGPU 1: NVIDIA A100 (UUID: GPU-bb)\n  MIG 1g.5gb  Device  0: (UUID: MIG-cc)"
    models = [hardware.gpu_model(listing, name, "nvidia") for name in ("0", "GPU-bb", "MIG-cc", "2")]
    assert models == ["Tesla T4", "NVIDIA A100", "NVIDIA A100 MIG 1g.5gb", "NVIDIA"]


def test_autosaves_lines_are_summed_by_function():
    causes = {"fit": {"a": 5, "b": 1}, "fit-sum": {"a": 2}, "load": {"c": 3}, "plot": {"c": 1}}
    assert list(AutosaveSummary(not_saved=causes).explanations()) == [
        "Not saved: fit (8): a (7); b (1).",
        "Not saved: load (3), plot (1): c.",
    ]
