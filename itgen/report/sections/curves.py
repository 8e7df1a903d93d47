"""Bounds and measurements against the step. Certificates and gap bounds get separate axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from itgen.methods import STEPPED
from itgen.report import drawing
from itgen.report.drawing import CERTIFIED, EXPECTED, GUESSED, MEASURED, MUTED, as_label
from itgen.report.parts import Exhibit, Section
from itgen.report.reading import Finished, of_kind
from itgen.runs.result import RunResult

Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]

_MOST_POINTS = 400
_DOTS = {"color": MEASURED, "marker": "o", "markersize": 2.2, "linewidth": 0.7}
_RINGS = _DOTS | {"color": GUESSED, "markersize": 3, "markerfacecolor": "white"}
_RISK_LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "certificate/risk": ("certified risk", {"color": CERTIFIED, "linewidth": 2}),
    "error/test": ("test error", _DOTS),
    "leave_one_out/risk": ("leave_one_out", _RINGS),
    "error/train": ("training error", {"color": MUTED, "linestyle": ":"}),
}


@dataclass(frozen=True)
class Line:
    label: str
    steps: np.ndarray
    values: np.ndarray
    style: Mapping[str, Any]


def sections(runs: Sequence[Finished]) -> list[Section]:
    stepped = [run for run in of_kind(runs, RunResult) if run.result.method in STEPPED]
    risks, gaps = [], []
    for run in stepped[: drawing.MOST_RUNS]:
        curves = run.curves()
        if run.result.certificate is not None and "certificate/risk" in curves:
            lines = [
                Line(label, *curves[tag], style)
                for tag, (label, style) in _RISK_LINES.items()
                if tag in curves
            ]
            caption = f"{run.label}: the certificate and the measured errors at each evaluation."
            caption = f"{caption} {run.result.trained_by.words.on_curves}".rstrip()
            caption += _on_leave_one_out(run, curves)
            risks.append(_exhibit(run, "certificate", "error", lines, caption))
        if lines := gap_lines(run, curves):
            caption = (
                f"{run.label}: bounds on the expected gap between test and training error, solid "
                "if a priori and dashed if estimated. They bound an average over training sets, "
                "so this one run's measured gap may cross them."
            )
            if "leave_one_out/gap" in curves:
                lines.append(Line("leave_one_out", *curves["leave_one_out/gap"], _RINGS))
            caption += _on_leave_one_out(run, curves)
            gaps.append(_exhibit(run, "gap", "expected gap", lines, caption))
    notes = [f"Only the first {drawing.MOST_RUNS} runs are drawn."] * (
        len(stepped) > drawing.MOST_RUNS
    )
    return [
        Section(anchor=anchor, title=title, exhibits=exhibits, notes=notes)
        for anchor, title, exhibits in (
            ("gap-curves", "Expected gap during training", gaps),
            ("certificate-curves", "Certificates during training", risks),
        )
        if exhibits
    ]


def _on_leave_one_out(run: Finished, curves: Curves) -> str:
    drawn = " leave_one_out estimates the measured curve without test rows, and is no bound."
    reason = run.result.unavailable.get("leave_one_out")
    withheld = f" At the last step leave_one_out is withheld: it {reason}." if reason else ""
    return drawn * ("leave_one_out/risk" in curves) + withheld


def gap_lines(run: Finished, curves: Curves) -> list[Line]:
    """The bounds that hold at the end, largest first, and the measured gap."""
    # Bounds often coincide, as at full batches, and one line would hide the others.
    groups: list[list[str]] = []
    bounds = run.result.bounds
    names = [name for name in bounds if f"gap_bound/{name}" in curves]
    for name in sorted(names, key=lambda name: -(bounds[name].gap or 0)):
        values = curves[f"gap_bound/{name}"][1]
        for group in groups:
            other = curves[f"gap_bound/{group[0]}"][1]
            alike = bounds[group[0]].kind == bounds[name].kind
            if alike and other.shape == values.shape and np.allclose(other, values, 1e-6, 0):
                group.append(name)
                break
        else:
            groups.append([name])
    lines = []
    for group in groups:
        group.sort(key=names.index)
        place = names.index(group[0])
        # Dashes of different lengths, so that both of two close estimates show.
        dashes = (0, (2 + 1.5 * (place % 3), 1.6))
        style = {
            "color": EXPECTED[place % len(EXPECTED)],
            "linestyle": "-" if bounds[group[0]].kind == "a_priori" else dashes,
        }
        label = "\n= ".join(map(as_label, group))
        lines.append(Line(label, *curves[f"gap_bound/{group[0]}"], style))
    if lines and "measured_gap" in curves:
        lines.append(Line("measured gap", *curves["measured_gap"], _DOTS))
    return lines


def thinned(count: int) -> np.ndarray:
    """Positions that follow a curve on a linear and on a logarithmic axis, with both its ends."""
    if count <= _MOST_POINTS:
        return np.arange(count)
    spaced = [space(1, count, _MOST_POINTS // 2) for space in (np.linspace, np.geomspace)]
    return np.unique(np.rint(spaced).astype(np.int64)) - 1


def _exhibit(
    run: Finished, name: str, quantity: str, lines: Sequence[Line], caption: str
) -> Exhibit:
    worst = run.result.task.worst
    plots = [
        drawing.finish(
            curve_figure(lines, title=run.label, quantity=quantity, scale=scale, worst=worst),
            f"{run.slug}-{name}-{scale}",
            f"{run.label}: {quantity} against the step, on {scale} axes",
        )
        for scale in ("linear", "log")
    ]
    if any(line.values.max() > worst for line in lines):
        caption += (
            f" A bound above {worst:,.15g} is vacuous. It may run off the linear axes, but never "
            "the others."
        )
    if any((line.values[line.steps > 0] <= 0).any() for line in lines):
        caption += " Values of 0 or less have no place on the logarithmic axes."
    return Exhibit(plots=plots, caption=caption)


def curve_figure(
    lines: Sequence[Line], *, title: str, quantity: str, scale: str, worst: float = 1.0
) -> Figure:
    columns = 3 if len(lines) <= 3 and max(len(line.label) for line in lines) < 16 else 2
    text_lines = sum(1 + line.label.count("\n") for line in lines)
    figure, axes = drawing.canvas(drawing.HALF, 2.55 + 0.19 * -(-text_lines // columns))
    entries = []
    for line in lines:
        kept = thinned(len(line.steps))
        steps, values = line.steps[kept], line.values[kept]
        if scale == "log":
            values = np.where((steps > 0) & (values > 0), values, np.nan)
        style = {"marker": "o"} | dict(line.style) if len(steps) == 1 else line.style
        entries.append((axes.plot(steps, values, **style)[0], line.label))
    highest = max(line.values.max() for line in lines)
    if scale == "log":
        if not any(((line.steps > 0) & (line.values > 0)).any() for line in lines):
            axes.set(xlim=(1, 10), ylim=(0.01, 1))
        axes.set(xscale="log", yscale="log")
        drawing.plain_ticks(axes.xaxis)
        drawing.plain_ticks(axes.yaxis)
    else:
        # A vacuous bound leaves the axes, where it would flatten all the others.
        within = [line for line in lines if line.values.max() <= worst]
        shown = within if any(line.style not in (_DOTS, _RINGS) for line in within) else lines
        top = 1.1 * max(line.values.max() for line in shown)
        bottom = min(0, 1.1 * min(line.values.min() for line in lines))
        axes.set_ylim(bottom, top if top > bottom else 1)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if highest > worst and (top := axes.get_ylim()[1]) > worst:
        axes.axhspan(worst, top, color="#f0f1f2", zorder=0)
        axes.annotate("vacuous", (0.02, 0.985), xycoords="axes fraction", va="top", color=MUTED)
        axes.set_ylim(top=top)
    axes.set(xlabel="step", ylabel=quantity, title=f"{as_label(title, 26)}, {scale} axes")
    axes.grid()
    drawing.legend(figure, entries, columns=columns)
    return figure
