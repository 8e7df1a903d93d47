"""Each fold's contribution to a step, and what the certificate needs to know of them.

Γ_kl = Σ_t ⟨H_k − H̄, H_l − H̄⟩        r_k = Σ_t ⟨H_k − H̄, ξ⟩
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from itgen.sgld.audit.ledger import FOLD_SUMS
from itgen.sgld.audit.recorder import Entry
from itgen.sgld.precision import full_precision

MOST_FOLDS = 1024
_MOST_NUMBERS, _DEFAULT_NUMBERS = 2**31, 2**27
# Contributions are multiplied in blocks of about this many numbers, which stay in a CPU's cache.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**25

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


@dataclass(frozen=True)
class FoldProducts:
    """A step's part of Γ and r. It writes them into the step's ledger entry."""

    sums: Tensor  # (K + 1, K) in float64: Γ, and r below it

    @classmethod
    def measure(
        cls,
        rows: Sequence[Tensor],
        noise: Sequence[Sequence[Tensor]],
        *,
        gains: Sequence[float],
        stds: Sequence[float],
    ) -> "FoldProducts":
        """For a step that releases Σ_k gain·rows[k] + noise/std. Mind the sign of the gain.

        Each argument has an item for each parameter group. `rows` are shaped (K, the group's size),
        and `noise` is what `Release.noise` gave, before anything was added to it.
        """
        count, device = len(rows[0]), rows[0].device
        sums = torch.zeros(count + 1, count, dtype=torch.float64, device=device)
        width = max(1, (_CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK) // count)
        with torch.no_grad(), full_precision(device):
            for group, parts, gain, std in zip(rows, noise, gains, stds, strict=True):
                if not (gain and parts):
                    continue
                flat = torch.cat([part.ravel() for part in parts])
                gram, projections = torch.zeros_like(sums[1:-1, 1:]), torch.zeros_like(sums[0, 1:])
                for block, drawn in zip(group.split(width, 1), flat.split(width), strict=True):
                    # Products of the rows themselves would cancel where they have much in common.
                    differences = block[1:] - block[0]
                    gram += differences @ differences.T
                    projections += differences @ drawn
                sums[1:-1, 1:].add_(gram, alpha=gain * gain)
                sums[-1, 1:].add_(projections, alpha=gain / std)
        # From differences to the first fold, to differences to the mean.
        sums -= sums.mean(1, keepdim=True)
        sums[:-1] -= sums[:-1].mean(0)
        return cls(sums)

    def is_fatal(self) -> bool:
        return False

    def __call__(self, entry: Entry) -> None:
        sums = self.sums.cpu().numpy()
        entry.values["weighted_scatter"] = float(np.trace(sums[:-1]))
        entry.sums[FOLD_SUMS] = (sums, None)
