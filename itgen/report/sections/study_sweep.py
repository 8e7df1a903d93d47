"""The section of a sweep: the pick, every candidate, and both errors against each swept key."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.lines import Line2D

from itgen.report import drawing
from itgen.report.drawing import CERTIFIED, CERTIFIED_LIGHT, MEASURED, MUTED, as_label
from itgen.report.exports import as_csv
from itgen.report.parts import Cell, Column, Exhibit, Plot, Section, Table
from itgen.report.reading import Finished, of_kind
from itgen.report.sections.verdict import cautions
from itgen.report.text import as_typed, confidence, in_words, table_bound, table_figure
from itgen.studies.sweep import Entry, SweepResult

_SERIES = (
    ("certificate", "Certified risk", CERTIFIED, CERTIFIED_LIGHT),
    ("test_error", "Test error", MEASURED, "#c4c7cc"),
)


def sections(runs: Sequence[Finished]) -> list[Section]:
    return [_section(run) for run in of_kind(runs, SweepResult)]


def _texts(entry: Entry) -> dict[str, str]:
    return {key: in_words(value) for key, value in entry.settings.items()}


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
    figure, axes = drawing.canvas(drawing.HALF, 2.6)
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
    drawing.legend(figure, [*legend, (Line2D([], [], **ring), "Best")], columns=3)
    description = f"{run.label}: certified risk and test error against {label}"
    return drawing.finish(figure, f"{run.slug}-setting-{number}", description)


def _record(run: Finished[SweepResult], entry: Entry) -> dict[str, Any]:
    result, risk = run.result, entry.certificate
    risks = [other.certificate for other in result.runs if other.certificate is not None]
    test, train = entry.test_error, entry.train_error
    return {
        "folder": entry.folder,
        "picked": entry is result.runs[result.best],
        **entry.settings,
        "train_error": train,
        "test_error": test,
        "certificate": risk,
        "problem": entry.problem,
        "rank": None if risk is None else 1 + sum(other < risk for other in risks),
        "measured_gap": None if test is None or train is None else test - train,
        **{key: getattr(entry, key) for key in ("n", "steps", "parameters")},
        "delta": result.delta,
        "candidates": result.candidates,
        "run": run.label,
    }


def _table(run: Finished[SweepResult], records: Sequence[dict[str, Any]]) -> Table:
    result = run.result
    pairs = sorted(zip(result.runs, records, strict=True), key=lambda x: x[1]["rank"] or math.inf)
    rows: list[list[str | Cell]] = [
        [
            f"{record['rank']}. {entry.folder}" if record["rank"] else entry.folder,
            "; ".join(f"{key} = {text}" for key, text in _texts(entry).items()),
            Cell(
                table_bound(entry.certificate),
                vacuous=(entry.certificate or 0) >= result.task.worst,
            ),
            *(table_figure(record[key]) for key in ("train_error", "test_error", "measured_gap")),
            entry.problem or "",
        ]
        for entry, record in pairs
    ]
    keys = result.runs[0].settings
    return Table(
        name=f"{run.slug}-candidates",
        title=f"Every candidate of the {run.label}, tightest first",
        caption=f"δ = {result.delta:g} was divided among {result.candidates:,} candidates. So, "
        f"taking this sweep by itself, all their certificates hold together with probability "
        f"{confidence([result.delta]):f}%, and picking the best needs no validation set. The pick "
        "ignores the test errors.",
        columns=[
            *(Column("Rank and folder", "name"), Column("Settings", "text")),
            Column("Certified risk", "main", short="Risk ≤"),
            *(Column("Training error", short="Train"), Column("Test error", short="Test")),
            *(Column("Measured gap", short="Gap"), Column("Problem", "remark")),
        ],
        rows=rows,
        records=[x | {key: as_typed(x[key]) for key in keys} for x in records],
        tone="certificates",
        cautions=cautions([run]),
    )


def _section(run: Finished[SweepResult]) -> Section:
    entries, best = run.result.runs, run.result.runs[run.result.best]
    keys = list(best.settings)
    varied = [key for key in keys if len({_texts(entry)[key] for entry in entries}) > 1] or keys
    plots = [_plot(run, entries, best, key, number) for number, key in enumerate(varied, start=1)]
    caption = "The certified risk and the test error against each swept setting."
    if len(varied) > 1:
        caption += (
            " At each value, the strong marks belong to the candidate with the best certificate, "
            "and the faint ones to the others."
        )
    records = [_record(run, entry) for entry in entries]
    table = _table(run, records)
    return Section(
        anchor=run.slug,
        title=run.label,
        context={"candidates": records},
        tables=[table],
        exhibits=[Exhibit(plots=plots, caption=caption)] if plots else [],
        files={f"{run.slug}-candidates.csv": as_csv(table.records)},
    )
