"""A run's charts: the events that draw their lines, and their layout in Custom Scalars."""

import functools
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.util.tensor_util import make_tensor_proto

from itgen.lightning.dashboard import lines
from itgen.lightning.dashboard.events import EventFile
from itgen.lightning.dashboard.lines import Chart, Columns
from itgen.lightning.dashboard.placement import Placement
from itgen.sgld.bounds.records import title_of

Point = tuple[int, str, float]  # a step, a tag and a value

# Runs take their colours in the order in which they started. So lines claim a start long before
# any real run, and the real runs, being next to each other, still differ in colour too.
_HEAD_START = 1e9
_ALL_METHODS = "All methods, by percent of each run"
_BELOW_BOUNDS = {
    (lines.GAP, lines.TEST),
    (lines.GAP, lines.LEAVE_ONE_OUT),
    (lines.WITH_PENSIA, lines.TEST),
}
_PERCENTS = range(0, 101, 5)
_COMPARED = {
    (lines.RISK, lines.CERTIFICATE): Chart("1 Certificate", "Certificate"),
    (lines.RISK, lines.TEST): Chart("2 Test error", "Test error"),
    (lines.GAP, lines.ESTIMATED): Chart("3 Gap bound", "Tightest estimated gap bound"),
    (lines.INFORMATION, lines.ESTIMATED): Chart("4 Information", "Information in nats"),
}
_CANDIDATES = {
    "certificate/risk": "Certificate",
    "error/test": "Test error",
    "error/train": "Training error",
    "information/certificate": "The certificate's information in nats",
    "train/lr": lines.RATE.title,
    "train/noise_std": lines.NOISE.title,
}
_BANDED = {
    "measured_gap": "Measured gap",
    "information_floor": "Information floor in nats",
    "error/train": "Training error",
    "error/test": "Test error",
}


@functools.cache
def _tag(title: str, chart: Chart) -> str:
    # A slash would start another group, and TensorBoard takes what is in brackets for the run.
    return f"{re.sub(r'[/()]', '', title)}/{chart.name}"


def _multiline(title: str, tag: str) -> layout_pb2.Chart:
    content = layout_pb2.MultilineChartContent(tag=[f"^{re.escape(tag)}$"])
    return layout_pb2.Chart(title=title, multiline=content)


def _band(title: str, tag: str) -> layout_pb2.Chart:
    series = layout_pb2.MarginChartContent.Series(
        value=tag, lower=f"low/{tag}", upper=f"high/{tag}"
    )
    return layout_pb2.Chart(title=title, margin=layout_pb2.MarginChartContent(series=[series]))


def _summaries(points: Iterable[Point]) -> list[tuple[int, Summary]]:
    by_step: dict[int, Summary] = defaultdict(Summary)
    for step, tag, value in points:
        by_step[step].value.add(tag=tag, simple_value=value)
    return sorted(by_step.items())


class Charts:
    """Draws into the folder of lines, and hands back what belongs in the run's own event file.

    Args:
        folder: the run's own.
        steps: those that are planned, if known.
    """

    def __init__(self, folder: str, placement: Placement, steps: int | None) -> None:
        self._placement, self._steps = placement, steps
        root, started = os.fspath(placement.lines or folder), time.time() - _HEAD_START
        self._files = {
            line: EventFile(os.path.join(root, line), placement.title, started=started + i / 1e5)
            for i, line in enumerate(lines.LINES)
        }
        total = steps or 0
        percent = max(1, total // 100)
        self._ends = {1, *range(total - 6 * percent, total + 1, percent)}
        self._tags: dict[str, None] = {}
        self._drawn: dict[tuple[Chart, str], int] = {}  # with the last step of each
        self._compared: dict[Chart, tuple[int, float | None]] = {}
        self._laid_out = (0, 0)

    def draw(self, columns: Columns, every: int = 1) -> list[tuple[int, Summary]]:
        """Add these rows to the lines; of the bounds, only about each `every`th step."""
        new = [tag for tag in columns if tag not in self._tags]
        self._tags |= dict.fromkeys(tag for tag in new if not np.isnan(columns[tag]).all())
        own = [] if self._placement.role == "candidate" else self._extend(columns, every)
        if (shown := (len(self._tags), len(self._drawn))) != self._laid_out:
            self._laid_out = shown
            own.append((0, self._layout()))
        return own

    def _extend(self, columns: Columns, every: int) -> list[tuple[int, Summary]]:
        steps, found = columns["step"].astype(int).tolist(), lines.named(self._tags, "gap_bound")
        points: dict[str, list[Point]] = defaultdict(list)
        compared: list[Point] = []
        sparse, dense = self._kept(steps, every), self._kept(steps, max(1, every // 5))
        for key, values in lines.lines_of(columns, found).items() if sparse or dense else ():
            chart, line = key
            tag = _tag(self._placement.title, chart)
            for row in dense if chart in lines.SCHEDULES else sparse:
                step, value = steps[row], float(values[row])
                if math.isfinite(value) and self._has_room(key, step):
                    points[line].append((step, tag, value))
                    self._drawn[key] = step
                    if self._placement.role == "part" and key in _COMPARED:
                        compared += self._by_percent(key, step, value)
        for line, own in points.items():
            self._files[line].write(_summaries(own))
        return _summaries(compared)

    def _kept(self, steps: list[int], every: int) -> list[int]:
        """The rows to draw: as many as there are evaluations, and a few more at the very end.

        TensorBoard leaves the highest and lowest 5% of a chart's points out of its scale. A dense
        line would thus push a sparse one off the chart, and a rising line would lose its own end.
        """
        return [row for row, step in enumerate(steps) if step % every == 0 or step in self._ends]

    def _has_room(self, key: tuple[Chart, str], step: int) -> bool:
        """The fewer points lie below the bounds, the less of the highest bound is in those 5%."""
        total = self._steps or 0
        spacing = (
            max(5, total // 20) if key in _BELOW_BOUNDS and total >= 20 and step < total else 1
        )
        return step // spacing > self._drawn.get(key, -1) // spacing

    def _by_percent(self, key: tuple[Chart, str], step: int, value: float) -> list[Point]:
        """An evaluation stands until the next, or a line with few would fall off the scale.

        The first does not, since the error of an untrained model would flatten all others.
        """
        chart, percent = _COMPARED[key], 100 * step // (self._steps or step)
        before, held = self._compared.get(chart, (-1, None))
        if percent <= before:
            return []
        self._compared[chart] = (percent, value if key[0] == lines.RISK and step > 1 else None)
        between = (
            [] if held is None else [(x, held) for x in _PERCENTS if before + 2 < x < percent - 2]
        )
        return [(x, _tag(_ALL_METHODS, chart), y) for x, y in (*between, (percent, value))]

    def level(self, columns: Columns) -> list[tuple[int, Summary]]:
        """For a part without curves: its one row, as level lines beside the other parts."""
        levels = {_COMPARED[k]: x for k, x in lines.lines_of(columns, ()).items() if k in _COMPARED}
        self._compared = dict.fromkeys(levels, (100, None))
        points = [
            (percent, _tag(_ALL_METHODS, chart), float(values[0]))
            for chart, values in levels.items()
            for percent in _PERCENTS
        ]
        return [*_summaries(points), (0, self._layout())]

    def _layout(self) -> Summary:
        """It replaces the run's earlier one."""
        value = Summary.Value(
            tag=metadata.CONFIG_SUMMARY_TAG,
            metadata=metadata.create_summary_metadata(),
            tensor=make_tensor_proto(
                layout_pb2.Layout(category=self._categories()).SerializeToString()
            ),
        )
        return Summary(value=[value])

    def _categories(self) -> list[layout_pb2.Category]:
        """Only charts that have a line. TensorBoard joins the categories of all runs by title."""
        placement, category = self._placement, layout_pb2.Category
        if placement.role == "candidate":
            charts = [_multiline(x, tag) for tag, x in _CANDIDATES.items() if tag in self._tags]
            return [category(title="Every candidate", chart=charts)]
        members = defaultdict(list)
        for chart, line in sorted(self._drawn):
            members[chart].append(line)
        own = [_multiline(c.title_for(x), _tag(placement.title, c)) for c, x in members.items()]
        # Each part lists all parts, since the first layout that TensorBoard reads sets the order.
        categories = [
            category(title=title, chart=own if title == placement.title else [])
            for title in placement.titles or [placement.title]
        ]
        if placement.role == "part":
            charts = [_multiline(x.title, _tag(_ALL_METHODS, x)) for x in sorted(self._compared)]
            categories.insert(0, category(title=_ALL_METHODS, chart=charts))
        each = {f"gap_bound/{x}": title_of(x) for x in lines.named(self._tags, "gap_bound")}
        draw = _multiline
        if "low/measured_gap" in self._tags:
            bands = [_band(title, tag) for tag, title in _BANDED.items()]
            categories.append(category(title="With 95% intervals", chart=bands))
            draw = _band
        charts = [draw(title, tag) for tag, title in each.items()]
        return [*categories, category(title="Every bound on the gap", chart=charts, closed=True)]
