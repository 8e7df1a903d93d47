"""From a config to a split.

The rule: what shapes the features or the classes is decided by the config or the reserved rows.
Every other row can lead to a refusal or a warning, and to nothing else.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.core.streams import stream
from itgen.data import identity, labels, limits, summary
from itgen.data.config import DataConfig
from itgen.data.encoding.encoder import Encoder, encode_columns, encode_images
from itgen.data.encoding.features import Feature, check_cells, fit_feature
from itgen.data.readers.arrays import array_source
from itgen.data.readers.builtin import built_in_source
from itgen.data.readers.formats import file_format
from itgen.data.source import Indices, Source
from itgen.data.split import Rows, Split, with_sizes
from itgen.data.text import counted, find_names, natural_order, quoted
from itgen.errors import InputError, check_integer

_LEAST_RESERVED = 5


def load_split(config: DataConfig, *, seed: int) -> Split:
    """Read the data, deal its rows at random, and encode them.

    The deal is blind to the rows' content and to their order in the file. For one seed the
    reserved and test rows don't depend on `train_size`, and a smaller training set is the start
    of a larger one.

    Args:
        config: the data and the sizes of the parts.
        seed: fixes the deal.
    """
    check_integer("seed", seed, at_least=0)
    return split_source(_read(config), config, seed=seed)


def split_source(source: Source, config: DataConfig, *, seed: int) -> Split:
    labels.check_labels(source, config)
    config = with_sizes(config, source)
    ids = identity.row_ids(source)
    reserved, test, train = _deal(source, config, ids, seed)

    classes = labels.choose_classes(source, config, reserved)
    if source.images is None:
        encoder, dropped = _fit_table(source, config, reserved)
    else:
        encoder, dropped = _fit_images(source, source.images, config, reserved), {}
    targets = labels.encode_labels(source.labels, classes)
    warnings = [
        *source.warnings,
        *labels.label_warnings(source, config, classes, targets),
        *summary.data_warnings(source, encoder, dropped),
    ]
    columns = {column.name: column for column in source.columns}

    def encoded(rows: Indices) -> Rows:
        if source.images is None:
            return Rows(encode_columns(encoder, columns, rows), targets[rows], ids[rows])
        return Rows(encode_images(encoder, source.images, rows), targets[rows], ids[rows])

    return Split(
        name=source.name,
        train=encoded(train),
        test=encoded(test),
        reserved=encoded(reserved),
        test_dealt=not source.held_out,
        classes=classes,
        feature_names=encoder.feature_names,
        encoder=encoder,
        fingerprint=identity.fingerprint(source),
        summary=summary.describe(source, config, encoder, classes, targets, dropped, warnings),
        warnings=tuple(warnings),
        config=config,
    )


def _read(config: DataConfig) -> Source:
    if config.path is None:
        return built_in_source(config.name or "digits", config.root)
    path = Path(config.path).expanduser()
    arrays = file_format(path).arrays
    if config.test_path is not None:
        test = Path(config.test_path).expanduser()
        if file_format(test).arrays != arrays:
            raise InputError("data.path and data.test_path must both be tables, or both npz files")
        if test.samefile(path):
            raise InputError(
                "data.test_path is the same file as data.path: remove it, and the test rows are "
                "drawn from the file"
            )
    if arrays:
        return array_source(path, config)
    from itgen.data.readers.tables import table_source  # Arrow is slow to import

    return table_source(path, config)


def _deal(
    source: Source, config: DataConfig, ids: Indices, seed: int
) -> tuple[Indices, Indices, Indices]:
    """The reserved, test and training rows."""

    def shuffled(rows: Indices, label: str) -> Indices:
        return stream(seed, "split", label).permutation(identity.canonical_order(source, ids, rows))

    own, held_out = np.split(np.arange(len(ids)), [len(ids) - source.held_out])
    reserved, rest = np.split(shuffled(own, "rows"), [config.reserved or 0])
    if source.held_out:
        test = shuffled(held_out, "test file")[: config.test_size]
    else:
        test, rest = np.split(rest, [config.test_size or 0])
    return reserved, test, rest[: config.train_size]


def _fit_table(
    source: Source, config: DataConfig, reserved: Indices
) -> tuple[Encoder, dict[str, str]]:
    """The encoder, and the reason for each column that it leaves out."""
    if len(reserved) < _LEAST_RESERVED:
        raise InputError(
            f"{source.name} has {counted(len(reserved), 'reserved row')}, and a table's types and "
            f"scales need at least {_LEAST_RESERVED}: raise data.reserved, or bring more rows"
        )
    drop = find_names(config.drop, source.layout, "data.drop")
    if source.target in drop:
        raise InputError(f"data.drop lists the target, {quoted(source.target)}: remove it there")
    categorical = find_names(config.categorical, source.layout, "data.categorical")
    features: list[Feature] = []
    dropped = {}
    # By name, so that the order of the file's columns changes nothing.
    for column in sorted(source.columns, key=lambda column: natural_order(column.name)):
        if column.name in drop:
            dropped[column.name] = "listed in data.drop"
            continue
        if column.problem is not None:
            raise InputError(column.problem)
        fitted = fit_feature(column.take(reserved), categorical=column.name in categorical)
        if isinstance(fitted, str):
            dropped[column.name] = fitted
        else:
            check_cells(fitted, column, source.where)
            features.append(fitted)
    if not features:
        reasons = "; ".join(f"{quoted(name)}: {why}" for name, why in list(dropped.items())[:8])
        raise InputError(
            f"{source.name} has no column to learn from ({reasons or 'only the target'}). Add "
            "one, list one in data.categorical, or raise data.reserved"
        )
    limits.check_limit(
        sum(len(feature.names) for feature in features),
        limits.FEATURES,
        f"features of {source.name} after encoding",
        "List columns with many categories in data.drop",
    )
    reading = {key: getattr(config, key) for key in ("encoding", "sheet", "decimal", "date_order")}
    reading |= {"missing": list(map(str, config.missing)), "categorical": sorted(categorical)}
    encoder = Encoder(
        features=tuple(features),
        layout=source.layout,
        target=source.target,
        reading=reading | source.spelling,
    )
    return encoder, dropped


def _fit_images(
    source: Source, images: NDArray[Any], config: DataConfig, reserved: Indices
) -> Encoder:
    if config.drop or config.categorical:
        raise InputError(
            f"{source.name} holds images, which have no columns: remove data.drop and "
            "data.categorical"
        )
    darkest, brightest = 0.0, source.brightest
    if brightest is None and len(reserved):
        darkest = min(0.0, float(images[reserved].min()))
        brightest = max(1.0, float(images[reserved].max()))
    elif brightest is None and (images.min() < 0 or images.max() > 1):
        raise InputError(
            f"the images of {source.name} are neither uint8 nor within [0, 1], so their scale "
            "needs reserved rows: raise data.reserved"
        )
    return Encoder(
        image_shape=images.shape[1:],
        darkest=darkest,
        brightest=float(brightest or 1),
        target=source.target,
    )
