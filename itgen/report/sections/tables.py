"""The table of every bound, for the page and as CSV, JSON and Markdown."""

import dataclasses
import json
from collections.abc import Sequence

from itgen.report.board import markdown_paragraphs, markdown_table
from itgen.report.latex import latex_tables
from itgen.report.parts import Section
from itgen.report.reading import Finished, of_kind
from itgen.report.rows import NO_BOUND, BoundRow, as_csv, claim_rows, rows_of
from itgen.report.sections.verdict import attributed, differences
from itgen.report.text import delta_text, listed
from itgen.runs.result import RunResult
from itgen.theory.bound import ESTIMATE_MEANING, KIND_MEANINGS, format_bound

_FORMAT = 1


def sections(runs: Sequence[Finished]) -> list[Section]:
    rows = [row for run in runs for row in rows_of(run)]
    claims = [row for run in runs for row in claim_rows(run)]
    notes = attributed(runs, _notes)
    mismatch = differences(of_kind(runs, RunResult))
    if mismatch:
        notes.insert(0, f"These runs differ in their {listed(mismatch)}, and are not comparable.")
    stored = {
        "format": _FORMAT,
        "comparable": not mismatch,
        "kinds": KIND_MEANINGS | {NO_BOUND: ESTIMATE_MEANING},
        "bounds": [dataclasses.asdict(row) for row in rows],
        "claims": [dataclasses.asdict(row) for row in claims],
        "notes": notes,
    }
    files = {
        "bounds.csv": as_csv(BoundRow, rows),
        "bounds.json": (json.dumps(stored, indent=2, allow_nan=False) + "\n").encode(),
        "bounds.tex": latex_tables(rows, notes, claims).encode(),
    }
    return [
        Section(
            anchor="bounds",
            title="Every bound",
            template="bounds.html",
            context={"rows": rows},
            notes=notes,
            files=files,
            cards={"bounds": f"{_markdown(rows)}\n\n{markdown_paragraphs(notes)}"},
        )
    ]


def _notes(run: Finished) -> list[str]:
    return [*run.result.notes, *(f"Warning: {text}" for text in run.result.all_warnings)]


def _markdown(rows: Sequence[BoundRow]) -> str:
    header = ["run", "bound", "kind", "certified risk", "δ", "expected gap", "nats", "conditions"]
    cells = [
        [
            row.run,
            row.bound,
            (row.kind or "unavailable") + " (vacuous)" * bool(row.vacuous),
            format_bound(row.certified_risk),
            "-" if row.delta is None else delta_text(row.delta),
            format_bound(row.expected_gap) if row.kind != NO_BOUND else f"{row.estimated_gap:.4g}",
            format_bound(row.information_nats),
            row.conditions or row.unavailable or "",
        ]
        for row in rows
    ]
    return markdown_table(header, cells)
