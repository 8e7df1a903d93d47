"""Data as it was read, before anything is decided about features or classes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data.lazy import LazyRows
from itgen.data.text import NO_NUMBER, value_key

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Words:
    """A column of text, stored as codes into its distinct values. Code -1 is no text."""

    codes: NDArray[np.int32]
    values: Sequence[str]

    @functools.cached_property
    def keys(self) -> list[str]:
        """The `value_key` of each value."""
        return [value_key(text) for text in self.values]

    def cleaned(self, clean: Callable[[str], str]) -> "Words":
        """Each value passed through `clean`. One that comes out empty is no text."""
        index: dict[str, int] = {}
        moved = [index.setdefault(x, len(index)) if x else -1 for x in map(clean, self.values)]
        return Words(self.lookup(moved, -1, np.int32), list(index))

    def lookup(self, table: Sequence[Any], otherwise: Any, dtype: Any) -> NDArray[Any]:
        """For each row, the entry of `table` for its value."""
        return np.array([*table, otherwise], dtype=dtype)[self.codes]

    def counts(self) -> Indices:
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def take(self, rows: Indices) -> "Words":
        return Words(self.codes[rows], self.values)

    def followed_by(self, other: "Words") -> "Words":
        index = {value: code for code, value in enumerate(self.values)}
        moved = [index.setdefault(value, len(index)) for value in other.values]
        return Words(np.concatenate([self.codes, other.lookup(moved, -1, np.int32)]), list(index))


@dataclass(frozen=True)
class Column:
    """Each cell is a number, a word or empty, judged by itself; the column has no type yet.

    A date is its number of days since 30 December 1899, as in spreadsheets, and is marked in
    `dates`. Words are folded, and `spelled` has them as written. `problem` is raised only if the
    column turns out to be used.
    """

    name: str
    numbers: NDArray[Any]
    words: Words | None = None
    dates: NDArray[np.bool_] | None = None
    problem: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    spelled: Words | None = None

    def take(self, rows: Indices) -> "Column":
        return replace(
            self,
            numbers=self.numbers[rows],
            words=None if self.words is None else self.words.take(rows),
            dates=None if self.dates is None else self.dates[rows],
            spelled=None if self.spelled is None else self.spelled.take(rows),
        )

    def followed_by(self, other: "Column") -> "Column":
        words = spelled = dates = None
        if self.words is not None or other.words is not None:
            words = self.all_words().followed_by(other.all_words())
            spelled = self.as_written().followed_by(other.as_written())
        if self.dates is not None or other.dates is not None:
            dates = np.concatenate([self.all_dates(), other.all_dates()])
        numbers = np.concatenate([self.numbers, other.numbers])
        problem = self.problem or other.problem
        return replace(
            self, numbers=numbers, words=words, spelled=spelled, dates=dates, problem=problem
        )

    def without(self, missing: Sequence[object]) -> "Column":
        """This column with empty cells in place of the `missing` values."""
        keys = {value_key(str(value)) for value in missing}
        numbers, words = self.numbers, self.words
        for key in keys:
            with contextlib.suppress(ValueError):
                numbers = np.where(numbers == float(key), np.nan, numbers)
                if float(key) % 1 > 0:  # It may have passed through single precision.
                    numbers = np.where(numbers == float(np.float32(key)), np.nan, numbers)
        if keys and words is not None:
            gone = words.lookup([word in keys for word in words.values], False, bool)
            words = Words(np.where(gone, np.int32(-1), words.codes), words.values)
        return replace(self, numbers=numbers, words=words)

    def all_words(self) -> Words:
        return self.words or Words(np.full(len(self.numbers), -1, np.int32), [])

    def as_written(self) -> Words:
        words = self.all_words()
        if self.spelled is None:
            return words
        return Words(
            np.where(words.codes < 0, words.codes, self.spelled.codes), self.spelled.values
        )

    def word_rows(self) -> Indices:
        """The rows that hold a word, other than one for a missing number."""
        if self.words is None:
            return np.zeros(0, np.int64)
        real = [word not in NO_NUMBER for word in self.words.values]
        return np.flatnonzero(self.words.lookup(real, False, bool))

    def all_dates(self) -> NDArray[np.bool_]:
        return np.zeros(len(self.numbers), bool) if self.dates is None else self.dates


def numbered(row: int) -> str:
    return f"row {row + 1}"


@dataclass(kw_only=True)
class Source:
    """Labelled rows: a table's `columns`, `images` shaped (N, C, H, W), or a `matrix` on disk.

    The last `held_out` rows come from a test file. `contents` holds a hash of each row that
    depends on that row alone. `layout` names all the file's columns in order, the target too.

    Attributes:
        numbers: the target again, read as numbers.
        classes: of a built-in set. `listed_classes` and `categorical` are from a file's header.
        group, groups: the name of the column of groups, which is not in `columns`, and its cells.
        text: the name of the column of free text, which is in `columns`.
        resized: whether the images come from files of any size.
        lines: the number, or the image's file, by which `where` names each row of the first file;
            by default from 1.
        problems: what reading found wrong and skipped. A split refuses these with its own.
        resolved: settings as they must be stored.
    """

    name: str
    labels: Words
    contents: NDArray[np.uint64]
    columns: list[Column] = field(default_factory=list)
    images: NDArray[Any] | LazyRows | None = None
    matrix: LazyRows | None = None
    numbers: Column | None = None
    regression: bool = False
    text: str | None = None
    resized: bool = False
    group: str | None = None
    groups: Words | None = None
    brightest: float | None = None
    target: str = "label"
    layout: tuple[str, ...] = ()
    separator: str = ""
    held_out: int = 0
    classes: tuple[str, ...] | None = None
    listed_classes: tuple[str, ...] = ()
    categorical: set[str] = field(default_factory=set)
    reserved: int | None = None
    test_size: int | None = None
    where: Callable[[int], str] = numbered
    lines: NDArray[Any] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    resolved: dict[str, Any] = field(default_factory=dict)

    @property
    def spelling(self) -> dict[str, Any]:
        """How this file spelled its values, for another file that is too short to show it."""
        return {
            "known_separator": self.separator,
            "known_decimals": {c.name: c.decimal for c in self.columns if c.decimal},
            "known_orders": {c.name: c.date_order for c in self.columns if c.date_order},
            **({} if self.text is None else {"text": self.text}),
        }


def array_columns(array: NDArray[Any], names: Sequence[str] | None = None) -> list[Column]:
    """The columns of a matrix of numbers, by default named as those of a table with no header."""
    exact = np.result_type(array.dtype, np.float32)
    names, columns = names or unnamed(array.shape[1]), np.ascontiguousarray(array.T, exact)
    return [Column(name, values) for name, values in zip(names, columns, strict=True)]


def unnamed(count: int) -> list[str]:
    return [f"column_{position}" for position in range(count)]
