"""Reading a file of new rows, to predict on."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data.encoding.features import CategoryFeature, Feature, check_cells
from itgen.data.readers.arrays import check_same_scale, read_inputs
from itgen.data.readers.formats import file_format, shown_name
from itgen.data.readers.tables import match_columns, read_grid, read_values
from itgen.data.source import Column, array_columns
from itgen.data.tables.grid import Grid, Hints
from itgen.data.text import fold, listed, quoted
from itgen.errors import InputError

_log = logging.getLogger("itgen")


def _grid(path: Path, hints: Hints) -> Grid:
    grid = read_grid(path, hints)
    for note in grid.notes:
        if "skipped" in note:
            _log.warning("%s", note)
    above = any("above the data" in note for note in grid.notes)
    before = grid.lines[0] - 1 if above else int(grid.header is not None)
    if len(gaps := np.flatnonzero(np.diff(grid.lines, prepend=before) > 1)):
        _log.warning(
            "%s holds row %s of the data. Empty rows get no prediction, so from there on the "
            "predictions do not line up with the file.",
            grid.where(gaps[0]),
            f"{gaps[0] + 1:,}",
        )
    return grid


def read_table(
    path: Path,
    features: Sequence[Feature],
    layout: Sequence[str],
    target: str,
    reading: Mapping[str, Any],
) -> dict[str, Column]:
    """The columns that `features` read, from a file like the one that they were fitted on."""
    options, name = dict(reading), shown_name(path)
    missing, categorical = options.pop("missing", ()), options.pop("categorical", ())
    if file_format(path).arrays:
        array, names = read_inputs(path), [column for column in layout if column != target]
        if array.shape[1:] != (len(names),):
            raise InputError(
                f"the rows of {name} are shaped {array.shape[1:]}, but the run was trained on "
                f"{len(names):,} columns: save an array shaped (rows, {len(names)})"
            )
        columns = [column.without(missing) for column in array_columns(array, names)]
        return _checked(features, columns, lambda row: f"{name}, index {row}")
    hints = Hints(known_names=layout, **options)
    grid = _grid(path, hints)
    match_columns(grid, layout, target, {feature.column for feature in features})
    declared = {f.column for f in features if isinstance(f, CategoryFeature)} & set(categorical)
    return _checked(features, read_values(grid, declared, missing, hints)[1], grid.where)


def _checked(
    features: Sequence[Feature], columns: Sequence[Column], where: Callable[[int], str]
) -> dict[str, Column]:
    named = {column.name: column for column in columns}
    for feature in features:
        check_cells(feature, named[feature.column], where)
        if isinstance(feature, CategoryFeature):
            unknown = feature.positions(named[feature.column]) < 0
            if unknown.mean() > 0.5:
                _log.warning(
                    "%s: column %s holds none of the values that were trained on (%s), as in most "
                    "rows. It has no say in their predictions.",
                    where(int(unknown.argmax())),
                    quoted(feature.column),
                    listed(feature.categories, 5),
                )
    return named


def _pixels(path: Path, shape: tuple[int, ...], target: str) -> NDArray[Any]:
    """A table with one pixel a column. A label column is known by its name."""
    grid = _grid(path, Hints())
    grid.keep_columns(grid.filled_columns())
    labels = {"label", "target", "class", "y", fold(target)}
    grid.keep_columns([i for i, name in enumerate(grid.names) if fold(name) not in labels])
    if len(grid.cells) != (size := math.prod(shape)):
        raise InputError(
            f"{grid.name} has {len(grid.cells):,} columns, but an image has {size:,} pixels: give "
            "one column for each, and name a column of labels `label` or remove it"
        )
    columns = read_values(grid, (), (), Hints())[1]
    for column in columns:
        if column.problem is not None:
            raise InputError(column.problem)
        if len(rows := np.flatnonzero(~np.isfinite(column.numbers))):
            raise InputError(
                f"{grid.where(rows[0])}: column {quoted(column.name)} holds no finite number. "
                "Give every pixel one"
            )
    return np.stack([column.numbers for column in columns], axis=1)


def read_images(
    path: Path, shape: tuple[int, ...], darkest: float, brightest: float, target: str
) -> NDArray[Any]:
    name = shown_name(path)
    array = read_inputs(path) if file_format(path).arrays else _pixels(path, shape, target)
    if array.shape[1:] not in (shape, (math.prod(shape),)):
        raise InputError(
            f"the rows of {name} are shaped {array.shape[1:]}, but the run was trained on images "
            f"shaped {shape}: save an array shaped (rows, {', '.join(map(str, shape))})"
        )
    images = array.reshape(len(array), *shape)
    check_same_scale(images, brightest, name)
    span = brightest - darkest
    low, high = float(images.min()), float(images.max())
    if not darkest - span <= low <= high <= brightest + span:
        raise InputError(
            f"the pixels of {name} run from {low:g} to {high:g}, but those trained on from "
            f"{darkest:g} to {brightest:g}: save them on that scale"
        )
    return images
