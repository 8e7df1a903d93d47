"""One exact pass over a dataset with frozen weights."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from itgen.core.calling import call_model
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss, checked_losses, zero_one
from itgen.core.examples import Examples
from itgen.core.guards import evaluation_mode, trial_batch
from itgen.core.ranks import Ranks
from itgen.core.training_loss import ExampleLoss, align_targets, graph_nodes, restore_batch
from itgen.errors import InputError

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Reshape", "Clone")


def example_losses(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, chunk_size: int, ranks: Ranks
) -> np.ndarray:
    """Each example's loss in float64, in the order of `examples`, and the same on all ranks."""
    shares = _shared_out(model, examples, loss, chunk_size, ranks)
    return np.concatenate([chunk for share in shares for chunk in share])


def mean_loss(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, chunk_size: int, ranks: Ranks
) -> float:
    """The mean of `example_losses`."""
    shares = _shared_out(model, examples, loss, chunk_size, ranks)
    totals = (sum(torch.from_numpy(chunk).sum() for chunk in share) for share in shares)
    return float(sum(totals)) / len(examples)


@torch.no_grad()
def _shared_out(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, chunk_size: int, ranks: Ranks
) -> list[list[np.ndarray]]:
    """Each rank's losses, by chunk. The ranks take unequal shares, and nothing is padded."""
    like = next(model.parameters())
    share = np.arange(len(examples))[ranks.share(len(examples))]
    chunks, failure = [], None
    try:
        with evaluation_mode(model):
            for start in range(0, len(share), chunk_size):
                indices = share[start : start + chunk_size]
                inputs, targets = examples.gather(indices, like)
                outputs = restore_batch(call_model(model, inputs), targets)
                safe = _without_broadcasting(loss, outputs, targets)
                chunks.append(checked_losses(safe, outputs, targets, len(indices)).cpu().numpy())
    except InputError as error:
        # Raised on this rank alone, it would leave the others waiting.
        failure = error
    outcomes = ranks.gather((chunks, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [chunks for chunks, _ in outcomes]


def _without_broadcasting(loss: EvaluatedLoss, outputs: Any, targets: Any) -> EvaluatedLoss:
    """Where shapes (B,) and (B, 1) meet, a user's function gets one example at a time."""
    built_in = getattr(loss.function, "func", loss.function) is zero_one
    if built_in or align_targets(outputs, targets) is targets:
        return loss
    return dataclasses.replace(loss, function=ExampleLoss(loss.function))


def fit_zero_one(
    model: nn.Module, examples: Examples, loss: ExampleLoss
) -> tuple[EvaluatedLoss, str]:
    """The 0-1 loss for this model, and a note on how it reads a single output, if it has one.

    Raises NotClassificationError for another task.
    """
    like = next(model.parameters())
    inputs, targets = examples.gather(trial_batch(examples, 8), like)
    with torch.enable_grad(), evaluation_mode(model):
        outputs = model(inputs)
        zero_one(outputs, targets)
        if outputs.numel() != len(outputs):
            return ZERO_ONE, ""
        # The graph shows a probability however the model and the loss are written.
        producer = outputs.grad_fn
        while producer is not None and producer.name().startswith(_RESHAPES):
            producer = producer.next_functions[0][0]
        sigmoid = producer is not None and producer.name().startswith("Sigmoid")
        consumers = {node.name() for node in graph_nodes(loss(outputs, targets))}
    threshold = 0.5 if sigmoid or "BinaryCrossEntropyBackward0" in consumers else 0.0
    note = f"The errors are those of predicting class 1 where the output is above {threshold:g}."
    return EvaluatedLoss(functools.partial(zero_one, threshold=threshold), low=0, high=1), note
