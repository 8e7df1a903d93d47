"""Noticing features that were learned from the rows, whatever reads them afterwards."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from itgen.core.guards.start.stored import shuffled

_RIVALS = 12
_SIGNIFICANT = 4.0  # standard errors
_MOST_COLUMNS, _MOST_OPERATIONS = 100, 2e9
_FAR_OUT = 5  # times the rows' median distance from the middle


def telling_rows(n: int, weights: int, *, at_least: int) -> int:
    """How many of n rows show that so many weights were fitted to them.

    Few weights hold little of each row, so they need many rows, and those are then quick to run.
    """
    return min(n, max(at_least, 400 * n // max(1, weights)))


def target_columns(targets: Tensor) -> np.ndarray | None:
    """Centred columns to regress on: one for each class, or the numbers themselves."""
    values = targets.detach().cpu().double().reshape(len(targets), -1).numpy()
    if values.shape[1] == 1 and not targets.is_floating_point():
        classes, counts = np.unique(values, return_counts=True)
        values = (values == classes[np.argsort(-counts)[:_MOST_COLUMNS]]).astype(float)
    if values.shape[1] > _MOST_COLUMNS:
        return None
    centred = _centred(values)
    return centred if centred.std(0).any() else None


def _centred(table: np.ndarray) -> np.ndarray:
    """An entry that is not finite counts as its column's mean, and far rows are drawn in.

    Otherwise a few rows with a code such as -9999 would drown all the others.
    """
    finite = np.isfinite(table)
    few = np.ma.masked_invalid(table[:: max(1, len(table) // 64)])  # enough for a rough middle
    table = np.where(finite, table - np.ma.median(few, 0).filled(0), 0)
    if (distances := np.linalg.norm(table, axis=1)).any():
        limit = _FAR_OUT * np.median(distances[distances > 0])
        table *= limit / np.maximum(limit, distances)[:, None]
    means = np.where(finite, table, 0).sum(0) / np.maximum(1, finite.sum(0))
    return np.where(finite, table - means, 0)


def features_know(
    features: Callable[[], Tensor],
    weights: Sequence[Tensor],
    tables: Sequence[Tensor],
    columns: np.ndarray,
) -> bool:
    """Whether the features tell the targets, and far better than under random weights.

    Any features tell the targets of an easy task, so the rivals set the standard. It overwrites
    the weights and shuffles the tables, so call it inside `trial_weights` and `copied_tables`.
    """
    own = _left_out_errors(features(), columns)
    rivals, sizes = [columns[: len(own)]], [p.norm() for p in weights]
    while _far_below(own, rivals[-1]):
        if len(rivals) > _RIVALS:
            # In few dimensions one random map is much luckier than another.
            logs = np.array([_log_error(rival) for rival in rivals[1:]])
            return bool(_log_error(own) < logs.min() - logs.std())
        for p, size in zip(weights, sizes, strict=True):
            direction = torch.randn_like(p)
            p.data.copy_(direction * (size / direction.norm()))
        for table in tables:
            table.copy_(shuffled(table))
        rivals.append(_left_out_errors(features(), columns[: len(own)]))
    return False


def _log_error(residuals: np.ndarray) -> float:
    return math.log(np.square(residuals).sum(1).mean() + 1e-9)


def _far_below(own: np.ndarray, rival: np.ndarray) -> bool:
    """Whether these residuals are smaller than the rival's, by more than chance explains."""
    change, level = rival - own, rival + own
    gains = (change * level).sum(1)
    # Gains on a rare class vary widely just because they are real. Had the change nothing to do
    # with the targets, their variance would be this one.
    by_chance = ((change.T @ change) * (level.T @ level)).sum() / len(gains) ** 2
    spread = math.sqrt(min(gains.var(), abs(by_chance)))
    return bool(gains.mean() * math.sqrt(len(gains)) > _SIGNIFICANT * spread)


def _left_out_errors(features: Tensor, columns: np.ndarray) -> np.ndarray:
    """Each row's residuals under a ridge regression on all the others."""
    width = features[0].numel()
    count = min(len(columns), max(512, int(_MOST_OPERATIONS / width**2)))
    centred = _centred(features[:count].reshape(-1, width).double().cpu().numpy())
    columns = columns[:count]
    ridge = np.square(centred).sum() / len(centred) or 1
    if len(centred) <= width:
        inverse = np.linalg.inv(centred @ centred.T + ridge * np.eye(len(centred)))
        return inverse @ columns / np.diag(inverse)[:, None]
    solved = np.linalg.solve(centred.T @ centred + ridge * np.eye(width), centred.T)
    residuals = columns - centred @ (solved @ columns)
    return residuals / (1 - (centred * solved.T).sum(1))[:, None]
