"""Trials of a feature map: whether it treats each row by itself, and whether it knows labels."""

import functools

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.examples import Examples
from itgen.core.guards.mixing import TRIAL_ROWS, outputs_of
from itgen.core.guards.randomness import find_randomness
from itgen.core.guards.start.features import features_know, target_columns, telling_rows
from itgen.core.guards.start.stored import ReadParameters, copied_tables
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.pacbayes.posteriors.base import Posterior, chunk_rows

_ROWS = 512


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
    """Whether the features tell the labels far better than under random weights."""
    few = inputs[:2].to(model.weights[0], copy=True)
    with ReadParameters() as read:
        model.feature_map(few)
    found = dict.fromkeys([*model.feature_map.parameters(), *read.parameters])
    weights = [p for p in found if p.is_floating_point() and p.ndim > 1]
    count = telling_rows(len(targets), sum(p.numel() for p in weights), at_least=_ROWS)
    rows = stream(0, "trial rows").permutation(len(targets))[:count]
    columns = target_columns(torch.from_numpy(targets[rows]).long())
    if columns is None:
        return False

    def features() -> Tensor:
        try:
            return model.embed(inputs[rows])
        except InputError:  # They are not finite.
            return torch.zeros(len(rows), 1)

    trial = seeded_globals(0, "trial", device=model.device)
    if weights:
        trial = guards.trial_weights(nn.ParameterList(weights), weights, shake=0)
    with trial, copied_tables(model.feature_map, lambda: model.feature_map(few)) as tables:
        return bool(weights or tables) and features_know(features, weights, tables, columns)
