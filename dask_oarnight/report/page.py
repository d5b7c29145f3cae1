"""Puts the report together."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path

import jinja2

from dask_oarnight import text
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.report import computed
from dask_oarnight.report.figures import COLOURS, Figures, advice, collect
from dask_oarnight.runs.metrics import ErrorGroup
from dask_oarnight.tracking.state import RunState


def _errors(attempts: Iterable[Figures]) -> dict[str, ErrorGroup]:
    grouped: dict[str, ErrorGroup] = {}
    for figures in attempts:
        for cause, error in figures.metrics.errors.items():
            grouped.setdefault(cause, replace(error, count=0)).count += error.count
    return dict(sorted(grouped.items(), key=lambda item: -item[1].count))


def _charts(attempts: list[Figures], zone: tzinfo) -> Mapping[str, object]:
    # Matplotlib takes seconds to import on a busy node.
    try:
        from dask_oarnight.report.charts import Charts
    except (ImportError, ValueError) as error:  # It is broken, or refuses the user's settings.
        print(f"The report has no charts, since Matplotlib does not load: {error}"[:200], file=sys.stderr)
        return {}
    return Charts(attempts, zone).draw()


def render(state: RunState, with_charts: bool = True) -> str:
    folder, history = state.folder, state.history
    attempts = collect(state)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "moment": lambda epoch: text.moment(epoch, folder.zone),
        "duration": text.duration,
        "number": "{:,}".format,
        "size": text.size,
        "shell": text.shell_line,
    }
    template = environment.from_string(Path(__file__).with_name("page.html").read_text())
    versions = sorted({history.code_run_by(attempt.number) for attempt in history.attempts})
    page = template.render(
        run=folder.record,
        computed=computed.summary(folder, history),
        files=computed.files_left(folder, history),
        machines=computed.machines(folder, history),
        directory=folder.path,
        history=history,
        has_dask=folder.request.dask,
        colours=COLOURS,
        figures={figures.attempt.number: figures for figures in attempts},
        charts=_charts(attempts, folder.zone) if attempts and with_charts else {},
        errors=_errors(attempts),
        retried=sum((Counter(figures.retried) for figures in attempts), Counter[str]()).most_common(),
        snapshots={version: Snapshot(folder.code(version)) for version in versions},
        advice=list(advice(state, attempts)),
        now=time.time(),
    )
    return page.encode(errors="backslashreplace").decode()
