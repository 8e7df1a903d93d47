"""What all figures share. Blue is kept for certificates, and black for what was measured."""

import contextlib
import functools
import io
from collections.abc import Iterator, Sequence

import matplotlib.style
from matplotlib import font_manager, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.figure import Figure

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
HALF = 3.7  # inches: the width of a plot that stands beside another
MOST_RUNS = 12  # that get figures of their own

_FONT = "DejaVu Sans"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_STYLE = {
    "font.family": _FONT,
    "font.size": 8.5,
    "text.parse_math": False,  # A user's dollar signs are not mathematics.
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.axisbelow": True,
    "grid.color": "#e4e6e9",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.4,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw within this. It sets a user's own matplotlibrc aside, which may send text to TeX."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot()


@functools.cache
def _glyphs() -> frozenset[int]:
    faces = (font_manager.FontProperties(family=_FONT, weight=w) for w in ("normal", "bold"))
    fonts = (font_manager.get_font(font_manager.findfont(face)) for face in faces)
    return frozenset.intersection(*(frozenset(font.get_charmap()) for font in fonts))


def as_label(text: str, length: int = 40) -> str:
    """`text` for a figure: shortened, and with what the font lacks spelled out."""
    shown = "".join(c if ord(c) in _glyphs() else code_point(c) for c in visible(text))
    tail = length // 3  # Names often differ only at their ends.
    return shown if len(shown) <= length else f"{shown[: length - tail - 1]}…{shown[-tail:]}"


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], *, columns: int) -> None:
    """Below the axes, where it hides nothing."""
    handles = [handle for handle, _ in entries]
    box = figure.legend(
        handles, ["-"] * len(entries), loc="outside lower center", ncols=columns, columnspacing=1.2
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
    figure.savefig(png := io.BytesIO(), format="png", dpi=200)
    figure.set_layout_engine("none")
    figure.savefig(pdf := io.BytesIO(), format="pdf", dpi=200, metadata={"CreationDate": None})
    width = round(115 * figure.get_figwidth())
    return Plot(
        name=name, description=description, width=width, png=png.getvalue(), pdf=pdf.getvalue()
    )
