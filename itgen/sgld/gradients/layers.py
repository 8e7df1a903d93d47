"""Per-example gradients of stock layers, from each layer's input and its output's gradient.

A gradient is held in whichever form is smallest. Each form gives the examples' norms and their
projections on a direction, and adds their scaled sum to a total, run by run of examples; the
unscaled sum is never formed.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Image patches are copied out in blocks of about this many numbers, which stay in the cache.
_PATCH_BLOCK = 2**18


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

    def norms(self) -> Tensor:
        if self.inputs.shape[1] > 1:
            return _gram_norms(self.inputs @ self.inputs.mT, self.grads)
        norm = torch.linalg.vector_norm
        return norm(self.inputs, dim=(1, 2)) * norm(self.grads, dim=(1, 2))

    def projections(self, direction: Tensor) -> Tensor:
        return F.linear(self.inputs, direction.flatten(1)).mul_(self.grads).sum((1, 2))

    def written_out(self, rows: Tensor | slice, parameter: Tensor) -> Tensor:
        return (self.grads[rows].mT @ self.inputs[rows]).flatten(1)

    def adders(self, factors: Tensor | None, runs: list[int]) -> list[Adder]:
        rows = [run * self.inputs.shape[1] for run in runs]
        grads = _scaled(self.grads, factors).flatten(0, 1).T.split_with_sizes(rows, 1)
        pairs = zip(grads, self.inputs.flatten(0, 1).split_with_sizes(rows), strict=True)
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


def _add_vector(columns: Tensor, factors: Tensor, total: Tensor) -> None:
    (total if total.ndim == 1 else total.view(-1)).addmv_(columns, factors)


def _add_product(grads: Tensor, inputs: Tensor, total: Tensor) -> None:
    (total if total.ndim == 2 else total.flatten(1)).addmm_(grads, inputs)


def _add_rows(ids: Tensor, grads: Tensor, total: Tensor) -> None:
    total.index_add_(0, ids.flatten(), grads.flatten(0, 1))


Gradient = Dense | Outer | Lookups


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


SUPPORTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.GroupNorm)


def smallest_input_rank(layer: nn.Module) -> int:
    """Below this many dimensions, the layer's input has no dimension for the examples."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        return layer.weight.ndim
    if isinstance(layer, nn.LayerNorm):
        return len(layer.normalized_shape) + 1
    return 1 if isinstance(layer, nn.Embedding) else 2


def layer_gradients(layer: nn.Module, x: Tensor, grad: Tensor) -> Iterator[tuple[Tensor, Gradient]]:
    """Each trainable parameter of `layer`, with its per-example gradient."""
    count = x.shape[0]
    weight, bias = (getattr(layer, name, None) for name in ("weight", "bias"))

    def summed_over_positions(values: Tensor, parameter: Tensor) -> Dense:
        if values.numel() == count * parameter.numel():
            return Dense(values.reshape(count, -1))
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.GroupNorm):
            return Dense(values.reshape(count, parameter.numel(), -1).sum(2))
        return Dense(values.reshape(count, -1, parameter.numel()).sum(1))

    if bias is not None and bias.requires_grad:
        yield bias, summed_over_positions(grad, bias)
    if weight is None or not weight.requires_grad:
        return
    if isinstance(layer, nn.Linear):
        inputs, grads = x.reshape(count, -1, x.shape[-1]), grad.reshape(count, -1, grad.shape[-1])
        small = _outer_is_smaller(inputs.shape[1], weight)
        yield weight, Outer(inputs, grads) if small else Dense((grads.mT @ inputs).flatten(1))
    elif isinstance(layer, nn.Conv1d | nn.Conv2d):
        yield weight, _convolution(layer, x, grad)
    elif isinstance(layer, nn.Embedding):
        ids, grads = x.reshape(count, -1), grad.reshape(count, -1, layer.embedding_dim)
        if layer.padding_idx is not None:
            grads = grads * (ids != layer.padding_idx)[:, :, None]
        yield weight, Lookups(ids, grads)
    elif isinstance(layer, nn.LayerNorm):
        normalized = F.layer_norm(x, layer.normalized_shape, eps=layer.eps)
        yield weight, summed_over_positions(normalized.mul_(grad), weight)
    elif isinstance(layer, nn.GroupNorm):
        normalized = F.group_norm(x, layer.num_groups, eps=layer.eps)
        yield weight, summed_over_positions(normalized.mul_(grad), weight)


def _outer_is_smaller(positions: int, weight: Tensor) -> bool:
    return positions == 1 or 2 * positions * (len(weight) + weight[0].numel()) < weight.numel()


def _convolution(layer: nn.Conv1d | nn.Conv2d, x: Tensor, grad: Tensor) -> Gradient:
    count, groups, fan_in = len(x), layer.groups, layer.weight[0].numel()
    grads = grad.flatten(2)
    positions = grads.shape[2]
    if groups == 1 and _outer_is_smaller(positions, layer.weight):
        return Outer(_patches(layer, x).mT, grads.mT)
    grads = grads.reshape(count, groups, -1, positions)
    result = grads.new_empty(count, groups, grads.shape[2], fan_in)
    block = max(1, _PATCH_BLOCK // (groups * fan_in * positions)) if x.is_cpu else count
    for start in range(0, count, block):
        part = slice(start, start + block)
        patches = _patches(layer, x[part]).reshape(-1, groups, fan_in, positions)
        torch.matmul(grads[part], patches.mT, out=result[part])
    return Dense(result.flatten(1))


def _padding(layer: nn.Conv1d | nn.Conv2d) -> list[int]:
    """Before and after each axis, from the last axis on, as `F.pad` takes it."""
    if isinstance(layer.padding, str):
        reaches = zip(layer.dilation, layer.kernel_size, strict=True)
        totals = [dilation * (size - 1) * (layer.padding == "same") for dilation, size in reaches]
    else:
        totals = [2 * side for side in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _patches(layer: nn.Conv1d | nn.Conv2d, x: Tensor) -> Tensor:
    """(examples, channels·kernel, positions), through strides: far faster than `F.unfold`."""
    if any(padding := _padding(layer)):
        x = F.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    rank = x.ndim - 2
    for axis in range(rank):
        dilation = layer.dilation[axis]
        reach = dilation * (layer.kernel_size[axis] - 1) + 1
        x = x.unfold(2 + axis, reach, layer.stride[axis])[..., ::dilation]
    x = x.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    return x.reshape(len(x), layer.groups * layer.weight[0].numel(), -1)
