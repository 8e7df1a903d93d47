"""Trials of a feature map: whether it treats each row by itself, and whether it knows labels."""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.examples import Examples
from itgen.core.guards.mixing import TRIAL_ROWS, outputs_of
from itgen.core.guards.randomness import find_randomness
from itgen.core.streams import stream
from itgen.errors import InputError
from itgen.pacbayes.posteriors.base import Posterior, chunk_rows

_ROWS, _RIVALS = 512, 12
_SIGNIFICANT = 4.0  # standard errors


class _Trial(nn.Module):
    """The map as the guards take a model: with a weight, which shows the device and the dtype."""

    def __init__(self, model: Posterior) -> None:
        super().__init__()
        self.like = nn.Parameter(model.weights[0].new_zeros(1), requires_grad=False)
        self.feature_map = model.feature_map

    def forward(self, inputs: Tensor) -> Tensor:
        return self.feature_map(inputs.to(self.like.dtype))


def check_rows_stay_apart(model: Posterior, examples: Examples) -> None:
    """Refuse a map under which independent rows would not have independent features."""
    trial = _Trial(model).eval()
    few = examples.read(examples.varied_rows(TRIAL_ROWS), trial.like)
    size = chunk_rows(few.batch()[0])
    try:
        guards.check_layers(trial)
        with guards.trial_weights(trial, [trial.like], shake=0):
            guards.check_examples_stay_apart(trial, examples, trial.like, batch_size=size)
        randomness = find_randomness(functools.partial(outputs_of, trial), few, model.device)
    except InputError as error:
        raise InputError(f"the feature map must treat each row on its own, but {error}") from None
    if randomness.shared:
        raise InputError(
            "the feature map makes one random draw for a whole batch, even in evaluation mode, so "
            "the certificate would hold for that draw only: remove it, or draw for each row"
        )


@torch.no_grad()
def knows_labels(model: Posterior, inputs: Tensor, targets: np.ndarray) -> bool:
    """Whether the features tell the labels, and far better than under random weights.

    Any features tell the labels of an easy task, so the rivals set the standard.
    """
    weights = [p for p in model.feature_map.parameters() if p.is_floating_point() and p.ndim > 1]
    rows = stream(0, "trial rows").permutation(len(targets))[:_ROWS]
    if not weights or len(set(targets[rows])) < 2:
        return False
    labels = np.equal.outer(targets[rows], np.unique(targets[rows])).astype(float)
    labels -= labels.mean(0)

    def errors() -> np.ndarray:
        return _left_out_errors(model.embed(inputs[rows]).flatten(1).double().cpu().numpy(), labels)

    with guards.trial_weights(model.feature_map, weights, shake=0):
        own, rivals = errors(), [np.square(labels).sum(1)]
        sizes = [p.norm() for p in weights]
        while _far_below(own, rivals[-1]):
            if len(rivals) > _RIVALS:
                # In few dimensions one random map is much luckier than another.
                logs = np.log([rival.mean() + 1e-9 for rival in rivals[1:]])
                return bool(math.log(own.mean() + 1e-9) < logs.min() - logs.std())
            for p, size in zip(weights, sizes, strict=True):
                direction = torch.randn_like(p)
                p.data.copy_(direction * (size / direction.norm()))
            try:
                rivals.append(errors())
            except InputError:  # features that are not finite tell nothing
                rivals.append(rivals[0])
    return False


def _far_below(own: np.ndarray, rival: np.ndarray) -> bool:
    gains = rival - own
    return bool(gains.mean() * math.sqrt(len(gains)) > _SIGNIFICANT * gains.std())


def _left_out_errors(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's squared error under a ridge regression on all the others."""
    centred = features - features.mean(0)
    gram = centred @ centred.T
    inverse = np.linalg.inv(gram + (np.trace(gram) / len(gram) or 1) * np.eye(len(gram)))
    return np.square(inverse @ labels / np.diag(inverse)[:, None]).sum(1)
