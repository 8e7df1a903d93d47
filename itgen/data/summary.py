"""What was read, in words, and what looks wrong with it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from itgen.data.config import DataConfig
from itgen.data.encoding.encoder import Encoder
from itgen.data.encoding.features import CategoryFeature, Feature
from itgen.data.identity import example_hashes
from itgen.data.source import Column, Indices, Source
from itgen.data.text import counted, listed, printable, quoted

_MOST_LINES = 40
_NOTABLE_SHARE = 0.05


def describe(
    source: Source,
    config: DataConfig,
    encoder: Encoder,
    classes: Sequence[str],
    targets: Indices,
    dropped: Mapping[str, str],
    warnings: Sequence[str],
) -> str:
    sizes = [config.train_size or 0, config.test_size or 0, config.reserved or 0]
    unused = len(targets) - sum(sizes)
    counts = np.bincount(targets + 1, minlength=len(classes) + 1)[1:]
    shown = [f"{printable(name)} ({count:,})" for name, count in zip(classes, counts, strict=True)]
    lines = [
        f"Data: {source.name}, {counted(len(targets), 'row')}: {sizes[0]:,} to train on, "
        f"{sizes[1]:,} to test{' (from the test file)' if source.held_out else ''}, "
        f"{sizes[2]:,} reserved{f', {unused:,} unused' if unused else ''}",
        f"Target: {printable(source.target)}, {len(classes):,} classes: "
        f"{', '.join(shown[:20])}{', ...' if len(shown) > 20 else ''}",
    ]
    if encoder.image_shape:
        lines.append(
            f"Inputs: images of {'x'.join(map(str, encoder.image_shape))}, with "
            f"{encoder.darkest:g} to {encoder.brightest:g} scaled to [0, 1]"
        )
    else:
        lines.append(
            f"Inputs: {counted(len(encoder.feature_names), 'feature')} from "
            f"{counted(len(encoder.features), 'column')}"
        )
        lines += _column_lines(source, encoder)
    lines += [f"Dropped, {why}: {listed(names)}" for why, names in _grouped(dropped).items()]
    lines += [f"Note: {note}" for note in source.notes]
    return "\n".join(lines + [f"Warning: {warning}" for warning in warnings])


def _grouped(values: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, value in values.items():
        groups[value].append(name)
    return groups


def _column_lines(source: Source, encoder: Encoder) -> list[str]:
    features = {feature.column: feature for feature in encoder.features}
    columns = [column for column in source.columns if column.name in features]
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


def data_warnings(source: Source, encoder: Encoder, dropped: Mapping[str, str]) -> list[str]:
    if source.classes is not None:
        return []
    used = [column for column in source.columns if column.name not in dropped]
    warnings = _repeated_rows(source, used)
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
    rows = len(source.contents) - source.held_out
    warnings += [
        f"Column {quoted(column.name)} counts the rows, like an identifier. It can give away the "
        "labels of a sorted file and says nothing about new rows: list it in data.drop."
        for column in used
        if _counts_rows(column, rows)
    ]
    if source.images is not None:
        low, high = float(source.images.min()), float(source.images.max())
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
    return bool(
        column.dates is None
        and np.all(np.isfinite(values) & (values == np.floor(values)))
        and rows - 1 <= float(values.max()) - float(values.min()) < 2 * rows
        and len(np.unique(values)) == rows
    )


def _repeated_rows(source: Source, used: Sequence[Column]) -> list[str]:
    own, held_out = np.split(example_hashes(source, used), [len(source.contents) - source.held_out])
    warnings = []
    repeats = int(np.sum(np.diff(np.sort(own)) == 0))
    if repeats > _NOTABLE_SHARE * len(own):
        warnings.append(
            f"{repeats:,} of {len(own):,} rows repeat another row. Every bound assumes independent "
            "rows: equal rows that arose by chance are fine, but copies (oversampling, a join, a "
            "file appended twice) make it false. Remove any copies."
        )
    if source.held_out and (shared := int(np.isin(held_out, own).sum())):
        warnings.append(
            f"{shared:,} of the test file's {len(held_out):,} rows are also in {source.name}. "
            "Unless they are equal by chance, the test error and the held-out bound are too low: "
            "remove them from the test file."
        )
    return warnings
