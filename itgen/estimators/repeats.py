"""Finding copies among rows, in whichever form the predictor takes them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
from scipy import sparse
from torch import Tensor
from torch.utils.data import TensorDataset

from itgen.core import guards
from itgen.core.calling import fields
from itgen.core.examples import Examples, row_hash
from itgen.core.groups import Grouping
from itgen.data import DataConfig
from itgen.data.tables.repeats import hidden_copies
from itgen.errors import InputError
from itgen.estimators.predictions import as_array, as_tensor, numbers_in

_WIDEST, _ENOUGH_NUMBERS = 1000, 8
_NEAR = re.compile("near copies")
_KINDS = _NEAR, re.compile(r"If they are repeated|repeat (another|a) row")


def repeated_rows(
    inputs: Any,
    true: np.ndarray,
    grouping: Grouping | None,
    *,
    labels: bool = True,
    noun: str = "held-out rows",
) -> list[str]:
    """Without `labels`, targets that are numbers are read as measurements, even if whole."""
    measured = not labels and true.dtype.kind in "iuf"
    targets = _as_targets(true, measured=measured)
    found = _in_arrays(inputs, targets, grouping)
    # A few equal rows must not hide what another search shows, nor is anything said twice.
    for more in (
        _in_columns(inputs, true, grouping, measured=measured),
        _in_numbers(inputs, targets, grouping),
    ):
        said = [kind for kind in _KINDS if any(kind.search(text) for text in found)]
        found += [text for text in more if not any(kind.search(text) for kind in said)]
    return [text.replace("training rows", noun) for text in found]


def mark_of(inputs: Any) -> str | None:
    """Equal for the same rows in the same order, as an array or as a frame."""
    try:
        rows = as_array(inputs)
    except (ValueError, TypeError):
        return None
    return joblib.hash(np.ascontiguousarray(rows) if rows.dtype != object else rows.tolist())


def _as_targets(true: np.ndarray, *, measured: bool) -> np.ndarray:
    """The guards tell classes from measurements by their type."""
    if measured:
        return true.astype(np.float64)
    keys = true if true.dtype.kind in "biuf" else np.array([str(x) for x in true.ravel()])
    return np.unique(keys, return_inverse=True)[1].reshape(true.shape)


def _is_table(inputs: Any) -> bool:
    if isinstance(inputs, np.ndarray):
        return bool(inputs.dtype.names) or (inputs.ndim == 2 and inputs.shape[1] <= _WIDEST)
    if isinstance(inputs, list | tuple):
        row = inputs[0]
        cells = [*row.values()] if isinstance(row, Mapping) else row
        flat = isinstance(cells, list | tuple) and all(x is None or np.isscalar(x) for x in cells)
        return flat and 0 < len(cells) <= _WIDEST
    return hasattr(inputs, "columns")


def _in_columns(
    inputs: Any, true: np.ndarray, grouping: Grouping | None, *, measured: bool
) -> list[str]:
    """A table may hold ids and text beside its measurements, so it is searched as a file is."""
    if not _is_table(inputs):
        return []
    from itgen.data.readers.memory import NAME, memory_source  # Arrow is slow to import

    groups = None if grouping is None else grouping.owners
    # A table has one target, so a row's several become one number.
    if true.size > len(true) or fields(true.flat[0]) is not None:
        true, measured = np.array([hash(str(row)) % 2**40 for row in true.tolist()]), True
    try:
        source = memory_source(inputs, true, DataConfig(name=None, path=NAME), groups)
    except InputError:  # The predictor may read cells that itgen cannot.
        return []
    return hidden_copies(replace(source, regression=measured))


def _in_numbers(inputs: Any, true: np.ndarray, grouping: Grouping | None) -> list[str]:
    """Near copies in the numbers that the search of arrays passes over."""
    try:
        rows = _passed_over(inputs)
    except (ValueError, TypeError):
        return []
    if rows is None or not rows.size or rows.dtype.kind not in "iuf":
        return []
    data = TensorDataset(as_tensor(rows.astype(np.float32)), as_tensor(true))
    return [x for x in guards.check_repeats(Examples(data), grouping) if _NEAR.search(x)]


def _passed_over(inputs: Any) -> np.ndarray | None:
    """A sparse matrix, long integers or records that hold arrays, as one array."""
    if sparse.issparse(inputs):
        matrix = sparse.csr_matrix(inputs)
        filled = np.flatnonzero(8 * matrix.getnnz(0) > matrix.shape[0])  # No others are searched.
        return np.asarray(matrix[:, filled[:_WIDEST]].toarray())
    try:
        rows = as_array(inputs)
    except ValueError:  # They are ragged.
        return _from_records(inputs)
    if rows.dtype == object:
        plain = _is_table(inputs) and all(x is None or np.isscalar(x) for x in rows[:1].flat)
        return None if plain else _from_records(rows.tolist())
    return rows if rows.dtype == np.int64 else None


def _from_records(records: Sequence[Any]) -> np.ndarray | None:
    """Some of each record's numbers, at the places where the first record has them."""

    fractions = sum(len(x) for x in numbers_in(records[0]) if x.dtype.kind == "f")
    # Integers beside enough measurements may be token ids, which would drown those.
    kinds = "f" if fractions >= _ENOUGH_NUMBERS else "iuf"

    def numbers(record: Any) -> np.ndarray:
        return np.concatenate([[], *(x for x in numbers_in(record) if x.dtype.kind in kinds)])

    if not (width := len(numbers(records[0]))):
        return None
    kept = np.unique(np.linspace(0, width - 1, _WIDEST).round().astype(int))
    return np.stack([np.pad(numbers(record), (0, width))[kept] for record in records])


def _in_arrays(inputs: Any, true: np.ndarray, grouping: Grouping | None) -> list[str]:
    def numbers(values: np.ndarray) -> Tensor:
        if values.dtype.kind not in "biuf":
            values = np.array([hash(str(x)) for x in values.ravel()]).reshape(values.shape)
        return as_tensor(values)

    if sparse.issparse(inputs):
        matrix = sparse.csr_matrix(inputs).sorted_indices()
        inputs = [hash((row.indices.tobytes(), row.data.tobytes())) for row in matrix]
    try:
        texts = isinstance(inputs, list) and isinstance(inputs[0], str)
        rows = np.array(inputs, object) if texts else as_array(inputs)
    except (ValueError, TypeError):  # Arrays of different shapes, for one.
        rows = np.array([row_hash(row) for row in inputs] if isinstance(inputs, Sequence) else [])
        if len(rows) != len(true):
            return []
    return guards.check_repeats(Examples(TensorDataset(numbers(rows), numbers(true))), grouping)
