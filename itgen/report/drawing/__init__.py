"""What all figures share. Blue is kept for certificates, and black for what was measured."""

import contextlib
from collections.abc import Iterator, Sequence

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from itgen.report.drawing import fonts, inline
from itgen.report.drawing.recording import POINTS_PER_INCH, Recording
from itgen.report.parts import Plot
from itgen.report.text import code_point, visible

CERTIFIED, CERTIFIED_LIGHT, MEASURED, MUTED = "#1b4f8a", "#a3c4e8", "#1a1a1a", "#6b7078"
EXPECTED = (
    "#c2410c",
    "#15803d",
    "#a21caf",
    "#ca8a04",
    "#7c4a21",
    "#e0529c",
    "#84a611",
    "#991b1b",
    "#6d28d9",
    "#64748b",
)
GUESSED = "#0891b2"
HALF = 3.7  # inches: the width of a plot that stands beside another, or fills a phone
MOST_RUNS = 12  # that get figures of their own

_TEXT = 8.5  # points: the smallest text, which is 11 pixels high on a phone
_HANDLE, _PAD, _SPACING, _ROW = 1.7, 0.5, 1.0, 1.5  # of a legend, in units of its text
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_STYLE = {
    "font.family": fonts.FAMILY,
    "font.size": 9,
    "text.hinting": "none",  # It takes time, and does nothing at 200 dots an inch.
    "text.parse_math": False,  # A user's dollar signs are not mathematics.
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # Spares a search for the top of the axes.
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.axisbelow": True,
    "grid.color": "#e4e6e9",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": _TEXT,
    "legend.handlelength": _HANDLE,
    "legend.handletextpad": _PAD,
    "legend.columnspacing": _SPACING,
    "legend.labelspacing": 0.35,
    "legend.borderpad": 0.1,
    "legend.borderaxespad": 0.3,
    "lines.linewidth": 1.4,
    "xtick.labelsize": _TEXT,
    "ytick.labelsize": _TEXT,
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
    "svg.fonttype": "none",  # Text stays text.
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw within this. It sets a user's own matplotlibrc aside, which may send text to TeX."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), dpi=POINTS_PER_INCH, layout="constrained")
    return figure, figure.add_subplot()


def as_label(text: str, length: int = 40) -> str:
    """`text` for a figure: shortened, and with what the font lacks spelled out."""
    shown = "".join(c if ord(c) in fonts.glyphs() else code_point(c) for c in visible(text))
    tail = length // 3  # Names often differ only at their ends.
    return shown if len(shown) <= length else f"{shown[: length - tail - 1]}…{shown[-tail:]}"


def _fitting_columns(labels: Sequence[str], most: int, room: float) -> list[list[str]]:
    """The labels in as many columns as fit into `room` points."""
    font = FontProperties(size=_TEXT)
    widths = {
        label: max(
            text_to_path.get_text_width_height_descent(line, font, False)[0]
            for line in label.split("\n")
        )
        for label in labels
    }
    for count in range(min(most, len(labels)), 1, -1):
        columns = [list(part) for part in np.array_split(np.array(labels, object), count)]
        between = _TEXT * (count * (_HANDLE + _PAD + _SPACING) - _SPACING)
        if between + sum(max(map(widths.__getitem__, column)) for column in columns) <= room:
            return columns
    return [list(labels)]


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], *, columns: int) -> None:
    """Below the axes, in at most that many columns. The figure grows by the legend's height."""
    room = POINTS_PER_INCH * figure.get_figwidth() - 4
    fitted = _fitting_columns([label for _, label in entries], columns, room)
    rows = max("\n".join(column).count("\n") + 1 for column in fitted)
    figure.set_figheight(figure.get_figheight() + rows * _ROW * _TEXT / POINTS_PER_INCH)
    handles = [handle for handle, _ in entries]
    box = figure.legend(
        handles, ["-"] * len(entries), loc="outside lower center", ncols=len(fitted)
    )
    # Set afterwards, since matplotlib drops a label that starts with an underscore.
    for text, (_, label) in zip(box.get_texts(), entries, strict=True):
        text.set_text(label)


def plain_ticks(axis: Axis) -> None:
    """Label a logarithmic axis without mathematical text."""

    def label(value: float, _: object) -> str:
        if value == 0 or 1e-4 <= value < 1e6:
            return f"{value:,g}"
        mantissa, exponent = f"{value:.1e}".split("e")
        power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
        return power if float(mantissa) == 1 else f"{float(mantissa):g}×{power}"

    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < (300 if isinstance(axis, YAxis) else 50) * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.FuncFormatter(label))
    axis.set_minor_locator(ticker.NullLocator())


def finish(figure: Figure, name: str, description: str) -> Plot:
    """Lay the figure out and draw it, once for all formats. It may hold no image."""
    drawn = Recording(figure)
    # The salt keeps one figure's ids apart from another's, and the same from report to report.
    with matplotlib.rc_context({"svg.hashsalt": name}):
        svg = drawn.saved("svg", metadata={"Date": None})
    family = f"'{fonts.FAMILY}'".encode()
    svg = svg.replace(family, family + b", Verdana, sans-serif")
    return Plot(
        name=name,
        description=description,
        width=round(115 * figure.get_figwidth()),
        markup=inline.as_markup(svg),
        svg=svg,
        png=drawn.saved("png", dpi=200, pil_kwargs={"compress_level": 3}),
        pdf=drawn.saved("pdf", fonts.for_pdf, metadata={"CreationDate": None}),
    )
