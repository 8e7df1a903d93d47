"""Finding a pipeline step that stores nothing, but takes statistics over the rows of each call."""

import copy
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing

from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals

_TRIED_ROWS, _PARTS = 256, 4


def mixing_step(pipeline: Any, inputs: Any) -> Any:
    """The first step before the last whose output for some rows changes with the other rows."""
    with seeded_globals(0, "pipeline steps"), warnings.catch_warnings(action="ignore"):
        try:
            for _, step in pipeline.steps[:-1]:
                if hasattr(step, "transform"):
                    outputs = step.transform(copy.deepcopy(inputs))
                    if _mixes(step, inputs, outputs):
                        return step
                    inputs = outputs
        except Exception:  # The fit itself went through, and a trial must not undo it.
            return None
    return None


def _mixes(step: Any, inputs: Any, outputs: Any) -> bool:
    inputs, outputs = (x.tocsr() if sparse.issparse(x) else x for x in (inputs, outputs))

    def apart(part: np.ndarray) -> Any:
        return step.transform(copy.deepcopy(_safe_indexing(inputs, part)))

    rows = stream(0, "pipeline steps").permutation(_count(inputs))[:_TRIED_ROWS]
    # A step that adds noise differs from itself, and says nothing about its company.
    return _agree(apart(rows), apart(rows)) and not all(
        _agree(_safe_indexing(outputs, part), apart(part)) for part in np.array_split(rows, _PARTS)
    )


def _count(rows: Any) -> int:
    return int(rows.shape[0]) if hasattr(rows, "shape") else len(rows)


def _agree(first: Any, second: Any) -> bool:
    a, b = (np.asarray(x.toarray() if sparse.issparse(x) else x) for x in (first, second))
    if a.shape != b.shape:
        return False
    columns = zip(a.reshape(len(a), -1).T, b.reshape(len(b), -1).T, strict=True)
    return all(_columns_agree(x, y) for x, y in columns)


def _columns_agree(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        a, b = first.astype(np.float64), second.astype(np.float64)
    except (TypeError, ValueError):
        return list(map(str, first)) == list(map(str, second))
    slack = 1e-3 * np.nan_to_num(a, posinf=0, neginf=0).std()
    return bool(np.allclose(a, b, 1e-4, slack, equal_nan=True))
