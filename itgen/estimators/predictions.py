"""The losses of a predictor of which nothing is known but what it returns."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from sklearn.utils import _safe_indexing
from torch import Tensor

from itgen.core.calling import fields, scores
from itgen.core.claims import (
    RECALL,
    Claim,
    ClassClaim,
    meets,
    spelled_out,
)
from itgen.core.evaluated_loss import EvaluatedLoss, checked_losses
from itgen.core.streams import stream
from itgen.errors import InputError

_ASKED_ALONE, _SCORED_ALONE, _ASKED_TOGETHER = 4, 64, 128
NEEDS_A_CAP = (
    "these are numbers, not class labels. For a regression pass cap=, a limit on each absolute "
    "error that you did not take from these rows; for probabilities, predict the labels"
)


def as_array(values: Any) -> np.ndarray:
    values = scores(values)
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise InputError(
            "some predictions or targets are masked, and the values under a mask mean nothing; "
            "fill them in, as with a label that counts as wrong"
        )
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values  # NumPy lacks it.
    array = np.asarray(values)
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        kept = np.asarray(values, object)  # Among text, NumPy turns a NaN into the label 'nan'.
        return kept if any(map(_is_missing, kept.ravel())) else array
    return array


def _is_missing(label: Any) -> bool:
    try:
        return label is None or (not hasattr(label, "__len__") and bool(label != label))
    except TypeError:  # pandas' NA
        return True


def numbers_in(record: Any) -> list[np.ndarray]:
    """Those of each field, however the record nests them."""
    if isinstance(record, np.void):
        record = record.item()
    parts = vars(record) if isinstance(record, SimpleNamespace) else fields(record)
    if parts is not None:
        return [numbers for part in parts.values() for numbers in numbers_in(part)]
    if isinstance(record, int | float | np.number | np.ndarray | Tensor):
        return [x for x in [as_array(record).ravel()] if x.dtype.kind in "iuf"]
    return []


def _is_undefined(prediction: Any) -> bool:
    """Missing, or a record with a NaN in it."""
    return _is_missing(prediction) or any(np.isnan(x).any() for x in numbers_in(prediction))


def _gaps(values: np.ndarray, is_gap: Callable[[Any], bool] = _is_missing) -> np.ndarray:
    """The missing objects and times, shaped (rows, entries)."""
    if values.dtype.kind in "mM":
        return np.isnat(values).reshape(len(values), -1)
    if values.dtype.kind not in "OV":
        return np.zeros((len(values), 1), bool)
    return np.array(list(map(is_gap, values.ravel()))).reshape(len(values), -1)


def _as_text(labels: np.ndarray) -> np.ndarray:
    return np.array([str(label) for label in labels.tolist()])


def as_tensor(values: np.ndarray) -> Any:
    """Text stays an array."""
    return torch.tensor(values.copy()) if values.dtype.kind in "biuf" else values


def copied(inputs: Any) -> Any:
    return inputs.detach().clone() if isinstance(inputs, Tensor) else copy.deepcopy(inputs)


def predictions_of(call: Callable[[Any], Any], inputs: Any, count: int) -> np.ndarray:
    with torch.no_grad():
        given = call(inputs)
    try:
        outputs = as_array(given)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise InputError(
            "the predictions differ in shape from row to row; for a row without "
            "scores, give as many NaNs"
        ) from error
    if outputs.shape[:1] != (count,):
        raise InputError(f"the predictor gave shape {outputs.shape} for {count:,} rows")
    return outputs


def label_keys(labels: np.ndarray) -> list[Any]:
    """Under which 1, 1.0, True and '1' are one label. Other text is compared as it stands."""
    if labels.size != len(labels):
        raise InputError(f"there must be one label for each row; got shape {labels.shape}")

    def key(label: Any) -> Any:
        whole = isinstance(label, str) and re.fullmatch("0|-?[1-9][0-9]{0,17}", label)
        return int(label) if whole else label

    return [key(label) for label in labels.ravel().tolist()]


def positions(keys: list[Any], labels: list[Any]) -> np.ndarray:
    places = {label: k for k, label in enumerate(labels)}
    return np.array([places.get(key, -1) for key in keys])


def table_of(
    batch: tuple[Any, np.ndarray, np.ndarray],
    loss: EvaluatedLoss | None,
    listed: Sequence[Claim | str],
    classes: Any,
) -> tuple[np.ndarray, tuple[Claim, ...]]:
    """A `loss_table`, from predictions of any type. Each row's line must be its own."""
    (inputs, outputs, true), (table, claims) = batch, _table(batch, loss, listed, classes)
    if loss is None and not any(isinstance(claim, Claim) for claim in listed):
        return table, claims
    for rows in _trial_parts(len(table), _SCORED_ALONE):
        again = _table((_rows_of(inputs, rows), outputs[rows], true[rows]), loss, listed, classes)[
            0
        ]
        if not np.allclose(again, table[rows], 1e-4, 1e-6 * np.nanmax(abs(table)), equal_nan=True):
            raise InputError(
                "evaluated_loss, or a claim, gives a row another value in other company, but the "
                "bound needs each row's value to depend on that row alone. Take no statistics over "
                "the rows, and check that predictions and targets have the same shape"
            )
    return table, claims


def _trial_parts(count: int, alone: int) -> list[np.ndarray]:
    order = stream(0, "asked again").permutation(count)
    return [*order[:alone, None], order[: max(1, min(_ASKED_TOGETHER, count // 2))]]


def _unusual_rows(outputs: np.ndarray) -> np.ndarray:
    """One row for each of the rarest predictions, which a random choice would seldom include."""
    table = outputs.reshape(len(outputs), -1)
    scored = table.shape[1] > 1 and table.dtype.kind == "f"
    labels = table.argmax(1) if scored else _as_text(table[:, 0])
    _, firsts, counts = np.unique(labels, return_index=True, return_counts=True)
    return firsts[np.argsort(counts, kind="stable")[:_ASKED_ALONE]]


def _rows_of(inputs: Any, rows: np.ndarray) -> Any:
    inputs = inputs.tocsr() if hasattr(inputs, "tocsr") else inputs
    return inputs[rows] if isinstance(inputs, Tensor) else _safe_indexing(inputs, rows)


def _table(
    batch: tuple[Any, np.ndarray, np.ndarray],
    loss: EvaluatedLoss | None,
    listed: Sequence[Claim | str],
    classes: Any,
) -> tuple[np.ndarray, tuple[Claim, ...]]:
    (inputs, outputs, true), count = batch, len(batch[1])
    scored = outputs.ndim == 2 and outputs.shape[1] > 1
    if classes is None and scored:
        classes = np.arange(outputs.shape[1])
    if classes is None and not all(isinstance(claim, Claim) for claim in listed):
        raise InputError("claims are listed before the rows are seen, so pass classes=[...] too")
    names = [] if classes is None else np.asarray(classes).tolist()
    claims = spelled_out(listed, list(map(str, names)))

    def pair() -> tuple[Any, Any]:
        """Copies, which a user's function may overwrite."""
        return as_tensor(outputs), as_tensor(true)

    @functools.cache
    def labels() -> tuple[np.ndarray, np.ndarray]:
        return _labels(outputs, true, names, scored=scored)

    def values(own: EvaluatedLoss | None) -> np.ndarray:
        if own is None:
            return (labels()[0] != labels()[1]).astype(np.float64)
        losses = checked_losses(own, *pair(), count).numpy()
        if own.high is not None:  # It has charged the gaps among numbers, but not among objects.
            losses[_gaps(outputs, _is_undefined).any(1) | _gaps(true).all(1)] = own.high
        return losses

    columns = [values(loss)]
    for claim in claims:
        if isinstance(claim, ClassClaim):
            met, own = labels()[claim.kind == RECALL] == claim.position, values(None)
        else:
            met = meets(claim, copied(inputs), *pair(), like=torch.zeros(count)).numpy()
            own = values(claim.loss or loss)
        columns.append(np.where(met, own, np.nan))
    return np.stack(columns, 1), claims


def labels_of(scored: np.ndarray, true: np.ndarray, classes: Any) -> tuple[np.ndarray, np.ndarray]:
    """The classes with the largest scores, and the true ones, as numbers."""
    names = np.arange(scored.shape[1]) if classes is None else np.asarray(classes)
    return _labels(scored, true, names.tolist(), scored=True)


def _labels(
    outputs: np.ndarray, true: np.ndarray, classes: list[Any], *, scored: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The predicted and the true labels as numbers, which begin with the positions in `classes`."""
    known, wanted = label_keys(np.array(classes, object)), label_keys(true)
    if scored and outputs.shape[1] != len(known):
        raise InputError(f"the predictor gave {outputs.shape[1]} scores for {len(known)} classes")
    if scored and outputs.dtype == object:
        outputs = np.where(_gaps(outputs), np.nan, outputs).astype(np.float64)
    given = label_keys(outputs) if not scored else [known[k] for k in outputs.argmax(1)]
    said, real = ([x for x in keys if not _is_missing(x)] for keys in (given, wanted))
    if any(isinstance(x, float) and x % 1 > 0 for x in (*said, *real) if x not in known):
        raise InputError(NEEDS_A_CAP)
    if (
        said
        and real
        and {isinstance(x, str) for x in said}.isdisjoint(isinstance(x, str) for x in real)
    ):
        raise InputError(
            f"the predictor gives labels like {said[0]!r}, and the targets are like "
            f"{real[0]!r}; convert one, or name the labels of its scores with classes=[...]"
        )
    labels = list(dict.fromkeys([*known, *wanted]))
    predicted = positions(given, labels)
    predicted[list(map(_is_missing, given))] = -1
    if scored:
        predicted[np.isnan(outputs).any(1)] = -1
    return predicted, positions(wanted, labels)


def is_unsteady(call: Callable[[Any], Any], inputs: Any, outputs: np.ndarray) -> bool:
    """Whether some rows get other predictions alone, or in other company."""
    for rows in [*_unusual_rows(outputs)[:, None], *_trial_parts(len(outputs), _ASKED_ALONE)]:
        part = _rows_of(inputs, rows)
        try:
            with torch.no_grad():
                again, before = as_array(call(part)).ravel(), outputs[rows].ravel()
        except (ValueError, RuntimeError, IndexError) as error:
            raise InputError(
                f"the predictor fails on {len(rows):,} of the rows by themselves ({error}). It "
                "must predict each row on its own; for a torch module, call eval() first"
            ) from error
        if outputs.dtype.kind == "f" and again.shape == before.shape:
            slack = 1e-3 * np.nan_to_num(outputs, posinf=0, neginf=0).std()
            if not np.allclose(again, before, 1e-4, slack, equal_nan=True):
                return True
        elif not _same_labels(again, before):
            return True
    return False


def _same_labels(first: np.ndarray, second: np.ndarray) -> bool:
    """As text, so that a missing label equals itself; or as values, so that 1 is 1.0."""
    if first.shape != second.shape:
        return False
    differ = _as_text(first) != _as_text(second)
    try:
        return np.array_equal(first[differ], second[differ])
    except TypeError:  # A label against pandas' NA.
        return False
