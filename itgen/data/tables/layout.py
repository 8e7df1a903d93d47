"""Where the table starts: titles, the header, a row of units, the first row of data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from itgen.data.tables.grid import Hints, Record
from itgen.data.tables.spellings import read_date, read_numeral
from itgen.data.text import NO_NUMBER, fold, listed, tidy

HEAD_ROWS = 200  # how many rows that are not empty the layout is read from

_MOST_ABOVE = 60
_MOST_VOTERS = 60


@dataclass(frozen=True)
class Layout:
    """`start` is the position of the first data row among the head's rows."""

    header: Record | None
    start: int
    notes: list[str]


def find_layout(head: Sequence[Record], width: int, hints: Hints, name: str) -> Layout:
    """The layout of a file whose first rows are `head`, and whose table is `width` cells wide."""
    voters = sorted({*range(min(width, _MOST_VOTERS)), *range(max(0, width - 5), width)})
    rows = [[fold(cells[i]) if i < len(cells) else "" for i in voters] for _, cells in head]
    body = _Body(rows)
    top = range(min(len(rows), _MOST_ABOVE))
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled[len(rows) // 2 :])[(len(rows) - len(rows) // 2) // 2]

    sparse = [count <= 2 and count < usual for count in filled]
    in_table = [
        i for i in top if len(head[i][1]) >= width - 1 and not (sparse[i] and body.vote(i) >= 0)
    ]
    first = in_table[0] if in_table else 0
    data = next((i for i in in_table if not sparse[i] and body.vote(i) < 0), len(top))
    header = None
    if hints.header is not False:
        named = [i for i in top[: data + 1] if _named(head[i], hints)]
        headings = [i for i in in_table if i < data and body.vote(i) > 0]
        if named:
            header = max(named, key=lambda i: filled[i])
        elif headings:
            # Group names above the header and units below it have gaps or repeats.
            header = max(headings, key=lambda i: len(set(rows[i]) - {""}))
        elif first and _could_be_names(rows[first - 1], len(voters)):
            header = first - 1  # too few names for the rows, which the reader then refuses
        else:
            counting = _counts_columns(head[first][1])
            header = first if hints.header or (counting and body.differs(first)) else None
    if header is None:
        start = first
    else:
        start = header + 1
        while start < min(header + 3, len(rows) - 1) and body.is_units(start):
            start += 1
    skipped = [next(filter(None, map(tidy, head[i][1])), "") for i in range(start) if i != header]
    notes = [f"{name}: skipped rows above the data: {listed(skipped, 3)}."] if skipped else []
    if header is None:
        notes.append(f"{name} has no header; its columns are column_0 to column_{width - 1}.")
    return Layout(None if header is None else head[header], start, notes)


def _named(record: Record, hints: Hints) -> bool:
    """Whether a row holds the target's name, or most of the names that were trained on."""
    cells = set(map(fold, record[1]))
    known = set(map(fold, hints.known_names))
    if not known:
        return hints.target is not None and fold(hints.target) in cells
    shared = cells & known
    if all(map(_is_value, shared)):
        return len(shared) >= max(2, len(known) - 1)
    return 2 * len(shared) > min(len(known), len(cells))


def _counts_columns(cells: Sequence[str]) -> bool:
    """Whether a row reads 0, 1, 2, ..., as pandas names the columns of an array."""
    inner = cells[1 if cells[0] == "" else 0 : -1]
    return len(inner) >= 3 and all(cell == str(i) for i, cell in enumerate(inner))


def _could_be_names(row: Sequence[str], width: int) -> bool:
    cells = list(filter(None, row))
    return len(cells) >= max(2, width / 2) and not any(map(_is_value, cells))


def _is_value(text: str) -> bool:
    return read_numeral(text) is not None or read_date(text) is not None


class _Body:
    """What the columns hold further down, to judge a row near the top against."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.rows = rows
        self.counts = [Counter(column) for column in zip(*rows, strict=True)]
        self.numeric: list[int] = []
        self.repeating: list[int] = []
        for position, column in enumerate(zip(*rows[len(rows) // 2 :], strict=True)):
            cells = [cell for cell in column if cell not in NO_NUMBER]
            if 2 * sum(map(_is_value, cells)) > len(cells):
                self.numeric.append(position)
            elif cells and 4 * len(set(cells)) <= len(cells):
                self.repeating.append(position)

    def _votes(self, row: int) -> tuple[list[bool], list[bool]]:
        """Whether each cell is out of place: among numbers, and among repeating words."""
        cells = self.rows[row]
        return (
            [not _is_value(cells[i]) for i in self.numeric if cells[i] not in NO_NUMBER],
            [self.counts[i][cells[i]] == 1 for i in self.repeating if cells[i]],
        )

    def vote(self, row: int) -> int:
        """Above 0 if the row looks like names, below 0 if like data."""
        numeric, repeating = self._votes(row)
        # Names may be numbers (years, wavelengths), but data has no words among its numbers.
        if sum(numeric) >= 2 and all(repeating):
            return 1
        return 2 * sum(2 * odd - 1 for odd in numeric) + sum(2 * odd - 1 for odd in repeating)

    def differs(self, row: int) -> bool:
        return self.rows.count(self.rows[row]) == 1

    def is_units(self, row: int) -> bool:
        if set(self.rows[row]) <= {"", "-", "–"}:
            return True
        numeric, repeating = self._votes(row)
        alone = len(numeric) == sum(cell not in NO_NUMBER for cell in self.rows[row]) == 1
        return (len(numeric) > 1 or alone) and all(numeric) and all(repeating)
