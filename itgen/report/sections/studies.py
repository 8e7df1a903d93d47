"""The sections of a study of the gap: the measured gap beside its bounds, along the steps."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from itgen.errors import InputError
from itgen.report import drawing
from itgen.report.board import markdown_paragraphs
from itgen.report.exports import as_csv
from itgen.report.parts import Exhibit, Plot, Section
from itgen.report.reading import Finished, of_kind
from itgen.report.rows import is_conditional
from itgen.report.sections import curves, gap_tables
from itgen.report.text import table_figure
from itgen.studies.gap_result import GapResult

Columns = Mapping[str, np.ndarray]


def sections(runs: Sequence[Finished]) -> list[Section]:
    return [_section(run, alone=len(runs) == 1) for run in of_kind(runs, GapResult)]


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
    figure = curves.curve_figure(
        list(lines.values()),
        title=title,
        quantity=quantity,
        scale=scale,
        worst=math.inf if quantity == "nats" else 1.0,  # No amount of information is vacuous.
        epoch=run.steps_per_epoch,
    )
    axes, steps = figure.axes[0], columns["step"] / (run.steps_per_epoch or 1)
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
    description = f"{run.label}: {title} during training, with 95% bands"
    return drawing.finish(figure, f"{run.slug}-{name}", description)


def _exhibits(run: Finished, columns: Columns) -> list[Exhibit]:
    steps = columns["step"]
    known = {tag: (steps[np.isfinite(x)], x[np.isfinite(x)]) for tag, x in columns.items()}

    def gap_lines(*, cmi: bool) -> dict[str, curves.Line]:
        own = {t: x for t, x in known.items() if is_conditional(run, t.partition("/")[2]) == cmi}
        lines = curves.gap_lines(run, own | {"measured_gap": known["measured_gap"]})
        return {f"gap_bound/{x.bounds[0]}" if x.bounds else "measured_gap": x for x in lines}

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
        floor = curves.Line("Information floor", *known["information_floor"], curves.DOTS)
        nats = twins(lines, "information") | {"information_floor": floor}
        gaps = {"title": "Bounds and measured gap", "quantity": "expected gap", "scale": "linear"}
        information = {"title": "Mutual information", "quantity": "nats", "scale": "log"}
        plots = [
            _plot(run, columns, lines, name="bounds", **gaps),
            _plot(run, columns, nats, name="nats", **information),
        ]
        caption = (
            "The learner's mutual information bounds, averaged over the runs. A solid line is an "
            "a priori bound, and a dashed one an estimate. The true mutual information lies "
            "between the floor and the lowest of them. Bands are 95% intervals. A vacuous bound "
            "may run off the top."
        )
        exhibits.append(Exhibit(plots=plots, caption=caption))
    if lines := gap_lines(cmi=True):
        shared = {"quantity": "expected gap", "scale": "linear"}
        biases = twins(lines, "bias_floor") | {"without a band": lines["measured_gap"]}
        plots = [
            _plot(run, columns, lines, name="cmi", title="CMI estimates", **shared),
            _plot(run, columns, biases, name="bias-floors", title="Bias floors", **shared),
        ]
        caption = (
            "Bounds from conditional mutual information (CMI). The second plot shows their bias "
            "floors: what those that compare runs give when there is nothing to find. An estimate "
            "near its bias floor needs more runs (gap.splits) to say anything about the learner."
        )
        exhibits.append(Exhibit(plots=plots, caption=caption))
    return exhibits


def _curves_csv(run: Finished, columns: Columns) -> bytes:
    if epoch := run.steps_per_epoch:
        columns = {**columns, "epoch": columns["step"] / epoch}
    rows = np.stack(list(columns.values()), axis=1).tolist()
    return as_csv(
        [
            {tag: x if math.isfinite(x) else None for tag, x in zip(columns, row, strict=True)}
            for row in rows
        ]
    )


def _section(run: Finished[GapResult], *, alone: bool) -> Section:
    columns, result = _columns(run), run.result
    mean, low, high = map(table_figure, dataclasses.astuple(result.measured_gap))
    headline = f"The measured gap is {mean}, with a 95% interval from {low} to {high}."
    tables = gap_tables.tables(run, alone=alone)
    card = [headline, *tables[0].cautions, *gap_tables.summary(run)]
    return Section(
        anchor=run.slug,
        title=run.label,
        template="study_gap.html",
        context={"result": result, "headline": headline, "summary": gap_tables.summary(run)},
        tables=tables,
        exhibits=_exhibits(run, columns),
        files={f"{run.slug}-curves.csv": _curves_csv(run, columns)},
        offer="The values at every evaluated step",
        cards={"verdict": markdown_paragraphs(card)},
    )
