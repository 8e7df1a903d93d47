"""What counts as one example, a row or a group of rows, and how much it weighs.

    g = w · clip(Σ_i c_i·g_i)        over its rows i, with shares c_i that add up to 1

Without class weights, w = 1 and the shares are equal. With them, the shares follow the rows'
weights, and w is their mean. It multiplies after clipping, which therefore cannot undo it, and it
is at most 1, so that the clip norm still bounds g.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from itgen.core.evaluation import read_labels
from itgen.core.examples import Examples
from itgen.core.groups import Grouping, by_example
from itgen.core.seen_rows import SeenRows
from itgen.core.training_loss import relative_weights
from itgen.errors import InputError
from itgen.sgld.gradients.agreement import Path
from itgen.sgld.gradients.layers import Dense, Gradient

# The groups of a chunk have their gradients written out: so many groups, and so many numbers.
_MOST_GROUPS, _MOST_NUMBERS = 2**12, 2**24
# Below this many numbers for a group's rows, writing them out beats one call for each group.
_SMALL_GROUP = 2**12
_LABEL_CHUNK = 256
_AUGMENTED = (
    "The dataset or the collate_fn returns random variants of each example, so all risks are about "
    "such variants, and NOT ABOUT PLAIN ROWS. To certify those, pass them as they are, and augment "
    "in a layer of the model that acts only in training mode, as dropout does."
)
_FROM_THESE_ROWS = (
    "class_weights balance the training rows exactly. If they were counted on those rows, the "
    "bounds do not hold: count the classes on rows that are set aside, or use what you know."
)


class Units:
    """The independent examples of a dataset.

    Attributes:
        class_weights: relative to the largest.
    """

    def __init__(self, rows: Examples, grouping: Grouping | None, class_weights: Any) -> None:
        self.rows, self.grouping = rows, grouping
        self.class_weights = None if class_weights is None else relative_weights(class_weights)
        self._weights: np.ndarray | None = None
        self.warnings: list[str] = []
        self._shares = None if grouping is None else grouping.shares()
        if self.class_weights is not None:
            own = _row_weights(rows, self.class_weights)
            values, counts = np.unique(own, return_counts=True)
            if len(values) > 1 and np.allclose(values * counts, values[0] * counts[0], rtol=1e-6):
                self.warnings.append(_FROM_THESE_ROWS)
            self._weights = by_example(own, grouping)
            if grouping is not None:
                self._shares = grouping.shares() * own / self._weights[grouping.owners]

    def __len__(self) -> int:
        return len(self.rows if self.grouping is None else self.grouping)

    @property
    def noun(self) -> str:
        return "training examples" if self.grouping is None else "groups"

    def augmentation_warnings(self) -> list[str]:
        """Once `fingerprint` has been taken."""
        return [_AUGMENTED] * self.rows.augmented

    @functools.cached_property
    def _rows_fingerprint(self) -> str:
        return self.rows.fingerprint()

    @property
    def seen(self) -> SeenRows:
        return SeenRows.of(self.rows, self._rows_fingerprint)

    def fingerprint(self) -> str:
        return self._rows_fingerprint + (self.grouping.fingerprint() if self.grouping else "")

    def independent_rows(self) -> Examples:
        """One row of each example."""
        if self.grouping is None:
            return self.rows
        rows = Subset(self.rows.dataset, self.grouping.one_row_each().tolist())
        return Examples(rows, collate_fn=self.rows.collate_fn)

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.grouping is None else self.grouping.rows_of(indices)

    def weights_of(self, indices: np.ndarray) -> np.ndarray | None:
        return None if self._weights is None else self._weights[indices]

    def weighted_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The examples' rows, and w·c_i for each unless those are all 1."""
        rows = self.rows_of(indices)
        if self.grouping is None or self._shares is None:
            return rows, self.weights_of(indices)
        weights = self.weights_of(self.grouping.owners[rows])
        return rows, self._shares[rows] * (1 if weights is None else weights)

    def fitting(self, indices: np.ndarray, chunk_size: int, parameters: int) -> int:
        """How many of these examples, from the first on, make the next chunk."""
        if self.grouping is None:
            return math.ceil(len(indices) / math.ceil(len(indices) / chunk_size))
        sizes = self.grouping.sizes[indices[: min(_MOST_GROUPS, _MOST_NUMBERS // parameters)]]
        return max(1, int(np.searchsorted(sizes.cumsum(), chunk_size, side="right")))

    def differentiate(
        self, path: Path, indices: np.ndarray, like: Tensor, chunk_size: int
    ) -> tuple[Tensor, dict[Tensor, Gradient]]:
        """Each example's loss and gradient, before clipping and before w."""

        def of_rows(rows: np.ndarray) -> tuple[Tensor, dict[Tensor, Gradient]]:
            with torch.enable_grad():
                return path(self.rows.read(rows, like))

        if self.grouping is None or self._shares is None:
            return of_rows(indices)
        rows = self.grouping.rows_of(indices)
        owners = np.arange(len(indices)).repeat(self.grouping.sizes[indices])
        losses, totals = like.new_zeros(len(indices)), dict[Tensor, Tensor]()
        for start in range(0, len(rows), chunk_size):  # One group may be larger than a chunk.
            part = slice(start, start + chunk_size)
            own, gradients = of_rows(rows[part])
            shares = like.new_tensor(self._shares[rows[part]])
            losses.index_add_(
                0, torch.from_numpy(owners[part]).to(like.device), own.to(like) * shares
            )
            for parameter, gradient in gradients.items():
                if parameter not in totals:
                    totals[parameter] = like.new_zeros(len(indices), *parameter.shape)
                _add_by_group(totals[parameter], gradient, parameter, shares, owners[part])
        return losses, {p: Dense(total.reshape(len(total), -1)) for p, total in totals.items()}


@torch.no_grad()
def _add_by_group(
    totals: Tensor, gradient: Gradient, parameter: Tensor, shares: Tensor, owners: np.ndarray
) -> None:
    first, runs = int(owners[0]), np.bincount(owners - owners[0])
    # On an accelerator index_add_ sums in no fixed order, and a resumed run must repeat itself.
    if totals.is_cpu and runs.mean() * parameter.numel() <= _SMALL_GROUP:
        rows = gradient.written_out(slice(None), parameter) * shares[:, None]
        totals.view(len(totals), -1).index_add_(0, torch.from_numpy(owners), rows)
        return
    for total, add in zip(totals[first:], gradient.adders(shares, runs.tolist()), strict=False):
        add(total)


def _row_weights(rows: Examples, class_weights: tuple[float, ...]) -> np.ndarray:
    try:
        labels = read_labels(rows, np.arange(len(rows)), _LABEL_CHUNK).cpu().double().numpy()
    except (TypeError, RuntimeError):
        labels = np.zeros((len(rows), 0))
    if labels.shape[1] != 1 or (labels % 1).any() or labels.max() >= len(class_weights):
        raise InputError(
            f"class_weights has {len(class_weights):,} weights, so each row's target must be one "
            f"class label, from 0 to {len(class_weights) - 1:,}"
        )
    # A negative label is the first of two classes written as ±1, or one that the loss ignores.
    return np.array(class_weights)[labels[:, 0].astype(np.int64).clip(min=0)]
