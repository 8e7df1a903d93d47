"""The runs side by side: what makes up each certified risk, and the information in nats."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.transforms import blended_transform_factory

from itgen.report import drawing
from itgen.report.drawing import (
    CERTIFIED,
    CERTIFIED_LIGHT,
    EXPECTED,
    GUESSED,
    MEASURED,
    MUTED,
    as_label,
)
from itgen.report.parts import Exhibit, Section
from itgen.report.ranking import contenders, differences, risk_of
from itgen.report.reading import Finished, Trained
from itgen.report.sections.verdict import methods_of
from itgen.report.text import error_bound
from itgen.sgld.bounds.records import CONDITIONAL, title_of
from itgen.theory.bound import format_bound, format_measure

_KIND_STYLES = {
    "a_priori": ("A priori", {"color": EXPECTED[0]}),
    "estimate": ("Estimate", {"color": "#fbd9c0", "edgecolor": EXPECTED[0]}),
    "certificate": ("In a certificate", {"color": CERTIFIED}),
}


def risk_sections(runs: Sequence[Finished]) -> list[Section]:
    certified = [run for run in contenders(runs) if run.result.certificate]
    if not certified:
        return []
    caption = (
        "Each bar ends at the certified risk. The margin is all that the certificate adds to the "
        "training error: it covers what the model may have fitted by chance, and the confidence. "
        "The test error is a measurement, not a guarantee."
    )
    if any(run.result.estimates for run in certified):
        caption += " Nor is the leave-one-out estimate, which needs no test rows."
    remarks = (method.words.on_errors for method in methods_of(certified))
    caption = " ".join([caption, *filter(None, remarks)])
    if differences(certified):
        caption += " These runs are not comparable as methods; read each bar by itself."
    if len(certified) > drawing.MOST_RUNS:
        caption += f" Only the {drawing.MOST_RUNS} tightest are drawn."
        certified = sorted(certified, key=lambda run: risk_of(run) or 0)[: drawing.MOST_RUNS]
    # Shares and errors in a target's units have no axis in common.
    kinds = [[x for x in certified if bool(x.result.task.cap) == capped] for capped in (0, 1)]
    plots = [
        drawing.finish(
            risk_figure(alike),
            "certified-risk" + "-regression" * number,
            "Bars of each run's certified risk, split into training error and margin",
        )
        for number, alike in enumerate(filter(None, kinds))
    ]
    exhibit = Exhibit(plots=plots, caption=caption)
    return [Section(anchor="risk", title="What makes up the certified risk", exhibits=[exhibit])]


def risk_figure(runs: Sequence[Trained]) -> Figure:
    figure, axes = drawing.canvas(drawing.HALF, 0.6 + 0.5 * len(runs))
    entries: dict[str, Artist] = {}
    markers: dict[str, Artist] = {}
    for place, run in enumerate(runs):
        assert run.result.certificate is not None and run.result.certificate.risk is not None
        risk, train = run.result.certificate.risk, run.result.train_error
        if run.result.trained_by.needs_test_rows:
            bars = axes.barh(place, risk, 0.4, color="white", edgecolor=CERTIFIED, hatch="////")
            entries["Held-out bound"] = bars[0]
        else:
            train = min(train, risk)  # By rare luck in its noise, a run is certified below it.
            entries["Training error"] = axes.barh(place, train, 0.4, color=CERTIFIED)[0]
            bars = axes.barh(place, risk - train, 0.4, left=train, color=CERTIFIED_LIGHT)
            entries["Margin"] = bars[0]
        if (test := run.result.test_error) is not None:
            dot = axes.plot(test, place, "D", color=MEASURED, mec="white", ms=6, clip_on=False)
            markers["Test error"] = dot[0]
        for name, estimate in run.result.estimates.items():
            # At the bar's edge, where it does not hide a test error that it matches.
            mark = axes.plot(estimate.risk, place + 0.25, "^", color=GUESSED, mec="white", ms=7)
            markers[as_label(title_of(name))] = mark[0]
        if (constant := run.result.task.constant_train_error) is not None:
            line = axes.plot([constant] * 2, [place - 0.27, place + 0.33], color=MUTED, ls="--")
            markers["A constant's error"] = line[0]
        # Above the bar, since a phone has no room beside it.
        name = f"{as_label(run.label, 30)}, n = {run.result.certified_rows:,}"
        axes.annotate(name, (0, place - 0.26), (3, 0), textcoords="offset points", size=8.5)
        axes.annotate(
            f"≤ {error_bound(risk, run.result.task)}"
            + "\nvacuous" * run.result.certificate.vacuous,
            (max(risk, test or 0), place),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=8.5,
            weight="bold",
        )
    axes.set_yticks([])
    axes.set(xlabel="error on new examples", ylim=(len(runs) - 0.55, -0.6))
    worst = max(run.result.task.worst for run in runs)
    axes.set_xlim(0, min(worst, 1.28 * axes.dataLim.x1) or worst)
    axes.locator_params("x", nbins=5)
    if runs[0].result.task.cap is None:
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    else:
        axes.set_xlabel("capped absolute error on new examples")
        axes.xaxis.set_major_formatter(lambda value, _: format_measure(value))
    entries |= markers
    drawing.legend(
        figure,
        [(handle, label) for label, handle in entries.items()],
        columns=3,
    )
    return figure


def information_sections(runs: Sequence[Finished]) -> list[Section]:
    informed = [
        run
        for run in contenders(runs)
        if any(bound.information is not None for bound in run.result.bounds.values())
    ]
    if not informed:
        return []
    caption = (
        "Orange bars are bounds on I(S;W), the mutual information between the n training examples "
        "S and the weights W. Blue bars are the KL divergence behind a certificate. A PAC-Bayes "
        "certificate pays for all of its divergence. SGLD's certificate measures what the "
        "divergence did in this very run, and usually pays much less. A bound depends on the nats "
        "for each example, so mind each run's n. The axis is linear up to 1 nat and logarithmic "
        "beyond."
    )
    if len(informed) > drawing.MOST_RUNS:
        caption += f" Only the first {drawing.MOST_RUNS} runs are drawn."
    plot = drawing.finish(
        information_figure(informed[: drawing.MOST_RUNS]),
        "information",
        "Bars of each bound's information in nats, grouped by run",
    )
    exhibit = Exhibit(plots=[plot], caption=caption)
    return [Section(anchor="information", title="Mutual information", exhibits=[exhibit])]


def information_figure(runs: Sequence[Trained]) -> Figure:
    figure, axes = drawing.canvas(drawing.HALF, 1)
    labels: dict[int, str] = {}
    place, entries = -1, {}
    # Across the whole figure, and at a height among the bars.
    across = blended_transform_factory(figure.transFigure, axes.transData)
    for run in runs:
        heading = f"{as_label(run.label, 30)}, n = {run.result.n:,}"
        style: dict[str, Any] = {"va": "center", "size": 8.5, "weight": "bold", "in_layout": False}
        blank = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
        axes.text(0.012, place := place + 1, heading, transform=across, bbox=blank, **style)
        # The vote's certificate pays for the same divergence as the one that it follows from.
        # Conditional information is of another kind, and no bound on I(S;W).
        left_out = {"vote", *CONDITIONAL}
        named = {name: bound for name, bound in run.result.bounds.items() if name not in left_out}
        for name, bound in sorted(named.items(), key=lambda item: -(item[1].information or 0)):
            if bound.information is not None:
                meaning, paint = _KIND_STYLES[bound.kind]
                place += 1
                bars = axes.barh(place, bound.information, 0.62, linewidth=0.7, **paint)  # type: ignore[arg-type]
                axes.bar_label(bars, [format_bound(bound.information)], padding=3, fontsize=8.5)
                entries[meaning], labels[place] = bars[0], as_label(title_of(name))
    figure.set_figheight(0.7 + 0.19 * place)
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    axes.set(xlabel="nats", xlim=(0, max(4, 12 * axes.dataLim.x1)), ylim=(place + 0.6, -0.6))
    drawing.plain_ticks(axes.xaxis)
    decades = math.floor(math.log10(axes.get_xlim()[1]))
    axes.set_xticks([0, *(10.0**k for k in range(0, decades + 1, 1 + decades // 3))])
    axes.set_yticks(list(labels), list(labels.values()))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    drawing.legend(figure, [(handle, label) for label, handle in entries.items()], columns=3)
    return figure
