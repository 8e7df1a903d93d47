"""One chart of all runs: what each learned of its examples, its gap bound, and its certificate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from itgen.report import drawing
from itgen.report.drawing import CERTIFIED, EXPECTED, MEASURED, MUTED, as_label
from itgen.report.parts import Exhibit, Section
from itgen.report.ranking import contenders, differences
from itgen.report.reading import Finished, Trained
from itgen.report.text import error_bound
from itgen.runs.result import RunResult
from itgen.sgld.bounds.records import CONDITIONAL, title_of
from itgen.theory.bound import format_bound

_CAPTION = (
    "The nats limit the mutual information between the weights and the n examples behind the "
    "certificate; their bars are logarithmic. The gap bound follows from them. It limits by how "
    "much the error on new examples exceeds the training error, on average over runs, and each run "
    "shows the tightest that it has. One run's measured gap may therefore lie beyond it. Only the "
    "certificate is a guarantee for the model at hand. A learned start or prior lowers the "
    "information, and pays with the rows that it takes out of n."
)
_ON_SEARCH = (
    " A run that was picked by a search has no gap bound, and shows the divergence behind its "
    "certificate."
)
# The share of a panel that its longest bar fills. The rest is for the figure at its end.
_FILLED = 0.5


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A run's row of the chart. `source` names the bound that gave the first two figures."""

    information: float | None = None
    gap: float | None = None
    source: str = ""
    risk: float | None


def figures_of(result: RunResult) -> Figures:
    certificate = result.certificate
    risk = certificate.risk if certificate else None
    # Conditional information is no bound on I(S;W), so it cannot stand beside the others.
    gaps = [
        (bound.gap, name, bound.information)
        for name, bound in result.bounds.items()
        if bound.kind != "certificate" and name not in CONDITIONAL and bound.gap is not None
    ]
    if not gaps:
        return Figures(information=certificate.information if certificate else None, risk=risk)
    gap, name, information = min(gaps)
    return Figures(information=information, gap=gap, source=title_of(name), risk=risk)


def sections(runs: Sequence[Finished]) -> list[Section]:
    trained = contenders(runs)[: drawing.MOST_RUNS]
    if len(trained) < 2 or set(differences(trained)) - {"δ"}:
        return []
    plot = drawing.finish(
        overview_figure(trained),
        "side-by-side",
        "Bars of each run's information, gap bound and certified risk",
    )
    sources = [
        f"“{x.source}” for {run.label}" for run in trained if (x := figures_of(run.result)).source
    ]
    caption = _CAPTION + _ON_SEARCH * any(run.result.candidates > 1 for run in trained)
    caption += f" The gap bound is {'; '.join(sources)}." * bool(sources)
    if len(contenders(runs)) > len(trained):
        caption += f" Only the first {len(trained)} runs are drawn."
    exhibit = Exhibit(plots=[plot], caption=caption)
    return [Section(anchor="side-by-side", title="The methods side by side", exhibits=[exhibit])]


def overview_figure(runs: Sequence[Trained]) -> Figure:
    height = 0.42 + 0.42 * len(runs)
    figure = Figure(figsize=(drawing.HALF, height))
    margins = {"left": 0.015, "right": 0.995, "top": 1 - 0.27 / height, "bottom": 0.22 / height}
    panels = figure.subplots(1, 3, sharey=True, gridspec_kw=margins | {"wspace": 0.04})
    rows, task = [figures_of(run.result) for run in runs], runs[0].result.task
    nats, gaps, risks = ([getattr(x, key) for x in rows] for key in ("information", "gap", "risk"))
    tests = [run.result.test_error for run in runs]
    measured = [
        None if gap is None or test is None else max(0, test - run.result.train_error)
        for run, gap, test in zip(runs, gaps, tests, strict=True)
    ]

    lengths = [x and math.log1p(x) for x in nats]
    _panel(panels[0], "Nats", lengths, [_nats(x) for x in nats], EXPECTED[0])
    shown = [None if x is None else min(x, task.worst) for x in gaps]
    texts = [
        "–" if x is None else "vacuous" if x == task.worst else f"≤ {error_bound(x, task)}"
        for x in shown
    ]
    marks = _panel(panels[1], "Gap bound", shown, texts, EXPECTED[0], measured)
    texts = ["none" if x is None else error_bound(x, task) for x in risks]
    marks += _panel(panels[2], "Certificate", risks, texts, CERTIFIED, tests, bold=True)

    for place, run in enumerate(runs):
        heading = f"{as_label(run.label, 36)}, n = {run.result.certified_rows:,}"
        panels[0].text(0, place - 0.3, heading, va="bottom", fontsize=8.5)
    # Later panels would cover the headings, which run across them.
    panels[0].set(ylim=(len(runs) - 0.65, -0.8), zorder=1)
    if marks:
        drawing.legend(figure, [(marks[0], "Measured on the test rows")], columns=1)
    return figure


def _nats(information: float | None) -> str:
    return "–" if information is None else format_bound(information, 3)


def _panel(
    axes: Axes,
    title: str,
    lengths: Sequence[float | None],
    texts: Sequence[str],
    color: str,
    measured: Sequence[float | None] = (),
    *,
    bold: bool = False,
) -> list[Artist]:
    """Bars with their figures, and the marks of what was measured, which it returns."""
    marks: list[Artist] = []
    for place, (length, text) in enumerate(zip(lengths, texts, strict=True)):
        mark = measured[place] if measured else None
        if length is not None:
            axes.barh(place, length, 0.36, color=color)
        if mark is not None:
            marks += axes.plot(mark, place, "D", color=MEASURED, mec="white", ms=5, clip_on=False)
        axes.annotate(
            text,
            (max(length or 0, mark or 0), place),
            (4, 0),
            textcoords="offset points",
            va="center",
            fontsize=8.5,
            weight="bold" if bold else "normal",
            color=MUTED if length is None else MEASURED,
        )
    longest = max(x or 0 for x in (*lengths, *measured))
    axes.set_xlim(0, longest / _FILLED or 1)
    axes.set_title(title, fontsize=8.5)
    axes.set_axis_off()
    return marks
