"""CSV, TSV and their kin."""

import codecs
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

from itgen.data.source import Indices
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

Opener = Callable[[], IO[bytes]]

_SEPARATORS = ("\t", ";", "|", ",")  # a comma is the likeliest to be part of a value
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK_BYTES = 2**22


def read(path: Path, name: str, hints: Hints) -> Grid:
    return read_delimited(lambda: path.open("rb"), name, hints)


def read_delimited(opener: Opener, name: str, hints: Hints) -> Grid:
    encoding, ends_abruptly = _encoding(opener, name, hints.encoding)

    def records(separator: str, *, strict: bool = True) -> Iterator[Record]:
        with io.TextIOWrapper(opener(), encoding, newline="") as lines:
            yield from _records(lines, separator, name, strict)

    separator, width, head = _dialect(records, name)
    check_size(name, len(head), width)
    layout = find_layout(head, width, hints, name)
    data = head[layout.start :]
    widths = {width}
    header = None
    if layout.header is not None:
        header, width, widths = _header(layout.header, data, width, name)
    notes = layout.notes
    if not encoding.startswith("utf") and hints.encoding is None:
        notes.append(f"{name} is not Unicode; it is read as {encoding} (see data.encoding).")

    table, problems = None, list[str]()
    if not data:
        table = columns_of([], width, name)
    elif separator != " ":
        with io.TextIOWrapper(opener(), encoding) as file:
            table = _read_regular(file, separator, width, data[0][0], name)
    if table is None:
        rows = (record for record in records(separator) if record[0] >= data[0][0])
        table = columns_of(_full_rows(rows, width, widths, name, notes, problems), width, name)
    grid = Grid(name, header, *table, notes, "line", separator, ends_abruptly, problems)
    return grid.without_other_rows()


def _encoding(opener: Opener, name: str, legacy: str | None) -> tuple[str, bool]:
    """The file's encoding, and whether its last line has no line end."""
    with opener() as file:
        start = file.read(4096)
    candidates = [encoding for mark, encoding in _BYTE_ORDER_MARKS if start.startswith(mark)][:1]
    if not candidates and start.count(0) > len(start) // 3:
        candidates = ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    for encoding in candidates or ["utf-8-sig", *([legacy] if legacy else ["cp1252", "latin-1"])]:
        decoder, last = codecs.getincrementaldecoder(encoding)(), "\n"
        try:
            with opener() as file:
                while block := file.read(_BLOCK_BYTES):
                    last = decoder.decode(block)[-64:] or last
        except UnicodeError:
            continue
        shown = start.decode(encoding, "ignore")
        if len(re.findall(r"[\x00-\x08\x0e-\x19]", shown)) > len(shown) // 20 + 2:
            break
        if decoder.getstate()[0] and encoding == "utf-8-sig" and start.isascii():
            continue  # a last letter in a legacy encoding
        if decoder.getstate()[0] or last.endswith("\0" * 64):
            raise InputError(f"{name} is truncated or corrupt at its end: save or copy it again")
        return encoding, not last.endswith(("\n", "\r"))
    raise InputError(
        f"{name} is not a text file{f' in {legacy}' if legacy else ''}, or it is corrupt. Save it "
        "as CSV in UTF-8, xlsx, Parquet or npz, or set data.encoding"
    )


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
            f"{name} looks like JSON or a web page, not a table: save it as CSV, xlsx or Parquet"
        )
    return separator, width, head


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
