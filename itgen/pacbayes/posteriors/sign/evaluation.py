"""One pass over all rows with frozen weights, in float64: Gibbs error, vote and predictions."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.core.ranks import Ranks
from itgen.core.streams import stream
from itgen.errors import InputError, check_integer
from itgen.pacbayes.posteriors.base import Embedded, Errors
from itgen.pacbayes.posteriors.sign.aggregation import draw_signs, exact, mean_sign
from itgen.pacbayes.posteriors.sign.argmax import chance_right
from itgen.pacbayes.posteriors.sign.layers import Signs
from itgen.pacbayes.posteriors.sign.quadrature import count_terms, quadrature_error

_ROWS = 512  # Blocks have a stream each and are never cut, so the ranks don't change the draws.
_TOLERANCE = 1e-10
_QUICK_DIVISOR = 20
_DRAWS_IN_ALL, _MOST_DRAWS, _VOTERS = 2_000_000, 2_000, 101


@torch.no_grad()
def measure(
    model: Signs, examples: Embedded, draws: int | None, key: tuple[Any, ...], quick: bool
) -> Errors:
    n, ranks, device = examples.n, Ranks.current(), model.layers[0].mean.device
    usual = min(_MOST_DRAWS, max(11, math.ceil(_DRAWS_IN_ALL / n)))
    draws = usual if draws is None else check_integer("draws", draws)
    draws = math.ceil(draws / _QUICK_DIVISOR) if quick else draws
    tolerance = _tolerance(model)
    starts = range(0, len(examples.targets), _ROWS)
    shares = None if examples.grouping is None else torch.from_numpy(examples.grouping.shares())
    sums = torch.zeros(len(starts), 2, dtype=torch.float64, device=device)
    for block in range(len(starts))[ranks.share(len(starts))]:
        rows = slice(starts[block], starts[block] + _ROWS)
        features = examples.features[rows].to(device, torch.float64)
        targets = examples.targets[rows].to(device)
        scores = _scores(model, features, draws, stream(*key, block))
        if model.hidden or model.binary:
            right = scores.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        else:
            right = chance_right(scores, targets, tolerance=_TOLERANCE)
        lost = model.hopeless(features, targets)
        own = 1 if shares is None else shares[rows].to(device)
        sums[block, 0] = (own * (1 - right.masked_fill(lost, 0))).sum()
        sums[block, 1] = (own * (lost | (scores.argmax(1) != targets))).sum()
    gibbs, vote = (ranks.sum_(sums).sum(0) / n).tolist()
    return Errors(
        n=n,
        gibbs=float(np.clip(gibbs, 0, 1)),
        vote=min(1.0, vote),
        draws=draws if model.sampled else None,
        tolerance=tolerance,
    )


@torch.no_grad()
def predictions(
    model: Signs, features: Tensor, vote: bool, generator: np.random.Generator
) -> Tensor:
    _check_finite(model)
    parts = []
    for block in features.split(_ROWS):
        scores = _scores(model, block.double(), _VOTERS if vote else 1, generator)
        if not vote and not model.sampled and model.binary:
            scores[:, 0] = torch.from_numpy(generator.random(len(block))).to(scores)
        elif not vote and not model.sampled:
            scores += torch.from_numpy(generator.standard_normal(tuple(scores.shape))).to(scores)
        parts.append(scores.argmax(1))
    return torch.cat(parts)


def _check_finite(model: Signs) -> None:
    if not all(layer.mean.isfinite().all() for layer in model.layers):
        raise InputError("the posterior's weights are not finite: train again with a lower lr")


def _tolerance(model: Signs) -> float:
    """A layer adds its own error to the sum of its inputs' errors."""
    _check_finite(model)
    first = model.layers[0].mean.double()
    error = 2.0**-50 * (first.shape[1] + 8) * (1 + float(first.norm(dim=1).max()))
    for layer in model.layers[1:]:
        u, v = layer.standardized(torch.float64)
        own = quadrature_error(u.shape[1], count_terms(u, v))
        # Sampled signs are exact once drawn, so their errors add up and do not multiply.
        error = error + own * u.numel() if model.shares_signs else own + u.shape[1] * error
    if model.shares_signs:
        error *= model.hidden[0]
    return min(1.0, error if model.binary else model.classes * error + _TOLERANCE)


def _scores(model: Signs, features: Tensor, draws: int, generator: np.random.Generator) -> Tensor:
    """Each class's chance, or share of the draws; a linear model's margins if it has several."""
    if not model.hidden and not model.binary:
        return model.margins(features)
    means = model.first_means(features)
    if not model.shares_signs:
        for layer in model.layers[1 : None if model.binary else -1]:
            means = exact(means, *layer.standardized(torch.float64))
    if not model.sampled:
        return torch.cat((1 - means, 1 + means), 1) / 2
    counts = means.new_zeros(len(means), model.classes)
    for drawn in _drawn_predictions(model, means, draws, generator):
        counts.scatter_add_(1, drawn.T, counts.new_ones(drawn.T.shape))
    return counts / draws


def _drawn_predictions(
    model: Signs, means: Tensor, draws: int, generator: np.random.Generator
) -> Iterator[Tensor]:
    """Predictions (some draws, rows), each by a network of its own.

    Given its input, a layer's outputs are independent Gaussians, so those are drawn in the place
    of the weights.
    """

    def drawn(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(means.device)

    between = model.layers[1:-1] if model.shares_signs else []
    u_out, v_out = model.layers[-1].standardized(torch.float64)
    size = max(1, (1 << 17) // (_ROWS * max(*model.hidden, len(u_out))))
    for start in range(0, draws, size):
        shape = (min(size, draws - start), *means.shape)
        signs = draw_signs(means, drawn(generator.random(shape)))
        for layer in between:
            u, v = layer.standardized(torch.float64)
            later = mean_sign(signs @ u.T + v)
            signs = draw_signs(later, drawn(generator.random(tuple(later.shape))))
        outputs = signs @ u_out.T + v_out
        outputs += drawn(generator.standard_normal(tuple(outputs.shape)))
        yield (outputs[..., 0] > 0).long() if model.binary else outputs.argmax(2)
