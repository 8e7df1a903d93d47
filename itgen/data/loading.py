"""From a config to a split.

The rule: what shapes the features or the classes is decided by the config or the reserved rows.
Every other row can lead to a refusal or a warning, and to nothing else.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from itgen.core.streams import stream
from itgen.data import identity, labels, summary
from itgen.data.config import OWN_DATA_OPTIONS, RULES, DataConfig
from itgen.data.encoding.fitting import LEAST_RESERVED, fit_encoder
from itgen.data.groups import group_ids, group_warnings, rows_of
from itgen.data.readers.builtin import built_in_source
from itgen.data.readers.formats import file_format
from itgen.data.source import Indices, Source
from itgen.data.split import Rows, Split, default_reserved, with_sizes
from itgen.data.targets import CLASSIFICATION, REGRESSION, choose_kind, numeric_targets
from itgen.data.text import Problems
from itgen.errors import InputError, check_integer


def load_split(
    config: DataConfig, *, seed: int, kind: str | None = None, image_size: int | None = None
) -> Split:
    """Read the data, split its rows at random, and encode them.

    The split is blind to the rows' content and to their order in the file. For one seed the
    reserved and test rows don't depend on `train_size`, and a smaller training set is the start of
    a larger one. With `config.group`, each group stays whole, and the sizes count groups.

    Args:
        config: the data and the sizes of the parts.
        seed: fixes the split.
        kind: `classification` or `regression`; by default it follows from the target.
        image_size: the side to which the images of a folder are resized; by default 32.

    Returns:
        The training, test and reserved rows, with their encoder.

    Examples:
        >>> split = itgen.data.load_split(itgen.data.DataConfig(train_size=500), seed=0)
        >>> split.name, split.train.inputs.shape
        ('digits', (500, 1, 8, 8))
    """
    check_integer("seed", seed, at_least=0)
    if image_size is not None:
        check_integer("image_size", image_size)
    return split_source(_read(config, image_size), config, seed=seed, kind=kind)


def split_in_memory(
    inputs: Any,
    targets: Any,
    config: DataConfig,
    *,
    seed: int,
    kind: str | None = None,
    groups: Any = None,
    classes: list[Any] | str | None = None,
    test: bool = True,
) -> Split:
    """`load_split` for an array or a data frame, which may hold text and missing values.

    Args:
        config: the sizes, and the columns to drop or to read as categories.
        groups: each row's group.
        classes: as `data.classes`.
        test: False keeps no test rows.
    """
    from itgen.data.readers.memory import NAME, memory_source  # Arrow is slow to import

    check_integer("seed", seed, at_least=0)
    given = replace(config, name=None, root=None, path=NAME, classes=classes or config.classes)
    source = memory_source(inputs, targets, given, groups)
    source.test_size = None if test else 0
    if given.reserved is None and source.groups is None:
        source.reserved = max(LEAST_RESERVED, default_reserved(len(source.contents)))
    split = split_source(source, given, seed=seed, kind=kind)
    sizes = {key: getattr(split.config, key) for key in ("train_size", "test_size", "reserved")}
    return replace(split, config=replace(config, rules=split.config.rules, **sizes))


def split_source(
    source: Source, config: DataConfig, *, seed: int, kind: str | None = None
) -> Split:
    if config.text is not None and source.text is None:
        raise InputError(f"{source.name} holds only numbers, and no text: remove data.text")
    config = replace(config, rules=config.rules or RULES, **source.resolved)
    source = replace(source, regression=choose_kind(source, config, kind) == REGRESSION)
    warnings = list(source.warnings)
    classes: tuple[str, ...] = ()
    targets: Any = np.zeros(len(source.contents))
    with Problems(source.name, source.problems) as problems:
        with problems.noting():
            if source.regression:
                targets, lacking = numeric_targets(source)
                warnings += lacking
            else:
                labels.check_labels(source, config)
        sound_target = len(problems) == len(source.problems)
        ids, groups = identity.row_ids(source), group_ids(source)
        own, held_out = _usable(source, np.flatnonzero(~np.isnan(targets)))
        counts = (len(x if groups is None else np.unique(groups[x])) for x in (own, held_out))
        config = with_sizes(config, source, *counts)
        reserved, test, train = _deal(source, config, ids, groups, own, held_out, seed)
        if sound_target and not source.regression:
            with problems.noting():
                classes = labels.choose_classes(source, config, reserved)
                targets = labels.encode_labels(source.labels, classes)
                warnings += labels.label_warnings(source, config, classes, targets)
        fitted = fit_encoder(source, config, reserved)
    warnings += [*group_warnings(source), *summary.data_warnings(source, fitted)]

    def encoded(rows: Indices) -> Rows:
        own_groups = None if groups is None else groups[rows]
        return Rows(fitted.encode(rows), targets[rows], ids[rows], groups=own_groups)

    sizes = [len(train), len(test), len(reserved)]
    return Split(
        name=source.name,
        train=encoded(train),
        test=encoded(test),
        reserved=encoded(reserved),
        test_dealt=not source.held_out,
        classes=classes,
        feature_names=fitted.encoder.feature_names,
        encoder=fitted.encoder,
        fingerprint=identity.fingerprint(source),
        summary=summary.describe(source, config, sizes, fitted, classes, targets, warnings),
        warnings=tuple(warnings),
        config=config,
        train_lines=train + 1 if source.lines is None else source.lines[train],
        train_hashes=identity.example_hashes(source)[train],
        kind=REGRESSION if source.regression else CLASSIFICATION,
    )


def _read(config: DataConfig, image_size: int | None) -> Source:
    if config.path is None:
        own = ("group", "text", *OWN_DATA_OPTIONS)
        for key in (key for key in own if getattr(config, key) not in (None, [])):
            raise InputError(f"data.{key} applies to your own file: give data.path, or remove it")
        return built_in_source(config.name or "digits", config.root)
    path = Path(config.path).expanduser()
    if os.path.isdir(path):
        from itgen.data.images.folders import folder_source

        return folder_source(path, config, image_size)
    kind = file_format(path)
    if config.test_path is not None:
        test = Path(config.test_path).expanduser()
        if file_format(test).arrays != kind.arrays:
            raise InputError("data.path and data.test_path must both be tables, or both arrays")
        if test.samefile(path):
            raise InputError(
                "data.test_path is the same file as data.path: remove it, and the test rows are "
                "drawn from the file"
            )
    if kind.arrays:
        return kind.reader().source(path, config)
    from itgen.data.readers.tables import table_source  # Arrow is slow to import

    return table_source(path, config)


def _usable(source: Source, rows: Indices) -> tuple[Indices, Indices]:
    """Those of `rows` that are the main file's, and those that are the test file's."""
    cut = np.searchsorted(rows, len(source.contents) - source.held_out)
    return rows[:cut], rows[cut:]


def _deal(
    source: Source,
    config: DataConfig,
    ids: Indices,
    groups: Indices | None,
    own: Indices,
    held_out: Indices,
    seed: int,
) -> list[Indices]:
    """The reserved, test and training rows."""

    def shuffled(rows: Indices, label: str) -> Indices:
        """The rows, or else their groups, each with the same chance of any place."""
        if groups is None:
            ordered = identity.canonical_order(source, ids, rows)
        else:
            ordered = np.unique(groups[rows])
        return stream(seed, "split", label).permutation(ordered)

    reserved, rest = np.split(shuffled(own, "rows"), [config.reserved or 0])
    if len(held_out):
        test = shuffled(held_out, "test file")[: config.test_size]
    else:
        test, rest = np.split(rest, [config.test_size or 0])
    parts = [reserved, test, rest[: config.train_size]]
    if groups is None:
        return parts
    rows = np.append(own, held_out)
    return [rows_of(part, groups, rows[np.argsort(ids[rows])]) for part in parts]
