"""What was read, in words, and what looks wrong with it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data.config import DataConfig
from itgen.data.encoding.encoder import Encoder
from itgen.data.encoding.features import CategoryFeature, Feature, merged_spellings
from itgen.data.encoding.fitting import Fitted, pixel_range
from itgen.data.source import Column, Source
from itgen.data.tables.repeats import repeat_warnings
from itgen.data.text import counted, listed, printable, quoted

_MOST_LINES = 40
_INDEX_NAME = re.compile(r"(?i)unnamed\W*_?\d*|index|level_0")
_FEWEST_COUNTED, _MOSTLY, _ONE_WAY = 20, 0.75, 0.9
_NOTABLE_SHARE = 0.05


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
    warnings = repeat_warnings(source, used, counters)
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
