"""Reading a file of new rows, to predict on."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from itgen.data.encoding.features import CategoryFeature, Feature, NumberFeature, cell_problems
from itgen.data.encoding.surprises import surprise
from itgen.data.lazy import LazyRows
from itgen.data.readers import npy
from itgen.data.readers.arrays import check_same_scale
from itgen.data.readers.formats import file_format, shown_name
from itgen.data.readers.memory import NAME
from itgen.data.readers.tables import match_columns, read_grid, read_values
from itgen.data.source import Column, array_columns, unnamed
from itgen.data.tables.grid import Grid, Hints, may_contain
from itgen.data.text import Problems, fold, listed, quoted
from itgen.errors import InputError

_log = logging.getLogger("itgen")


def _grid(path: Path, hints: Hints) -> Grid:
    grid = read_grid(path, hints)
    for note in grid.notes:
        if "skipped" in note:
            _log.warning("%s", note)
    if grid.header is None and _starts_by_counting(grid):
        _log.warning(
            "%s counts the columns, as a header that pandas writes does, but is read as a row. If "
            "it is a header, EVERY PREDICTION IS SHIFTED BY ONE ROW: write with header=False.",
            grid.where(0),
        )
    above = any("above the data" in note for note in grid.notes)
    before = grid.lines[0] - 1 if above else int(grid.header is not None)
    steps = np.diff(grid.lines, prepend=before)
    if grid.separator:  # A quoted cell may run over several lines.
        for cells in (cells for cells in grid.cells if may_contain(cells, b"\n")):
            steps[1:] -= pc.count_substring(cells, "\n").to_numpy()[:-1]
    if len(gaps := np.flatnonzero(steps > 1)):
        _log.warning(
            "%s holds row %s of the data. Empty rows get no prediction, so from there on the "
            "predictions do not line up with the file.",
            grid.where(gaps[0]),
            f"{gaps[0] + 1:,}",
        )
    return grid


def _starts_by_counting(grid: Grid) -> bool:
    first = [str(cells[0].as_py()) for cells in grid.cells if len(cells)]
    return bool(first) and first == list(map(str, range(len(first))))


def _opened(rows: Path | Grid | NDArray[Any], hints: Hints) -> tuple[Grid | NDArray[Any], str]:
    if not isinstance(rows, Path):
        return rows, NAME
    kind = file_format(rows)
    return kind.reader().read_inputs(rows) if kind.arrays else _grid(rows, hints), shown_name(rows)


def read_table(
    given: Path | Grid | NDArray[Any],
    features: Sequence[Feature],
    layout: Sequence[str],
    target: str,
    reading: Mapping[str, Any],
) -> dict[str, Column]:
    """The columns that `features` read, from rows like those that they were fitted on."""
    options = {"rules": 1, **reading}
    missing, declared, mixed = (options.pop(key, ()) for key in ("missing", "categorical", "mixed"))
    hints = Hints(known_names=layout, text_alone=not features, **options)
    rows, name = _opened(given, hints)
    names = [column for column in layout if column != target]
    if not isinstance(rows, Grid):
        if hints.text is not None:
            raise InputError(f"{name} holds only numbers, and lacks the text {quoted(hints.text)}")
        if rows is not given:
            rows = _inputs_of(rows, name, layout, target)
        _check_width(rows.shape[1:], names, name)
        columns = [column.without(missing) for column in array_columns(rows, names)]
        with Problems(name) as problems:
            return _checked(features, columns, mixed, lambda x: f"{name}, index {x}", problems)
    if hints.text_alone and rows.header is None and len(rows.cells) == 1:
        rows.header = [str(hints.text)]
        if rows is not given and hints.text not in unnamed(len(layout)):
            _log.warning(
                "%s has no header %s, so its first line is a text too.",
                name,
                quoted(rows.header[0]),
            )
    if rows is given and rows.header is None:
        _check_width((len(rows.cells),), names, name)
        rows.header = names
    with Problems(name, rows.problems) as problems:
        needed = [*(feature.column for feature in features), hints.text]
        by_position = rows.header is None
        match_columns(rows, layout, target, set(filter(None, needed)))
        if by_position and target in rows.names:
            _say_target_is_ignored(name, layout, target)
        elif by_position and len(names) > 1 and list(layout) != list(unnamed(len(layout))):
            _log.warning("%s has no header, so its columns are taken for %s.", name, listed(names))
        text = {f.column for f in features if isinstance(f, CategoryFeature)} & set(declared)
        columns = read_values(rows, text, missing, hints)[1]
        return _checked(features, columns, mixed, rows.where, problems)


def on_disk(path: Path, layout: Sequence[str], target: str) -> LazyRows | None:
    """The rows of an npy file that is too large for memory."""
    rows = npy.checked_on_disk(path) if file_format(path).name == "npy" else None
    if rows:
        _inputs_of(rows[:1], shown_name(path), layout, target)
    return rows and rows.map(partial(_without_target, layout=layout, target=target))


def _inputs_of(array: NDArray[Any], name: str, layout: Sequence[str], target: str) -> NDArray[Any]:
    if (inputs := _without_target(array, layout, target)) is not array:
        _say_target_is_ignored(name, layout, target)
    return inputs


def _say_target_is_ignored(name: str, layout: Sequence[str], target: str) -> None:
    """An index in front and no target make a file of the same width."""
    _log.warning(
        "%s has no header, so its column %d of %d is taken for the target, and ignored. If it has "
        "a row number or another extra column instead, THE PREDICTIONS ARE WRONG: remove that.",
        name,
        layout.index(target) + 1,
        len(layout),
    )


def _without_target(array: NDArray[Any], layout: Sequence[str], target: str) -> NDArray[Any]:
    """A matrix without its target, if that was one of its columns and still is."""
    if array.shape[1:] != (len(layout),) or target not in unnamed(len(layout)):
        return array
    return np.delete(array, layout.index(target), axis=1)


def _check_width(shape: tuple[int, ...], names: Sequence[str], name: str) -> None:
    if shape != (len(names),):
        raise InputError(
            f"the rows of {name} are shaped {shape}, but the run was trained on "
            f"{len(names):,} columns: give an array shaped (rows, {len(names)})"
        )


def _checked(
    features: Sequence[Feature],
    columns: Sequence[Column],
    mixed: Sequence[str],
    where: Callable[[int], str],
    problems: Problems,
) -> dict[str, Column]:
    named = {column.name: column for column in columns}
    for feature in features:
        if isinstance(feature, NumberFeature) and feature.column not in mixed:
            named[feature.column] = feature.with_booleans_as_numbers(named[feature.column])
        problems += cell_problems(feature, named[feature.column], where, feature.column in mixed)
        with problems.noting():
            if note := surprise(feature, named[feature.column], where):
                _log.warning("%s", note)
    return named


def _pixels(grid: Grid, shape: tuple[int, ...], target: str) -> NDArray[Any]:
    """A table with one pixel a column. A label column is known by its name."""
    if grid.problems:
        raise InputError(grid.problems[0])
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
    given: Path | Grid | NDArray[Any],
    shape: tuple[int, ...],
    darkest: float,
    brightest: float,
    target: str,
) -> NDArray[Any]:
    rows, name = _opened(given, Hints())
    array = _pixels(rows, shape, target) if isinstance(rows, Grid) else rows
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
