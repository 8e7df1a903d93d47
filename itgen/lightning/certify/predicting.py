"""Whether a module's own `predict_step` gives the classes that are certified."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.core.calling import (
    call_model,
    eagerly,
    fields,
    is_users,
    leaves,
    map_tensors,
    scores,
    split_batch,
)
from itgen.core.evaluated_loss import EvaluatedLoss, predicted_and_true
from itgen.core.examples import like_of, place
from itgen.core.guards import evaluation_mode
from itgen.core.torch_streams import seeded_globals
from itgen.sgld.certifier.evaluation import EvaluatedView

OTHER_RULE = (
    "predict_step gives other classes than forward, as with a threshold of its own, test-time "
    "augmentation, dropout or other weights. The certificate is about forward, and NOT ABOUT "
    "trainer.predict. To certify that rule, put it into forward, or into losses=."
)
NOT_RUN = (
    "predict_step fails on the training rows outside trainer.predict, so itgen cannot compare it "
    "with forward. If it predicts by another rule, the certificate is NOT ABOUT trainer.predict."
)
_TRIED_ROWS = 256


def has_own_step(module: Any) -> bool:
    return is_users(module.predict_step)


@torch.no_grad()
def step_warnings(module: Any, view: EvaluatedView, batch_size: int) -> list[str]:
    """There are none also if the step gives nothing that tells of classes."""
    rows, like = view.rows.drawn_rows(_TRIED_ROWS), like_of(module)
    verdicts = []
    with seeded_globals(0, "tried rows", device=like.device):
        for part in np.array_split(rows, -(-len(rows) // batch_size)):
            sample = view.rows.read(part)
            batch = map_tensors(lambda tensor: place(tensor, like), sample.collate(sample.items))
            verdicts.append(_differs(module, batch, view.loss))
    return [OTHER_RULE] if any(verdicts) else [NOT_RUN] * (None in verdicts)


def _differs(module: Any, whole: Any, loss: EvaluatedLoss) -> bool | None:
    """None if the step does not run."""
    inputs, targets = split_batch(whole)

    def run(function: Any, given: Any) -> Any:
        with eagerly(), evaluation_mode(module), seeded_globals(0, "step", device=module.device):
            return function(map_tensors(torch.clone, given))

    def step(given: Any) -> Any:
        wanted = inspect.signature(module.predict_step).parameters.values()
        needed = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in wanted)
        return module.predict_step(given, *[0] * (needed - 1))

    outputs = scores(run(lambda given: call_model(module, given), inputs))
    reading = getattr(loss.function, "keywords", {})
    classes, true = (x.cpu().numpy() for x in predicted_and_true(outputs, targets, **reading))
    for form in (whole, inputs, [inputs]):
        try:
            result = run(step, form)
        except Exception:  # A loader for prediction may have any form.
            continue
        given = [*_columns(whole, len(classes)), classes == true, classes != true]
        found = [
            column
            for column in _columns(result, len(classes))
            if not any(np.array_equal(column, known) for known in given)
        ]
        return _disagree(found, classes, outputs[0].numel())
    return None


def _columns(value: Any, count: int) -> Iterator[np.ndarray]:
    for leaf in leaves(_by_columns(value, count)):
        if isinstance(leaf, Tensor):
            leaf = (leaf.double() if leaf.is_floating_point() else leaf).cpu().numpy()
        if (array := np.asarray(leaf)).dtype == object:
            with suppress(ValueError):
                array = np.array(array.tolist())
        if array.shape[:1] == (count,) and array.dtype.kind in "biufU":
            yield array.reshape(count) if array.size == count else array


def _by_columns(value: Any, count: int) -> Any:
    """With columns in the place of any list that has a record, or a tensor, for each row."""
    if (parts := fields(value)) is None:
        return value
    if isinstance(value, list | tuple) and len(value) == count:
        with suppress(ValueError, TypeError):
            rows = [(fields(row) or {0: row}).values() for row in value]
            cells = map_tensors(lambda t: t.tolist(), [list(row) for row in rows])
            return [np.array(column) for column in zip(*cells, strict=True)]
    return [_by_columns(part, count) for part in parts.values()]


def _disagree(columns: list[np.ndarray], classes: np.ndarray, width: int) -> bool:
    """Labels decide, if there are any; else scores do."""
    labels, scored, rows = [], [], np.arange(len(classes))
    for column in columns:
        is_whole = column.dtype.kind != "f" or not (column % 1).any()
        if column.ndim == 1 and is_whole:
            if len(np.unique(column)) <= max(2, width) + 1:  # One may stand for no answer.
                labels.append(_is_renaming(column, classes))
        elif column.ndim == 1 and width == 1:
            low, high = column[classes == 0], column[classes == 1]
            apart = not (len(low) and len(high)) or low.max() <= high.min()
            scored.append(apart or high.max() <= low.min())
        elif column.shape[1:] == (width,) and _are_scores(column):
            scored.append(np.allclose(column[rows, classes.clip(0)], column.max(1), equal_nan=True))
    verdicts = labels or scored
    return bool(verdicts) and not any(verdicts)


def _are_scores(table: np.ndarray) -> bool:
    """Whole numbers are if they mark one class, and otherwise may list the classes in order."""
    kind = table.dtype.kind
    one_hot = kind in "biu" and table.shape[1] > 2 and bool((table.sum(1) == 1).all())
    return kind == "f" or one_hot


def _is_renaming(labels: np.ndarray, classes: np.ndarray) -> bool:
    if set(labels.tolist()) == set(classes.tolist()):  # The same codes must mean the same.
        return bool((labels == classes).all())
    pairs = set(zip(labels.tolist(), classes.tolist(), strict=True))
    return len(pairs) == len(np.unique(labels)) == len(np.unique(classes))
