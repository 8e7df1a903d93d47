"""The differentiable Gibbs loss that training minimizes. Certificates come from `evaluation`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from itgen.pacbayes.posteriors.sign.aggregation import exact, sampling
from itgen.pacbayes.posteriors.sign.argmax import chance_right, chance_right_given
from itgen.pacbayes.posteriors.sign.network import SignNetwork

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Draws:
    """Random numbers for a whole batch of `rows`, of which one rank keeps its `share`."""

    generator: np.random.Generator
    rows: int
    share: slice

    def uniform(self, samples: int, width: int, like: Tensor) -> Tensor:
        return self._keep(self.generator.random((samples, self.rows, width), np.float32), like)

    def normal(self, samples: int, like: Tensor) -> Tensor:
        return self._keep(self.generator.standard_normal((samples, self.rows, 1)), like)

    def _keep(self, values: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(values[:, self.share]).to(like, non_blocking=True)


def gibbs_losses(
    model: SignNetwork,
    features: Tensor,
    targets: Tensor,
    *,
    aggregation: str,
    samples: int,
    draws: Draws,
    terms: list[int] | None = None,
) -> Tensor:
    """Each row's chance of an error, or an estimate of it where signs are sampled.

    Args:
        terms: the quadrature's terms for each layer after the first; None reads them off the
            weights, which waits for the device.
    """
    if model.hidden:
        right = _network_right(model, features, targets, aggregation, samples, draws, terms)
    elif model.binary:
        right = _binary_right(model._first_means(features), targets)
    else:
        right = chance_right(model._margins(features), targets, tolerance=_TOLERANCE)
    return 1 - right.masked_fill(hopeless(model, features, targets), 0)


def hopeless(model: SignNetwork, features: Tensor, targets: Tensor) -> Tensor:
    """The rows that count as errors whatever the weights."""
    return targets < 0 if model.hidden else (targets < 0) | model._silent(features)


def _binary_right(mean_output: Tensor, targets: Tensor) -> Tensor:
    return (1 + (2 * targets - 1) * mean_output[:, 0]) / 2


def _network_right(
    model: SignNetwork,
    features: Tensor,
    targets: Tensor,
    aggregation: str,
    samples: int,
    draws: Draws,
    terms: list[int] | None,
) -> Tensor:
    # All units of a shared layer must read the same signs, so each sample is a row of its own.
    copies, samples = (samples, 1) if model._shares_signs else (1, samples)
    means = model._first_means(features).repeat(copies, 1)
    targets = targets.repeat(copies)

    def uniforms() -> Tensor:
        return draws.uniform(copies * samples, means.shape[1], means).reshape(samples, *means.shape)

    later = model.layers[1:]
    for k, layer in enumerate(later if model.binary else later[:-1]):
        u, v = layer.standardized(means.dtype)
        if aggregation == "sampling" or (model._shares_signs and layer is not later[-1]):
            means = sampling(means, u, v, uniforms())
        else:
            means = exact(means, u, v, aggregation, None if terms is None else terms[k])
    if model.binary:
        right = _binary_right(means, targets)
    else:
        noise = draws.normal(copies * samples, means).reshape(samples, -1, 1)
        u, v = later[-1].standardized(means.dtype)
        right = sampling(means, u, v, uniforms(), lambda o: chance_right_given(o, targets, noise))
    return right.reshape(copies, -1).mean(0)
