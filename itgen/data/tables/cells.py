"""From a grid's text to numbers, dates and words.

A cell is read by itself. Only a spelling that has two meanings (1,234 or 01/02/2024) consults
the rest of the file, to recover what the writer meant; where nothing shows it, the column gets a
`problem`. Plain numbers are converted by Arrow, and other spellings once for each distinct value.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from itgen.data.source import Column, Words
from itgen.data.tables.grid import Grid, Hints, may_contain
from itgen.data.tables.spellings import (
    AMBIGUOUS,
    ORDERS,
    UNIX_EPOCH,
    OpenDate,
    possible_orders,
    read_date,
    read_numeral,
)
from itgen.data.text import as_written, fold, quoted, tidy

_DIGITS = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"
_MARKS = {"point": ".", "comma": ","}
_TICKS_A_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


@dataclass
class _Cells:
    """A column on its way: `rest` holds the folded text of the cells that are no number yet."""

    name: str
    numbers: NDArray[np.float64]
    rest: Words | None = None
    spelled: Words | None = None
    dates: NDArray[np.bool_] | None = None
    marks: set[str] = field(default_factory=set)
    ambiguous: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    open_dates: dict[int, OpenDate] = field(default_factory=dict)
    orders: list[str] = field(default_factory=list)
    problem: str | None = None

    def settle(self, values: Mapping[int, float], *, dates: bool = False) -> None:
        """Give a number to the cells whose text has one of these codes."""
        if self.rest is None or not values:
            return
        table = np.full(len(self.rest.values) + 1, np.nan)
        table[list(values)] = list(values.values())
        found = table[self.rest.codes]
        rows = ~np.isnan(found)
        self.numbers[rows] = found[rows]
        self.rest.codes[rows] = -1
        if dates:
            self.dates = rows if self.dates is None else self.dates | rows


def read_columns(grid: Grid, hints: Hints) -> list[Column]:
    """The grid's columns. Its cells are released one by one, so that memory stays bounded."""
    columns = []
    for position, name in enumerate(grid.names):
        columns.append(_read(name, grid.cells[position]))
        grid.cells[position] = None
        if len(grid.lines) > 100_000:
            pa.default_memory_pool().release_unused()
    marks = set().union(*(column.marks for column in columns))
    orders = {column.orders[0] for column in columns if len(column.orders) == 1}
    return [
        _finished(
            column,
            _settle_decimal(column, marks, grid, hints),
            _settle_order(column, orders, grid.where, hints),
        )
        for column in columns
    ]


def spellings(cells: Any, clean: Callable[[str], str] = tidy) -> Words:
    """A column's text, with each distinct value passed through `clean`. Empty cells are no text."""
    if not _is_text(cells.type):
        cells = cells.cast(pa.string())
    encoded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode()
    codes = encoded.indices.fill_null(-1).to_numpy()
    return Words(codes, encoded.dictionary.to_pylist()).cleaned(clean)


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _read(name: str, cells: Any) -> _Cells:
    kind = cells.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return _Cells(name, _floats(cells))
    if pa.types.is_duration(kind):
        return _Cells(name, _floats(cells.cast(pa.int64())) / _TICKS_A_DAY[kind.unit])
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        stamps = cells if pa.types.is_timestamp(kind) else cells.cast(pa.timestamp("ms"))
        days = _floats(stamps.cast(pa.int64())) / _TICKS_A_DAY[stamps.type.unit] + UNIX_EPOCH
        return _Cells(name, days, dates=~np.isnan(days))
    try:
        text = cells if _is_text(kind) else cells.cast(pa.large_string())
    except pa.ArrowException:
        problem = (
            f"column {quoted(name)} holds values of type {quoted(str(kind))}, which are not "
            "numbers, text or dates: list it in data.drop"
        )
        return _Cells(name, np.full(len(cells), np.nan), problem=problem)
    return _read_text(name, pc.utf8_trim_whitespace(text))


def _floats(cells: Any) -> NDArray[np.float64]:
    return np.array(cells.cast(pa.float64(), safe=False).to_numpy(), np.float64)


def _mask(flags: Any) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False).to_numpy(), bool)


def _read_text(name: str, text: Any) -> _Cells:
    nothing = pa.scalar(None, text.type)
    try:
        _floats(text[:100])
        column = _Cells(name, _floats(text))
        digits = text
    except pa.ArrowInvalid:
        plain = pc.match_substring_regex(text, _DIGITS)
        digits = pc.if_else(plain, text, nothing)
        column = _Cells(name, _floats(pc.replace_substring(digits, ",", ".")))
        column.spelled = spellings(pc.if_else(plain, nothing, text), as_written)
        column.rest = column.spelled.cleaned(fold)
    _note_marks(column, digits)
    if column.rest is not None:
        _read_other_spellings(column, column.rest)
    return column


def _note_marks(column: _Cells, digits: Any) -> None:
    """Which decimal marks these plain numbers show, and which of the cells are ambiguous."""
    marks = {mark: sign for mark, sign in _MARKS.items() if may_contain(digits, sign.encode())}
    if len(marks) == 1 and not (column.rest and column.rest.values):
        # One unambiguous cell settles such a column, and most have one near the top.
        top = _mask(pc.match_substring(digits[:200], *marks.values()))
        if np.any(top & ~_mask(pc.match_substring_regex(digits[:200], AMBIGUOUS))):
            column.marks.update(marks)
            return
    for mark, sign in marks.items():
        rows = _mask(pc.match_substring(digits, sign))
        ambiguous = rows & _mask(pc.match_substring_regex(digits, AMBIGUOUS))
        if ambiguous.any():
            column.ambiguous[mark] = ambiguous
        if np.any(rows & ~ambiguous):
            column.marks.add(mark)


def _read_other_spellings(column: _Cells, rest: Words) -> None:
    numbers, dates = {}, {}
    ambiguous: dict[str, list[int]] = {}
    for code, text in enumerate(rest.values):
        if (numeral := read_numeral(text)) is not None:
            numbers[code] = numeral.value
            if numeral.mark and numeral.ambiguous:
                ambiguous.setdefault(numeral.mark, []).append(code)
            elif numeral.mark:
                column.marks.add(numeral.mark)
        elif isinstance(date := read_date(text), OpenDate):
            column.open_dates[code] = date
        elif date is not None:
            dates[code] = date
    for mark, codes in ambiguous.items():
        column.ambiguous[mark] = np.isin(rest.codes, codes) | column.ambiguous.get(mark, False)
    column.settle(numbers)
    column.settle(dates, dates=True)
    if column.open_dates:
        column.orders = possible_orders(column.open_dates)


def _settle_decimal(column: _Cells, in_file: set[str], grid: Grid, hints: Hints) -> str | None:
    """The column's decimal mark. Ambiguous cells with the other mark become thousands."""
    shown = column.marks or (in_file if column.ambiguous else set())
    if not column.marks and grid.separator == "," and set(column.ambiguous) == {"point"}:
        shown = {"point"}
    decimal = hints.decimal or (next(iter(shown)) if len(shown) == 1 else None)
    if decimal is None and column.ambiguous and not shown:
        decimal = _assumed_decimal(column, grid, hints)
    for mark, rows in column.ambiguous.items():
        if decimal is None:
            row = int(rows.argmax())
            value = column.numbers[row]
            text = f"{value:.3f}".replace(".", "," if mark == "comma" else ".")
            column.problem = (
                f"{grid.where(row)}: '{text}' in column {quoted(column.name)} may be {value:g} or "
                f"{1000 * value:g}. Set data.decimal to point or comma, or save the numbers with "
                "a decimal point and no separator of thousands"
            )
        elif mark != decimal:
            column.numbers[rows] = np.round(column.numbers[rows] * 1000, 6)
    return decimal


def _assumed_decimal(column: _Cells, grid: Grid, hints: Hints) -> str | None:
    """The decimal mark of a file that shows none, where custom leaves little doubt."""
    usual = {";": "comma", ",": "point"}.get(grid.separator)
    before = hints.known_decimals.get(column.name)
    if before and (usual in (None, before) or grid.separator == hints.known_separator):
        return before
    (mark, rows), *others = column.ambiguous.items()
    if mark == "point" and not others and usual != "comma":
        return "point"
    # Among counts with a separator of thousands, some would be below a thousand.
    throughout = rows.sum() >= max(20, np.isfinite(column.numbers).sum())
    if others or not (usual == "point" or (usual == "comma" and throughout)):
        return None
    decimal = "point" if usual == "point" else mark
    grid.notes.append(
        f"{grid.name}: the decimal mark of column {quoted(column.name)} is taken to be a "
        f"{decimal} (see data.decimal)."
    )
    return decimal


def _settle_order(
    column: _Cells, in_file: set[str], where: Callable[[int], str], hints: Hints
) -> str | None:
    """The column's order of day, month and year, which then gives its open dates a value."""
    if column.rest is None or not column.open_dates:
        return None
    orders = [hints.date_order] if hints.date_order else column.orders
    for evidence in (in_file, {hints.known_orders.get(column.name)}):
        if len(agreed := [order for order in orders if order in evidence]) == 1:
            orders = agreed
    days = {code: date.days(orders[0]) for code, date in column.open_dates.items()}
    rivals = orders[1:] or ORDERS
    doubtful = [
        code
        for code, date in column.open_dates.items()
        if (len(orders) > 1 or math.isnan(days[code]))
        and any(not math.isnan(other := date.days(o)) and other != days[code] for o in rivals)
    ]
    if doubtful:
        row = int(np.isin(column.rest.codes, doubtful).argmax())
        cause = f"can be read as {' or '.join(orders)}"
        if len(orders) == 1:
            cause = f"is no date in the order {orders[0]}"
        column.problem = (
            f"{where(row)}: {quoted(column.rest.values[column.rest.codes[row]])} in column "
            f"{quoted(column.name)} {cause}. Set data.date_order, write all dates as 2024-01-31, "
            "or list the column in data.categorical if these are no dates"
        )
    column.settle(days, dates=True)
    return orders[0]


def _finished(column: _Cells, decimal: str | None, order: str | None) -> Column:
    words = column.rest
    if words is not None:
        used = np.flatnonzero(words.counts()).tolist()
        moved = np.full(len(words.values) + 1, -1, np.int32)
        moved[used] = np.arange(len(used))
        words = Words(moved[words.codes], [words.values[i] for i in used]) if len(used) else None
    spelled = None if words is None else column.spelled
    return Column(
        column.name, column.numbers, words, column.dates, column.problem, decimal, order, spelled
    )
