"""Saying where a sum of single examples' losses is not what an ordinary loop would minimize."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor, nn

from itgen.core.calling import call_model, eagerly, map_tensors, tensors_in
from itgen.core.examples import Examples
from itgen.core.guards.randomness import steadied
from itgen.core.guards.state import trial_weights
from itgen.core.training_loss import ClassWeights, ExampleLoss, graph_nodes
from itgen.errors import InputError

_ROWS = 64

_ANOTHER_OBJECTIVE = (
    "Training differs from an ordinary loop: itgen averages the losses of single examples, and "
    "loss_fn gives another gradient on a whole batch. That happens when it compares examples, or "
    "divides by something that it counts in the batch, such as the tokens that ignore_index "
    "leaves. Every row then counts the same, whatever its length. To let every token count the "
    "same, use reduction='sum' and divide by a fixed number. The bounds are not affected."
)
_WEIGHTS_SCALE = (
    "Each example's loss is multiplied by its class's weight, and the sum is divided by the batch "
    "size. torch divides by the sum of the weights, so for the steps of an ordinary loop, divide "
    "lr by the rows' mean weight."
)


def check_objective(
    model: nn.Module,
    examples: Examples,
    loss: ExampleLoss,
    *,
    chunk_size: int,
    clipped_at: float | None,
) -> tuple[list[str], list[str]]:
    """Warnings and notes on the objective. `clipped_at` is a clip norm that some examples reach."""
    trained = [p for p in model.parameters() if p.requires_grad]
    with eagerly(), trial_weights(model, trained):
        rows = examples.varied_rows(max(2, min(_ROWS, chunk_size)))
        inputs, targets = examples.gather(rows, trained[0])
        with torch.no_grad():
            outputs = call_model(model, inputs)
        ours = _output_gradient(lambda o: loss(o, targets).mean(), outputs)
        # A function may itself bring outputs and targets to one shape, or leave that to its caller.
        seen, agree = ClassWeights(), []
        for aligned in (True, False):
            quiet = catch_warnings(action="ignore")  # torch warns of the form that broadcasts.
            with suppress(RuntimeError, ValueError, IndexError, TypeError), quiet, seen:
                of_batch = partial(loss.of_batch, targets=targets, aligned=aligned)
                agree.append(_are_parallel(ours, _output_gradient(of_batch, outputs)))
    if not agree:
        return [], []  # It was written for single examples.
    warnings = [] if any(agree) else [_ANOTHER_OBJECTIVE]
    if clipped_at is not None and seen.largest > 1:
        warnings.append(
            f"clip_norm={clipped_at:g} undoes class weights above 1: a gradient that its weight "
            "has made larger is clipped back to the same norm as the others. Take the weights "
            "out of the loss, and give them to the accountant as class_weights, which applies them "
            f"after clipping; or divide the loss by the largest weight, {seen.largest:g}, and "
            "raise lr to match. The bounds are not affected."
        )
    return warnings, [_WEIGHTS_SCALE] if seen.averaged else []


def _are_parallel(ours: Tensor, ordinary: Tensor) -> bool:
    scale = ours.dot(ordinary) / ordinary.dot(ordinary)
    differs = (ours - scale * ordinary).norm() > 0.02 * ours.norm()
    return not (differs or (ordinary.any() and not ours.any()))


@torch.enable_grad()
def _output_gradient(function: Callable[[Any], Tensor], outputs: Any) -> Tensor:
    outputs = map_tensors(lambda t: t.clone().requires_grad_(t.is_floating_point()), outputs)
    sources = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    with steadied(0, sources[0].device if sources else torch.device("cpu")):
        value = function(map_tensors(torch.clone, outputs))
    if not (sources and value.requires_grad):
        return torch.zeros(sum(tensor.numel() for tensor in sources), dtype=torch.float64)
    grads = torch.autograd.grad(value, sources, materialize_grads=True)
    return torch.cat([grad.flatten().cpu().double() for grad in grads])


def check_differentiable(losses: Tensor) -> None:
    """Refuse a graph through which `autograd.grad` would silently give zeros."""
    if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(losses)):
        raise InputError(
            "the model uses reentrant checkpointing, which hides its layers' gradients from "
            "itgen; pass use_reentrant=False to checkpoint(), or in transformers "
            "gradient_checkpointing_kwargs={'use_reentrant': False}"
        )
