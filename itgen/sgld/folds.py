"""Each fold's contribution to a step, and what the certificate needs to know of them.

Γ_kl = Σ_t ⟨H_k − H̄, H_l − H̄⟩        r_k = Σ_t ⟨H_k − H̄, ξ⟩
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from itgen.sgld.audit.ledger import FOLD_SUMS
from itgen.sgld.audit.recorder import Entry

MOST_FOLDS = 1024
_MOST_NUMBERS, _DEFAULT_NUMBERS = 2**31, 2**27
# Contributions are multiplied in blocks of about this many numbers, which stay in a CPU's cache.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**25

# Rough costs on one CPU core, in floating-point operations that would take as long.
_PER_STEP, _PER_EXAMPLE, _PER_FOLD, _PER_HELD_NUMBER = 4e8, 3e4, 1e6, 100


def can_hold(folds: int, parameters: int) -> bool:
    """Whether all folds' contributions fit in memory together, as Γ and r need."""
    return folds <= MOST_FOLDS and folds * parameters <= _MOST_NUMBERS


def choose_folds(*, n: int, batch_size: int, parameters: int) -> int:
    """As many folds as add about a quarter to a step's time, up to 256: more are tighter."""
    step = _PER_STEP + batch_size * (_PER_EXAMPLE + 10 * parameters)
    affordable = [
        folds
        for folds in (8, 16, 32, 64, 128, 256)
        if folds * (_PER_FOLD + parameters * (_PER_HELD_NUMBER + 2 * folds)) <= step / 4
        and folds * parameters <= _DEFAULT_NUMBERS
        and 8 * folds <= batch_size
    ]
    return min(n, max(affordable, default=4 if 4 * parameters <= _DEFAULT_NUMBERS else 2))


def add_products(
    rows: Tensor, noise: Tensor, total: Tensor, scale: float, sums: Tensor, *, spent: bool = False
) -> None:
    """Write scale·Σ_k rows[k] to `total`, and add the rows' products to `sums`.

    `sums` is (K + 1, K) in float64: the products among the rows, and below them those with `noise`.
    Rows that are `spent` afterwards may be overwritten.

    A part that all rows share makes no difference to Γ and r, so the first row is taken off.
    Products of the rows themselves would cancel where they have much in common.
    """
    (folds, size), whole = rows.shape, (rows, noise, total)
    width = max(1, (_CPU_BLOCK if rows.is_cpu else _ACCELERATOR_BLOCK) // folds)
    gram, projections, ones = sums[1:-1, 1:], sums[-1, 1:], rows.new_ones(folds)
    blocks = [whole] if size <= width else zip(*(x.split(width, -1) for x in whole), strict=True)
    for block, drawn, part in blocks:
        part.addmv_(block.T, ones, beta=0, alpha=scale)
        differences = block[1:].sub_(block[0]) if spent else block[1:] - block[0]
        gram += differences @ differences.T
        projections += differences @ drawn


@dataclass(frozen=True)
class FoldProducts:
    """A step's part of Γ and r. It writes them into the step's ledger entry.

    The step releases Σ_k gain·rows[k] + ξ; mind the sign of the gain. Each field has an item for
    each parameter group.
    """

    products: Tensor  # of the rows and ξ, as the `sums` of `add_products`
    gains: Sequence[float]

    def centred(self) -> np.ndarray:
        """Γ, and r below it."""
        products = self.products.cpu().numpy()
        sums = np.zeros(products.shape[1:])
        with np.errstate(invalid="ignore", over="ignore"):
            for own, gain in zip(products, self.gains, strict=True):
                if gain:
                    sums[:-1] += gain * gain * own[:-1]
                    sums[-1] += gain * own[-1]
            sums -= sums.mean(1, keepdims=True)
            sums[:-1] -= sums[:-1].mean(0)
        return sums

    def is_fatal(self) -> bool:
        return False

    def __call__(self, entry: Entry) -> None:
        sums = self.centred()
        entry.values["weighted_scatter"] = float(np.trace(sums[:-1]))
        entry.sums[FOLD_SUMS] = (sums, None)
