"""Holding a fast path to per-example gradients against the same examples alone."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.examples import Sample
from itgen.core.guards.mixing import Layout, persists
from itgen.core.guards.randomness import Randomness, steadied
from itgen.core.streams import stream
from itgen.core.training_loss import ExampleLoss
from itgen.sgld.audit.statistics import clip_factors
from itgen.sgld.gradients.general import Looped, Vectorized
from itgen.sgld.gradients.layers import Gradient, Outer, UnsupportedError
from itgen.sgld.gradients.one_pass import OnePass

Path = OnePass | Vectorized | Looped

_NORM_TOLERANCE, _SUM_TOLERANCE = 2e-3, 2e-2
_THE_SUM = -1  # among the positions of faulty rows


class DisagreementError(UnsupportedError):
    """A path ran without complaint, and gave wrong gradients."""


def group_norms(
    groups: Sequence[Sequence[Tensor]], losses: Tensor, gradients: dict[Tensor, Gradient]
) -> Tensor:
    """(examples, groups), in float64."""
    grams: dict[object, Tensor] = {}

    def norms_of(gradient: Gradient) -> Tensor:
        return gradient.norms(grams) if isinstance(gradient, Outer) else gradient.norms()

    parts = [[norms_of(g) for p in group if (g := gradients.get(p))] for group in groups]
    stacks = [torch.stack(norms or [torch.zeros_like(losses)]) for norms in parts]
    return torch.stack([torch.linalg.vector_norm(s, dim=0, dtype=torch.float64) for s in stacks], 1)


class Agreement:
    """Compares each example's norm, and a clipped sum in which each example has a random sign.

    The signs show gradients that went to the wrong example, and so to the wrong fold.

    Attributes:
        largest_norm: of any example so far.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[Sequence[Tensor]],
        loss: ExampleLoss,
        clip_norm: float | None,
    ) -> None:
        self._model, self._groups, self._clip_norm = model, groups, clip_norm
        self._parameters = [p for group in groups for p in group]
        self._oracle = Looped(model, self._parameters, loss)
        self.largest_norm = 0.0
        # The gradient of an example that is fitted well is mostly rounding.
        self._negligible: float | None = None

    def check(self, path: Path, sample: Sample, layout: Layout, randomness: Randomness) -> None:
        """Raise UnsupportedError unless `path` agrees with the loop on all batches of `layout`."""
        if not randomness.steadies:
            raise UnsupportedError("its random draws cannot be repeated for a comparison")
        compared = np.concatenate(layout.parts)
        signs = np.zeros(len(sample))
        signs[compared] = stream(layout.seed, "signs").choice([-1.0, 1.0], len(compared))

        def find(steady: bool) -> set[int]:
            def measure(how: Path, rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
                with steadied(layout.seed, self._parameters[0].device) if steady else nullcontext():
                    return self._measure(how, sample.take(rows), signs[rows])

            norms, total = np.zeros(len(sample)), torch.zeros(())
            for part in layout.parts:
                norms[part], own = measure(self._oracle if len(part) == 1 else path, part)
                total = own + total
            finite = np.nan_to_num(norms[compared], posinf=0)
            self.largest_norm = max(self.largest_norm, finite.max())
            if self._negligible is None:
                self._negligible = 1e-4 * float(np.median(finite))
            floor = _NORM_TOLERANCE * np.median(finite) + self._negligible
            size = np.linalg.norm(
                finite.clip(0, self._clip_norm) + self._negligible / _SUM_TOLERANCE
            )
            faulty = set()
            for order in layout.wholes:
                together, their_total = measure(path, order)
                with np.errstate(invalid="ignore"):
                    errors = np.abs(together[np.argsort(order)] - norms)[compared]
                faulty.update(compared[errors > _NORM_TOLERANCE * finite + floor].tolist())
                if (their_total - total).norm() > _SUM_TOLERANCE * size:
                    faulty.add(_THE_SUM)
            return faulty

        if persists(find, self._model, randomness):
            raise DisagreementError("its gradients differ from those of a plain loop")

    def _measure(self, path: Path, sample: Sample, signs: np.ndarray) -> tuple[np.ndarray, Tensor]:
        try:
            return self._norms_and_sum(path, sample, signs)
        except (RuntimeError, ValueError, IndexError) as error:
            if path is self._oracle:
                raise
            raise UnsupportedError(f"it fails on this model: {error}") from error

    def _norms_and_sum(
        self, path: Path, sample: Sample, signs: np.ndarray
    ) -> tuple[np.ndarray, Tensor]:
        with torch.enable_grad():
            losses, gradients = path(sample)
        norms = torch.linalg.vector_norm(group_norms(self._groups, losses, gradients), dim=1)
        factors = norms.new_tensor(signs)
        if self._clip_norm is not None:
            factors *= clip_factors(norms, self._clip_norm)
        like = self._parameters[0]
        total = like.new_zeros(sum(p.numel() for p in self._parameters))
        pieces = total.split([p.numel() for p in self._parameters])
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            if gradient := gradients.get(parameter):
                gradient.adders(factors.to(like), [len(sample)])[0](piece.view(parameter.shape))
        return norms.cpu().numpy(), total
