"""Finding copies among held-out rows, in whichever form the predictor takes them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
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


def repeated_rows(inputs: Any, true: np.ndarray, grouping: Grouping | None) -> list[str]:
    return _in_arrays(inputs, true, grouping) or _in_columns(inputs, true, grouping)


def _in_columns(inputs: Any, true: np.ndarray, grouping: Grouping | None) -> list[str]:
    """A table may hold ids and text beside its measurements, so it is searched as a file is."""
    narrow = isinstance(inputs, np.ndarray) and inputs.ndim == 2 and inputs.shape[1] <= _WIDEST
    if not (narrow or hasattr(inputs, "columns")):
        return []
    from itgen.data.readers.memory import NAME, memory_source  # Arrow is slow to import

    groups = None if grouping is None else grouping.owners
    try:
        source = memory_source(inputs, true, DataConfig(name=None, path=NAME), groups)
    except InputError:  # The predictor may read cells that itgen cannot.
        return []
    measured = true.dtype.kind == "f" and bool(np.any(true != np.floor(true)))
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
    found = guards.check_repeats(Examples(TensorDataset(numbers(rows), numbers(true))), grouping)
    return [text.replace("training rows", "held-out rows") for text in found]
