"""Data that no file holds: arrays, and data frames of any library, which is never imported."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from itgen.data.config import DataConfig
from itgen.data.readers.arrays import Array, Labelled, checked_inputs, labelled_source
from itgen.data.readers.tables import grid_source
from itgen.data.source import Source, unnamed
from itgen.data.tables.cells import spellings
from itgen.data.tables.grid import Grid, Hints, arrow_column, typed_grid
from itgen.data.text import tidy, value_key
from itgen.errors import InputError

NAME = "the data"


def as_rows(inputs: Any) -> Array | Grid:
    """Numbers as an array; named columns, and arrays with text, as a grid."""
    if (columns := _named_columns(inputs)) is not None:
        return _grid(columns)
    array = _as_array(inputs)
    if array.ndim < 2 or not array.size:
        raise InputError(
            f"the inputs are shaped {array.shape}, but must hold at least one row of at least one "
            "feature. For a single feature pass X.reshape(-1, 1), and for one row X.reshape(1, -1)"
        )
    if array.dtype.kind in "OUS" and array.ndim == 2:
        return replace(_grid(list(zip(unnamed(array.shape[1]), array.T, strict=True))), header=None)
    return checked_inputs(array, "X", NAME)


def is_list_of_texts(inputs: Any) -> bool:
    """Whether `inputs` are one column without a name, such as a list or a series."""
    flat = isinstance(inputs, list | tuple) or getattr(inputs, "ndim", None) == 1
    return flat and all(isinstance(value, str | float | None) for value in inputs)


def memory_source(inputs: Any, targets: Any, config: DataConfig, groups: Any = None) -> Source:
    rows = as_rows(inputs)
    count = len(rows.lines) if isinstance(rows, Grid) else len(rows)
    given = {"y": targets} | ({} if groups is None else {"groups": groups})
    extra = {name: _one_column(name, values, count) for name, values in given.items()}
    if not isinstance(rows, Grid):
        if config.group is not None:
            raise InputError("an array has no column for data.group to name: pass groups")
        labels, *named = (spellings(cells) for cells in extra.values())
        numbers = _as_array(targets).ravel()
        data = Labelled(rows, labels, numbers if numbers.dtype.kind in "iuf" else None)
        data = data._replace(groups=named[0] if named else None)
        return labelled_source(data, "y", config, [NAME])
    if groups is not None and config.group is not None:
        raise InputError("give either groups or data.group, not both")
    names = rows.names
    own = [name + "_" * max(map(len, names)) * (name in names) for name in extra]
    grid = replace(rows, header=[*names, *own], cells=[*rows.cells, *extra.values()])
    config = replace(config, target=own[0], group=own[1] if len(own) > 1 else config.group)
    source = grid_source(grid, config, Hints(decimal=config.decimal, date_order=config.date_order))
    return replace(source, layout=source.layout[: len(names) + 1])


def original_labels(classes: Sequence[str], targets: Any) -> np.ndarray:
    """`Split.classes` as the values of the `targets` that the split was made from."""
    values = _as_array(targets).ravel()
    words = spellings(arrow_column(values))
    codes, rows = np.unique(words.codes, return_index=True)
    found = {words.values[code]: values[row] for code, row in zip(codes, rows, strict=True)}
    found = {value_key(text): value for text, value in found.items()} | found
    labels = [found.get(text, found.get(value_key(text), text)) for text in classes]
    return np.array(labels, None if values.dtype.kind in "US" else values.dtype)


def _as_array(values: Any) -> Array:
    if hasattr(values, "toarray"):  # a sparse matrix
        return np.asarray(values.toarray())
    if hasattr(values, "detach"):  # a tensor
        return np.asarray(values.detach().cpu())
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError("the rows differ in length: give each the same columns") from None
    # NumPy would turn the numbers and NaN beside a list's text into text as well.
    mixed = array.dtype.kind in "US" and not isinstance(values, np.ndarray)
    return np.asarray(values, object) if mixed else array


def _named_columns(inputs: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(inputs, pa.Table):
        return list(zip(inputs.column_names, inputs.columns, strict=True))
    if isinstance(inputs, Mapping) and not hasattr(inputs, "toarray"):
        return list(inputs.items())
    if hasattr(inputs, "columns"):
        named = hasattr(inputs, "items")  # pandas, whose columns may share a name
        return list(inputs.items()) if named else [(name, inputs[name]) for name in inputs.columns]
    if isinstance(inputs, np.ndarray) and inputs.dtype.names:
        return [(name, inputs[name]) for name in inputs.dtype.names]
    if isinstance(inputs, list) and inputs and all(isinstance(row, Mapping) for row in inputs):
        names = dict.fromkeys(name for row in inputs for name in row)
        return [(name, [row.get(name) for row in inputs]) for name in names]
    return None


def _grid(columns: list[tuple[Any, Any]]) -> Grid:
    cells = [arrow_column(values) for _, values in columns]
    if len(lengths := set(map(len, cells))) != 1 or 0 in lengths:
        raise InputError(
            f"{NAME} must have columns of one length, at least 1; got {sorted(lengths)}"
        )
    grid = typed_grid(NAME, [tidy(str(name)) for name, _ in columns], cells)
    return replace(grid, lines=grid.lines - 1, unit="position")


def _one_column(name: str, values: Any, count: int) -> Any:
    array = _as_array(values)
    if array.shape not in ((count,), (count, 1)) or array.dtype.kind == "c":
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}, where {count:,} rows need one real "
            "number or text each. For one-hot labels pass y.argmax(1)"
        )
    return arrow_column(array.ravel())
