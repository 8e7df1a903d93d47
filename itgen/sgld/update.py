"""The arithmetic of one step, for one parameter group.

    u = −η·(gradient + λ·w) + σ·ξ        v ← m·v + u        w ← w + v

The noise joins the gradient before the momentum, so the weights are a function of the u alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itgen.errors import InputError
from itgen.sgld.noise import fill_normal
from itgen.sgld.rates import StepRates

# Noise of fewer units in the last place than this leaves many of the weights where they were.
_RESOLUTION_UNITS = 4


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


class NoiseBuffers:
    """One flat buffer for each device and dtype, so that a group's noise is a single draw."""

    def __init__(self) -> None:
        self._layout: list[tuple[Any, ...]] = []
        self._flat: list[Tensor] = []
        self._views: list[Tensor] = []

    def draw(
        self, parameters: Sequence[Tensor], std: float, seed: int, *labels: str | int
    ) -> list[Tensor]:
        """σ·ξ, shaped like the parameters; valid until the next draw."""
        layout = [(p.device, p.dtype, p.shape) for p in parameters]
        if layout != self._layout:
            self._allocate(parameters)
            self._layout = layout
        for number, flat in enumerate(self._flat):
            fill_normal(flat, std, seed, *labels, number)
        return self._views

    def _allocate(self, parameters: Sequence[Tensor]) -> None:
        self._flat = []
        views: dict[Tensor, Tensor] = {}
        for kind in dict.fromkeys((p.device, p.dtype) for p in parameters):
            members = [p for p in parameters if (p.device, p.dtype) == kind]
            sizes = [p.numel() for p in members]
            self._flat.append(members[0].new_empty(sum(sizes)))
            views |= dict(zip(members, self._flat[-1].split(sizes), strict=True))
        self._views = [views[p].view(p.shape) for p in parameters]


def apply_update(
    parameter: Tensor,
    noise: Tensor,
    state: dict[str, Tensor],
    rates: StepRates,
    clip_factor: Tensor | None,
) -> None:
    """Move `parameter`, using up `noise`. A missing gradient is zero, and still takes its noise."""
    update = noise
    if parameter.grad is not None and clip_factor is not None:
        update.addcmul_(parameter.grad.to_dense(), clip_factor.to(update), value=-rates.lr)
    elif parameter.grad is not None:
        update.add_(parameter.grad, alpha=-rates.lr)
    if rates.weight_decay:
        update.add_(parameter, alpha=-rates.lr * rates.weight_decay)
    if "velocity" in state:
        update = torch.add(update, state["velocity"], alpha=rates.momentum, out=state["velocity"])
    elif rates.momentum:
        state["velocity"] = update.clone()
    parameter.add_(update)
