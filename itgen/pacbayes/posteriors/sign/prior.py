"""Training the prior of a sign network."""

import math

import torch
from torch import Tensor, nn

from itgen.core.samplers import Sampler
from itgen.pacbayes import defaults
from itgen.pacbayes.posteriors.base import Embedded
from itgen.pacbayes.posteriors.sign.aggregation import mean_sign
from itgen.pacbayes.posteriors.sign.layers import Signs

_RATE = 0.5
_PENALTIES = (0.005, 0.1, 1.0)
_SHARPENING = 16.0
_FINAL_GAIN = 4.0
_LATER_LAYERS_START = 0.2
_PROBIT_TO_LOGIT = 1.7


def fit(model: Signs, rows: Embedded, steps: int, seed: int, *, sharpened: bool) -> None:
    """Minimize a smooth loss under the posterior's noise, then scale the weights up.

    Scaling changes no sign network's predictions, and leaves the unit noise little to flip. The
    weight penalty is picked on a quarter of these same rows, so it costs no delta.
    """
    features, targets = rows.features, rows.targets
    for k, layer in enumerate(model.layers):
        layer.prior *= 1 / _SHARPENING if sharpened else _LATER_LAYERS_START if k else 1
    held = max(1, len(targets) // 4)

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


def _descend(
    model: Signs, features: Tensor, targets: Tensor, penalty: float, steps: int, seed: int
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
        batch = torch.from_numpy(sampler.indices(step + 1)).to(targets.device)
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


def _logits(model: Signs, features: Tensor, gain: float = 1.0) -> Tensor:
    """Each layer's input to its sign is taken as Gaussian, with its true mean and variance."""
    margins = model.margins(features)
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
