"""Bounds and measurements during training. Certificates and gap bounds get separate axes."""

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
from itgen.sgld.bounds.records import title_of

Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]

_MOST_POINTS = 400
DOTS = {"color": MEASURED, "marker": "o", "markersize": 2.2, "linewidth": 0.7}
_RINGS = DOTS | {"color": GUESSED, "markersize": 3, "markerfacecolor": "white"}
_LEAVE_ONE_OUT = title_of("leave_one_out")
_RISK_LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "certificate/risk": ("Certified risk", {"color": CERTIFIED, "linewidth": 2}),
    "leave_one_out/risk": (_LEAVE_ONE_OUT, _RINGS),
    "error/test": ("Test error", DOTS),
    "error/train": ("Training error", {"color": MUTED, "linestyle": ":"}),
}


@dataclass(frozen=True)
class Line:
    """A curve. `bounds` names those that it stands for, which are several if they coincide."""

    label: str
    steps: np.ndarray
    values: np.ndarray
    style: Mapping[str, Any]
    bounds: tuple[str, ...] = ()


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
                f"{run.label}: mutual information bounds on the expected gap between test and "
                "training error. A solid line is an a priori bound, and a dashed one an estimate. "
                "They limit an average over training sets, so this one run's measured gap may "
                "cross them."
            )
            if "leave_one_out/gap" in curves:
                lines.append(Line(_LEAVE_ONE_OUT, *curves["leave_one_out/gap"], _RINGS))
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
    drawn = " The leave-one-out estimate needs no test rows, and is no bound."
    reason = run.result.unavailable.get("leave_one_out")
    withheld = f" The last leave-one-out estimate is withheld: it {reason}." if reason else ""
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
        label = "\n= ".join(as_label(title_of(name)) for name in group)
        lines.append(Line(label, *curves[f"gap_bound/{group[0]}"], style, tuple(group)))
    if lines and "measured_gap" in curves:
        lines.append(Line("Measured gap", *curves["measured_gap"], DOTS))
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
    worst, epoch = run.result.task.worst, run.steps_per_epoch
    plots = [
        drawing.finish(
            curve_figure(
                lines, title=run.label, quantity=quantity, scale=scale, worst=worst, epoch=epoch
            ),
            f"{run.slug}-{name}-{scale}",
            f"{run.label}: {quantity} during training, on {scale} axes",
        )
        for scale in ("linear", "log")
    ]
    caption += " The second plot shows the same on logarithmic axes."
    if any(line.values.max() > worst for line in lines):
        caption += (
            f" A bound above {worst:,.15g} is vacuous, and may run off the top of the first plot."
        )
    if any((line.values[line.steps > 0] <= 0).any() for line in lines):
        caption += " Values of 0 or less have no place on the logarithmic axes."
    return Exhibit(plots=plots, caption=caption)


def curve_figure(
    lines: Sequence[Line],
    *,
    title: str,
    quantity: str,
    scale: str,
    worst: float = 1.0,
    epoch: float | None = None,
) -> Figure:
    """Values above `worst` are vacuous. The axis is in epochs if `epoch` gives the steps of one."""
    figure, axes = drawing.canvas(drawing.HALF, 2.55)
    entries = []
    for line in lines:
        kept = thinned(len(line.steps))
        steps, values = line.steps[kept], line.values[kept]
        if scale == "log":
            values = np.where((steps > 0) & (values > 0), values, np.nan)
        style = {"marker": "o"} | dict(line.style) if len(steps) == 1 else line.style
        entries.append((axes.plot(steps / (epoch or 1), values, **style)[0], line.label))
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
        shown = within if any(line.style not in (DOTS, _RINGS) for line in within) else lines
        top = 1.1 * max(line.values.max() for line in shown)
        bottom = min(0, 1.1 * min(line.values.min() for line in lines))
        axes.set_ylim(bottom, top if top > bottom else 1)
        axes.set_xlim(left=0)
        axes.locator_params("y", nbins=6)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    if highest > worst and (top := axes.get_ylim()[1]) > worst:
        axes.axhspan(worst, top, color="#f0f1f2", zorder=0)
        axes.annotate("vacuous", (0.02, 0.985), xycoords="axes fraction", va="top", color=MUTED)
        axes.set_ylim(top=top)
    ylabel = quantity + ", log scale" * (scale == "log")
    axes.set(xlabel=_time_label(epoch), ylabel=ylabel, title=as_label(title, 34))
    axes.grid()
    drawing.legend(figure, entries, columns=3 if len(lines) == 3 else 2)
    return figure


def _time_label(epoch: float | None) -> str:
    if epoch is None:
        return "step"
    steps = f"{epoch:,.0f}" if epoch >= 100 else f"{epoch:.3g}"
    return f"epochs ({steps} {'step' if steps == '1' else 'steps'} each)"
