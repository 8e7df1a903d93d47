"""Warnings of rows that are not independent: equal, equal in part, or very close."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen import _near_copies as near
from itgen.data.identity import example_hashes, table_hashes, word_hashes
from itgen.data.lazy import LazyRows
from itgen.data.source import Column, Indices, Source
from itgen.data.text import quoted

# Columns are rarely independent, so chance gets a wide margin.
_LOG_ODDS = 8
_SHARED = "rows are also in"
_LONG_TEXT, _FEWEST_TEXTS = 24, 20
_NOTABLE_SHARE, _NOTABLE_IN_A_CLASS, _FEWEST_COPIES = 0.05, 0.25, 10


def repeat_warnings(source: Source, used: Sequence[Column], counters: Sequence[str]) -> list[str]:
    """`used` are the columns that the model reads, of which `counters` only number the rows."""
    warnings = _repeated_rows(source, used, "the columns that were left out")
    # Each copy of a row may have got a time or a number of its own.
    unstamped = [c for c in used if c.dates is None and c.name not in counters]
    if not warnings and 0 < len(unstamped) < len(used):
        stamps = "their dates and row numbers"
        warnings = [x for x in _repeated_rows(source, unstamped, stamps) if stamps in x]
    texts = [column for column in used if column.name == source.text]
    # A test row that is shared by chance must not hide what the other searches find.
    if all(_SHARED in text for text in warnings):
        warnings += _repeated_texts(source, texts) or _close_rows(source, unstamped)
    return warnings


def hidden_copies(source: Source) -> list[str]:
    """Warnings of rows that are equal but for ids and dates, or very close. It fits no encoder."""
    rows = len(source.contents)

    def is_id(column: Column) -> bool:
        measured = np.any(np.nan_to_num(column.numbers) % 1)
        return not measured and len(np.unique(table_hashes([column], rows))) == rows

    used = [column for column in source.columns if column.dates is None and not is_id(column)]
    found = _repeated_rows(source, used, "their ids and dates")
    return found or _repeated_texts(source, used) or _close_rows(source, used)


def _tells_rows_apart(column: Column, rows: Indices, *, free_text: bool) -> bool:
    numbers = column.numbers[rows]
    if free_text:
        numbers = column.all_words().codes[rows]
    return len(np.unique(numbers[~np.isnan(numbers)])) > 0.9 * len(rows)


def _is_crowded(numbers: NDArray[Any]) -> bool:
    """Whether values are neighbours on a grid about as often as they are equal, as by chance."""
    known = numbers[np.isfinite(numbers)]
    gaps = np.diff(np.unique(known))
    repeated = 1 - (len(gaps) + 1) / max(1, len(known))
    return len(gaps) > 1 and np.mean(gaps < 1.5 * gaps.min()) > max(repeated / 2, 3 / len(gaps))


def _too_fine_for_chance(used: Sequence[Column], distinct: Indices, count: int) -> bool:
    """Whether chance, in many coarse columns together, explains far too few of the repeats."""
    log_chance = 0.0
    for column in used:
        counts = np.unique(
            table_hashes([column], len(column.numbers))[distinct], return_counts=True
        )[1]
        log_chance += np.log(np.square(counts / len(distinct)).sum())
    return log_chance + 2 * np.log(count) < np.log(count - len(distinct)) - _LOG_ODDS


def _copies(source: Source, hashes: NDArray[np.uint64], rows: Indices, noun: str) -> str | None:
    """So many of so many `rows`, if they repeat notably: in all, or in one class.

    A class's recall rests on its own rows alone, however few of all rows those are.
    """
    if source.groups is not None:  # Copies within a group do no harm, since it is the example.
        rows = rows[np.unique((hashes + word_hashes(source.groups))[rows], return_index=True)[1]]
    repeated = np.ones(len(rows), bool)
    repeated[np.unique(hashes[rows], return_index=True)[1]] = False
    if repeated.sum() > _NOTABLE_SHARE * len(rows):
        return f"{repeated.sum():,} of {len(rows):,} {noun}"
    labels = source.labels.codes[rows]
    counts, sizes = np.bincount(labels, repeated).astype(int), np.bincount(labels)
    for code in np.flatnonzero((counts >= _FEWEST_COPIES) & (counts > _NOTABLE_IN_A_CLASS * sizes)):
        name = quoted(source.labels.values[int(code)])
        return f"{counts[code]:,} of {sizes[code]:,} {noun} of {name}"
    return None


def _repeated_rows(source: Source, used: Sequence[Column], unused: str) -> list[str]:
    count, warnings = len(source.contents) - source.held_out, []
    hashes = example_hashes(source, used)
    own, held_out = np.split(hashes, [count])
    other = "another row" if source.groups is None else "a row of another group"
    advice = (
        "Every bound assumes independent rows, so copies of one case (oversampling, a join, a "
        "file appended twice) make it false: remove those. Keep separate cases that happen to "
        "be equal, since removing them would bias the sample."
    )
    parts = np.split(np.arange(len(hashes)), [count])
    for rows, noun in zip(parts, ("rows", "test rows"), strict=True):
        if not len(rows) or not (alike := _copies(source, hashes, rows, noun)):
            continue
        distinct = rows[np.unique(hashes[rows], return_index=True)[1]]
        if whole := _copies(source, example_hashes(source), rows, noun):
            warnings.append(f"{whole} repeat {other}. {advice}")
        elif _too_fine_for_chance(used, distinct, len(rows)) or (
            len(distinct) >= 30
            and not (len(used) == 1 and _is_crowded(used[0].numbers[rows]))
            and any(
                _tells_rows_apart(column, distinct, free_text=column.name == source.text)
                for column in used
            )
        ):
            warnings.append(
                f"{alike} equal {other} but for {unused}, and in values too "
                f"fine to agree by chance. {advice}"
            )
    if source.held_out and (shared := int(np.isin(held_out, own).sum())):
        warnings.append(
            f"{shared:,} of the test file's {len(held_out):,} {_SHARED} {source.name}. "
            "Unless they are equal by chance, the test error and the held-out bound are too low: "
            "remove them from the test file."
        )
    return warnings


def _repeated_texts(source: Source, columns: Sequence[Column]) -> list[str]:
    """Sentences that turn up again, whatever the other columns hold."""
    count, warnings = len(source.contents), []
    owners = np.arange(count) if source.groups is None else source.groups.codes
    in_test_file = np.arange(count) >= count - source.held_out
    for column in columns:
        words, name = column.all_words(), quoted(column.name)
        is_long = [len(value) >= _LONG_TEXT and value.count(" ") > 2 for value in words.values]
        long = words.lookup(is_long, False, bool)
        if (distinct := len(np.unique(words.codes[long]))) <= _FEWEST_TEXTS:  # categories
            continue
        repeats = np.unique(np.stack([words.codes, owners])[:, long], axis=1).shape[1] - distinct
        shared = np.isin(words.codes[long & in_test_file], words.codes[~in_test_file]).sum()
        if shared > _NOTABLE_SHARE * source.held_out:
            warnings.append(
                f"{shared:,} of the test file's texts in {name} are also in {source.name}. If they "
                "are the same cases, the test error and the held-out bound are too low."
            )
        elif repeats > _NOTABLE_SHARE * count:
            warnings.append(
                f"{repeats:,} of {count:,} rows repeat another's text in {name}. If rows with one "
                "text belong together, as several ratings of it do, THE BOUNDS DO NOT HOLD for new "
                "texts: give each text's rows one group."
            )
    return warnings


def _close_rows(source: Source, used: Sequence[Column]) -> list[str]:
    array = source.matrix if source.images is None else source.images
    if array is None and not used:
        return []

    def read(rows: Indices) -> NDArray[Any]:
        if array is None:
            return np.stack([column.numbers[rows] for column in used], 1)
        return array[rows].reshape(len(rows), -1)

    count, classes = len(source.contents), 1 if source.regression else len(source.labels.values)
    most = near.ROWS_TO_READ if isinstance(array, LazyRows) else near.ROWS_IN_MEMORY
    rows = near.Neighbourhoods(read, count, most=most, classes=classes)
    in_test_file = np.arange(count) >= count - source.held_out
    if (share := rows.share_with_copies(in_test_file, in_test_file)) > near.NOTABLE_SHARE:
        return [
            f"About {round(share, 1):.0%} of the test file's rows have near copies in "
            f"{source.name}. If they are the same cases, rounded or measured again, the test error "
            "and the held-out bound are too low: keep each case in one file."
        ]
    owners = np.arange(count) if source.groups is None else word_hashes(source.groups)
    return near.warnings_of(
        rows.share_with_copies(owners), "rows", grouped=source.groups is not None
    )
