"""A file's cells in named columns, before they are read as values."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itgen.data import limits
from itgen.data.config import RULES
from itgen.data.source import Indices, unnamed
from itgen.data.tables.spellings import AMBIGUOUS
from itgen.data.text import counted, fold, quoted, tidy
from itgen.errors import InputError

Record = tuple[int, list[str]]  # the line on which a row starts, and its cells

USUAL_TARGETS = ("label", "target", "class")
_BLOCK_CELLS = 500_000
_TOTALS = frozenset({"total", "totals", "grand total", "sum", "summe", "gesamt"})


@dataclass(frozen=True, kw_only=True)
class Hints:
    """The config's options for reading, and what is known from the file that was trained on.

    Attributes:
        text: the column of free text. With `text_alone`, no other column is needed.
    """

    header: bool | None = None
    target: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    rules: int = RULES
    text: str | None = None
    text_alone: bool = False
    known_names: Sequence[str] = ()
    known_separator: str = ""
    known_decimals: Mapping[str, str] = field(default_factory=dict)
    known_orders: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Grid:
    """`cells` holds one Arrow array a column, and `lines` each row's place in the file.

    Attributes:
        problems: rows that could not be read and were skipped; whoever reads the rest refuses them.
        target, nominal: the column of labels, and columns' values, where the format names them.
    """

    name: str
    header: list[str] | None
    cells: list[Any]
    lines: Indices
    notes: list[str] = field(default_factory=list)
    unit: str = "row"
    separator: str = ""
    ends_abruptly: bool = False
    problems: list[str] = field(default_factory=list)
    target: str | None = None
    nominal: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        if self.header is None:
            return unnamed(len(self.cells))
        return [name or f"unnamed_{position}" for position, name in enumerate(self.header)]

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}"

    def keep_columns(self, positions: Sequence[int]) -> None:
        self.cells = [self.cells[position] for position in positions]
        if self.header is not None:
            self.header = [self.header[position] for position in positions]

    def keep_rows(self, rows: Indices) -> None:
        if len(rows) < len(self.lines):
            self.lines = self.lines[rows]
            kept = np.zeros(len(self.cells[0]), bool)
            kept[rows] = True
            for position, cells in enumerate(self.cells):
                self.cells[position] = cells.filter(pa.array(kept))

    def filled_columns(self) -> list[int]:
        """All but the empty columns that have no name. Without a header only the ends can go."""
        kept = [
            position
            for position, cells in enumerate(self.cells)
            if (self.header is not None and self.header[position])
            or not (_blank(cells[:100]).all() and _blank(cells).all())
        ]
        return kept if self.header is not None or not kept else list(range(kept[0], kept[-1] + 1))

    def without_other_rows(self) -> "Grid":
        """Drop empty rows, repeats of the header, and a closing row of totals."""
        kept = np.ones(len(self.lines), bool)
        kept[_rows_equal_to(self, [""] * len(self.cells))] = False
        if self.header is not None and not all(name.isdigit() for name in self.header if name):
            repeats = _rows_equal_to(self, self.header)
            kept[repeats] = False
            if len(repeats):
                self.notes.append(
                    f"{self.name}: skipped {counted(len(repeats), 'repeated header')}."
                )
        rows = np.flatnonzero(kept)
        if len(rows) > 2 and len(self.cells) > 1:
            last = ((cells, cells[int(rows[-1])].as_py().strip()) for cells in self.cells)
            cells, text = next(pair for pair in last if pair[1])
            if fold(text).rstrip(":") in _TOTALS and _equal(cells, text).sum() == 1:
                self.notes.append(f"{self.where(rows[-1])}: skipped the row of totals.")
                rows = rows[:-1]
        self.keep_rows(rows)
        return self


def columns_of(rows: Iterable[Record], width: int, name: str) -> tuple[list[Any], Indices]:
    """Arrow columns and line numbers from rows of `width` cells, a block at a time."""
    chunks: list[list[Any]] = [[] for _ in range(width)]
    lines = [np.zeros(0, np.int64)]
    count, rest = 0, iter(rows)
    while block := list(itertools.islice(rest, max(64, _BLOCK_CELLS // width))):
        count += len(block)
        check_size(name, count, width)
        lines.append(np.array([line for line, _ in block], np.int64))
        for chunk, cells in zip(chunks, zip(*(row for _, row in block), strict=True), strict=True):
            chunk.append(pa.array(cells, pa.string()))
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks], np.concatenate(lines)


def typed_grid(name: str, titles: Sequence[str], cells: Sequence[Any]) -> Grid:
    """The grid of Arrow columns of any type."""
    columns = [part for pair in zip(titles, cells, strict=True) for part in _flattened(*pair, name)]
    rows = len(cells[0]) if cells else 0
    check_size(name, rows, len(columns))
    return Grid(name, [x for x, _ in columns], [x for _, x in columns], np.arange(1, rows + 1))


def _flattened(title: str, cells: Any, name: str) -> list[tuple[str, Any]]:
    """One column, or one for each entry of a column of equally long lists (an embedding)."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        if isinstance(kind.value_type, pa.BaseExtensionType):  # such as the bins of pandas.cut
            return [(title, pa.chunked_array([[*map(_cell_text, cells.to_pylist())]], pa.string()))]
        return [(title, cells.cast(kind.value_type))]
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = pc.unique(pc.list_value_length(cells)).drop_null().to_pylist()
        if len(lengths) == 1 and lengths[0]:
            check_size(name, len(cells), lengths[0])
            return [(f"{title}_{i}", pc.list_element(cells, i)) for i in range(lengths[0])]
    return [(title, cells)]


def arrow_column(values: Any) -> Any:
    """Values as a column: in their own type, or as text if they have several."""
    if isinstance(values, pa.ChunkedArray):
        return values
    try:
        cells = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        cells = pa.array(list(map(_cell_text, values)), pa.string())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _cell_text(value: Any) -> str | None:
    if value is None or (text := str(value)) in ("nan", "<NA>", "NaT"):
        return None
    # A further zero keeps 1.234 from being taken for 1234.
    return text + "0" if isinstance(value, float) and re.match(AMBIGUOUS, text) else text


def check_size(name: str, rows: int, columns: int) -> None:
    limits.check_limit(columns, limits.COLUMNS, f"columns in {name}", "Save fewer columns")
    limits.check_limit(rows * columns, limits.VALUES, f"values in {name}", "Save a random sample")


def may_contain(cells: Any, *parts: bytes) -> bool:
    """False only if no cell of a text column has one of `parts`. Far quicker than Arrow's test."""
    texts = (buffer.to_pybytes() for chunk in cells.chunks if (buffer := chunk.buffers()[2]))
    return any(part in text for text in texts for part in parts)


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def _blank(cells: Any) -> Any:
    if not pa.types.is_string(cells.type):
        return cells.is_null().to_numpy()
    return _equal(cells, "")


def _equal(cells: Any, text: str) -> Any:
    return pc.equal(pc.utf8_trim_whitespace(cells), text).fill_null(False).to_numpy()


def _rows_equal_to(grid: Grid, texts: Sequence[str]) -> Indices:
    same = np.ones(len(grid.lines), bool)
    for cells, text in zip(grid.cells, texts, strict=True):
        if same.any():
            same &= _equal(cells, text)
    return np.flatnonzero(same)


def check_names(grid: Grid) -> None:
    seen = set()
    for name in map(tidy, grid.names):
        if name in seen:
            raise InputError(
                f"{grid.name} has two columns named {quoted(name)}: rename one, or set "
                "data.header=false if that row is data"
            )
        seen.add(name)
