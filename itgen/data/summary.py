"""What was read, in words, and what looks wrong with it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen import _near_copies as near
from itgen.data.config import DataConfig
from itgen.data.encoding.encoder import Encoder
from itgen.data.encoding.features import CategoryFeature, Feature, merged_spellings
from itgen.data.encoding.fitting import Fitted, pixel_range
from itgen.data.identity import example_hashes, table_hashes, word_hashes
from itgen.data.lazy import LazyRows
from itgen.data.source import Column, Indices, Source
from itgen.data.text import counted, listed, printable, quoted

_MOST_LINES = 40
# Columns are rarely independent, so chance gets a wide margin.
_LOG_ODDS = 10
_INDEX_NAME = re.compile(r"(?i)unnamed\W*_?\d*|index|level_0")
_FEWEST_COUNTED, _MOSTLY, _ONE_WAY = 20, 0.75, 0.9
_NOTABLE_SHARE, _NOTABLE_IN_A_CLASS, _FEWEST_COPIES = 0.05, 0.25, 10


def describe(
    source: Source,
    config: DataConfig,
    sizes: Sequence[int],
    fitted: Fitted,
    classes: Sequence[str],
    targets: NDArray[Any],
    warnings: Sequence[str],
) -> str:
    """`sizes` are the numbers of training, test and reserved rows."""
    encoder, unused = fitted.encoder, len(targets) - sum(sizes)
    lines = [
        f"Data: {source.name}, {counted(len(targets), 'row')}: {sizes[0]:,} to train on, "
        f"{sizes[1]:,} to test{' (from the test file)' if source.held_out else ''}, "
        f"{sizes[2]:,} reserved for preprocessing{f', {unused:,} unused' if unused else ''}",
        f"Target: {printable(source.target)}, {_target(classes, targets)}",
    ]
    if source.groups is not None:
        lines.append(
            f"Groups: by {printable(source.group or 'the given groups')}, {config.train_size:,} to "
            f"train on, {config.test_size or 0:,} to test, {config.reserved:,} reserved"
        )
    if encoder.image_shape:
        lines.append(
            f"Inputs: images of {'x'.join(map(str, encoder.image_shape))}, with "
            f"{encoder.darkest:g} to {encoder.brightest:g} scaled to [0, 1]"
        )
    elif not encoder.features:
        lines.append(f"Inputs: the text of {quoted(str(encoder.text))}")
    else:
        text = "" if encoder.text is None else f", and the text of {quoted(encoder.text)}"
        lines.append(
            f"Inputs: {counted(len(encoder.feature_names) - bool(text), 'feature')} from "
            f"{counted(len(encoder.features), 'column')}{text}"
        )
        lines += _column_lines(fitted.columns, encoder)
    lines += [f"Dropped, {why}: {listed(names)}" for why, names in _grouped(fitted.dropped).items()]
    lines += [f"Note: {note}" for note in source.notes]
    return "\n".join(lines + [f"Warning: {warning}" for warning in warnings])


def _target(classes: Sequence[str], targets: NDArray[Any]) -> str:
    if not classes:
        return f"a number from {np.nanmin(targets):.7g} to {np.nanmax(targets):.7g} (regression)"
    counts = np.bincount(targets + 1, minlength=len(classes) + 1)[1:]
    shown = [f"{printable(name)} ({count:,})" for name, count in zip(classes, counts, strict=True)]
    return f"{len(classes):,} classes: {', '.join(shown[:20])}{', ...' if len(shown) > 20 else ''}"


def _grouped(values: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, value in values.items():
        groups[value].append(name)
    return groups


def _column_lines(read: Sequence[Column], encoder: Encoder) -> list[str]:
    features = {feature.column: feature for feature in encoder.features}
    columns = [column for column in read if column.name in features]
    kinds = _grouped({column.name: features[column.name].kind for column in columns})
    if len(columns) > (_MOST_LINES if len(kinds) > 1 else _MOST_LINES // 2):
        return [f"  {kind} ({len(names):,}): {listed(names)}" for kind, names in kinds.items()]
    width = max(len(printable(column.name, 30)) for column in columns)
    return [
        f"  {printable(column.name, 30):{width}}  {_column_type(features[column.name], column)}"
        for column in columns
    ]


def _column_type(feature: Feature, column: Column) -> str:
    if isinstance(feature, CategoryFeature):
        others = int(np.sum(feature.positions(column) < 0))
        rest = f"; {counted(others, 'row')} with a rarer value" if others else ""
        return f"{feature.kind}: {listed(feature.categories, 3)}{rest}"
    missing = int(np.isnan(column.numbers).sum())
    ends = [float(np.nanmin(column.numbers)), float(np.nanmax(column.numbers))]
    low, high = (_date(end) if feature.kind == "date" else f"{end:.7g}" for end in ends)
    return f"{feature.kind}: {low} to {high}{f'; {missing:,} missing' if missing else ''}"


def _date(days: float) -> str:
    return str(np.datetime64("1899-12-30") + np.timedelta64(int(np.clip(days, -1e7, 1e7)), "D"))


def data_warnings(source: Source, fitted: Fitted) -> list[str]:
    if source.classes is not None:
        return []
    encoder, dropped = fitted.encoder, fitted.dropped
    used = [column for column in source.columns if column.name not in dropped]
    rows = len(source.contents) - source.held_out
    counters = [column.name for column in used if _counts_rows(column, rows)]
    warnings = _repeated_rows(source, used, "the columns that were left out")
    # Each copy of a row may have got a time or a number of its own.
    unstamped = [c for c in used if c.dates is None and c.name not in counters]
    if not warnings and 0 < len(unstamped) < len(used):
        stamps = "their dates and row numbers"
        warnings = [x for x in _repeated_rows(source, unstamped, stamps) if stamps in x]
    warnings = warnings or _close_rows(source, unstamped)
    used = [column for column in used if column.name != source.text]
    warnings += _merged_values(source, encoder, used)
    if names := [name for name, why in dropped.items() if "identifier" in why]:
        warnings.append(
            f"Left out as identifiers or free text, since their values hardly repeat: "
            f"{listed(names)}. List a column in data.drop to confirm this, or in data.categorical "
            "to keep it."
        )
    kinds = {feature.column: feature.kind for feature in encoder.features}
    if names := [c.name for c in used if kinds[c.name] == "category" and _mostly_numbers(c)]:
        warnings.append(
            f"Read as categories, since words stand among their numbers: {listed(names)}. Correct "
            "the words or list them in data.missing, or confirm this in data.categorical."
        )
    warnings += [
        f"Column {quoted(column.name)} counts the rows, like an identifier. It can give away the "
        "labels of a sorted file and says nothing about new rows: list it in data.drop."
        for column in used
        if column.name in counters
    ]
    if source.images is not None and source.brightest is None:
        low, high = pixel_range(source.images)
        margin = _NOTABLE_SHARE * (encoder.brightest - encoder.darkest)
        if low < encoder.darkest - margin or high > encoder.brightest + margin:
            warnings.append(
                f"Pixels run from {low:g} to {high:g}, and are cut off at {encoder.darkest:g} and "
                f"{encoder.brightest:g}. Save the images as uint8 or within [0, 1]."
            )
    return warnings


def hidden_copies(source: Source) -> list[str]:
    """Warnings of rows that are equal but for ids and dates, or very close. It fits no encoder."""
    rows = len(source.contents)

    def is_id(column: Column) -> bool:
        measured = np.any(np.nan_to_num(column.numbers) % 1)
        return not measured and len(np.unique(table_hashes([column], rows))) == rows

    used = [column for column in source.columns if column.dates is None and not is_id(column)]
    return _repeated_rows(source, used, "their ids and dates") or _close_rows(source, used)


def _mostly_numbers(column: Column) -> bool:
    return bool(np.mean(np.isfinite(column.numbers)) > 0.9)


def _counts_rows(column: Column, rows: int) -> bool:
    values = column.numbers[:rows].astype(np.float64)
    if column.dates is not None or not np.all(np.isfinite(values) & (values == np.floor(values))):
        return False
    span = float(values.max()) - float(values.min())
    if span >= _FEWEST_COUNTED:  # Filtered tables skip numbers, and joined ones start again.
        named = _INDEX_NAME.fullmatch(column.name) and len(np.unique(values)) >= _FEWEST_COUNTED
        steps = np.diff(values)
        ordered = rows >= _FEWEST_COUNTED and abs(np.sign(steps).mean()) >= _ONE_WAY
        if named or ordered or np.mean(steps == 1) >= _MOSTLY:
            return True
    return rows - 1 <= span < 2 * rows and len(np.unique(values)) == rows


def _merged_values(source: Source, encoder: Encoder, used: Sequence[Column]) -> Iterator[str]:
    """About cells that differ in the file, and not in the inputs."""
    features = {feature.column: feature for feature in encoder.features}
    for column in used:
        feature, name = features[column.name], quoted(column.name)
        if not isinstance(feature, CategoryFeature) and len(rows := column.word_rows()):
            words = column.as_written()
            yield (
                f"Column {name} mixes numbers and words, such as "
                f"{quoted(words.values[words.codes[rows[0]]])} at {source.where(int(rows[0]))}. "
                f"The {len(rows):,} words count as missing numbers. If the column holds codes, "
                "list it in data.drop or data.categorical."
            )
        elif feature.kind == "category" and not getattr(feature, "exact", False):
            for ways in sorted(merged_spellings(column).values())[:1]:
                yield (
                    f"In column {name}, {listed(ways)} are read as one value. To keep them apart, "
                    "list the column in data.categorical; two of them must then be among the "
                    "reserved rows (data.reserved)."
                )


def _tells_rows_apart(column: Column, rows: Indices, *, free_text: bool) -> bool:
    numbers = column.numbers[rows]
    if free_text:
        numbers = column.all_words().codes[rows]
    return len(np.unique(numbers[~np.isnan(numbers)])) > 0.9 * len(rows)


def _too_fine_for_chance(used: Sequence[Column], distinct: Indices, count: int) -> bool:
    """Whether many coarse columns together leave no two of `count` rows equal by chance."""
    log_chance = 0.0
    for column in used:
        counts = np.unique(
            table_hashes([column], len(column.numbers))[distinct], return_counts=True
        )[1]
        log_chance += np.log(np.square(counts / len(distinct)).sum())
    return log_chance + 2 * np.log(count) < -_LOG_ODDS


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
            f"{shared:,} of the test file's {len(held_out):,} rows are also in {source.name}. "
            "Unless they are equal by chance, the test error and the held-out bound are too low: "
            "remove them from the test file."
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
