"""Recall and precision: what is certified of each, beside what was measured."""

import dataclasses
from collections.abc import Sequence

from itgen.report.board import markdown_table
from itgen.report.exports import as_csv
from itgen.report.parts import Cell, Column, Section, Table
from itgen.report.ranking import rank
from itgen.report.reading import Finished
from itgen.report.rows import claim_rows
from itgen.report.sections.verdict import cautions
from itgen.report.text import delta_text, percent, percent_floor, table_count

_MEANING = (
    "Recall is the share of a class's new examples that are predicted as that class. Precision is "
    "the share of the predictions of a class that are right. n counts the certified examples that "
    "a claim speaks of, so a rare class has a wide margin."
)
_GROUPED = (
    " With groups, each share is taken within a group and averaged over the groups that have such "
    "a row."
)
_RANDOMIZED = (
    " For PAC-Bayes they are those of a classifier drawn from the posterior, afresh for each "
    "example."
)


def sections(runs: Sequence[Finished]) -> list[Section]:
    ranking = rank(runs)
    claiming = [run for run in ranking.runs if run.result.claims]
    if not claiming:
        return []
    rows = [row for run in claiming for row in claim_rows(run)]
    claims = list(dict.fromkeys(row.claim for row in rows))
    rows.sort(key=lambda row: claims.index(row.claim))
    named = len(ranking.runs) > 1
    title = "The claims of one run hold together with its certified error, with probability 1 − δ"
    if ranking.confidence:
        errors = "the certified errors" if named else "its certified error"
        title = f"With probability {ranking.confidence:f}%, all these claims hold together"
        title += f" with {errors}"
    table = Table(
        name="claims",
        title=title,
        caption=_MEANING
        + _GROUPED * any(run.result.task.grouped for run in claiming)
        + _RANDOMIZED * any(run.result.trained_by.randomized for run in claiming),
        columns=[
            Column("Claim", "name"),
            *[Column("Run", "text")] * named,
            Column("Certified", "main"),
            Column("Measured on test rows", short="Test"),
            Column("On training rows", short="Train"),
            *(Column("n"), Column("δ")),
        ],
        rows=[
            [
                row.claim,
                *[row.run] * named,
                Cell(f"≥ {percent_floor(row.at_least)}", vacuous=row.vacuous),
                *(percent(row.measured), percent(row.train)),
                *(table_count(row.n), delta_text(row.delta)),
            ]
            for row in rows
        ],
        records=[dataclasses.asdict(row) for row in rows],
        tone="certificates",
        cautions=cautions(runs),
    )
    cells = [[x.run, x.claim, percent_floor(x.at_least), percent(x.measured)] for x in rows]
    return [
        Section(
            anchor="claims",
            title="Recall and precision",
            tables=[table],
            files={"claims.csv": as_csv(table.records)},
            cards={"claims": markdown_table(["run", "claim", "at least", "measured"], cells)},
        )
    ]
