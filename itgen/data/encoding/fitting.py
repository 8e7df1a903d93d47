"""Fitting an encoder on the reserved rows, and checking all the others against it."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from itgen.data import limits
from itgen.data.config import RULES, DataConfig
from itgen.data.encoding.encoder import Encoder, MatrixEncoder, encode_columns, encode_images
from itgen.data.encoding.features import Feature, cell_problems, fit_feature, mixes_in_words
from itgen.data.lazy import LazyRows, blocks, select
from itgen.data.source import Column, Indices, Source, array_columns
from itgen.data.text import Problems, counted, find_names, natural_order, quoted
from itgen.errors import InputError

LEAST_RESERVED = 5


@dataclass(frozen=True, eq=False)
class Fitted:
    """An encoder for `source`.

    Attributes:
        columns: those that it was checked against; of a matrix on disk, the reserved rows only.
        dropped: the reason for each column that it leaves out.
    """

    source: Source
    encoder: Encoder
    columns: list[Column] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)

    def encode(self, rows: Indices) -> Any:
        """An array; or `LazyRows`, if the source is on disk."""
        source, encoder = self.source, self.encoder
        if source.matrix is not None:
            return source.matrix.select(rows).map(MatrixEncoder(encoder))
        if isinstance(source.images, LazyRows):
            return source.images.select(rows).map(partial(encode_images, encoder))
        if source.images is not None:
            return encode_images(encoder, source.images, rows)
        return encode_columns(encoder, {column.name: column for column in self.columns}, rows)


def fit_encoder(source: Source, config: DataConfig, reserved: Indices) -> Fitted:
    if source.images is not None:
        return Fitted(source, _fit_images(source, source.images, config, reserved))
    text_alone = [column.name for column in source.columns] == [source.text]
    if len(reserved) < LEAST_RESERVED and not text_alone:
        raise InputError(
            f"{source.name} has {counted(len(reserved), 'reserved row')}, and a table's types and "
            f"scales need at least {LEAST_RESERVED}: raise data.reserved, or bring more rows"
        )
    if source.matrix is None:
        return _fit_table(source, config, reserved)
    names = [name for name in source.layout if name != source.target]
    sample = array_columns(source.matrix[reserved], names)
    columns = [c.without(config.missing) for c in sample if c.name != source.group]
    return _fit_table(replace(source, columns=columns), config, np.arange(len(reserved)))


def _fit_table(source: Source, config: DataConfig, reserved: Indices) -> Fitted:
    features: list[Feature] = []
    dropped, mixed = {}, []
    with Problems(source.name) as problems:
        drop = find_names(config.drop, source.layout, "data.drop")
        if source.target in drop:
            problems.append(f"data.drop lists the target, {quoted(source.target)}: remove it there")
        declared = find_names(config.categorical, source.layout, "data.categorical")
        declared |= source.categorical
        # By name, so that the order of the file's columns changes nothing.
        for column in sorted(source.columns, key=lambda column: natural_order(column.name)):
            if column.name in drop:
                dropped[column.name] = "listed in data.drop"
                continue
            if column.name == source.text:
                continue
            with problems.noting():
                if column.problem is not None:
                    raise InputError(column.problem)
                fitted = fit_feature(
                    column.take(reserved),
                    categorical=column.name in declared,
                    rules=config.rules or RULES,
                )
                if isinstance(fitted, str):
                    dropped[column.name] = fitted
                    continue
                if mixes_in_words(fitted, column):
                    mixed.append(column.name)
                problems += cell_problems(fitted, column, source.where, column.name in mixed)
                features.append(fitted)
    if not features and source.text is None:
        reasons = "; ".join(f"{quoted(name)}: {why}" for name, why in list(dropped.items())[:8])
        raise InputError(
            f"{source.name} has no column to learn from ({reasons or 'only the target'}). Add "
            "one, list one in data.categorical, or raise data.reserved. To learn from free text, "
            "name its column in data.text and an encoder in features.backbone"
        )
    limits.check_limit(
        sum(len(feature.names) for feature in features),
        limits.FEATURES,
        f"features of {source.name} after encoding",
        "List columns with many categories in data.drop",
    )
    keys = ("encoding", "sheet", "decimal", "date_order", "rules")
    reading = {key: getattr(config, key) for key in keys} | source.spelling
    reading |= {"missing": list(map(str, config.missing)), "categorical": sorted(declared)}
    encoder = Encoder(
        features=tuple(features),
        text=source.text,
        layout=source.layout,
        target=source.target,
        reading=reading | {"mixed": mixed},
    )
    return Fitted(source, encoder, source.columns, dropped)


def pixel_range(images: Any) -> tuple[float, float]:
    ends = np.array([(block.min(), block.max()) for block in blocks(images)], np.float64)
    return float(ends.min()), float(ends.max())


def _fit_images(source: Source, images: Any, config: DataConfig, reserved: Indices) -> Encoder:
    if config.drop or config.categorical:
        raise InputError(
            f"{source.name} holds images, which have no columns: remove data.drop and "
            "data.categorical"
        )
    darkest, brightest = 0.0, source.brightest
    if brightest is None:
        low, high = pixel_range(select(images, reserved) if len(reserved) else images)
        darkest, brightest = min(0.0, low), max(1.0, high)
        if not len(reserved) and (darkest, brightest) != (0, 1):
            raise InputError(
                f"the images of {source.name} are neither uint8 nor within [0, 1], so their scale "
                "needs reserved rows: raise data.reserved"
            )
    return Encoder(
        image_shape=images.shape[1:],
        resized=source.resized,
        darkest=darkest,
        brightest=float(brightest),
        target=source.target,
    )
