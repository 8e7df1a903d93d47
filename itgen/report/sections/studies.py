"""The sections of a study of the gap: the measured gap beside its bounds, along the steps."""

import csv
import io
from collections.abc import Mapping, Sequence

import numpy as np

from itgen._spreadsheets import as_cell
from itgen.errors import InputError
from itgen.report import drawing
from itgen.report.drawing import MEASURED
from itgen.report.parts import Exhibit, Plot, Section
from itgen.report.reading import Finished, of_kind
from itgen.report.sections import curves
from itgen.sgld.bounds.records import CONDITIONAL
from itgen.studies.gap_result import GapResult

Columns = Mapping[str, np.ndarray]


def sections(runs: Sequence[Finished]) -> list[Section]:
    return [_section(run) for run in of_kind(runs, GapResult)]


def _columns(run: Finished) -> Columns:
    columns = run.folder.evaluations()
    needed = {"step", "measured_gap", "information_floor"}
    shapes = {(values.ndim, values.size, values.dtype.kind) for values in columns.values()}
    if not needed <= columns.keys() or shapes != {(1, max(1, columns["step"].size), "f")}:
        raise InputError(
            f"the curves in {run.folder.path} are damaged; write them again with --resume"
        )
    return columns


def _plot(
    run: Finished,
    columns: Columns,
    lines: Mapping[str, curves.Line],
    *,
    name: str,
    title: str,
    quantity: str,
    scale: str,
) -> Plot:
    """`lines` by their tags, each in its band if it has one."""
    figure = curves.curve_figure(list(lines.values()), title=title, quantity=quantity, scale=scale)
    axes, steps = figure.axes[0], columns["step"]
    if quantity == "nats":
        # Information has no level at which it is vacuous.
        for mark in [*axes.patches, *axes.texts]:
            mark.remove()
    bottom, top = axes.get_ylim()
    if scale == "linear":
        # Only a bound that is far past vacuous may leave the axes.
        peaks = [line.values.max() for line in lines.values()]
        top = max([top, *(1.1 * peak for peak in peaks if peak < 1.5)])
    for tag, line in lines.items():
        if f"low/{tag}" in columns and f"high/{tag}" in columns:
            low, high = columns[f"low/{tag}"], columns[f"high/{tag}"]
            style = {"color": line.style["color"], "alpha": 0.15}
            if len(steps) == 1:
                axes.vlines(steps, low, high, linewidth=7, **style)
            else:
                axes.fill_between(steps, low, high, linewidth=0, **style)
            if scale == "linear" and tag == "measured_gap":
                bottom = min(bottom, float(low.min()))
    axes.set_ylim(bottom, top)
    description = f"{run.label}: {title.lower()} against the step, with 95% bands"
    return drawing.finish(figure, f"{run.slug}-{name}", description)


def _exhibits(run: Finished, columns: Columns, floors: Mapping[str, float]) -> list[Exhibit]:
    steps = columns["step"]
    known = {tag: (steps[np.isfinite(x)], x[np.isfinite(x)]) for tag, x in columns.items()}
    dots = {"color": MEASURED, "marker": "o", "markersize": 2.2, "linewidth": 0.7}

    def gap_lines(*, cmi: bool) -> dict[str, curves.Line]:
        names = CONDITIONAL.union(floors)
        own = {t: x for t, x in known.items() if (t.partition("/")[2] in names) == cmi}
        lines = curves.gap_lines(run, own | {"measured_gap": known["measured_gap"]})
        return {
            "measured_gap" if line is lines[-1] else f"gap_bound/{line.label.split()[0]}": line
            for line in lines
        }

    def twins(lines: Mapping[str, curves.Line], group: str) -> dict[str, curves.Line]:
        """Another curve of each bound, in the same colour."""
        tags = {tag.replace("gap_bound/", f"{group}/"): line for tag, line in lines.items()}
        return {
            tag: curves.Line(line.label, *known[tag], line.style)
            for tag, line in tags.items()
            if tag in known and tag != "measured_gap"
        }

    exhibits = []
    if lines := gap_lines(cmi=False):
        floor = curves.Line("information floor", *known["information_floor"], dots)
        nats = twins(lines, "information") | {"information_floor": floor}
        gaps = {"title": "Bounds", "quantity": "expected gap", "scale": "linear"}
        plots = [
            _plot(run, columns, lines, name="bounds", **gaps),
            _plot(
                run, columns, nats, name="nats", title="Information", quantity="nats", scale="log"
            ),
        ]
        caption = (
            "The learner's bounds, solid if a priori and dashed if estimated, with their "
            "information averaged over the runs. The true information lies between the floor and "
            "the lowest of them. Bands are 95% intervals; a vacuous bound may run off the axes."
        )
        exhibits.append(Exhibit(plots=plots, caption=caption))
    if lines := gap_lines(cmi=True):
        shared = {"quantity": "expected gap", "scale": "linear"}
        biases = twins(lines, "bias_floor") | {"measured_gap": lines["measured_gap"]}
        plots = [
            _plot(run, columns, lines, name="cmi", title="CMI estimates", **shared),
            _plot(run, columns, biases, name="bias-floors", title="Bias floors", **shared),
        ]
        caption = (
            "The CMI estimates, and what those that compare runs show when the coins are "
            "permuted. An estimate near "
            "its bias floor needs more splits before it says anything about the learner."
        )
        exhibits.append(Exhibit(plots=plots, caption=caption))
    return exhibits


def _curves_csv(columns: Columns) -> bytes:
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(map(as_cell, columns))
    for row in np.stack(list(columns.values()), axis=1).tolist():
        writer.writerow(x if np.isfinite(x) else "" for x in row)
    return buffer.getvalue().encode()


def _section(run: Finished[GapResult]) -> Section:
    columns, result = _columns(run), run.result
    rows = sorted(result.bounds.items(), key=lambda item: item[1].gap or 0)
    return Section(
        anchor=run.slug,
        title=run.label,
        template="study_gap.html",
        context={"result": result, "rows": rows},
        exhibits=_exhibits(run, columns, result.bias_floors),
        notes=[f"The values at every evaluated step are in {run.slug}-curves.csv."],
        files={f"{run.slug}-curves.csv": _curves_csv(columns)},
    )
