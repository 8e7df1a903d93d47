"""Excel workbooks."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import openpyxl

from itgen.data.tables.grid import Grid, Hints, Record, check_size, columns_of, is_blank
from itgen.data.tables.layout import HEAD_ROWS, find_layout
from itgen.data.tables.spellings import AMBIGUOUS
from itgen.data.text import find_name, fold, listed, quoted, tidy
from itgen.errors import InputError

_TABLE_ROWS = 20  # a sheet with fewer is taken for notes, if another has more


def read(path: Path, name: str, hints: Hints) -> Grid:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet = _choose_sheet(book.worksheets, name, hints)
        head = _head(sheet)
        if not head:
            raise InputError(f"{name}: sheet {quoted(sheet.title)} is empty. Export it again")
        width = max(len(cells) for _, cells in head)
        check_size(name, len(head), width)
        layout = find_layout(list(_padded(head, width, name)), width, hints, name)
        rows = _padded(itertools.islice(_records(sheet), layout.start, None), width, name)
        cells, lines = columns_of(rows, width, name)
    if len(book.worksheets) > 1:
        layout.notes.insert(0, f"{name}: read the sheet {quoted(sheet.title)}.")
    header = None if layout.header is None else list(map(tidy, layout.header[1]))
    return Grid(name, header, cells, lines, layout.notes).without_other_rows()


def _choose_sheet(sheets: list[Any], name: str, hints: Hints) -> Any:
    titles = [sheet.title for sheet in sheets]
    # A file of new rows need not have the sheet that was trained on.
    if hints.sheet is not None and (hints.sheet in titles or not hints.known_names):
        return sheets[find_name(hints.sheet, titles, "data.sheet", "sheet")]
    sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    if len(sheets) == 1:
        return sheets[0]
    heads = [(sheet, _head(sheet)) for sheet in sheets]
    wanted = set(map(fold, hints.known_names or [hints.target or ""])) - {""}
    named = [
        (sheet, head)
        for sheet, head in heads
        if any(2 * len(wanted & set(map(fold, cells))) > len(wanted) for _, cells in head[:20])
    ]
    heads = named or heads
    tables = [sheet for sheet, head in heads if sum(len(r) > 1 for _, r in head) >= _TABLE_ROWS]
    if hints.known_names and len(named) > 1:
        tables = [sheet for sheet, _ in named]
    if len(tables) > 1:
        raise InputError(
            f"{name} has tables on several sheets, {listed(sheet.title for sheet in tables)}: "
            "name one in data.sheet, or save it as a file of its own"
        )
    return tables[0] if tables else max(heads, key=lambda x: sum(len(r) for _, r in x[1]))[0]


def _head(sheet: Any) -> list[Record]:
    return list(itertools.islice(_records(sheet), HEAD_ROWS))


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state a size that is too small
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        # A formatted cell far to the right pads its row with thousands of empty ones.
        cells = list(map(_text, values[: _filled_width(values)]))
        if not is_blank(cells):
            while not cells[-1].strip():
                cells.pop()
            yield line, cells


def _filled_width(values: Sequence[Any]) -> int:
    filled = (k for k, value in enumerate(values, 1) if value is not None)
    return max(itertools.islice(filled, len(values) - values.count(None)), default=0)


def _padded(records: Iterable[Record], width: int, name: str) -> Iterator[Record]:
    for line, cells in records:
        if len(cells) > width:
            raise InputError(
                f"{name}, row {line}: {quoted(cells[-1])} stands to the right of the table. "
                "Delete it, or give its column a name"
            )
        yield line, cells + [""] * (width - len(cells))


def _text(value: Any) -> str:
    """A cell in a spelling that has one meaning."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    if isinstance(value, float):
        text = str(int(value)) if value.is_integer() else repr(value)
        return text + "0" if re.match(AMBIGUOUS, text) else text
    return str(value)
