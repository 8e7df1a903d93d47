"""The arithmetic of one step, for one parameter group.

    u = −η·(gradient + λ·w) + σ·ξ        v ← m·v + u        w ← w + v

The noise joins the gradient before the momentum, so the weights are a function of the u alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from itgen.errors import InputError
from itgen.sgld.rates import StepRates

# Changes a parameter's noisy step in place, given the step size. It may read no training example.
Steer = Callable[[Tensor, Tensor, float], None]
# Noise of fewer units in the last place than this leaves many of the weights where they were.
_RESOLUTION_UNITS = 4


class Move(NamedTuple):
    """One parameter's part of a step. A frozen one has no noise, and only its average moves."""

    parameter: Tensor
    noise: Tensor | None
    state: dict[str, Tensor]
    rates: StepRates


def check_parameter(parameter: Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        raise InputError(
            "a lazy layer has no weights yet; call the model once on an input of zeros"
        )
    if parameter.dtype not in (torch.float32, torch.float64):
        raise InputError(
            f"SGLD needs float32 or float64 weights, but got {parameter.dtype}, which would round "
            "the noise away; keep the weights in float32 (mixed precision does)"
        )


def smallest_noise(parameters: Sequence[Tensor]) -> float:
    """The least σ that these weights can take up."""
    spacings = (float(p.abs().max()) * torch.finfo(p.dtype).eps for p in parameters if p.numel())
    return _RESOLUTION_UNITS * max(spacings, default=0.0)


def move_plainly(
    moves: Sequence[Move], clip_factor: Tensor | None, share: float, steer: Steer | None
) -> None:
    """Take the step, and move each average by `share` of its way to the new weights."""
    for parameter, noise, state, rates in moves:
        if noise is not None:
            apply_update(parameter, noise, state, rates, clip_factor, steer)
        if "average" in state:
            state["average"].lerp_(parameter, share)


def apply_update(
    parameter: Tensor,
    noise: Tensor,
    state: dict[str, Tensor],
    rates: StepRates,
    clip_factor: Tensor | None,
    steer: Steer | None = None,
) -> None:
    """Move `parameter`, using up `noise`. A missing gradient is zero, and still takes its noise."""
    update = noise
    if parameter.grad is not None and clip_factor is not None:
        update.addcmul_(parameter.grad.to_dense(), clip_factor.to(update), value=-rates.lr)
    elif parameter.grad is not None:
        update.add_(parameter.grad, alpha=-rates.lr)
    if steer is not None:
        steer(parameter, update, rates.lr)
    if rates.weight_decay:
        update.add_(parameter, alpha=-rates.lr * rates.weight_decay)
    if "velocity" in state:
        update = torch.add(update, state["velocity"], alpha=rates.momentum, out=state["velocity"])
    elif rates.momentum:
        state["velocity"] = update.clone()
    parameter.add_(update)
