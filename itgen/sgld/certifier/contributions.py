"""Each fold's smoothed gradient, and the noisy sum that the optimizer gets.

M_k ← β·M_k + (1 − β)·G_k/‖G_k‖        H_k = M_k/z        gradient = z·y/K = (Σ_k M_k + z·ξ)/K
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from itgen.core.checksums import checksums
from itgen.core.ranks import Ranks
from itgen.errors import InputError
from itgen.sgld.audit.recorder import Entry
from itgen.sgld.certifier.plan import Levels
from itgen.sgld.folds import FoldProducts, add_products
from itgen.sgld.precision import full_precision
from itgen.sgld.release import Release


class Contributions:
    """The M_k of the `parameters`, as the rows of one matrix.

    Attributes:
        norms: of the open step's gradients before scaling, by fold; 0 for a fold not yet seen.
    """

    def __init__(self, parameters: Sequence[Tensor], folds: int, ranks: Ranks) -> None:
        kinds = {(p.device, p.dtype) for p in parameters}
        if len(kinds) > 1 or parameters[0].dtype not in (torch.float32, torch.float64):
            raise InputError(
                "the trained weights must be on one device, and all float32 or all float64, but "
                f"they are {', '.join(sorted(f'{t} on {d}' for d, t in kinds))}; frozen weights "
                "may have any type, and bfloat16 autocast works"
            )
        self.parameters, self._ranks = list(parameters), ranks
        self._sizes = [p.numel() for p in parameters]
        self.rows = parameters[0].new_zeros(folds, sum(self._sizes))
        self.norms = parameters[0].new_zeros(folds)
        self._flat = parameters[0].new_zeros(sum(self._sizes))
        self._views = self._shaped(self._flat)
        self._decayed = False

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def gradient(self) -> Tensor:
        """The parameters' `.grad` as one vector, valid until the next call."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())
        return self._flat

    def gradient_checksums(self) -> list[int]:
        return checksums(self._shaped(self.gradient()), self._flat.device).tolist()

    @torch.no_grad()
    def add(self, fold: int, smoothing: float) -> None:
        """Take the parameters' `.grad` as this step's gradient of `fold`."""
        self._decay(smoothing)
        gradient = self.gradient()
        with full_precision(gradient.device):
            self.norms[fold] = norm = gradient.dot(gradient).sqrt()
        # A gradient that is zero or not finite counts as zero; this way no device has to wait.
        unit = gradient.div_(norm).nan_to_num_(nan=0, posinf=0, neginf=0)
        self.rows[fold].add_(unit, alpha=1 - smoothing)

    def pool(self, smoothing: float) -> None:
        """Give every rank all folds. Adding zeros is exact, so the result is one process's."""
        self._decay(smoothing)
        if self._ranks.size > 1:
            foreign = torch.arange(len(self.rows)) % self._ranks.size != self._ranks.rank
            for table in (self.rows, self.norms):
                table[foreign] = 0
                self._ranks.sum_(table)

    @torch.no_grad()
    def release(self, release: Release, levels: Levels) -> Tensor:
        """Count the open step of `release` in its ledger, and return z·y/K."""
        std, (folds, size), passes = levels.noise, self.rows.shape, release.choose_passes()
        noise = torch.cat([part for part in release.flat_noise() if len(part)])
        total, sums = (
            torch.empty_like(noise),
            noise.new_zeros(folds + 1, folds, dtype=torch.float64),
        )
        with full_precision(noise.device):
            if passes is not None and folds <= passes.most_folds:
                passes.of_rows(self.rows, slice(0, size), noise, total, 1 / folds, sums)
            else:
                add_products(self.rows, noise, total, 1 / folds, sums)
        release.count([FoldProducts(sums[None], [1 / std]), _StepRow(std, size)])
        self._decayed = False
        self.norms.zero_()
        return total.add_(noise, alpha=std / folds)

    def set_gradients(self, released: Tensor) -> None:
        for parameter, part in zip(self.parameters, self._shaped(released), strict=True):
            # Fused optimizers want a gradient in the memory format of its weight.
            parameter.grad = torch.empty_like(parameter).copy_(part)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows.clone(), "norms": self.norms.clone(), "decayed": self._decayed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows.copy_(state["rows"])
        self.norms.copy_(state["norms"])
        self._decayed = state["decayed"]

    def _decay(self, smoothing: float) -> None:
        """Once in a step, and for all folds, since one that is absent has the gradient 0."""
        if not self._decayed:
            self.rows.mul_(smoothing)
            self._decayed = True

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split(self._sizes)
        return [part.view(p.shape) for p, part in zip(self.parameters, parts, strict=True)]


class _StepRow:
    """The rest of a ledger row. The optimizer's rate comes after the release, and costs nothing."""

    def __init__(self, std: float, parameters: int) -> None:
        self._values = {"noise_std": std, "precision": std**-2, "parameters": parameters}

    def is_fatal(self) -> bool:
        return False

    def __call__(self, row: Entry) -> None:
        row.values |= self._values
