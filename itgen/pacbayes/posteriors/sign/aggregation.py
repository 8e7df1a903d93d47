"""The mean output of Gaussian sign units whose inputs are independent random signs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from itgen.core.streams import stream
from itgen.errors import InputError, check_choice, check_integer
from itgen.pacbayes.config import AGGREGATIONS, check_enumerable
from itgen.pacbayes.posteriors.sign.quadrature import count_terms, quadrature

_ALWAYS_ENUMERATED = 6
_BLOCK = 1 << 20


def standardize(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """(u, v), such that a unit that reads the signs s gives sgn(u·s + v + Z), Z ~ N(0, 1)."""
    if bias is None:
        return weight / math.sqrt(weight.shape[1]), weight.new_zeros(len(weight))
    norm = math.sqrt(weight.shape[1] + 1)
    return weight / norm, bias / norm


def mean_sign(margins: Tensor) -> Tensor:
    """E sgn(margin + Z)."""
    return torch.erf(margins / math.sqrt(2))


def draw_signs(means: Tensor, uniforms: Tensor) -> Tensor:
    return (2 * uniforms - 1 < means).to(means.dtype) * 2 - 1


def sign_patterns(width: int, like: Tensor) -> Tensor:
    """All 2^width vectors of signs, the last sign changing fastest."""
    places = torch.arange(width - 1, -1, -1, device=like.device)
    bits = (torch.arange(1 << width, device=like.device)[:, None] >> places) & 1
    return (2 * bits - 1).to(like.dtype)


def pattern_chances(means: Tensor) -> Tensor:
    """The probability of each of `sign_patterns`, for each row."""
    chances = means.new_ones(1, len(means))
    for pair in torch.stack((1 - means.T, 1 + means.T), 1).div(2).unbind():
        chances = (chances[:, None] * pair).flatten(0, 1)
    return chances.T


def enumeration(means: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The sum over all patterns, as a bilinear form in the chances of their two halves."""
    width = means.shape[1]
    check_enumerable([width])
    half = width // 2
    left, right = pattern_chances(means[:, :half]), pattern_chances(means[:, half:])
    left_sums = u[:, :half] @ sign_patterns(half, u).T + v[:, None]
    right_sums = u[:, half:] @ sign_patterns(width - half, u).T
    size = max(1, _BLOCK // max(1 << width, right.numel()))
    parts = [
        ((left @ mean_sign(a[:, :, None] + b[:, None, :])) * right).sum(2)
        for a, b in zip(left_sums.split(size), right_sums.split(size), strict=True)
    ]
    return torch.cat(parts).T


def exact(
    means: Tensor, u: Tensor, v: Tensor, method: str = "auto", terms: int | None = None
) -> Tensor:
    """F by `enumeration`, by `quadrature` with `terms` terms, or else by the faster of them."""
    units, width = u.shape
    if method == "enumeration" or (method != "quadrature" and width <= _ALWAYS_ENUMERATED):
        return enumeration(means, u, v)
    terms = count_terms(u, v) if terms is None else terms
    affordable = min(8 * width * terms * min(units, 2), 1 << 16)  # the measured crossover
    if method != "quadrature" and 1 << width <= affordable:
        return enumeration(means, u, v)
    return quadrature(means, u, v, terms)


class _FlipGradient(torch.autograd.Function):
    """Passes sampled values on, and gives mean j half the difference between s_j = +1 and −1."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        means: Tensor,
        signs: Tensor,
        margins: Tensor,
        u: Tensor,
        term: Any,
    ) -> Tensor:
        ctx.save_for_backward(values, signs, margins, u)
        ctx.term = term
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        values, signs, margins, u = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return upstream, None, None, None, None, None
        size = max(1, _BLOCK // 8 // max(1, margins.numel()))
        parts = []
        for s, weights in zip(signs.movedim(2, 0).split(size), u.T.split(size), strict=True):
            flipped = ctx.term(torch.addcmul(margins, s[..., None], -2 * weights[:, None, None]))
            parts.append((((values - flipped) * upstream).sum(3) * s).sum(1) / 2)
        return upstream, torch.cat(parts).T, None, None, None, None


def sampling(
    means: Tensor,
    u: Tensor,
    v: Tensor,
    uniforms: Tensor,
    term: Callable[[Tensor], Tensor] = mean_sign,
) -> Tensor:
    """E term(u·s + v) from one s for each of `uniforms` (samples, batch, width).

    The value and all its gradients are unbiased.
    """
    signs = draw_signs(means.detach(), uniforms)
    margins = signs @ u.T + v
    return _FlipGradient.apply(term(margins), means, signs, margins, u, term).mean(0)


def _check_shapes(means: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    given = [means, weight] if bias is None else [means, weight, bias]
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in given):
        raise InputError("means, weight and bias must be floating-point tensors")
    if (
        means.ndim != 2
        or weight.ndim != 2
        or means.shape[1] != weight.shape[1]
        or weight.numel() == 0
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise InputError(
            "means, weight and bias must be shaped (batch, h), (units, h) and (units,), with at "
            f"least one unit and one input; got {', '.join(str(tuple(x.shape)) for x in given)}"
        )


def expected_sign(
    means: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    method: str = "auto",
    samples: int = 100,
    seed: int = 0,
) -> Tensor:
    """The mean output of sign units with weights N(weight, I), whose inputs are random signs.

        F = Σ_s erf((w·s + c)/√(2(h + 1)))·Π_j (1 + s_j·m_j)/2

    The h signs are independent. F is differentiable once in all three tensors.

    Args:
        means: (batch, h), the signs' means, in [−1, 1].
        weight: (units, h), the means of the units' weights.
        bias: (units,), a Gaussian weight on a constant input; with None, h + 1 becomes h.
        method: `quadrature` (within 6e-12 in float64, linear in h), `enumeration` (2^h terms),
            `auto` for the faster of those, or `sampling` (unbiased).
        samples: for `sampling`, the number of sign vectors for each row.
        seed: the seed of those vectors.

    Returns:
        F for each row and unit, shaped (batch, units), in at least float32.

    Examples:
        >>> m, w = torch.tensor([[0.3, -0.8, 0.5]]), torch.tensor([[2, -1, 0.5]])
        >>> round(itgen.pacbayes.expected_sign(m, w, torch.tensor([0.25])).item(), 5)
        0.48088
    """
    check_choice("method", method, AGGREGATIONS)
    _check_shapes(means, weight, bias)
    dtype = torch.promote_types(torch.promote_types(means.dtype, weight.dtype), torch.float32)
    means = means.to(dtype)
    u, v = standardize(weight.to(dtype), None if bias is None else bias.to(dtype))
    # The margin lets finite differences step past ±1.
    if not ((means.abs() <= 1.001).all() & (u.sum() + v.sum()).isfinite()):
        raise InputError("means must lie in [-1, 1], and weight and bias must be finite")
    with torch.autocast(means.device.type, enabled=False):
        if method == "sampling":
            shape = (check_integer("samples", samples), *means.shape)
            uniforms = torch.from_numpy(stream(seed, "expected sign").random(shape))
            return sampling(means, u, v, uniforms.to(means.device))
        return exact(means, u, v, method)
