"""How one column becomes inputs. Everything here is fitted on the reserved rows alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data import limits
from itgen.data.config import RULES
from itgen.data.source import Column, Indices
from itgen.data.text import NO_NUMBER, listed, natural_order, number_key, quoted
from itgen.errors import InputError

Floats = NDArray[np.float64]

KNEE = 4.0  # in median deviations: 2.7 standard deviations of a normal column
_LEAST_DEVIATION = 1.0  # so that the rare values of a near-constant column don't swamp a row
_RAREST_SHARE = 0.002
_FEWEST_STRANGERS, _STRANGERS_SHARE = 10, 0.1
_FEW_VALUES = 12
_ROWS_WITH_EVERY_GAP = 100
_BOOLEANS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"), ("0", "1"))
_TRUTHS = {"false": 0.0, "true": 1.0}
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|no|nr)\.?$|^id[\W_]|^unnamed)|[a-z](Id|ID)$"
    r"|^(?i:#|index|idx|serial|(row|record|sample|serial)[\W_]?(id|number|num)?)$"
)
# Short codes and genotypes. In other words, and in these answers, letter case is an accident.
_CASED = re.compile(r"[^\W\d_]{1,2}|(([^\W\d_])[/|]?\2[ _;,-]?)+")
_ANSWERS = NO_NUMBER | {"y", "n", "t", "f", "m", "w", "no", "ja", "ok", "on"}
_FEWEST_MIXED_WORDS = 3  # fewer are taken for slips
_JOINED_NAME = re.compile(
    r"(?i)(passenger|patient|subject|customer|user|employee|student|member|order|item|product)id$"
)
_WITH_UNIT = re.compile(r"[+-]?[0-9][0-9.,]* ?([^\s0-9][^0-9]{0,7}[23]?)")


@dataclass(frozen=True, kw_only=True)
class NumberFeature:
    """x ↦ (squash((x − median)/spread) − mean)/deviation, with the median for a missing x.

    `squash` is the identity up to ±4 and logarithmic beyond, which tames heavy tails and can be
    undone. With `flags_missing`, a second input is 1 where x is missing.
    """

    column: str
    kind: str
    median: float
    spread: float
    mean: float
    deviation: float
    flags_missing: bool

    @property
    def names(self) -> tuple[str, ...]:
        return (self.column, f"{self.column} is missing")[: 1 + self.flags_missing]

    def with_booleans_as_numbers(self, column: Column) -> Column:
        """A column of 0 and 1 may come back as False and True."""
        words, numbers = column.all_words(), column.numbers
        was_binary = self.kind == "number" and self.median in (0, 1) and self.spread == 1
        is_binary = set(_real_words(column)) <= _TRUTHS.keys()
        if not (was_binary and len(column.word_rows()) and is_binary):
            return column
        truths = words.lookup([_TRUTHS.get(word, np.nan) for word in words.values], np.nan, float)
        return Column(column.name, np.where(np.isnan(truths), numbers, truths))

    def write(self, column: Column, out: NDArray[np.float32]) -> None:
        missing = np.isnan(column.numbers)
        squashed = _squash(np.where(missing, self.median, column.numbers), self.median, self.spread)
        out[:, 0] = (squashed - self.mean) / self.deviation
        if self.flags_missing:
            out[:, 1] = missing

    def original(self, encoded: Floats) -> Floats:
        squashed = encoded * self.deviation + self.mean
        inner = np.clip(squashed, -KNEE, KNEE)
        units = inner + np.sign(squashed) * np.expm1(np.abs(squashed - inner))
        return units * self.spread + self.median


@dataclass(frozen=True, kw_only=True)
class CategoryFeature:
    """One input for each listed value, and all zeros for any other. An empty cell is ''.

    Values are compared as written if `exact`, and otherwise with their case and digits folded.
    """

    column: str
    kind: str
    categories: tuple[str, ...]
    exact: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.column} = {value or '(empty)'}" for value in self.categories)

    def positions(self, column: Column) -> Indices:
        codes, keys = _category_keys(column, self.exact)
        index = {key: position for position, key in enumerate(self.categories)}
        if self.kind == "boolean":
            for synonyms in zip(*_BOOLEANS, strict=True):
                index |= dict.fromkeys(synonyms, max(index.get(word, -1) for word in synonyms))
        return np.array([index.get(key, -1) for key in keys], np.int64)[codes]

    def common_stranger(self, column: Column) -> int | None:
        """The first row of an unlisted value that so many rows have that it should be listed."""
        codes, unlisted = _category_keys(column, self.exact)[0], self.positions(column) < 0
        counts = np.bincount(codes[unlisted], minlength=1)
        common = counts.max() >= max(_FEWEST_STRANGERS, _STRANGERS_SHARE * len(codes))
        return int((codes == counts.argmax()).argmax()) if common else None

    def respelled_gaps(self, column: Column) -> list[str]:
        """Categories such as 'none' that the column lacks, while it has gaps of another kind."""
        codes, keys = _category_keys(column, self.exact)
        seen, trained = (
            {key for key in own if key.casefold() in NO_NUMBER}
            for own in ([keys[code] for code in np.unique(codes)], self.categories)
        )
        merged = "" in seen and len(codes) >= _ROWS_WITH_EVERY_GAP
        return sorted(trained - seen) if seen - trained or merged else []

    def write(self, column: Column, out: NDArray[np.float32]) -> None:
        positions = self.positions(column)
        rows = np.flatnonzero(positions >= 0)
        out[rows, positions[rows]] = 1


Feature = NumberFeature | CategoryFeature


def fit_feature(reserved: Column, *, categorical: bool, rules: int = RULES) -> Feature | str:
    """The feature for a column of which `reserved` holds the reserved rows, or why it has none."""
    names = [_IDENTIFIER_NAME, _JOINED_NAME]
    if rules == 1:
        reserved, names = replace(reserved, spelled=None), names[:1]
    numbers = reserved.numbers[np.isfinite(reserved.numbers)].astype(np.float64)
    words = Counter(reserved.all_words().codes[reserved.word_rows()].tolist())
    distinct = len(np.unique(numbers))
    # A few numbers beside words, as in 2, 3, 4, "5 or more", are categories.
    numeric = len(numbers) > words.total() and (not words or distinct > _FEW_VALUES)
    if categorical or (not numeric and (words or not len(numbers))):
        return _fit_categories(reserved, categorical)
    dated = reserved.dates is not None and 2 * reserved.dates.sum() > len(numbers)
    if not dated and np.all(numbers == np.floor(numbers)):
        named = distinct == len(numbers) >= 5 and any(x.search(reserved.name) for x in names)
        # Such as ticket numbers, some with a prefix.
        coded = len(words) >= max(2, 0.75 * words.total()) and distinct >= 0.75 * len(numbers)
        if named or (coded and not _one_unit(_real_words(reserved))):
            return "an identifier"
    if distinct == 1 and len(numbers) == len(reserved.numbers):
        return "constant in the reserved rows"
    return _fit_numbers(reserved, numbers, "date" if dated else "number")


def _fit_numbers(reserved: Column, numbers: Floats, kind: str) -> NumberFeature:
    median = float(np.quantile(numbers, 0.5, method="lower"))
    # Leaving out the zeros keeps a scale for a column that mostly holds one value.
    distances = np.abs(numbers[numbers != median] / 2 - median / 2)
    spread = min(2 * float(np.median(distances)), 1e308) if distances.any() else 1.0
    squashed = _squash(numbers, median, spread or 1.0)
    return NumberFeature(
        column=reserved.name,
        kind=kind,
        median=median,
        spread=spread or 1.0,
        mean=float(squashed.mean()),
        deviation=max(float(squashed.std()), _LEAST_DEVIATION),
        flags_missing=len(numbers) < len(reserved.numbers),
    )


def _fit_categories(reserved: Column, declared: bool) -> CategoryFeature | str:
    exact = any(declared or _case_tells(key) for key in merged_spellings(reserved))
    codes, keys = _category_keys(reserved, exact)
    counts = Counter(keys[code] for code in codes)
    if len(counts) == 1:
        return f"{'empty' if '' in counts else 'constant'} in the reserved rows"
    filled = {key: count for key, count in counts.items() if key.casefold() not in NO_NUMBER}
    if not declared and len(filled) > _FEW_VALUES and _one_unit(list(filled)):
        raise InputError(
            f"column {quoted(reserved.name)} holds numbers with a unit ({listed(filled, 3)}): "
            "remove the unit from the cells, or list the column in data.categorical or data.drop"
        )
    if not declared and len(filled) >= max(5, 0.9 * sum(filled.values())):
        return "an identifier or free text"
    limits.check_limit(
        len(counts),
        limits.CATEGORIES,
        f"categories in column {quoted(reserved.name)}",
        "Group them, or list the column in data.drop",
    )
    kept = [key for key, count in counts.items() if count >= _RAREST_SHARE * len(codes)]
    if not kept:
        return "no value is common"
    return CategoryFeature(
        column=reserved.name,
        kind="boolean" if tuple(sorted(filled)) in _BOOLEANS and not exact else "category",
        categories=tuple(sorted(kept, key=natural_order)),
        exact=exact,
    )


def _one_unit(words: list[str]) -> bool:
    units = {match and match[1] for match in map(_WITH_UNIT.fullmatch, words)}
    return len(units) == 1 and None not in units


def _case_tells(key: str) -> bool:
    return key not in _ANSWERS and bool(_CASED.fullmatch(key))


def merged_spellings(column: Column) -> dict[str, list[str]]:
    """The folded words that the column writes in several ways, with those ways."""
    words, written = column.all_words(), column.as_written()
    ways = defaultdict(list)
    for code, row in zip(*np.unique(written.codes, return_index=True), strict=True):
        if code >= 0:
            ways[words.values[words.codes[row]]].append(written.values[code])
    return {key: sorted(ways[key]) for key in ways.keys() - NO_NUMBER if len(ways[key]) > 1}


def mixes_in_words(feature: Feature, column: Column) -> bool:
    """Whether the words among a column's numbers belong there, and may count as missing."""
    words = _real_words(column) if feature.kind == "number" else []
    return len(words) >= _FEWEST_MIXED_WORDS and not (len(set(words)) > 2 and _one_unit(words))


def cell_problems(
    feature: Feature, column: Column, where: Callable[[int], str], mixed: bool
) -> Iterator[str]:
    """The kinds of cell that `feature` would misread, each at its first row."""
    if column.problem is not None:
        yield column.problem
    if isinstance(feature, CategoryFeature) or column.problem is not None:
        return
    name = quoted(column.name)
    if len(rows := np.flatnonzero(np.isinf(column.numbers))):
        yield (
            f"{where(int(rows[0]))}: column {name} holds an infinite value ({len(rows):,} in all). "
            "Replace it by a number or an empty cell, or list the column in data.drop"
        )
    if not mixed and len(rows := column.word_rows()):
        words = list(dict.fromkeys(_real_words(column)))
        others = f": {listed(words, 5)}" if len(words) > 1 else ""
        yield (
            f"{where(int(rows[0]))}: {quoted(words[0])} is not a {feature.kind}, as the rest of "
            f"column {name} is ({len(rows):,} such in all{others}). Correct it, list the value in "
            "data.missing, or list the column in data.categorical or data.drop"
        )
    dates = column.all_dates()
    if feature.kind == "date" and dates.any():
        rows = np.flatnonzero(~dates & ~np.isnan(column.numbers))
        if len(rows):
            yield (
                f"{where(int(rows[0]))}: column {name} holds dates, but here the number "
                f"{column.numbers[rows[0]]:g}. Write it as a date, such as 2024-01-31"
            )


def _squash(values: NDArray[Any], median: float, spread: float) -> Floats:
    with np.errstate(over="ignore"):
        units = np.clip((values.astype(np.float64) - median) / spread, -1e300, 1e300)
    inner = np.clip(units, -KNEE, KNEE)
    return inner + np.sign(units) * np.log1p(np.abs(units - inner))


def _real_words(column: Column) -> list[str]:
    words = column.all_words()
    return [words.values[code] for code in words.codes[column.word_rows()].tolist()]


def _category_keys(column: Column, exact: bool) -> tuple[Indices, list[str]]:
    """Every cell as text: codes, and the keys that they point to."""
    words = column.as_written() if exact else column.all_words()
    codes = words.codes.astype(np.int64) + 1
    present = ~np.isnan(column.numbers)
    values, positions = np.unique(column.numbers[present], return_inverse=True)
    codes[present] = positions + 1 + len(words.values)
    return codes, ["", *words.values, *(number_key(float(value)) for value in values)]
