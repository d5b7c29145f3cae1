"""``results``."""

import io
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from dask_oarnight import text
from dask_oarnight.cli.common import command, complete_run, json_option, print_json, warn
from dask_oarnight.collector import lasting_objects
from dask_oarnight.errors import BadInput
from dask_oarnight.report.table import Table, in_words
from dask_oarnight.sites.results import every_run, find, table_rows

_WIDEST_CELL = 40
# The first to go from a terminal that is too narrow.
_DISPENSABLE = ("cpu", "start", "gpu", "nodes", "duration")


@command()
@click.argument("wanted", metavar="[RUN]...", nargs=-1, shell_complete=complete_run)
@click.option("--experiment", metavar="NAME", help="Only runs of this experiment; * matches any text.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every column, as CSV.")
@json_option
def results(
    state: Path, wanted: tuple[str, ...], experiment: str | None, as_csv: bool, as_json: bool
) -> None:
    """Show parameters and values: a row for each run, or for each command of a sweep.

    Runs that 'clean' has removed keep their rows.

    \b
    Examples:
      oarnight results --experiment train
      oarnight results last --csv > results.csv
    """
    if as_csv and as_json:
        raise BadInput("Choose one of --csv and --json.")
    problems: list[str] = []
    with lasting_objects():
        runs = [find(state, word) for word in wanted] or every_run(state, problems)
        table = Table(table_rows(runs, experiment, problems))
    if as_json:
        print_json(table.to_json())
    elif as_csv:
        table.write_csv(content := io.StringIO())
        if sys.stdout.isatty():
            click.echo(text.printable(content.getvalue().replace("\r\n", "\n")), nl=False)
        else:
            click.echo(content.getvalue().encode(errors="backslashreplace").decode(), nl=False, color=True)
    elif table.rows:
        click.echo(
            "\n".join(_lines(table, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))
        )
    else:
        click.echo(
            "No run matches." if experiment else f"No runs in {state}. Book one with 'oarnight submit'."
        )
    warn(problems)


def _lines(table: Table, width: int | None) -> Iterator[str]:
    """``width`` is None for a pipe, which gets each cell whole."""
    columns = {
        column: [
            text.on_one_line(words)
            for words in (column, *(in_words(column, row[column]) for row in table.rows))
        ]
        for column in table.telling_columns()
    }
    if width and len(table.rows) == 1:
        longest = max(len(title) for title, _ in columns.values())
        yield from (f"{title:<{longest}}  {cell}" for title, cell in columns.values())
        return
    sizes = {column: max(map(len, cells)) for column, cells in columns.items()}
    blanks = {column: cells.count("-") for column, cells in columns.items()}
    left_out = _fit(sizes, blanks, width) if width else []
    for cells in zip(*(columns[column] for column in sizes), strict=True):
        yield "  ".join(map(text.in_width, cells, sizes.values())).rstrip()
    if width and left_out:
        yield text.wrap(f"No room for {text.some_of(left_out, 8)}. --csv has every column.", width)


def _fit(sizes: dict[str, int], blanks: dict[str, int], width: int) -> list[str]:
    """Shorten long cells, then drop columns, the emptiest first. Returns those that were dropped."""

    def is_too_wide() -> bool:
        return sum(size + 2 for size in sizes.values()) - 2 > width

    if is_too_wide():
        sizes |= {column: min(size, max(_WIDEST_CELL, len(column))) for column, size in sizes.items()}
    left_out = []
    for column in (*_DISPENSABLE, *sorted(sizes, key=blanks.__getitem__)[::-1]):
        if column in sizes and len(sizes) > 2 and is_too_wide():
            left_out.append(column)
            del sizes[column]
    return left_out
