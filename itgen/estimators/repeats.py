"""Finding copies among rows, in whichever form the predictor takes them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import TensorDataset

from itgen.core import guards
from itgen.core.examples import Examples, row_hash
from itgen.core.groups import Grouping
from itgen.data import DataConfig
from itgen.data.tables.repeats import hidden_copies
from itgen.errors import InputError
from itgen.estimators.predictions import as_array, as_tensor

_WIDEST = 1000
_KINDS = re.compile("near copies"), re.compile(r"If they are repeated|repeat (another|a) row")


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
    found = _in_arrays(inputs, _as_targets(true, measured=measured), grouping)
    # A few equal rows must not hide what only the columns show, nor is anything said twice.
    said = [kind for kind in _KINDS if any(kind.search(text) for text in found)]
    found += [
        text
        for text in _in_columns(inputs, true, grouping, measured=measured)
        if not any(kind.search(text) for kind in said)
    ]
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
    if isinstance(inputs, Tensor):  # Only long integers are passed over as arrays.
        return inputs.dtype == torch.int64 and inputs.ndim == 2 and inputs.shape[1] <= _WIDEST
    if isinstance(inputs, np.ndarray) or sparse.issparse(inputs):
        return inputs.ndim == 2 and inputs.shape[1] <= _WIDEST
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
    try:
        source = memory_source(inputs, true, DataConfig(name=None, path=NAME), groups)
    except InputError:  # The predictor may read cells that itgen cannot.
        return []
    return hidden_copies(replace(source, regression=measured))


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
