"""The chance that the true class has the largest of several Gaussian outputs.

With margins o in units of the outputs' deviation, it is E_Z Π_{k≠y} Φ(Z + o_y − o_k).
"""

import math

import torch
from torch import Tensor

# Beyond this Φ is within 7e-16 of 0 or 1, and going on would only produce slow subnormal numbers.
_SATURATED = 8.0


def chance_right_given(margins: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
    """The product at Z = `noise`, shaped (..., batch, 1), for margins (..., batch, classes)."""
    is_true = targets[:, None] == torch.arange(margins.shape[-1], device=margins.device)
    true = (margins * is_true).sum(-1, keepdim=True)
    leads = (true + noise - margins.masked_fill(is_true, -math.inf)).clamp(-_SATURATED, _SATURATED)
    logs = (torch.erfc(leads * -math.sqrt(0.5)) / 2).log()
    return logs.sum(-1, keepdim=True).clamp(min=-50).exp()


def trapezoid_nodes(classes: int, tolerance: float) -> tuple[float, int]:
    """The spacing, and the nodes on each side of 0, that keep the error below `tolerance`.

    At height a above the real line the integrand grows by at most exp(classes·a²/2), so the rule
    errs by at most 2·exp(classes·a²/2)/(exp(2πa/spacing) − 1). With a = 2π/(classes·spacing) that
    is below 2.1·exp(−2π²/(classes·spacing²)), here 0.42 of the tolerance. The nodes left out
    beyond ±r weigh at most 2·Φ̄(r) ≤ exp(−r²/2), a fifth of it.
    """
    exponent = math.log(5 / tolerance)
    spacing = math.pi * math.sqrt(2 / (classes * exponent))
    return spacing, math.ceil(math.sqrt(2 * exponent) / spacing)


def chance_right(margins: Tensor, targets: Tensor, *, tolerance: float) -> Tensor:
    """The integral for margins (batch, classes), within `tolerance`, which is at least 1e-11."""
    spacing, reach = trapezoid_nodes(margins.shape[1], tolerance)
    nodes = spacing * torch.arange(-reach, reach + 1, dtype=margins.dtype, device=margins.device)
    weights = torch.exp(-nodes.square() / 2) * (spacing / math.sqrt(2 * math.pi))
    size = max(1, (1 << 18) // max(1, margins.numel()))
    parts = [
        weight @ chance_right_given(margins, targets, node[:, None, None])[..., 0]
        for node, weight in zip(nodes.split(size), weights.split(size), strict=True)
    ]
    return torch.stack(parts).sum(0).clamp(max=1)
