"""Delimited files with a column of free text, whose quotes and commas are mostly the text's own."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from itgen.data.tables.grid import Grid, Hints, Record, columns_of, is_blank
from itgen.data.text import fold, tidy

Lines = Callable[[], IO[str]]

_WRAPPED = re.compile(r'"((?:[^"]|"")*+)"')
_LONGEST_CELL = 2**31 - 1
_REGULAR_SHARE = 0.9


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """Python's csv module stops at a cell of 131,072 letters."""
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def tabbed_width(lines: Lines) -> int | None:
    """The number of cells of a file of tabs, if no quote in it guards a tab or a line break.

    Most such files are written with no quoting at all. To read one as CSV would join all the lines
    from a text that opens a quote to one that closes it.
    """
    widths, quoting = Counter[int](), set()
    with lines() as file:
        for line in filter(str.strip, file):
            widths[width := line.count("\t") + 1] += 1
            if '"' in line:
                quoting.add(width)
    tabbed = [entry for entry in widths.most_common(2) if entry[0] > 1]
    if not tabbed or 2 * tabbed[0][1] < widths.total() or quoting - {tabbed[0][0]}:
        return None
    return tabbed[0][0]


def tabbed_records(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if not is_blank(cells := line.rstrip("\r\n").split("\t")):
            yield number, list(map(_unwrapped, cells))


def _unwrapped(cell: str) -> str:
    wrapped = _WRAPPED.fullmatch(cell.strip())
    return wrapped[1].replace('""', '"') if wrapped else cell


def texts_alone(lines: Lines, name: str, hints: Hints) -> Grid | None:
    """New rows for a model that reads only text, if the file has no other column."""
    with lines() as file:
        plain = [(n, [line.rstrip("\r\n")]) for n, line in enumerate(file, 1) if line.strip()]
    column = fold(hints.text or "")
    named = bool(plain) and fold(_unwrapped(plain[0][1][0])) == column
    if not named and (not plain or _is_table(lines, plain[0][1][0], name, hints)):
        return None
    rows = [(number, [_unwrapped(cells[0])]) for number, cells in plain]
    if not _is_txt(name):
        with contextlib.suppress(csv.Error), lines() as file:
            reader, start, parsed = csv.reader(file, strict=True), 1, []
            for cells in reader:
                parsed += [(start, cells)] * bool(tidy("".join(cells)) or cells == [""])
                start = reader.line_num + 1
            rows = parsed if all(len(cells) == 1 for _, cells in parsed) else rows
    cells, numbers = columns_of(rows[named:], 1, name)
    return Grid(
        name, [str(hints.text)] if named else None, cells, numbers, unit="line", separator=","
    )


def _is_table(lines: Lines, first: str, name: str, hints: Hints) -> bool:
    """Whether the file has the text's name among others, or equally many cells in each row."""
    if fold(hints.text or "") in {fold(_unwrapped(x)) for x in re.split(r"[\t;|,]", first)}:
        return True
    # In a txt file, commas are the text's own.
    others = {hints.known_separator} & set(";|") if _is_txt(name) else ";|,"
    for separator in ("\t", *others):
        with lines() as file:
            rows = csv.reader(file, delimiter=separator)
            widths = Counter(len(row) for row in rows if not is_blank(row))
        if any(width > 1 and n > _REGULAR_SHARE * widths.total() for width, n in widths.items()):
            return True
    return tabbed_width(lines) is not None


def _is_txt(name: str) -> bool:
    return ".txt" in name.lower()
