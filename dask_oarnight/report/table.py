"""Rows as one table: its columns, and its cells for a terminal, a page or a spreadsheet. Pure."""

import csv
import json
import math
import re
from collections.abc import Sequence
from typing import Any, TextIO

from dask_oarnight.freezing import commits
from dask_oarnight.report.rows import FACTS, Row

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r\n]")


class Table:
    """Every row has every column. A name that is taken gets ``parameter.`` or ``value.`` before it."""

    def __init__(self, rows: Sequence[Row]) -> None:
        taken = set(FACTS)
        parameters = {name: name for row in rows for name in row["parameters"]}
        values = {name: name for row in rows for name in row["values"]}
        # A function often returns its own parameters, which need no second column.
        clashing = {
            name
            for row in rows
            for name in row["parameters"].keys() & row["values"].keys()
            if row["parameters"][name] != row["values"][name]
        }
        in_use = {*parameters, *values}
        parameters |= {name: _free(name, "parameter.", in_use) for name in taken & parameters.keys()}
        values |= {name: parameters[name] for name in values.keys() & parameters.keys()}
        clashing |= (taken - parameters.keys()) & values.keys()
        values |= {name: _free(name, "value.", in_use) for name in clashing}
        self.parameters, named = list(parameters.values()), set(parameters.values())
        self.values = [column for column in values.values() if column not in named]
        blank = dict.fromkeys([*FACTS, *self.parameters, *self.values])
        self.columns = list(blank)
        self.rows = [
            blank
            | row["facts"]
            | {values[name]: value for name, value in row["values"].items()}
            | {parameters[name]: value for name, value in row["parameters"].items()}
            for row in rows
        ]

    def differs(self, column: str) -> bool:
        cells = (row[column] for row in self.rows)
        first = next(cells, None)
        # NaN differs from itself.
        return any(cell != first and repr(cell) != repr(first) for cell in cells)

    def telling_columns(self) -> list[str]:
        """The status, and whatever differs. A lone row shows all that it has."""
        if len(self.rows) == 1:
            return [column for column in self.columns if self.rows[0][column] is not None]
        shown = [c for c in self.columns if c == "status" or self.differs(c)]
        # The other parameters tell a sweep's commands apart in fewer words.
        others = [column for column in shown if column in self.parameters and column != "command"]
        if "command" in self.parameters and others:
            told = {(row["run"], *(repr(row[column]) for column in others)) for row in self.rows}
            if len(told) >= len({(row["run"], repr(row["command"])) for row in self.rows}):
                return [column for column in shown if column != "command"]
        return shown

    def write_csv(self, output: TextIO) -> None:
        writer = csv.writer(output)
        writer.writerow(map(_for_spreadsheet, self.columns))
        writer.writerows(map(_for_spreadsheet, row.values()) for row in self.rows)

    def to_json(self) -> list[dict[str, Any]]:
        return [_finite(row) for row in self.rows]


def _free(name: str, prefix: str, in_use: set[str]) -> str:
    while name in in_use:
        name = prefix + name
    return name


def _for_spreadsheet(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return list(map(_finite, value)) if isinstance(value, list) else value


def in_words(column: str, value: object) -> str:
    """A cell, for people."""
    if value is None:
        return "-"
    if column == "commit":
        return commits.short(str(value))
    if column == "start":
        return str(value)[5:16].replace("T", " ")
    if isinstance(value, float):
        return f"{value:.{1 if value >= 10 else 3}f}s" if column == "duration" else f"{value:.6g}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
