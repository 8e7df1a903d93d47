"""Priors that are learned: on a split of the rows, or on another task."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.samplers import Sampler
from itgen.core.streams import stream
from itgen.data import Rows
from itgen.errors import InputError, check_integer, check_number
from itgen.pacbayes import defaults
from itgen.pacbayes.examples import Data, unpack
from itgen.pacbayes.posteriors.sign.aggregation import mean_sign
from itgen.pacbayes.posteriors.sign.network import SignNetwork

_RATE = 0.5
_PENALTIES = (0.005, 0.1, 1.0)
_SHARPENING = 16.0
_FINAL_GAIN = 4.0
_LATER_LAYERS_START = 0.2
_PROBIT_TO_LOGIT = 1.7


def split_rows(model: SignNetwork, rows: Data, *, fraction: float, seed: int = 0) -> list[Rows]:
    """The prior's `fraction` of the rows and the rest, dealt at random and blind to the labels.

    Rows without ids get their positions as ids.
    """
    inputs, targets, ids = unpack(model, rows)
    if ids is None and model.seen.size:
        raise InputError("this prior has seen other rows, so these need ids: (inputs, labels, ids)")
    n = len(targets)
    count = round(n * check_number("the prior's fraction", fraction, above=0, at_most=1))
    if count < 2 or (fraction < 1 and count == n):
        raise InputError(
            f"a fraction of {fraction:g} gives the prior {count:,} of the {n:,} rows; it needs at "
            "least 2, and the certificate at least 1. Change the fraction, or use a random prior"
        )
    whole = Rows(inputs.cpu().numpy(), targets, np.arange(n) if ids is None else ids)
    order = stream(seed, "prior split").permutation(n)
    return [whole.take(part) for part in np.split(order, [count])]


def learn_prior(
    model: SignNetwork,
    rows: Data,
    *,
    fraction: float = 0.5,
    steps: int | None = None,
    seed: int = 0,
) -> Rows:
    """Train the prior on a random `fraction` of the rows, and return the others.

    The model remembers the rows that it saw, and a `Learner` refuses them. The posterior starts
    anew at the prior.

    Args:
        rows: (inputs, labels), (inputs, labels, ids) or `itgen.data.Rows`.
        steps: by default from the number of rows.
    """
    own, rest = split_rows(model, rows, fraction=fraction, seed=seed)
    fit_prior(model, own, steps=steps, seed=seed)
    return rest


def fit_prior(model: SignNetwork, rows: Rows, *, steps: int | None, seed: int) -> None:
    """Minimize a smooth loss under the posterior's noise, then scale the weights up.

    Scaling changes no sign network's predictions, and leaves the unit noise little to flip. The
    weight penalty is picked on a quarter of these same rows, so it costs no delta.
    """
    steps = defaults.default_prior_steps(len(rows)) if steps is None else steps
    check_integer("steps", steps)
    features = model.embed(rows.inputs)
    targets = torch.from_numpy(rows.targets).to(model.device)
    model.exclude(rows.ids)
    for k, layer in enumerate(model.layers):
        layer.prior *= 1 / _SHARPENING if model.sharpened else _LATER_LAYERS_START if k else 1
    held = max(1, len(rows) // 4)

    def held_out_error(penalty: float) -> float:
        _descend(model, features[held:], targets[held:], penalty, max(1, steps // 2), seed)
        with torch.no_grad():
            chances = _logits(model, features[:held]).softmax(1)
        return -float(
            chances.gather(1, targets[:held, None].clamp(min=0))[targets[:held] >= 0].sum()
        )

    _descend(model, features, targets, min(_PENALTIES, key=held_out_error), steps, seed)
    with torch.no_grad():
        for layer in model.layers:
            layer.prior.copy_(layer.mean)
    model.sharpened = True
    model.fitted, model.fitted_without_ids = np.empty(0, np.int64), False


def _descend(
    model: SignNetwork, features: Tensor, targets: Tensor, penalty: float, steps: int, seed: int
) -> None:
    """Train the means from the prior's, and sharpen them.

    The loss (1 − p^q)/q moves from the cross-entropy, which is easy to descend, at q = 0, to the
    chance of an error at q = 1 (Zhang and Sabuncu, 2018). The hidden units harden along the way.
    """
    n = len(targets)
    with torch.no_grad():
        for layer in model.layers:
            layer.mean.copy_(layer.prior)
    sampler = Sampler("shuffle", n=n, batch_size=defaults.default_batch_size(n), seed=seed)
    optimizer = torch.optim.Adam([layer.mean for layer in model.layers])
    for step in range(steps):
        batch = torch.from_numpy(sampler.indices(step + 1)).to(model.device)
        optimizer.param_groups[0]["lr"] = _RATE * defaults.rate_factor(step, steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            progress = (step + 1) / steps
            logits = _logits(model, features[batch], _FINAL_GAIN**progress)
            surprise = nn.functional.cross_entropy(
                logits, targets[batch], ignore_index=-1, reduction="none"
            )
            loss = -torch.expm1(-progress * surprise).mean() / progress
            distance = sum((layer.mean - layer.prior).square().sum() for layer in model.layers)
            (loss + penalty * distance / (2 * n)).backward()
        optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        for layer in model.layers:
            layer.mean.mul_(_SHARPENING)


def _logits(model: SignNetwork, features: Tensor, gain: float = 1.0) -> Tensor:
    """Each layer's input to its sign is taken as Gaussian, with its true mean and variance."""
    margins = model._margins(features)
    for layer in model.layers[1:]:
        means = mean_sign(gain * margins)
        u, v = layer.standardized(means.dtype)
        variances = 1 + (1 - means.square()) @ u.square().T
        if layer is model.layers[-1]:  # or a class could gain by being uncertain
            variances = variances.mean(1, keepdim=True)
        margins = (means @ u.T + v) * variances.rsqrt()
    if model.binary:
        return torch.cat((torch.zeros_like(margins), _PROBIT_TO_LOGIT * margins), 1)
    return _PROBIT_TO_LOGIT / math.sqrt(2) * margins


def transfer_prior(
    source: SignNetwork, *, classes: int | Sequence[object] | None = None, seed: int = 0
) -> SignNetwork:
    """A new model whose prior is the posterior of `source`, with the same feature map.

    It counts as seen every row that shaped `source`, its certified ones included. With another
    number of `classes`, the output layer is random.
    """
    if source.fitted_without_ids:
        raise InputError(
            "the source was trained on rows without ids, or loaded without them, so nothing could "
            "keep them out of a later certificate: train it on (inputs, labels, ids), and load its "
            "whole state_dict"
        )
    settings = source.settings()
    if classes is not None:
        settings["classes"] = classes
    model = SignNetwork(**settings, feature_map=source.feature_map, seed=seed)
    model.to(source.layers[0].mean)
    with torch.no_grad():
        for layer, old in zip(model.layers, source.layers, strict=True):
            if layer.mean.shape == old.mean.shape:
                layer.prior.copy_(layer.mean.copy_(old.mean))
    model.exclude(np.union1d(source.seen, source.fitted))
    model.sharpened, model.sketches = source.sharpened, list(source.sketches)
    return model
