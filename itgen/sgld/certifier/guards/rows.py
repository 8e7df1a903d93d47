"""Whether two datasets hold the same rows: `eval_set` must, and a validation set must not."""

import numbers
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset

from itgen.core.calling import fields
from itgen.core.examples import Examples
from itgen.core.guards.repeats import check_distinct_sources
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError

_COMPARED_ROWS = 512
_CERTAIN, _SUSPICIOUS = 1e-6, 1e-2
_SAME_ORDER = (
    "eval_set must hold the loader's own rows, in the same order and only without augmentation"
)


def check_same_rows(trained: Any, evaluated: Any) -> list[str]:
    """Refuse an `eval_set` whose labels differ; return a note if there are none to compare.

    In another order, a fold would be judged on rows that the other folds trained on.
    """
    if len(trained) != len(evaluated):
        raise InputError(f"{_SAME_ORDER}, but it has {len(evaluated):,} and not {len(trained):,}")
    rows = stream(0, "compared rows").permutation(len(trained))[:_COMPARED_ROWS].tolist()
    with seeded_globals(0, "compared rows"):
        first, again, other = (
            [_scalars(dataset[row]) for row in rows] for dataset in (trained, trained, evaluated)
        )
    compared = False
    for key in set(first[0]) & set(other[0]):
        a, b, c = ([row.get(key) for row in read] for read in (first, again, other))
        if a == b and len(set(a)) > 1:
            if a != c:
                row = next(row for row, x, y in zip(rows, a, c, strict=True) if x != y)
                raise InputError(f"{_SAME_ORDER}, but its row {row:,} has another label")
            compared = True
    return [] if compared else [f"The rows have no labels to compare, so make sure: {_SAME_ORDER}."]


def _scalars(row: Any) -> dict[Any, float]:
    """The fields of a row that are single numbers, as labels are."""
    scalars = {}
    for key, value in (fields(row) or {}).items():
        if isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, numbers.Real) and value == value:
            scalars[key] = float(value)
    return scalars


def overlap(training: Examples, sources: list[Any], other: Examples) -> tuple[bool, str | None]:
    """Whether `other` is certain to hold training rows; and the evidence, also if it is weaker.

    `sources` are all datasets that hold the training rows.
    """
    if share_rows(sources, other.dataset):
        return True, "the validation rows include training rows"
    known, counts = np.unique(training.survey.hashes, return_counts=True)
    hashes = other.survey.hashes
    matches = int(np.isin(hashes, known).sum())
    # Discrete rows meet by chance, about as often as the training rows meet one another.
    by_chance = min(1.0, (counts[counts > 1].sum() + 2) / counts.sum())
    chance = stats.binom.sf(matches - 1, len(hashes), by_chance)
    evidence = f"{matches:,} of {len(hashes):,} validation rows equal training rows"
    return bool(chance < _CERTAIN), evidence if chance < _SUSPICIOUS else None


def share_rows(sources: list[Any], dataset: Any) -> bool:
    """Whether `dataset` leads to a stored row that one of `sources` leads to."""
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and len(dataset)):
        return False
    joined: Any = (ConcatDataset([source, dataset]) for source in sources)
    return _distinct(dataset) and not all(map(_distinct, joined))


def _distinct(dataset: Any) -> bool:
    try:
        check_distinct_sources(dataset)
    except InputError:
        return False
    return True
