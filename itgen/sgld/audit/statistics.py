"""What a step measures: gathered on the device, and turned into a ledger row on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from itgen.core.checksums import Unchanged
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.audit.recorder import Entry
from itgen.sgld.rates import StepRates
from itgen.theory.subsampling import subsampled_kl_ceiling

# Clipping aims this far below ρ, which covers the rounding of the norm.
CLIP_MARGIN = 1 + 1e-6

WEIGHTS_MOVED = (
    "the weights had been changed outside the optimizer, or were not those of its ledger; load "
    "the model's state with the optimizer's, and let nothing else update the weights"
)
FIXED_STATE_CHANGED = (
    "a buffer, or a parameter that SGLD does not train, had changed; whatever it learned from the "
    "data had no noise, so freeze it, or train it with SGLD"
)
_NON_FINITE = (
    "the gradient is not finite; look for NaN or infinite values in the data, or lower the "
    "learning rate"
)
_EDITED = (
    "the gradient was changed between accountant.backward and the step; use the accountant's "
    "clip_norm and the optimizer's weight_decay instead"
)


def clip_factors(norms: Tensor, limit: float) -> Tensor:
    """min(1, ρ/norm). An infinite norm gives NaN, which stops the run, and not a quiet zero."""
    return (limit / CLIP_MARGIN / norms).clamp_(max=1).add_(norms, alpha=0)


class GradientStatistics:
    """The part of a row that the optimizer knows in any loop.

    `known_squares` are the squared norms of the gradients that there are, if they are at hand.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[Tensor]],
        rates: Sequence[StepRates],
        weights: Unchanged,
        known_squares: Tensor | None,
        *,
        enforced_bound: float | None,
        declared_bound: float | None,
    ) -> None:
        self.precisions = [r.precision if g else 0.0 for r, g in zip(rates, groups, strict=True)]
        loudest = rates[self.precisions.index(max(self.precisions))]
        self._known = {
            "lr": loudest.lr,
            "noise_std": loudest.noise_std,
            "precision": max(self.precisions),
            "parameters": sum(p.numel() for group in groups for p in group),
            "enforced_bound": enforced_bound or math.nan,
            "declared_bound": declared_bound or math.nan,
        }
        pairs = zip(self.precisions, groups, strict=True)
        found = [(a, p.grad) for a, group in pairs for p in group if p.grad is not None]
        self._weights, self._tensor_precisions = weights, [a for a, _ in found]
        if known_squares is None:
            like = next(p for group in groups for p in group)
            flats = ((g.to_dense() if g.is_sparse else g).ravel() for _, g in found)
            squares = [flat.dot(flat).to(like.device) for flat in flats]
            known_squares = torch.stack(squares) if squares else like.new_zeros(0)
        self._squares = known_squares
        self.clip_factor: Tensor | None = None
        if enforced_bound is not None:
            norm = self._squares.sum(dtype=torch.float64).sqrt()
            self.clip_factor = clip_factors(norm, enforced_bound)

    def is_fatal(self) -> bool:
        return not math.isfinite(sum(self._squares.tolist()))

    def __call__(self, row: Entry) -> None:
        squares = self._squares.tolist()
        if self.is_fatal():
            row.void("all", _NON_FINITE, fatal=True)
        if not self._weights:
            row.void("all", WEIGHTS_MOVED)
        factor = 1.0
        if self.clip_factor is not None:
            factor = self.clip_factor.item()
            row.void(
                "batches", "max_grad_norm clipped the batch gradient, which mixes its examples"
            )
        if row.indices is None:
            row.void("batches", "the gradient did not come from accountant.backward")
        weighted = sum(a * x for a, x in zip(self._tensor_precisions, squares, strict=True))
        row.values |= self._known
        row.values["gradient_norm"] = math.sqrt(sum(squares)) * factor
        row.values["weighted_gradient"] = weighted * factor**2


@dataclass(frozen=True)
class BatchSums:
    """What one backward pass over a batch measured."""

    scatter: Tensor  # for each parameter group
    norms: Tensor  # (examples, groups), before clipping; NaN where they were not measured
    loss: Tensor  # the mean over the batch
    weights: np.ndarray | None = None  # what multiplied each example's gradient after clipping


@dataclass(frozen=True)
class BatchStatistics:
    """The part of a row that rests on the accountant's batch."""

    setup: Setup
    indices: np.ndarray
    sums: BatchSums
    gradient: Unchanged
    precisions: Sequence[float]

    def is_fatal(self) -> bool:
        return False

    def __call__(self, row: Entry) -> None:
        setup = self.setup
        if not self.gradient:
            row.void("batches", _EDITED)
        row.indices = self.indices
        weights = np.array(self.precisions) / setup.batch_size**2
        squares = self.sums.norms.cpu().numpy().astype(np.float64) ** 2
        # An infinite weight, from a step without noise, voids the row whatever it gives here.
        with np.errstate(invalid="ignore", over="ignore"):
            squared_shifts = squares @ weights
            row.values["weighted_scatter"] = self.sums.scatter.cpu().numpy() @ weights
            if setup.clip_norm is not None:
                excess = np.maximum(1, squares.sum(1) * (CLIP_MARGIN / setup.clip_norm) ** 2)
                squared_shifts /= excess
                row.values["clipped_share"] = np.count_nonzero(excess > 1) / max(1, len(excess))
            if self.sums.weights is not None:
                squared_shifts *= self.sums.weights**2
        if setup.sampling in ("poisson", "full"):
            costs = subsampled_kl_ceiling(setup.batch_size / setup.n, squared_shifts)
            row.values["subsampled_sum"] = costs.sum()
        row.values["weighted_examples"] = squared_shifts.sum()
        row.values["batch_size"] = len(self.indices)
        row.values["loss"] = self.sums.loss.item()


@dataclass(frozen=True)
class FixedStateCheck:
    """Stops a run in which something has learned without noise."""

    state: Unchanged

    def is_fatal(self) -> bool:
        return not self.state

    def __call__(self, row: Entry) -> None:
        if self.is_fatal():
            row.void("all", FIXED_STATE_CHANGED, fatal=True)
