"""Per-example gradients of stock layers, from each layer's input and its output's gradient.

A gradient is held in whichever form is smallest. Each form gives the examples' squared norms and
adds a scaled sum of some of them to a total, and never forms the unscaled sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Image patches are copied out in blocks of about this many numbers, which stay in the cache.
_PATCH_BLOCK = 2**18


def _row_squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows.flatten(1), dim=1).double().square()


def _gram_squares(input_gram: Tensor, grads: Tensor) -> Tensor:
    """‖Σ_t g_t·a_tᵀ‖² from the Gram matrix of the a_t, rounded up past any cancellation."""
    products = (input_gram * (grads @ grads.mT)).flatten(1)
    rounding = 4 * torch.finfo(grads.dtype).eps * products.abs().sum(1)
    return (products.sum(1).clamp(min=0) + rounding).double()


@dataclass
class Dense:
    """Each example's gradient, written out: (examples, *parameter shape)."""

    grads: Tensor

    def size(self) -> int:
        return self.grads.numel()

    def squared_norms(self) -> Tensor:
        return _row_squares(self.grads.reshape(len(self.grads), -1))

    def add_to(self, total: Tensor, part: slice, factors: Tensor) -> None:
        total.view(-1).addmv_(self.grads[part].reshape(factors.numel(), -1).T, factors)


@dataclass
class Outer:
    """Σ_t g_t·a_tᵀ, for inputs (examples, positions, in) and grads (examples, positions, out)."""

    inputs: Tensor
    grads: Tensor

    def size(self) -> int:
        return self.inputs.numel() + self.grads.numel()

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            return _row_squares(self.inputs) * _row_squares(self.grads)
        return _gram_squares(self.inputs @ self.inputs.mT, self.grads)

    def add_to(self, total: Tensor, part: slice, factors: Tensor) -> None:
        grads = (self.grads[part] * factors.view(-1, 1, 1)).flatten(0, 1)
        total.flatten(1).addmm_(grads.T, self.inputs[part].flatten(0, 1))


@dataclass
class Lookups:
    """Grads (examples, positions, width) that land on the rows `ids` of a table."""

    ids: Tensor
    grads: Tensor

    def size(self) -> int:
        return self.grads.numel() + self.ids.numel() * self.ids.shape[1]

    def squared_norms(self) -> Tensor:
        return _gram_squares(self.ids[:, :, None] == self.ids[:, None, :], self.grads)

    def add_to(self, total: Tensor, part: slice, factors: Tensor) -> None:
        grads = (self.grads[part] * factors.view(-1, 1, 1)).flatten(0, 1)
        total.index_add_(0, self.ids[part].flatten(), grads)


Gradient = Dense | Outer | Lookups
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
    count = len(x)
    channels_first = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.GroupNorm)
    weight, bias = (getattr(layer, name, None) for name in ("weight", "bias"))

    def summed_over_positions(values: Tensor, parameter: Tensor) -> Dense:
        if values.numel() == count * parameter.numel():
            return Dense(values)
        if channels_first:
            return Dense(values.reshape(count, parameter.numel(), -1).sum(2))
        return Dense(values.reshape(count, -1, parameter.numel()).sum(1))

    if bias is not None and bias.requires_grad:
        yield bias, summed_over_positions(grad, bias)
    if weight is None or not weight.requires_grad:
        return
    if isinstance(layer, nn.Linear):
        inputs, grads = x.reshape(count, -1, x.shape[-1]), grad.reshape(count, -1, grad.shape[-1])
        small = _outer_is_smaller(inputs.shape[1], weight)
        yield weight, Outer(inputs, grads) if small else Dense(grads.mT @ inputs)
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
    return Dense(result)


def _patches(layer: nn.Conv1d | nn.Conv2d, x: Tensor) -> Tensor:
    """(examples, channels·kernel, positions), through strides: far faster than `F.unfold`."""
    if any(padding := layer._reversed_padding_repeated_twice):
        x = F.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    rank = x.ndim - 2
    for axis in range(rank):
        dilation = layer.dilation[axis]
        reach = dilation * (layer.kernel_size[axis] - 1) + 1
        x = x.unfold(2 + axis, reach, layer.stride[axis])[..., ::dilation]
    x = x.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    return x.reshape(len(x), layer.groups * layer.weight[0].numel(), -1)
