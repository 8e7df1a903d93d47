"""Whitening a weight matrix's gradients by the Kronecker factors of their second moment.

    A(g) = c·L·g·R        L = (E[g·gᵀ]/λ̄ + 1)^(−1/2),  R = (E[gᵀ·g]/λ̄ + 1)^(−1/2)

λ̄ is each factor's mean eigenvalue, and c keeps the gradients' mean squared norm, so that a clip
norm and a noise level mean what they did. The factors approximate the empirical Fisher matrix.
Only their leading directions are kept, since the damping leaves the others almost as they are.
A is symmetric, so it is also the Aᵀ that the step needs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from itgen.sgld.gradients.layers import Dense, Gradient, Outer

_DIRECTIONS, _SKETCHES = 128, 2
# One in so many sketches stays out of a factor, to measure c on.
_KEPT_OUT = 5


def _shrunk(rows: Tensor, directions: Tensor) -> Tensor:
    """rows·(I − V·Vᵀ)."""
    size, count = directions.shape
    if 2 * count >= size:
        return rows @ (torch.eye(size).to(rows) - directions @ directions.T)
    return rows - rows @ directions @ directions.T


@dataclass(frozen=True)
class Whitening:
    """A, with L = I − left·leftᵀ and R = I − right·rightᵀ."""

    left: Tensor
    right: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, columns: Tensor, rows: Tensor) -> "Whitening":
        """From the `sketches` of many examples."""
        (left, left_scale), (right, right_scale) = _factor(columns), _factor(rows)
        return cls(left, right, left_scale * right_scale)

    def of_matrices(self, matrices: Tensor) -> Tensor:
        """For a tensor shaped (…, outputs, inputs)."""
        return _shrunk(_shrunk(matrices, self.right).mT, self.left).mT * self.scale

    def of_examples(self, gradient: Gradient, parameter: Tensor) -> Gradient:
        if isinstance(gradient, Outer):
            grads = _shrunk(gradient.grads, self.left) * self.scale
            return Outer(_shrunk(gradient.inputs, self.right), grads)
        return Dense(self.of_matrices(_matrices(gradient, parameter)).flatten(1))


def _matrices(gradient: Gradient, parameter: Tensor) -> Tensor:
    flat = gradient.written_out(slice(None), parameter)
    return flat.reshape(len(flat), len(parameter), -1)


def sketches(gradient: Gradient, parameter: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Random mixtures of each example's columns, and of its rows, times the example's weight.

    Their second moments are E[g·gᵀ] and E[gᵀ·g], and they are far smaller than g.
    """
    mix_rows, mix_columns = (
        torch.randn(len(weights), _SKETCHES, size).to(parameter) * weights[:, None, None]
        for size in (len(parameter), parameter[0].numel())
    )
    if isinstance(gradient, Outer):
        inputs, grads = gradient.inputs, gradient.grads
        columns, rows = mix_columns @ inputs.mT @ grads, mix_rows @ grads.mT @ inputs
    else:
        matrices = _matrices(gradient, parameter)
        columns, rows = mix_columns @ matrices.mT, mix_rows @ matrices
    return columns.flatten(0, 1), rows.flatten(0, 1)


def _factor(samples: Tensor) -> tuple[Tensor, Tensor]:
    """V, and what makes up for the length that I − V·Vᵀ takes from new samples."""
    size = samples.shape[1]
    unseen, seen = samples.tensor_split([len(samples) // _SKETCHES // _KEPT_OUT * _SKETCHES])
    mean = seen.square().sum() / size
    if not (mean > 0 and unseen.any() and samples.isfinite().all()):
        return samples.new_zeros(size, 0), samples.new_ones(())
    _, values, vectors = torch.svd_lowrank(seen / mean.sqrt(), q=min(_DIRECTIONS, *seen.shape))
    directions = vectors * (1 - (values.square() + 1).rsqrt()).sqrt()
    return directions, unseen.norm() / _shrunk(unseen, directions).norm()
