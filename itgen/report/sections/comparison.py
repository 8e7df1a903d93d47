"""The runs side by side: what makes up each certified risk, and the information in nats."""

import math
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.figure import Figure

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
from itgen.report.reading import Finished, Trained, of_kind
from itgen.report.sections.verdict import differences, methods_of
from itgen.report.text import error_bound
from itgen.runs.result import RunResult
from itgen.sgld.bounds.records import CONDITIONAL
from itgen.theory.bound import format_bound, format_measure

_WIDTH = 5.4
_KIND_STYLES = {
    "a_priori": ("a priori, on average", {"color": EXPECTED[0]}),
    "estimate": ("estimate, on average", {"color": "#fbd9c0", "edgecolor": EXPECTED[0]}),
    "certificate": ("in a certificate", {"color": CERTIFIED}),
}


def risk_sections(runs: Sequence[Finished]) -> list[Section]:
    certified = [run for run in of_kind(runs, RunResult) if run.result.certificate]
    if not certified:
        return []
    caption = (
        "Each bar ends at the certified risk. The margin is all that the certificate adds to the "
        "training error: it covers what the model may have fitted by chance, and the confidence. "
        "The test error is a measurement, not a guarantee."
    )
    if any(run.result.estimates for run in certified):
        caption += " Nor is leave_one_out, which estimates it without test rows."
    remarks = (method.words.on_errors for method in methods_of(certified))
    caption = " ".join([caption, *filter(None, remarks)])
    if differences(certified):
        caption += " These runs are not comparable; read each bar by itself."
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
    figure, axes = drawing.canvas(_WIDTH, 1.05 + 0.45 * len(runs))
    entries: dict[str, Artist] = {}
    markers: dict[str, Artist] = {}
    for place, run in enumerate(runs):
        assert run.result.certificate is not None and run.result.certificate.risk is not None
        risk, train = run.result.certificate.risk, run.result.train_error
        if run.result.trained_by.needs_test_rows:
            bars = axes.barh(place, risk, 0.56, color="white", edgecolor=CERTIFIED, hatch="////")
            entries["held-out bound"] = bars[0]
        else:
            train = min(train, risk)  # By rare luck in its noise, a run is certified below it.
            entries["training error"] = axes.barh(place, train, 0.56, color=CERTIFIED)[0]
            bars = axes.barh(place, risk - train, 0.56, left=train, color=CERTIFIED_LIGHT)
            entries["margin"] = bars[0]
        if (test := run.result.test_error) is not None:
            dot = axes.plot(test, place, "D", color=MEASURED, mec="white", ms=7, clip_on=False)
            markers["test error"] = dot[0]
        for name, estimate in run.result.estimates.items():
            # At the bar's edge, where it does not hide a test error that it matches.
            mark = axes.plot(estimate.risk, place - 0.3, "v", color=GUESSED, mec="white", ms=8)
            markers[as_label(name)] = mark[0]
        if (constant := run.result.task.constant_train_error) is not None:
            line = axes.plot([constant] * 2, [place - 0.4, place + 0.4], color=MUTED, ls="--")
            markers["a constant's error"] = line[0]
        text = (
            f"≤ {error_bound(risk, run.result.task)}" + ", vacuous" * run.result.certificate.vacuous
        )
        axes.annotate(
            text,
            (max(risk, test or 0), place),
            (7, 0),
            textcoords="offset points",
            va="center",
            weight="bold",
        )
    labels = [f"{as_label(run.label, 28)}\nn = {run.result.certified_rows:,}" for run in runs]
    axes.set_yticks(range(len(runs)), labels)
    axes.tick_params(axis="y", length=0)
    axes.set(xlabel="error on new examples", ylim=(len(runs) - 0.45, -0.55))
    worst = max(run.result.task.worst for run in runs)
    axes.set_xlim(0, min(worst, 1.15 * axes.dataLim.x1) or worst)
    if runs[0].result.task.cap is None:
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    else:
        axes.set_xlabel("capped absolute error on new examples")
        axes.locator_params("x", nbins=5)
        axes.xaxis.set_major_formatter(lambda value, _: format_measure(value))
    axes.grid(axis="x")
    entries |= markers
    drawing.legend(
        figure,
        [(handle, label) for label, handle in entries.items()],
        columns=4 if len(entries) <= 4 else 3,
    )
    return figure


def information_sections(runs: Sequence[Finished]) -> list[Section]:
    informed = [
        run
        for run in of_kind(runs, RunResult)
        if any(bound.information is not None for bound in run.result.bounds.values())
    ]
    if not informed:
        return []
    caption = (
        "Orange bars bound I(S;W), the information that the weights W hold about the n training "
        "examples S. Blue bars are the divergence behind a certificate. PAC-Bayes pays for all of "
        "it; SGLD's certificate over subsets of folds reads from the noise what those nats did, "
        "and usually pays much less. What counts in a bound is the information for each example, "
        "so mind each run's n. The axis is linear up to 1 nat and logarithmic beyond."
    )
    if len(informed) > drawing.MOST_RUNS:
        caption += f" Only the first {drawing.MOST_RUNS} runs are drawn."
    plot = drawing.finish(
        information_figure(informed[: drawing.MOST_RUNS]),
        "information",
        "Bars of each bound's information in nats, grouped by run",
    )
    exhibit = Exhibit(plots=[plot], caption=caption)
    return [Section(anchor="information", title="Information", exhibits=[exhibit])]


def information_figure(runs: Sequence[Trained]) -> Figure:
    figure, axes = drawing.canvas(_WIDTH, 1)
    labels: list[str] = []
    headings, entries = [], {}
    for run in runs:
        headings.append(len(labels))
        labels.append(f"{as_label(run.label, 24)}, n = {run.result.n:,}")
        # The vote's certificate pays for the same divergence as the one that it follows from.
        # Conditional information is of another kind, and no bound on I(S;W).
        left_out = {"vote", *CONDITIONAL}
        named = {name: bound for name, bound in run.result.bounds.items() if name not in left_out}
        for name, bound in sorted(named.items(), key=lambda item: -(item[1].information or 0)):
            if bound.information is not None:
                meaning, style = _KIND_STYLES[bound.kind]
                bars = axes.barh(len(labels), bound.information, 0.62, linewidth=0.7, **style)  # type: ignore[arg-type]
                axes.bar_label(bars, [format_bound(bound.information)], padding=4, fontsize=8)
                entries[meaning] = bars[0]
                labels.append(as_label(name))
    figure.set_figheight(0.9 + 0.2 * len(labels))
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    axes.set(xlabel="nats", xlim=(0, max(2, 4 * axes.dataLim.x1)), ylim=(len(labels) - 0.4, -0.6))
    drawing.plain_ticks(axes.xaxis)
    decades = math.floor(math.log10(axes.get_xlim()[1]))
    axes.set_xticks([0, *(10.0**k for k in range(0, decades + 1, 1 + decades // 5))])
    axes.set_yticks(range(len(labels)), labels)
    for place in headings:
        axes.get_yticklabels()[place].set_fontweight("bold")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    drawing.legend(figure, [(handle, label) for label, handle in entries.items()], columns=3)
    return figure
