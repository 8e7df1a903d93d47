"""Recall and precision: what is certified of each, beside what was measured."""

from collections.abc import Sequence

from itgen.report.board import markdown_table
from itgen.report.parts import Section
from itgen.report.reading import Finished
from itgen.report.rows import ClaimRow, as_csv, claim_rows
from itgen.report.text import confidence, percent, percent_floor
from itgen.runs.result import RunResult


def sections(runs: Sequence[Finished]) -> list[Section]:
    rows = [row for run in runs for row in claim_rows(run)]
    if not rows:
        return []
    results = [x.result for x in runs if isinstance(x.result, RunResult) and x.result.claims]
    joint = {f"{confidence([result.delta]):f}%" for result in results}
    places = {name: k for k, name in enumerate(dict.fromkeys(row.claim for row in rows))}
    context = {
        "rows": sorted(rows, key=lambda row: places[row.claim]),
        "several": len(results) > 1,
        "joint": joint.pop() if len(joint) == 1 else "1 − δ",
        "grouped": any(result.task.grouped for result in results),
        "randomized": any(result.trained_by.randomized for result in results),
    }
    cells = [[x.run, x.claim, percent_floor(x.at_least), percent(x.measured)] for x in rows]
    return [
        Section(
            anchor="claims",
            title="Recall and precision",
            template="claims.html",
            context=context,
            files={"claims.csv": as_csv(ClaimRow, rows)},
            cards={"claims": markdown_table(["run", "claim", "at least", "measured"], cells)},
        )
    ]
