"""E sgn(u·s + v + Z) for independent signs s and a standard normal Z, by a Fourier series.

With A = ‖u‖₁ + |v| + r and t_k = (k + ½)·2π/A, for k < r·A/(2π):

    F ≈ (2/π)·Σ_k exp(−t_k²/2)/(k + ½)·Im[exp(i·t_k·v)·Π_j (cos(t_k·u_j) + i·m_j·sin(t_k·u_j))]

Both passes work through blocks of a fixed size and keep only their inputs, so memory does not
grow with batch × units × terms.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from itgen.errors import InputError

RADIUS = 7.0
TRUNCATION_ERROR = (
    2 * math.erfc(RADIUS / math.sqrt(2)) + 2 / math.pi * math.exp(-(RADIUS**2) / 2) / RADIUS**2
)
MAX_TERMS = 1_000_000
_BLOCK = 1 << 17  # elements: small enough for the cache


def _half_periods(u: Tensor, v: Tensor) -> Tensor:
    return u.abs().sum(1) + v.abs() + RADIUS


def count_terms(u: Tensor, v: Tensor) -> int:
    """The terms that the widest unit needs. This reads one number from the device."""
    needed = RADIUS * float(_half_periods(u.detach(), v.detach()).max()) / (2 * math.pi)
    if not needed <= MAX_TERMS:
        raise InputError(
            "the quadrature needs finite weights, and takes about one term for each unit of "
            f"‖weight‖₁/√(width + 1), at most {MAX_TERMS:,}; these need {needed:.3g}. "
            "Scale the weights down"
        )
    return math.ceil(needed)


def quadrature_error(width: int, terms: int) -> float:
    """A bound on the error of one layer in float64: truncation, and generous room for rounding."""
    return TRUNCATION_ERROR + 2.0**-45 * (width + terms)


@dataclass(frozen=True)
class _Waves:
    """What some terms of some units need that does not depend on the batch."""

    units: slice
    frequency: Tensor  # (units, terms)
    coefficient: Tensor  # (units, terms), complex
    cos: Tensor  # (units, terms, width)
    sin: Tensor

    def row_blocks(self, batch: int) -> Iterator[slice]:
        size = max(1, _BLOCK // self.cos.numel())
        return (slice(start, start + size) for start in range(0, batch, size))

    def summands(self, means: Tensor) -> Tensor:
        """The series' complex terms, shaped (units, terms, rows), from means (width, rows)."""
        factors = torch.complex(self.cos[..., None], self.sin[..., None] * means)
        # Halving runs on whole vectors at a time, which a complex `prod` does not.
        width = factors.shape[2]
        while width > 1:
            half = width // 2
            factors[:, :, :half] *= factors[:, :, width - half : width]
            width -= half
        return factors[:, :, 0] * self.coefficient[..., None]


def _waves(u: Tensor, v: Tensor, terms: int, batch: int) -> Iterator[_Waves]:
    spacing = 2 * math.pi / _half_periods(u, v)
    pairs = max(1, _BLOCK // (u.shape[1] * min(max(batch, 1), 64)))
    term_block = min(terms, pairs)
    unit_block = pairs // term_block
    for first_unit in range(0, len(u), unit_block):
        units = slice(first_unit, first_unit + unit_block)
        for first in range(0, terms, term_block):
            last = min(first + term_block, terms)
            order = torch.arange(first, last, dtype=u.dtype, device=u.device) + 0.5
            frequency = spacing[units, None] * order
            size = torch.exp(-0.5 * frequency.square()) * (2 / math.pi) / order
            angle = frequency[:, :, None] * u[units, None, :]
            coefficient = torch.polar(size, frequency * v[units, None])
            yield _Waves(units, frequency, coefficient, angle.cos(), angle.sin())


class _Quadrature(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, means: Tensor, u: Tensor, v: Tensor, terms: int) -> Tensor:
        columns = means.T.contiguous()
        result = means.new_zeros(len(u), len(means))
        kept = []
        for waves in _waves(u, v, terms, len(means)):
            for rows in waves.row_blocks(len(means)):
                summands = waves.summands(columns[:, rows])
                result[waves.units, rows] += summands.imag.sum(1)
                if result.numel() * terms <= _BLOCK:  # a small call need not compute them twice
                    kept.append(summands)
        ctx.save_for_backward(columns, u, v)
        ctx.terms, ctx.kept = terms, kept
        return result.T.clamp(-1, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        columns, u, v = ctx.saved_tensors
        d_columns, d_u, d_v = map(torch.zeros_like, (columns, u, v))
        kept = iter(ctx.kept)
        for waves in _waves(u, v, ctx.terms, len(upstream)):
            cos_sin, sin_sin = waves.cos * waves.sin, waves.sin.square()
            for rows in waves.row_blocks(len(upstream)):
                m = columns[:, rows]
                summands = next(kept) if ctx.kept else waves.summands(m)
                summands = summands * upstream.T[waves.units, None, rows]
                real = summands.real.contiguous()
                imag = summands.imag.contiguous()
                # Leaving factor j out is dividing by it. That is safe: the cosine of a float is
                # never 0, and a product keeps its relative accuracy.
                squares = m.square()
                inverse = torch.addcmul(waves.cos.square()[..., None], sin_sin[..., None], squares)
                inverse.reciprocal_()
                by_real = inverse * real[:, :, None]
                by_imag = inverse.mul_(imag[:, :, None])
                frequency = waves.frequency[..., None].expand_as(cos_sin)
                real_m, real_u = _contract(by_real, cos_sin, frequency)
                imag_m, imag_u = _contract(by_imag, sin_sin, frequency * cos_sin)
                d_columns[:, rows] += real_m + imag_m * m
                d_u[waves.units] += (real_u * m + imag_u * (squares - 1)).sum(2)
                d_v[waves.units] += (waves.frequency * real.sum(2)).sum(1)
        return d_columns.T, d_u, d_v, None


def _contract(values: Tensor, for_means: Tensor, for_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Two weighted sums of `values` (units, terms, width, rows) over the terms.

    The first is summed over the units too.
    """
    factors = torch.stack((for_means.mT, for_weights.mT), 2)
    sums = factors @ values.transpose(1, 2)
    return sums[:, :, 0].sum(0), sums[:, :, 1]


def quadrature(means: Tensor, u: Tensor, v: Tensor, terms: int) -> Tensor:
    """F for means (batch, width), u (units, width) and v (units,).

    The error bound holds if `terms` is at least `count_terms(u, v)`.
    """
    return _Quadrature.apply(means, u, v, terms)
