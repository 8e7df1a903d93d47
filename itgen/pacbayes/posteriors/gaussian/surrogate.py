"""The smooth stand-in for the Gibbs error that training minimizes."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from itgen.core.torch_streams import seeded_globals
from itgen.pacbayes.posteriors.base import Draws, Embedded
from itgen.pacbayes.posteriors.gaussian.passes import Passes, normals
from itgen.pacbayes.records import batch_of

if TYPE_CHECKING:
    from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork

_GUMBEL_DEVIATION = math.pi / math.sqrt(6)
# Shares of the run: until the loss is the chance of an error, and until the scale is picked.
_HARDENING, _SEARCH = 0.3, 0.5
_STEPS_FOR_EACH_CHECK = 100


class Surrogate:
    """Each row's error under a few draws, with the gradient of a softmax over their mean logits.

    A softmax is the chance of each class under Gumbel noise. Its temperature is set so that this
    noise replaces what the mean has averaged away, whatever the scale of the logits. The loss
    (1 − p^q)/q moves from the cross-entropy at q = 0 to the chance of an error at q = 1.
    """

    def __init__(self, model: "GaussianNetwork", samples: int) -> None:
        self._model, self._samples = model, max(2, samples)
        self._passes: tuple[object, Passes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": None}

    def __call__(self, rows: Embedded, draws: Draws, step: int, counts: list[int]) -> Tensor:
        model, like, targets = self._model, self._model.shift, rows.targets
        weights = model.gaussians(searching=draws.progress < _SEARCH)
        key = (like.device, like.dtype, model.origin.prior_sums)
        if self._passes is None or self._passes[0] != key:
            self._passes = key, Passes(model.network, weights, len(model.classes), rows.features)
        passes, shared = self._passes[1], normals(draws.generator, like)
        if step % _STEPS_FOR_EACH_CHECK == 1:
            passes.check_unchanged()

        def own(_: int, width: int) -> Tensor:
            return draws.for_each_row(width, like)

        def logits() -> Tensor:
            return passes.together(
                batch_of(rows.features, like), len(targets), weights, shared, own
            )

        def stacked(widths: list[int]) -> Tensor:
            """The same draws in one pass, as each row of a dense layer has its own noise."""
            samples, count = self._samples, len(targets)
            noises = [[own(count, width) for width in widths] for _ in range(samples)]
            layers = map(torch.cat, zip(*noises, strict=True))
            inputs = torch.cat([batch_of(rows.features, like)] * samples)
            found = passes.together(
                inputs, samples * count, weights, shared, lambda *_: next(layers)
            )
            return found.view(samples, count, -1)

        seed, built = int(draws.generator.integers(1 << 62)), model.built_from
        if built is not None and built.factory is None and built.kind != "cnn":
            drawn = stacked([len(x.mean) for x in weights.values() if x.mean.ndim == 2])
        else:
            with seeded_globals(seed, device=like.device):
                drawn = torch.stack([logits() for _ in range(self._samples)])
        errors = (drawn.detach().max(2).indices != targets).to(like).mean(0)
        hardness = 1.0 if model.seen.size else min(1.0, 0.05 + draws.progress / _HARDENING)
        smooth = _smooth_errors(drawn, targets, hardness)
        return errors + (smooth - smooth.detach())


def _smooth_errors(drawn: Tensor, targets: Tensor, hardness: float) -> Tensor:
    classes = drawn.shape[2]
    mean = drawn.mean(0)
    noise = drawn - mean
    variance = (noise - noise.mean(2, keepdim=True)).square().mean() * classes / (classes - 1)
    floor = (1e-6 * mean.detach()).square().mean() + torch.finfo(mean.dtype).tiny ** 0.5
    surprise = nn.functional.cross_entropy(
        mean * (_GUMBEL_DEVIATION * (variance + floor).rsqrt()),
        targets,
        ignore_index=-1,
        reduction="none",
    )
    return -torch.expm1(-hardness * surprise) / hardness
