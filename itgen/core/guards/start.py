"""Noticing initial weights that already know the training rows."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import call_model, eagerly, map_tensors, runs_over
from itgen.core.examples import Examples
from itgen.core.guards.state import trial_weights
from itgen.core.training_loss import ExampleLoss

_ROWS = 2048
_SIGNIFICANT = 4.0  # standard errors
# A fresh network is one more random rival, so it beats them all in one case of about 500.
_RIVALS, _FIRST_RIVALS, _FAR_AHEAD = 500, 20, 6.0

_KNOWS_THE_ROWS = (
    "The initial weights already beat chance on the training rows. If they were trained or picked "
    "on any of these rows, by any optimizer, THE BOUNDS DO NOT HOLD. Split the rows at random, "
    "train the start on one part, and certify on the others: `first, rest = "
    "torch.utils.data.random_split(data, [0.5, 0.5])`, train on `first`, and give itgen `rest` "
    "with independent_start=True. If the weights never saw these rows, as with a model that was "
    "pretrained on other data, set independent_start=True (in a config, "
    "sgld.independent_start=true)."
)


@torch.no_grad()
def check_start(
    model: nn.Module, examples: Examples, loss: ExampleLoss, chunk_size: int
) -> list[str]:
    """A warning if the model fits these rows better than random weights can explain.

    On easy data a fresh network is often right by luck. So the start must fit each row's own
    target better than another row's, and also beat random weights of its own size. It is judged
    by the training loss, which every task has, and which is finer than a count of errors.
    """
    weights = [p for p in model.parameters() if p.is_floating_point()]
    with eagerly(), trial_weights(model, weights, shake=0):
        indices = examples.drawn_rows(_ROWS)
        chunks = np.array_split(indices, math.ceil(len(indices) / max(2, chunk_size)))
        samples = [examples.read(chunk, weights[0]) for chunk in chunks]

        def fit() -> tuple[float, float]:
            """The mean loss, and by how many standard errors the rows' own targets lower it."""
            pairs = [_own_and_swapped(model, loss, *s.batch(), len(s)) for s in samples]
            own, swapped = (torch.cat(part).double() for part in zip(*pairs, strict=True))
            gains = swapped - own
            return float(own.mean()), float(gains.mean() / gains.std() * len(gains) ** 0.5)

        mean, gain = fit()
        if not gain > _SIGNIFICANT:
            return []
        # Tensors that start as a constant, such as the scales of a normalization, stay.
        drawn = [(p, p.norm()) for p in weights if p.numel() == 1 or p.std() > 0]
        gains, matched = [], False
        for rival in range(1, _RIVALS + 1):
            for p, norm in drawn:
                direction = torch.randn_like(p)
                p.data.copy_(direction * (norm / direction.norm()))
            rival_mean, rival_gain = fit()
            gains.append(0.0 if math.isnan(rival_gain) else rival_gain)
            matched |= rival_mean <= mean + 1e-6 * abs(mean)
            if rival == _FIRST_RIVALS and gain > _FAR_AHEAD * math.hypot(*gains) / rival**0.5:
                break
            if matched and (rival >= _FIRST_RIVALS or max(gains) >= gain):
                return []
    return [_KNOWS_THE_ROWS]


def _own_and_swapped(
    model: nn.Module, loss: ExampleLoss, inputs: object, targets: object, count: int
) -> tuple[Tensor, Tensor]:
    outputs = call_model(model, inputs)
    swapped = map_tensors(lambda t: t.roll(1, 0) if runs_over(t, count) else t, targets)
    return loss(outputs, targets), loss(outputs, swapped)
