"""The tables of every bound, and all of them together as CSV, JSON and LaTeX."""

import dataclasses
import json
from collections.abc import Sequence

from itgen.report.board import markdown_paragraphs, markdown_table
from itgen.report.exports import as_csv
from itgen.report.latex import as_document_part
from itgen.report.parts import Cell, Column, Section, Table
from itgen.report.ranking import Ranking, differences, distinct_runs, rank
from itgen.report.reading import Finished
from itgen.report.rows import NO_BOUND, BoundRow, all_rows, claim_rows
from itgen.report.sections import explanations
from itgen.report.sections.verdict import attributed, cautions
from itgen.report.text import delta_text, in_words, listed, table_bound, table_count, table_figure
from itgen.runs.result import distinct
from itgen.theory.bound import ESTIMATE_MEANING, GROUP_MEANING, KIND_MEANINGS

_FORMAT = 1
_ERRORS = ("train_error", "test_error", "measured_gap")


def sections(runs: Sequence[Finished], others: Sequence[Section] = ()) -> list[Section]:
    """`bounds.tex` also takes the tables of the `others`, which are studies and claims."""
    runs, ranking = distinct_runs(runs), rank(runs)
    rows, warnings = all_rows(runs), cautions(runs)
    notes = attributed(runs, _notes)
    # A study of the gap has its own tables, with its notes below them.
    shown = attributed(ranking.runs, lambda run: run.result.notes)
    if mismatch := differences(ranking.runs):
        unlike = (
            f"These runs differ in their {listed(mismatch)}, and are not comparable as methods."
        )
        notes, shown = [unlike, *notes], [unlike, *shown]
    single = [row for row in rows if row.runs is None]
    found = (_certificates(single, ranking), _estimates(single), _gaps(single))
    tables = [dataclasses.replace(table, cautions=warnings) for table in found if table.rows]
    missing = [table for table in [_unavailable(rows)] if table.rows]
    together = [*tables, *(table for section in others for table in section.tables), *missing]
    stored = {
        "format": _FORMAT,
        "comparable": not mismatch,
        "probability": float(ranking.confidence / 100) if ranking.searches else None,
        "kinds": KIND_MEANINGS | {NO_BOUND: ESTIMATE_MEANING},
        "bounds": [dataclasses.asdict(row) for row in rows],
        "claims": [dataclasses.asdict(row) for run in runs for row in claim_rows(run)],
        "candidates": [x for section in others for x in section.context.get("candidates", ())],
        "notes": distinct(notes, warnings),
    }
    files = {
        "bounds.csv": as_csv([dataclasses.asdict(row) for row in rows]),
        "bounds.json": (json.dumps(stored, indent=2, allow_nan=False) + "\n").encode(),
        "bounds.tex": as_document_part(_cautioned_once(together), shown).encode(),
    }
    return [
        Section(
            anchor="bounds",
            title="Every bound" if tables or missing else "Files",
            tables=[*tables, *missing],
            notes=shown,
            files=files,
            offer="All results in one file",
            cards={"bounds": _card(rows, distinct(notes, warnings))},
        )
    ]


def _notes(run: Finished) -> list[str]:
    return [GROUP_MEANING] * run.result.task.grouped + list(run.result.notes)


def _cautioned_once(tables: Sequence[Table]) -> list[Table]:
    said: set[str] = set()
    kept = []
    for table in tables:
        new = [text for text in table.cautions if text not in said]
        kept.append(dataclasses.replace(table, cautions=new))
        said.update(new)
    return kept


def _certificates(every: Sequence[BoundRow], ranking: Ranking) -> Table:
    tasks = {run.label: number for number, task in enumerate(ranking.tasks) for run in task}
    rows = sorted((x for x in every if x.rank), key=lambda row: (tasks[row.run], row.rank))
    capped = any(row.cap for row in rows)
    risk = "its mean capped error" if capped else "its share of errors"
    caption = f"Each bounds the risk of its own predictor, {risk} on new examples. "
    if grouped := [run.label for run in ranking.runs if run.result.task.grouped]:
        which = "" if len(grouped) == len(ranking.runs) else f" for {listed(grouped)}"
        caption += f"An example is a group of rows{which}, and each group counts once. "
    if not ranking.confidence:
        caption += "Each holds with probability 1 − δ, but only if it was not picked by its result."
    elif ranking.size == 1:
        caption += f"The probability is at least {ranking.confidence:f}%."
    else:
        caption += f"All hold together with probability at least {ranking.confidence:f}%."
    caption += " Runs on different tasks are ranked apart." * (len(ranking.tasks) > 1)
    caption += " The measured gap is the test error minus the training error."
    columns = [
        Column("Rank and run" if len(rows) > 1 else "Run", "name"),
        Column("Certified risk", "main", short="Risk ≤"),
        *(Column("δ"), Column("n")),
        *(Column("Training error", short="Train"), Column("Test error", short="Test")),
        *(Column("Measured gap", short="Gap"), Column("KL (nats)", short="Nats")),
        Column("Conditions", "remark"),
    ]

    def name(row: BoundRow) -> str:
        further = f", {(row.title or '').lower()}" * (row.bound != "certificate")
        return f"{row.rank}. " * (len(rows) > 1) + row.run + further

    cells: list[list[str | Cell]] = [
        [
            name(row),
            Cell(table_bound(row.certified_risk), vacuous=bool(row.vacuous)),
            *(delta_text(row.delta or 0), table_count(row.n)),
            *(table_figure(getattr(row, key)) for key in _ERRORS),
            table_bound(row.information_nats),
            row.conditions or "",
        ]
        for row in rows
    ]
    keys = ("rank", "certified_risk", "vacuous", "delta", "n", *_ERRORS, "information_nats")
    return Table(
        name="certificates",
        title="Certificates, tightest first" if len(rows) > 1 else "Certificate",
        caption=caption,
        columns=columns,
        rows=cells,
        records=[row.record(*keys, "cap", "candidates", "settings") for row in rows],
        tone="certificates",
        notes=[_best_candidate(x) for x in rows if x.settings and x.bound == "certificate"],
    )


def _best_candidate(row: BoundRow) -> str:
    settings = (f"{key} = {in_words(x)}" for key, x in json.loads(str(row.settings)).items())
    return f"{row.run} stands for its best candidate, which has {'; '.join(settings)}."


def _estimates(every: Sequence[BoundRow]) -> Table:
    rows = [row for row in every if row.kind == NO_BOUND]
    keys = ("estimated_risk", "test_error", "estimated_gap", "measured_gap")
    titles = ("Test error", "Estimated gap", "Measured gap")
    return Table(
        name="estimates",
        title="Leave-one-out estimates of the risk",
        caption="These are no bounds, and may fall on either side of the truth. Each training row "
        "is weighted by how likely the run would have been without it, so no test rows are needed.",
        columns=[Column("Run", "name"), Column("Estimated risk", "main"), *map(Column, titles)],
        rows=[
            [Cell(row.run, key=row.bound), *(table_figure(getattr(row, key)) for key in keys)]
            for row in rows
        ],
        records=[row.record(*keys) for row in rows],
    )


def _gaps(every: Sequence[BoundRow]) -> Table:
    rows = [row for row in every if row.kind not in ("certificate", NO_BOUND, None)]
    runs = list(dict.fromkeys(row.run for row in rows))
    rows.sort(key=lambda row: (runs.index(row.run), row.expected_gap or 0))
    named = len({row.run for row in every}) > 1
    columns = [
        Column("Bound", "name"),
        *[Column("Run", "group")] * named,
        Column("Kind", "short"),
        Column("Expected gap, at most", "main", short="Gap ≤"),
        *(Column("Measured gap", short="Meas. gap"), Column("Estimated risk", short="Est. risk")),
        *explanations.information_columns(rows),
        Column("Conditions", "remark"),
    ]
    cells: list[list[str | Cell]] = [
        [
            Cell(row.title or row.bound, key=row.bound),
            *[row.run] * named,
            str(row.kind).replace("_", " "),
            Cell(table_bound(row.expected_gap), vacuous=bool(row.vacuous)),
            *(table_figure(row.measured_gap), table_bound(row.estimated_risk)),
            *explanations.information_cells(row, rows),
            row.conditions or "",
        ]
        for row in rows
    ]
    keys = ("kind", "expected_gap", "vacuous", "measured_gap", "estimated_risk", "n")
    return Table(
        name="gaps",
        title="Mutual information bounds on the expected gap",
        caption="Each limits the risk minus the training error on average over training sets, and "
        "certifies no single model. An a priori bound follows from the settings alone. An estimate "
        "is one run's measurement of a quantity whose average is a bound. The measured gap is that "
        "run's test error minus its training error.",
        columns=columns,
        rows=cells,
        records=[row.record(*keys, "information_nats", "information_kind") for row in rows],
        tone="gaps",
        notes=[
            *explanations.on_measured_gap(rows),
            *explanations.on_estimated_risk(rows),
            *explanations.on_cmi(rows),
        ],
    )


def _unavailable(every: Sequence[BoundRow]) -> Table:
    """Each reason once, with all the bounds and runs that it concerns."""
    rows = [row for row in every if row.kind is None]
    bounds: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        bounds.setdefault((row.run, row.unavailable or ""), []).append(row.title or row.bound)
    runs: dict[tuple[str, str], list[str]] = {}
    for (run, why), titles in bounds.items():
        runs.setdefault(("; ".join(titles), why), []).append(run)
    named = len({row.run for row in every}) > 1
    return Table(
        name="unavailable",
        title="Unavailable bounds",
        caption="The conditions of these bounds and estimates were not met, so they have no value.",
        columns=[Column("Bounds", "name"), *[Column("Run", "text")] * named, Column("Why", "text")],
        rows=[[titles, *[_few(who)] * named, why] for (titles, why), who in runs.items()],
        records=[
            {key: getattr(row, key) for key in ("run", "bound", "title", "unavailable")}
            for row in rows
        ],
    )


def _few(labels: Sequence[str]) -> str:
    return listed(labels if len(labels) <= 6 else [*labels[:5], f"{len(labels) - 5:,} more"])


def _card(every: Sequence[BoundRow], notes: Sequence[str]) -> str:
    rows = [row for row in every if row.kind is not None]
    header = ["run", "bound", "kind", "certified risk", "δ", "expected gap", "measured gap", "nats"]
    cells = [
        [
            *(row.run, row.bound, str(row.kind) + " (vacuous)" * bool(row.vacuous)),
            table_bound(row.certified_risk),
            "–" if row.delta is None else delta_text(row.delta),
            table_figure(row.estimated_gap)
            if row.kind == NO_BOUND
            else table_bound(row.expected_gap),
            *(table_figure(row.measured_gap), table_bound(row.information_nats)),
        ]
        for row in rows
    ]
    conditions = [f"{x.run}, {x.bound}: {x.conditions}." for x in rows if x.kind == "certificate"]
    missing = [f"Unavailable: {', '.join(map(str, row))}." for row in _unavailable(every).rows]
    texts = markdown_paragraphs([*conditions, *missing, *notes])
    return f"{markdown_table(header, cells)}\n\n{texts}"
