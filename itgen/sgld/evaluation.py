"""One exact pass over a dataset with frozen weights."""

import numpy as np
import torch
from torch import nn

from itgen._ranks import Ranks
from itgen.errors import InputError
from itgen.sgld.evaluated_loss import EvaluatedLoss, checked_losses
from itgen.sgld.examples import Examples
from itgen.sgld.gradients import full_precision
from itgen.sgld.guards import evaluation_mode
from itgen.sgld.training_loss import align_targets


@torch.no_grad()
def mean_loss(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, chunk_size: int, ranks: Ranks
) -> float:
    """Each example counts once: the ranks take unequal shares, and nothing is padded."""
    like = next(model.parameters())
    share = np.arange(len(examples))[ranks.share(len(examples))]
    outcome: float | InputError = 0.0
    try:
        total = 0.0
        with evaluation_mode(model), full_precision(like.device):
            for start in range(0, len(share), chunk_size):
                indices = share[start : start + chunk_size]
                inputs, targets = examples.gather(indices, like)
                outputs = model(inputs)
                losses = checked_losses(
                    loss, outputs, align_targets(outputs, targets), len(indices)
                )
                total += float(losses.sum())
        outcome = total
    except InputError as error:
        # Raised on this rank alone, it would leave the others waiting.
        outcome = error
    total = 0.0
    for part in ranks.gather(outcome):
        if isinstance(part, InputError):
            raise part
        total += part
    return total / len(examples)
