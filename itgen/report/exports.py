"""A table as files: CSV at full precision, and LaTeX as the page shows it."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from itgen._spreadsheets import as_cell
from itgen.report.latex import as_document_part
from itgen.report.parts import Table
from itgen.report.text import visible


def as_csv(records: Sequence[Mapping[str, Any]]) -> bytes:
    """A line for each record, below the keys of the first."""

    def cell(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        return as_cell(visible(value)) if isinstance(value, str) else value

    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(map(cell, keys := list(records[0]) if records else []))
    writer.writerows([cell(record[key]) for key in keys] for record in records)
    return buffer.getvalue().encode()


def table_files(table: Table) -> dict[str, bytes]:
    return {
        f"tables/{table.name}.tex": as_document_part([table]).encode(),
        f"tables/{table.name}.csv": as_csv(table.records),
    }
