"""The prior of a Gaussian network: its deviations, and training its mean without noise."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import call_model
from itgen.data import Rows
from itgen.models.config import ModelConfig
from itgen.models.training import train_plainly
from itgen.pacbayes.posteriors.base import Embedded
from itgen.pacbayes.posteriors.gaussian.passes import logits_of
from itgen.pacbayes.records import Inputs, Records, batch_of

_USERS_OWN = ModelConfig(factory="user:network")
_PLAIN_BATCH = 128

cross_entropy = functools.partial(nn.functional.cross_entropy, ignore_index=-1)


@torch.no_grad()
def layer_sizes(network: nn.Module, names: Sequence[str]) -> Tensor:
    """For each named tensor, the root mean square of its layer; 1/√fan-in if that is 0."""
    sizes = []
    for name in names:
        own = list(network.get_submodule(name.rpartition(".")[0]).parameters(recurse=False))
        size = float(torch.cat([p.double().flatten() for p in own]).square().mean().sqrt())
        sizes.append(size or max(math.prod(p.shape[1:]) for p in own) ** -0.5)
    return torch.tensor(sizes, dtype=torch.float64)


class Logits(nn.Module):
    """The network as a function from one tensor to logits. For records, that holds positions."""

    def __init__(self, network: nn.Module, classes: int, features: Inputs) -> None:
        super().__init__()
        self.network, self._classes = network, classes
        direct = isinstance(features, Tensor) and features.is_floating_point()
        self._features = None if direct else features
        # As two digits, which single precision holds exactly.
        digits = torch.from_numpy(np.stack(np.divmod(np.arange(len(features)), 1 << 16), 1))
        self.inputs = features if isinstance(features, Tensor) and direct else digits.float()

    def forward(self, inputs: Tensor) -> Tensor:
        batch: Any = inputs
        if self._features is not None:
            positions = inputs[:, 0].long() * (1 << 16) + inputs[:, 1].long()
            index = positions.cpu() if isinstance(self._features, Records) else positions
            batch = batch_of(self._features[index], next(self.network.parameters()))
        return logits_of(call_model(self.network, batch), len(inputs), self._classes)


def train(
    network: nn.Module,
    config: ModelConfig | None,
    rows: Embedded,
    classes: int,
    *,
    steps: int | None,
    seed: int,
    class_weights: Sequence[float] | None,
) -> None:
    """As a learned start and a held-out baseline are trained; `config` built `network`, if any."""
    config, count = config or _USERS_OWN, len(rows.targets)
    if steps is not None:
        epochs = math.ceil(steps / math.ceil(count / _PLAIN_BATCH))
        config = dataclasses.replace(config, epochs=epochs)
    logits = Logits(network, classes, rows.features)
    groups = None if rows.grouping is None else rows.grouping.owners
    inputs, targets = logits.inputs.cpu().numpy(), rows.targets.cpu().numpy()
    own = Rows(inputs, targets, np.arange(count), groups=groups)
    train_plainly(logits, config, own, cross_entropy, seed=seed, class_weights=class_weights)
