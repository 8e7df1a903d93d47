"""CSV, TSV and their kin."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from itgen.data.readers.opening import Opener, find_encoding, open_bytes
from itgen.data.source import Indices
from itgen.data.tables import free_text
from itgen.data.tables.grid import (
    Grid,
    Hints,
    Record,
    check_size,
    columns_of,
    is_blank,
    may_contain,
)
from itgen.data.tables.layout import HEAD_ROWS, find_layout
from itgen.data.text import counted, quoted, tidy
from itgen.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")  # a comma is the likeliest to be part of a value
_BLOCK_BYTES = 2**22


def read(path: Path, name: str, hints: Hints) -> Grid:
    with contextlib.nullcontext() if hints.text is None else free_text.long_cells():
        return read_delimited(lambda: open_bytes(path), name, hints)


def read_delimited(opener: Opener, name: str, hints: Hints) -> Grid:
    encoding, ends_abruptly = find_encoding(opener, name, hints.encoding)

    def lines() -> IO[str]:
        return io.TextIOWrapper(opener(), encoding, newline="")

    if hints.text_alone and (alone := free_text.texts_alone(lines, name, hints)):
        return alone
    tabbed = None if hints.text is None else free_text.tabbed_width(lines)

    def records(separator: str, *, strict: bool = True) -> Iterator[Record]:
        with lines() as file:
            yield from (
                free_text.tabbed_records(file)
                if tabbed
                else _records(file, separator, name, strict)
            )

    if tabbed:
        separator, width, head = "\t", tabbed, list(itertools.islice(records("\t"), HEAD_ROWS))
    else:
        separator, width, head = _dialect(records, name)
    check_size(name, len(head), width)
    layout = find_layout(head, width, hints, name)
    data = head[layout.start :]
    widths = {width}
    header = None
    notes = layout.notes
    row_names = False
    if layout.header is not None:
        line, names = layout.header
        if len(names) == width - 1 and data:
            with io.TextIOWrapper(opener(), encoding) as file:
                first = next(itertools.islice(file, data[0][0] - 1, None))
            row_names = _are_row_names(data, first, separator)
        header, width, widths = _header((line, [""] * row_names + names), data, width, name)
    if not encoding.startswith("utf") and hints.encoding is None:
        notes.append(f"{name} is not Unicode; it is read as {encoding} (see data.encoding).")

    table, problems = None, list[str]()
    if not data:
        table = columns_of([], width, name)
    elif separator != " " and not tabbed:
        with io.TextIOWrapper(opener(), encoding) as file:
            table = _read_regular(file, separator, width, data[0][0], name)
    if table is None:
        rows = (record for record in records(separator) if record[0] >= data[0][0])
        table = columns_of(_full_rows(rows, width, widths, name, notes, problems), width, name)
    grid = Grid(name, header, *table, notes, "line", separator, ends_abruptly, problems)
    if row_names:
        grid.keep_columns(range(1, width))
        notes.append(f"{name}: left out the first field of each row, as R's row names.")
    return grid.without_other_rows()


def _records(lines: Iterable[str], separator: str, name: str, strict: bool) -> Iterator[Record]:
    """The rows that are not empty."""
    # A space after a closing quote is common, and would fail the strict reader.
    padded = re.compile(f'" +(?={re.escape(separator)}|\r|\n|$)' if separator != " " else "$^")
    cleaned = (padded.sub('"', line) if '" ' in line else line for line in lines)
    if separator == " ":
        cleaned = (line.strip().replace("\t", " ") + "\n" for line in lines)
    reader = csv.reader(cleaned, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if not is_blank(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{name}, line {line}: a quote is not closed where its cell ends, or the file is "
                f'truncated ({error}). Close the quote, and write a quote inside a cell as ""'
            ) from None


def _dialect(records: Callable[..., Iterator[Record]], name: str) -> tuple[str, int, list[Record]]:
    """The separator that cuts the most rows into equally many cells, that number, and the rows."""
    found: list[tuple[float, str, int, list[Record]]] = []
    for separator in (*_SEPARATORS, " "):
        head = list(itertools.islice(records(separator, strict=False), HEAD_ROWS + 1))
        if head and head[0][1][0].lower().startswith("sep="):
            del head[0]
        widths = Counter(len(cells) for _, cells in reversed(head) if len(cells) > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        share = count / max(1, len(head))
        if separator != " " or share > 0.9 > 2 * max(entry[0] for entry in found):
            found.append((share, separator, width, head))
    share, separator, width, head = max(found, key=lambda entry: entry[0])
    if share < 0.25:
        separator, width = ",", 1
        head = list(itertools.islice(records(separator), HEAD_ROWS))
    if not head:
        raise InputError(f"{name} is empty: export it again")
    if head[0][1][0].lstrip().startswith(("{", "[{", "<!", "<?xml", "<html")):
        raise InputError(
            f"{name} looks like JSON or a web page, not a table: save it as CSV, or as "
            "JSON Lines with one object on each line"
        )
    return separator, width, head


def _are_row_names(data: list[Record], first_line: str, separator: str) -> bool:
    """Whether rows one field longer than the header begin with their names, as R writes them.

    A separator inside each row's last value would make them as long, so it takes more to tell.
    """
    names = [cells[0] for _, cells in data]
    if len(set(names)) < len(names) or not any(cells[-1].strip() for _, cells in data):
        return False
    numbered = names == [str(row) for row in range(1, len(names) + 1)]
    quoted_number = bool(re.match(r'"[0-9]+"', first_line))
    if separator in ",;":
        return quoted_number or (separator == ";" and first_line.startswith('"'))
    return numbered or first_line.startswith('"') or separator == "\t"


def _header(
    record: Record, data: list[Record], width: int, name: str
) -> tuple[list[str], int, set[int]]:
    """The names, the table's width, and the widths that a row may have.

    Either the header or the rows may end in a separator that the other lacks.
    """
    line, names = record[0], [tidy(cell) for cell in record[1]]
    names[0] = names[0].removeprefix("# ")
    if names[0] == "#" and len(names) == width + 1:  # as numpy.savetxt writes it
        del names[0]
    if is_blank(names[width:]) and (
        len(names) >= width or all(is_blank(cells[len(names) :]) for _, cells in data)
    ):
        return (names + [""] * width)[:width], width, {width, min(len(names), width)}
    raise InputError(
        f"{name}, line {line}: the header has {counted(len(names), 'name')}, but most rows have "
        f"{counted(width, 'field')}. Give every column one name (in R, row.names=FALSE), and put "
        "values that contain the separator (a decimal comma, say) in quotes"
    )


def _read_regular(
    file: IO[str], separator: str, width: int, first: int, name: str
) -> tuple[list[Any], Indices] | None:
    """The fast way, by Arrow, for a file with one full row on each line; otherwise None."""
    names = [str(position) for position in range(width)]
    options = (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=2**30, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    for _ in range(first - 1):
        file.readline()
    blocks, rows = [], 0
    while text := file.read(_BLOCK_BYTES * (1 + width // 500)) + file.readline():
        # A copy that Arrow owns: its reading thread can abort Python at exit if it holds ours.
        copy = pa.BufferOutputStream()
        copy.write(text.encode())
        try:
            block = pyarrow.csv.read_csv(pa.BufferReader(copy.getvalue()), *options)
        except pa.ArrowInvalid:
            return None
        if '"' in text and any(map(_misquoted, block.columns)):
            return None
        blocks.append(block)
        check_size(name, rows := rows + len(block), width)
    return pa.concat_tables(blocks).columns, np.arange(first, first + rows)


def _misquoted(cells: Any) -> bool:
    """Arrow takes an unclosed quote, and a quote after a space, without complaint."""
    return may_contain(cells, b"\n") or (
        may_contain(cells, b'"') and pc.any(pc.match_substring_regex(cells, '^ +"')).as_py()
    )


def _full_rows(
    records: Iterable[Record],
    width: int,
    widths: set[int],
    name: str,
    notes: list[str],
    problems: list[str],
) -> Iterator[Record]:
    """Rows of `width` cells. Comments, and notes below an empty line at the end, are skipped."""
    comments, previous = 0, 0
    footer: list[Record] = []
    ragged: dict[bool, tuple[Record, list[int]]] = {}
    for line, cells in records:
        if len(cells) in widths and not footer:
            yield line, cells + [""] * (width - len(cells))
        elif cells[0].startswith(("#", "```", "\x1a")) and 2 * len(cells) <= width:
            comments += 1
        elif len(cells) == 1 and (footer or line > previous + 1) and len(footer) < 20:
            footer.append((line, cells))
        else:
            full = len(cells) in widths
            for odd in footer + [(line, cells)] * (not full):
                ragged.setdefault(len(odd[1]) > width, (odd, []))[1].append(odd[0])
            footer = []
            if full:
                yield line, cells + [""] * (width - len(cells))
        previous = line
    problems += [_ragged(first, lines, width, name) for first, lines in ragged.values()]
    if comments or footer:
        notes.append(f"{name}: skipped {counted(comments + len(footer), 'line')} of comment.")


def _ragged(record: Record, lines: list[int], width: int, name: str) -> str:
    """About the first of these `lines`, which all have too many fields or all too few."""
    line, cells = record
    fix, amiss = "If the file is truncated, copy it again; else complete or delete the line", "few"
    if len(cells) > width:
        fix, amiss = "Put values that contain the separator in quotes", "many"
    shown = ", ".join(map(str, lines[:10])) + ", ..." * (len(lines) > 10)
    others = f" In all, {len(lines):,} lines have too {amiss}: {shown}." if len(lines) > 1 else ""
    return (
        f"{name}, line {line} has {counted(len(cells), 'field')} where the other rows have "
        f"{width} (it starts with {quoted(cells[0])}).{others} {fix}"
    )
