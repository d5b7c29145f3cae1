"""The report's charts, as SVG. Each has a bounded number of marks, whatever the size of the run."""

import io
import math
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import tzinfo
from itertools import accumulate, chain

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from dask_oarnight import text
from dask_oarnight.report.figures import COLOURS, Figures
from dask_oarnight.runs.metrics import gpu_title
from dask_oarnight.runs.states import Status

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_WIDTH, _LEFT, _RIGHT = 9.6, 1.5, 0.8
_MOST_LABELS, _MOST_BARS, _MOST_COLUMNS = 24, 12, 720
_LONGEST_LINE = 50


class Charts:
    """Attempts are drawn side by side, without the days between them."""

    def __init__(self, attempts: list[Figures], zone: tzinfo) -> None:
        self._attempts, self._zone = attempts, zone
        self._hosts = sorted({host for f in attempts for host in f.attempt.hosts}, key=_natural)
        self._gpus = sorted({gpu for f in attempts for gpu in f.metrics.gpus}, key=_natural)
        self._left = _margin([*map(_short, self._hosts), *map(gpu_title, self._gpus)])
        lengths = [figures.end - figures.start for figures in attempts]
        gap = sum(lengths) * 0.04
        self._offsets = [0.0, *accumulate(length + gap for length in lengths)]
        self._span = self._offsets.pop() - gap

    def draw(self) -> dict[str, str]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type, unused-ignore]
            # The browser draws the text, with its own fonts.
            warnings.filterwarnings("ignore", "Glyph")
            charts = {"timeline": self._timeline()}
            if any(figures.series("done") for figures in self._attempts):
                charts |= {
                    "tasks": self._tasks(),
                    "cpu": self._heat("cpu", "Blues", self._hosts, _short),
                    "memory": self._heat("memory", "Oranges", self._hosts, _short),
                }
            if self._gpus:
                charts |= {
                    "gpu": self._heat("gpu", "Greens", self._gpus, gpu_title),
                    "gpu-memory": self._heat("gpu-memory", "Purples", self._gpus, gpu_title),
                }
            if any(figures.tasks for figures in self._attempts):
                charts["kinds"] = self._kinds()
            return {name: _svg(axes, name) for name, axes in charts.items()}

    def _time_axes(self, height: float) -> Axes:
        axes = _axes(height, self._left)
        ticks: list[float] = []
        labels = []
        for figures, offset in zip(self._attempts, self._offsets, strict=True):
            length = figures.end - figures.start
            if not ticks or offset - ticks[-1] > self._span / 10:
                ticks.append(offset)
                labels.append(
                    f"attempt {figures.attempt.number}\n{text.short_moment(figures.start, self._zone)}"
                )
            parts = int(6 * length / self._span)
            is_last = figures is self._attempts[-1]
            for part in range(1, parts + 1 if is_last else parts):
                ticks.append(offset + length * part / parts)
                labels.append(f"+{text.duration(length * part / parts)}")
        axes.set_xticks(ticks, labels)
        axes.set_xlim(0, self._span)
        return axes

    def _row_axes(self, names: list[str], title: Callable[[str], str]) -> Axes:
        axes = self._time_axes(0.22 * min(max(len(names), 4), _MOST_LABELS))
        rows = range(0, len(names), math.ceil(len(names) / _MOST_LABELS))
        axes.set_yticks(rows, [title(names[row]) for row in rows])
        axes.set_ylim(len(names) - 0.5, -0.5)
        return axes

    def _timeline(self) -> Axes:
        axes = self._row_axes(self._hosts, _short)
        row_of = {host: row for row, host in enumerate(self._hosts)}
        thickness = 0.6 * 72 * 0.22 * min(max(len(row_of), 4), _MOST_LABELS) / max(len(row_of), 4)
        for figures, offset in zip(self._attempts, self._offsets, strict=True):
            length = figures.end - figures.start
            lost = {
                n.host: min(max(n.time - figures.start, 0), length) for n in figures.attempt.node_troubles
            }
            hosts = figures.attempt.hosts
            ends = [offset + lost.get(host, length) for host in hosts]
            axes.hlines(
                [row_of[host] for host in hosts], offset, ends, COLOURS[figures.attempt.status], lw=thickness
            )
            axes.plot(
                [offset + at for at in lost.values()],
                [row_of[host] for host in lost],
                "kX",
                ms=9,
                mec="w",
                clip_on=False,
            )
        statuses = dict.fromkeys(figures.attempt.status for figures in self._attempts)
        legend = [Patch(color=COLOURS[status], label=status.value) for status in statuses]
        if any(figures.attempt.node_troubles for figures in self._attempts):
            legend += axes.plot([], [], "kX", label="node lost")  # type: ignore[arg-type, unused-ignore]
        axes.legend(handles=legend, loc="lower left", bbox_to_anchor=(0, 0.97), ncols=6, frameon=False)
        return axes

    def _tasks(self) -> Axes:
        axes = self._time_axes(1.5)
        for figures, offset in zip(self._attempts, self._offsets, strict=True):
            if done := figures.series("done"):
                first = offset + figures.metrics.start - figures.start
                times = first + (numpy.arange(len(done) - 1) + 0.5) * figures.metrics.step
                points = [(t, value) for t, value in zip(times, done, strict=False) if value is not None]
                points.append((offset + figures.metrics.end - figures.start, figures.tasks))
                axes.plot(*zip(*points, strict=True), color=COLOURS[figures.attempt.status], lw=2)
        axes.set_ylim(bottom=0)
        axes.set_ylabel("finished in the attempt")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="y", integer=True, nbins=4)
        return axes

    def _heat(self, quantity: str, colours: str, names: list[str], title: Callable[[str], str]) -> Axes:
        axes = self._row_axes(names, title)
        grid = numpy.full((len(names), _MOST_COLUMNS), numpy.nan)
        times = (numpy.arange(_MOST_COLUMNS) + 0.5) * self._span / _MOST_COLUMNS
        for figures, offset in zip(self._attempts, self._offsets, strict=True):
            for row, name in enumerate(names):
                if series := figures.series(f"{quantity} {name}"):
                    elapsed = times - offset - (figures.metrics.start - figures.start)
                    steps = (elapsed // figures.metrics.step).astype(int)
                    known = (
                        (steps >= 0) & (steps < len(series)) & (times <= offset + figures.end - figures.start)
                    )
                    grid[row, known] = 100 * numpy.array(series, dtype=float)[steps[known]]
        extent = (0, self._span, len(names) - 0.5, -0.5)
        axes.set_facecolor("#dfe2e7")
        image = axes.imshow(
            grid, colours, vmin=0, vmax=100, aspect="auto", interpolation="none", extent=extent
        )
        axes.figure.colorbar(image, axes.inset_axes((1.015, 0, 0.015, 1)), format="%d%%", ticks=[0, 50, 100])
        return axes

    def _kinds(self) -> Axes:
        totals: defaultdict[str, numpy.ndarray] = defaultdict(lambda: numpy.zeros(2))  # type: ignore[type-arg, unused-ignore]
        for figures in self._attempts:
            for kind, figures_of_kind in figures.metrics.kinds.items():
                totals[kind] += figures_of_kind
        kinds = sorted(totals, key=lambda kind: -totals[kind][1])[:_MOST_BARS]
        titles = [textwrap.wrap(text.printable(kind), _LONGEST_LINE) or [""] for kind in kinds]
        height = len(kinds) * (0.1 + 0.16 * max(map(len, titles)))
        axes = _axes(height, max(self._left, _margin(chain(*titles))), bottom=0.1)
        bars = axes.barh(
            range(len(kinds)), [totals[kind][1] for kind in kinds], color=COLOURS[Status.RUNNING]
        )
        labels = [
            f"{text.duration(totals[kind][1])} in {text.count(int(totals[kind][0]), 'task')}"
            for kind in kinds
        ]
        axes.bar_label(bars, labels, padding=4)
        axes.set_yticks(range(len(kinds)), ["\n".join(lines) for lines in titles])
        axes.set_xlim(0, 1.5 * totals[kinds[0]][1] or 1)
        axes.invert_yaxis()
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
        return axes


def _short(host: str) -> str:
    return host.partition(".")[0]


def _natural(host: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", host)]


def _margin(labels: Iterable[str]) -> float:
    """In inches, with room for a browser's wider font."""
    font = FontProperties(size=9)
    longest = sorted(labels, key=len)[-_MOST_LABELS:]
    points = (text_to_path.get_text_width_height_descent(label, font, ismath=False)[0] for label in longest)
    return min(max(_LEFT, 1.1 * max(points, default=0) / 72 + 0.2), _WIDTH - 3)


def _axes(height: float, left: float, bottom: float = 0.5) -> Axes:
    """Fixed margins line the charts up, and spare the layout engine's seconds."""
    total = height + bottom + 0.3
    box = (left / _WIDTH, bottom / total, 1 - (left + _RIGHT) / _WIDTH, height / total)
    return Figure(figsize=(_WIDTH, total)).add_axes(box)


def _svg(axes: Axes, name: str) -> str:
    output = io.StringIO()
    assert isinstance(axes.figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": name}):
        axes.figure.savefig(
            output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + output.getvalue().partition("<svg")[2]
