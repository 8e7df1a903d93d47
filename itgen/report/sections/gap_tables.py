"""The result of a study of the gap, in sentences and in tables."""

import dataclasses

from itgen.report.parts import Cell, Column, Table
from itgen.report.reading import Finished
from itgen.report.rows import BoundRow, rows_of
from itgen.report.sections import explanations
from itgen.report.sections.verdict import cautions
from itgen.report.text import percent, table_bound, table_figure
from itgen.studies.gap_result import GapResult
from itgen.theory.bound import format_measure

_OVERLAP = "Warning: The supersamples share rows, so every interval is too narrow."
_FIELDS = (
    *("kind", "expected_gap", "expected_gap_low", "expected_gap_high", "vacuous", "bias_floor"),
    *("estimated_risk", "information_nats", "information_kind", "n", "runs"),
    *("measured_gap", "measured_gap_low", "measured_gap_high"),
    *("information_floor", "information_floor_low", "information_floor_high"),
)


def summary(run: Finished[GapResult]) -> list[str]:
    result = run.result
    floor = result.information_floor
    return [
        f"The learner was trained {_design(result)}. A supersample is a set of pairs of rows, and "
        "a run trains on one row of each pair, chosen by a coin. On average the error was "
        f"{percent(result.train_error)} on the chosen rows and {percent(result.test_error)} on "
        "the others. The gap is their difference.",
        f"To have such a gap, a model must hold at least about {floor.mean:,.3g} nats of mutual "
        "information with its training set. That is the information floor. A study certifies no "
        "single model.",
    ]


def _design(result: GapResult) -> str:
    return (
        f"{result.supersamples * result.splits:,} times: {result.splits:,} runs on each of "
        f"{result.supersamples:,} supersamples of {result.n:,} pairs"
    )


def tables(run: Finished[GapResult], *, alone: bool) -> list[Table]:
    """What was measured, and the bounds. Those are a page's `gaps` if the study is `alone`."""
    warnings = [*cautions([run]), *[_OVERLAP] * run.result.overlapping]
    found = [_measurements(run), _bounds(run, "gaps" if alone else f"{run.slug}-bounds")]
    return [dataclasses.replace(table, cautions=warnings) for table in found if table.rows]


def _measurements(run: Finished[GapResult]) -> Table:
    result = run.result
    ends = {key: vars(getattr(result, key)) for key in ("measured_gap", "information_floor")}
    records = [
        {"quantity": key, "mean": getattr(result, key), "low": None, "high": None}
        for key in ("train_error", "test_error")
    ] + [{"quantity": key, **interval} for key, interval in ends.items()]
    design = {key: getattr(result, key) for key in ("n", "steps", "supersamples", "splits")}
    gap, floor = result.measured_gap, result.information_floor
    return Table(
        name=f"{run.slug}-measured",
        title=f"{run.label}: what was measured",
        caption=f"The learner was trained {_design(result)}. Intervals are over the supersamples.",
        columns=[Column("Quantity", "name"), Column("Mean", "main"), Column("95% interval")],
        rows=[
            ["Training error", table_figure(result.train_error), "–"],
            ["Test error", table_figure(result.test_error), "–"],
            ["Measured gap", table_figure(gap.mean), _interval(gap.low, gap.high)],
            [
                "Information floor (nats)",
                format_measure(floor.mean),
                f"{format_measure(floor.low)} to {format_measure(floor.high)}",
            ],
        ],
        records=[record | design for record in records],
    )


def _interval(low: float | None, high: float | None) -> str:
    return "–" if low is None else f"{table_figure(low)} to {table_figure(high)}"


def _bounds(run: Finished[GapResult], name: str) -> Table:
    result, gap = run.result, run.result.measured_gap
    rows = sorted(
        (x for x in rows_of(run) if x.kind),
        key=lambda row: (row.kind == "a_priori", row.expected_gap or 0),
    )

    def cells(row: BoundRow) -> list[str | Cell]:
        return [
            Cell(row.title or row.bound, key=row.bound),
            "A priori bounds" if row.kind == "a_priori" else "Estimates",
            Cell(table_bound(row.expected_gap), vacuous=bool(row.vacuous)),
            _interval(row.expected_gap_low, row.expected_gap_high),
            table_bound(row.bias_floor),
            *explanations.information_cells(row, rows),
            row.conditions or "",
        ]

    return Table(
        name=name,
        title=f"{run.label}: bounds on the expected gap",
        caption=f"Compare them with the measured gap of {table_figure(gap.mean)} (95% interval "
        f"{_interval(gap.low, gap.high)}). An a priori bound follows from the settings alone, and "
        f"an estimate is averaged over the {result.supersamples * result.splits:,} runs. The bias "
        "floor is the gap that an estimate shows when each run is given another run's coins, so "
        "that there is nothing to find. It is not subtracted.",
        columns=[
            *(Column("Bound", "name"), Column("Kind", "group")),
            Column("Expected gap, at most", "main", short="Gap ≤"),
            *(Column("95% interval"), Column("Bias floor")),
            *explanations.information_columns(rows),
            Column("Conditions", "remark"),
        ],
        rows=[cells(row) for row in rows],
        records=[row.record(*_FIELDS) for row in rows],
        tone="gaps",
        notes=[*explanations.on_cmi(rows), *result.notes],
    )
