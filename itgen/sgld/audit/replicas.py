"""Noticing ranks whose models have equal weights, and still are different functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from itgen.core.calling import eagerly
from itgen.core.guards import evaluation_mode, trial_weights
from itgen.core.guards.probes import Reading
from itgen.core.guards.randomness import steadied
from itgen.core.ranks import Ranks
from itgen.sgld.certifier.guards import attributes

_DIFFER = (
    "The ranks' models give different outputs for the same weights and rows, as when each draws a "
    "tensor that is no parameter or buffer. The training error then mixes several models, and THE "
    "BOUNDS DO NOT HOLD for any one of them: register that tensor as a buffer, and seed it alike."
)


@torch.no_grad()
def replica_warnings(model: nn.Module, ranks: Ranks, probe: Callable[[], Any]) -> list[str]:
    """Every rank must call it. `probe` runs the model on the same rows everywhere."""
    if ranks.size == 1:
        return []
    weights = [p for p in model.parameters() if p.is_floating_point()]
    try:
        with (
            attributes.preserved(model),
            trial_weights(model, weights),
            evaluation_mode(model),
            eagerly(),
            steadied(0, weights[0].device),
        ):
            reading = Reading.of(probe())
    except Exception:  # The other ranks are waiting, and a later check names the fault.
        reading = Reading.of([])
    first, *others = ranks.gather(reading)
    return [_DIFFER] * any(map(first.differs, others))
