"""The forms that one parameter's per-example gradients take.

A gradient is held in whichever form is smallest. Each form gives the examples' norms and their
projections on a direction, and adds their scaled sum to a total, run by run of examples; the
unscaled sum is never formed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Adds one run of examples to a tensor that is shaped like the parameter.
Adder = Callable[[Tensor], object]


class UnsupportedError(Exception):
    """The model does something that a gradient path cannot follow. The message says what."""


def _scaled(grads: Tensor, factors: Tensor | None) -> Tensor:
    return grads if factors is None else grads * factors.view(-1, 1, 1)


def _gram_norms(input_gram: Tensor, grads: Tensor) -> Tensor:
    """‖Σ_t g_t·a_tᵀ‖ from the Gram matrix of the a_t, rounded up past any cancellation."""
    products = (input_gram * (grads @ grads.mT)).flatten(1)
    rounding = 4 * torch.finfo(grads.dtype).eps * products.abs().sum(1)
    return (products.sum(1).clamp(min=0) + rounding).sqrt()


@dataclass
class Dense:
    """Each example's gradient, written out: (examples, the parameter's size)."""

    grads: Tensor

    def size(self) -> int:
        return self.grads.numel()

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.grads, dim=1)

    def projections(self, direction: Tensor) -> Tensor:
        return self.grads @ direction.ravel()

    def written_out(self, rows: Tensor | slice, parameter: Tensor) -> Tensor:
        return self.grads[rows]

    def adders(self, factors: Tensor | None, runs: list[int]) -> list[Adder]:
        if factors is None:
            factors = self.grads.new_ones(len(self.grads))
        pairs = zip(
            self.grads.T.split_with_sizes(runs, 1), factors.split_with_sizes(runs), strict=True
        )
        return [functools.partial(_add_vector, *pair) for pair in pairs]


@dataclass
class Outer:
    """Σ_t g_t·a_tᵀ, for inputs (examples, positions, in) and grads (examples, positions, out)."""

    inputs: Tensor
    grads: Tensor

    def size(self) -> int:
        return self.inputs.numel() + self.grads.numel()

    def norms(self, grams: dict[object, Tensor] | None = None) -> Tensor:
        """Layers that read one input share its Gram matrix through `grams`, while all are alive."""
        inputs, grams = self.inputs, {} if grams is None else grams
        if inputs.shape[1] == 1:
            norm = torch.linalg.vector_norm
            return norm(inputs, dim=(1, 2)) * norm(self.grads, dim=(1, 2))
        if (key := (inputs.data_ptr(), inputs.shape, inputs.stride())) not in grams:
            grams[key] = inputs @ inputs.mT
        return _gram_norms(grams[key], self.grads)

    def projections(self, direction: Tensor) -> Tensor:
        return F.linear(self.inputs, direction.flatten(1)).mul_(self.grads).sum((1, 2))

    def written_out(self, rows: Tensor | slice, parameter: Tensor) -> Tensor:
        return (self.grads[rows].mT @ self.inputs[rows]).flatten(1)

    def adders(self, factors: Tensor | None, runs: list[int]) -> list[Adder]:
        rows = [run * self.inputs.shape[1] for run in runs]
        inputs, grads = self.inputs, self.grads
        if inputs.shape[2] < grads.shape[2]:  # The narrower one takes the factors.
            inputs = _scaled(inputs, factors)
        else:
            grads = _scaled(grads, factors)
        columns = grads.flatten(0, 1).T.split_with_sizes(rows, 1)
        pairs = zip(columns, inputs.flatten(0, 1).split_with_sizes(rows), strict=True)
        return [functools.partial(_add_product, *pair) for pair in pairs]


@dataclass
class Lookups:
    """Grads (examples, positions, width) that land on the rows `ids` of a table."""

    ids: Tensor
    grads: Tensor

    def size(self) -> int:
        return self.grads.numel() + self.ids.numel() * self.ids.shape[1]

    def norms(self) -> Tensor:
        return _gram_norms(self.ids[:, :, None] == self.ids[:, None, :], self.grads)

    def projections(self, direction: Tensor) -> Tensor:
        return direction[self.ids].mul_(self.grads).sum((1, 2))

    def written_out(self, rows: Tensor | slice, parameter: Tensor) -> Tensor:
        grads = self.grads[rows]
        places = self.ids[rows].long()[:, :, None].expand_as(grads)
        tables = grads.new_zeros(len(grads), *parameter.shape)
        return tables.scatter_add_(1, places, grads).flatten(1)

    def adders(self, factors: Tensor | None, runs: list[int]) -> list[Adder]:
        scaled = _scaled(self.grads, factors)
        pairs = zip(self.ids.split_with_sizes(runs), scaled.split_with_sizes(runs), strict=True)
        return [functools.partial(_add_rows, *pair) for pair in pairs]


@dataclass
class Summed:
    """A table that is looked up and also multiplied, as a tied embedding is."""

    product: Outer
    lookups: Lookups

    def size(self) -> int:
        return self.product.size() + self.lookups.size()

    def norms(self) -> Tensor:
        """With the cross terms Σ_ts g_t[id_s]·⟨a_t, h_s⟩, rounded up past any cancellation."""
        product, lookups = self.product, self.lookups
        ids = lookups.ids.long()[:, None, :].expand(-1, product.grads.shape[1], -1)
        cross = (product.grads.gather(2, ids) * (product.inputs @ lookups.grads.mT)).flatten(1)
        squares = product.norms().square() + lookups.norms().square()
        rounding = 4 * torch.finfo(cross.dtype).eps * (squares + 2 * cross.abs().sum(1))
        return ((squares + 2 * cross.sum(1)).clamp(min=0) + rounding).sqrt()

    def projections(self, direction: Tensor) -> Tensor:
        return self.product.projections(direction) + self.lookups.projections(direction)

    def written_out(self, rows: Tensor | slice, parameter: Tensor) -> Tensor:
        product = self.product.written_out(rows, parameter)
        return product.add_(self.lookups.written_out(rows, parameter))

    def adders(self, factors: Tensor | None, runs: list[int]) -> list[Adder]:
        parts = (part.adders(factors, runs) for part in (self.product, self.lookups))
        return [functools.partial(_add_both, *pair) for pair in zip(*parts, strict=True)]


def _add_both(first: Adder, second: Adder, total: Tensor) -> None:
    first(total)
    second(total)


def _add_vector(columns: Tensor, factors: Tensor, total: Tensor) -> None:
    (total if total.ndim == 1 else total.view(-1)).addmv_(columns, factors)


def _add_product(grads: Tensor, inputs: Tensor, total: Tensor) -> None:
    (total if total.ndim == 2 else total.flatten(1)).addmm_(grads, inputs)


def _add_rows(ids: Tensor, grads: Tensor, total: Tensor) -> None:
    total.index_add_(0, ids.flatten(), grads.flatten(0, 1))


Gradient = Dense | Outer | Lookups | Summed


@dataclass(frozen=True)
class Clipped:
    """Some examples' gradients, their norms by group, and the factors that clip them, if any."""

    gradients: dict[Tensor, Gradient]
    norms: Tensor
    factors: Tensor | None

    def written_out(self, parameter: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The clipped gradients of `parameter`, shaped (rows, its size)."""
        if (gradient := self.gradients.get(parameter)) is None:
            return parameter.new_zeros(len(self.norms[rows]), parameter.numel())
        grads = gradient.written_out(rows, parameter)
        return grads if self.factors is None else grads * self.factors[rows, None]
