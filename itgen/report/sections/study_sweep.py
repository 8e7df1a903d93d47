"""The section of a sweep: the pick, every candidate, and both errors against each swept key."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from matplotlib.lines import Line2D

from itgen._spreadsheets import as_cell
from itgen.report import drawing
from itgen.report.drawing import CERTIFIED, CERTIFIED_LIGHT, MEASURED, MUTED, as_label
from itgen.report.parts import Exhibit, Plot, Section
from itgen.report.reading import Finished, of_kind
from itgen.report.text import as_typed, confidence, visible
from itgen.studies.sweep import Entry, SweepResult

_FIGURES = ("train_error", "test_error", "certificate")
_SERIES = (
    ("certificate", "certified risk", CERTIFIED, CERTIFIED_LIGHT),
    ("test_error", "test error", MEASURED, "#c4c7cc"),
)


def sections(runs: Sequence[Finished]) -> list[Section]:
    return [_section(run) for run in of_kind(runs, SweepResult)]


def _texts(entry: Entry) -> dict[str, str]:
    return {key: as_typed(value) for key, value in entry.settings.items()}


def numeric_axis(key: str, values: Sequence[Any]) -> tuple[str, list[float]] | None:
    """The one number in which `values` differ, such as a width or a schedule's scale, by name."""
    if all(isinstance(x, int | float) and not isinstance(x, bool) for x in values):
        return key, list(values)
    if all(isinstance(x, list) and len(x) == 1 for x in values):
        return numeric_axis(key, [x[0] for x in values])
    if all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values):
        varied = [name for name in values[0] if any(x[name] != values[0][name] for x in values)]
        if len(varied) == 1:
            return numeric_axis(f"{key}.{varied[0]}", [x[varied[0]] for x in values])
    return None


def _plot(run: Finished, entries: Sequence[Entry], best: Entry, key: str, number: int) -> Plot:
    figure, axes = drawing.canvas(drawing.HALF, 2.9)
    texts = list(dict.fromkeys(_texts(entry)[key] for entry in entries))
    numeric = numeric_axis(key, [entry.settings[key] for entry in entries])
    label, places = numeric or (key, [texts.index(_texts(entry)[key]) for entry in entries])
    certified = [(x, e) for x, e in zip(places, entries, strict=True) if e.certificate is not None]
    # Where other keys vary too, the line follows the best certificate at each value.
    leaders = dict(sorted(certified, key=lambda pair: (pair[0], -(pair[1].certificate or 0))))
    legend: list[Any] = []
    for field, name, colour, light in _SERIES:
        others = [(x, getattr(e, field)) for x, e in certified if e is not leaders[x]]
        axes.plot([x for x, _ in others], [y for _, y in others], ".", color=light)
        values = [getattr(entry, field) for entry in leaders.values()]
        (line,) = axes.plot(list(leaders), values, "o-" if numeric else "o", color=colour, ms=3.5)
        legend.append((line, name))
    ring: dict[str, Any] = {"marker": "o", "ms": 10, "mfc": "none", "color": MUTED, "ls": ""}
    axes.plot(places[entries.index(best)], best.certificate or 0, **ring)
    if numeric is None:
        slanted: dict[str, Any] = (
            {"rotation": 30, "ha": "right"} if len("".join(texts)) > 36 else {}
        )
        axes.set_xticks(range(len(texts)), [as_label(text, 18) for text in texts], **slanted)
        axes.set_xlim(-0.5, len(texts) - 0.5)
    elif min(places) > 0 and max(places) >= 8 * min(places):
        axes.set_xscale("log")
        drawing.plain_ticks(axes.xaxis)
    axes.set(xlabel=as_label(label), ylabel="error", ylim=(0, 1.12 * axes.get_ylim()[1]))
    axes.grid()
    drawing.legend(figure, [*legend, (Line2D([], [], **ring), "picked")], columns=3)
    description = f"{run.label}: certified risk and test error against {label}"
    return drawing.finish(figure, f"{run.slug}-setting-{number}", description)


def _candidates_csv(entries: Sequence[Entry], best: Entry) -> bytes:
    def text(value: str) -> str:
        return as_cell(visible(value))

    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(["folder", "picked", *map(text, _texts(best)), *_FIGURES, "problem"])
    for entry in entries:
        start = [
            text(entry.folder),
            str(entry is best).lower(),
            *map(text, _texts(entry).values()),
        ]
        writer.writerow(
            [*start, *(getattr(entry, key) for key in _FIGURES), text(entry.problem or "")]
        )
    return buffer.getvalue().encode()


def _section(run: Finished[SweepResult]) -> Section:
    entries, best = run.result.runs, run.result.runs[run.result.best]
    keys = list(best.settings)
    varied = [key for key in keys if len({_texts(entry)[key] for entry in entries}) > 1] or keys
    plots = [_plot(run, entries, best, key, number) for number, key in enumerate(varied, start=1)]
    caption = (
        "Certified risk and test error against each swept setting. The pick ignores test errors."
    )
    if len(varied) > 1:
        caption += (
            " Dark marks are the best certificate's at each value, and light ones the others."
        )
    context = {
        "entries": entries,
        "best": best,
        "texts": _texts,
        "result": run.result,
        "confidence": f"{confidence([run.result.delta]):f}%",
    }
    return Section(
        anchor=run.slug,
        title=run.label,
        template="study_sweep.html",
        context=context,
        exhibits=[Exhibit(plots=plots, caption=caption)],
        files={f"{run.slug}-candidates.csv": _candidates_csv(entries, best)},
    )
