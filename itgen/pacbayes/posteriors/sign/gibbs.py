"""The differentiable Gibbs loss that training minimizes. Certificates come from `evaluation`."""

import torch
from torch import Tensor

from itgen.pacbayes.posteriors.base import Draws, Embedded
from itgen.pacbayes.posteriors.sign.aggregation import exact, sampling
from itgen.pacbayes.posteriors.sign.argmax import chance_right, chance_right_given
from itgen.pacbayes.posteriors.sign.layers import Signs
from itgen.pacbayes.posteriors.sign.quadrature import count_terms

_TOLERANCE = 1e-3
# Counting the quadrature's terms waits for the device, so training does it rarely. A count that
# falls behind the weights only blurs a gradient: a certificate counts afresh.
_RECOUNT_EVERY = 50


class GibbsLoss:
    """Each row's chance of an error, or an estimate of it where signs are sampled."""

    def __init__(self, model: Signs, aggregation: str, samples: int) -> None:
        self.model, self.aggregation, self.samples = model, aggregation, samples

    def __call__(self, rows: Embedded, draws: Draws, step: int, terms: list[int]) -> Tensor:
        """`terms` keeps the number of the quadrature's terms for each layer after the first."""
        model, features, targets = self.model, rows.features, rows.targets
        if step % _RECOUNT_EVERY == 0 or not terms:
            terms[:] = [count_terms(*x.standardized(torch.float64)) for x in model.layers[1:]]
        if model.hidden:
            right = self._network_right(rows, draws, terms)
        elif model.binary:
            right = _binary_right(model.first_means(features), targets)
        else:
            right = chance_right(model.margins(features), targets, tolerance=_TOLERANCE)
        return 1 - right.masked_fill(model.hopeless(features, targets), 0)

    def _network_right(self, rows: Embedded, draws: Draws, terms: list[int]) -> Tensor:
        model, aggregation = self.model, self.aggregation
        # All units of a shared layer must read the same signs, so each sample is a row of its own.
        copies, samples = (self.samples, 1) if model.shares_signs else (1, self.samples)
        means = model.first_means(rows.features).repeat(copies, 1)
        targets = rows.targets.repeat(copies)

        def uniforms() -> Tensor:
            return draws.uniform(copies * samples, means.shape[1], means).reshape(-1, *means.shape)

        later = model.layers[1:]
        for k, layer in enumerate(later if model.binary else later[:-1]):
            u, v = layer.standardized(means.dtype)
            if aggregation == "sampling" or (model.shares_signs and layer is not later[-1]):
                means = sampling(means, u, v, uniforms())
            else:
                means = exact(means, u, v, aggregation, terms[k])
        if model.binary:
            right = _binary_right(means, targets)
        else:
            z = draws.normal(copies * samples, means).reshape(samples, -1, 1)
            u, v = later[-1].standardized(means.dtype)
            right = sampling(means, u, v, uniforms(), lambda o: chance_right_given(o, targets, z))
        return right.reshape(copies, -1).mean(0)


def _binary_right(mean_output: Tensor, targets: Tensor) -> Tensor:
    return (1 + (2 * targets - 1) * mean_output[:, 0]) / 2
