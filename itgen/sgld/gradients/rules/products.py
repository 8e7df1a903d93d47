"""Rules for products with a weight matrix, convolutions, and lookups in a table.

A rule takes a `Use` and the arguments of its function. It returns the function's result, or
NotImplemented for arguments that it does not cover.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from itgen.sgld.gradients.layers import Dense, Gradient, Lookups, Outer
from itgen.sgld.gradients.rules.combining import outer_is_smaller
from itgen.sgld.gradients.rules.use import Use
from itgen.sgld.gradients.rules.watching import Function

# Image patches are copied out in blocks of about this many numbers, which stay in the cache.
_PATCH_BLOCK = 2**18
_FEWEST_POSITIONS = 8

Parts = Iterator[tuple[Tensor, Gradient]]


def linear(use: Use, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(use, input, weight, bias, outputs_first=True)


def matmul(use: Use, input: Tensor, other: Tensor | None = None, **more: Any) -> Any:
    if other is None or more:
        return NotImplemented
    return _product(use, input, other, None, outputs_first=False)


def addmm(use: Use, input: Tensor, mat1: Tensor, mat2: Tensor, **more: Any) -> Any:
    return NotImplemented if more else _product(use, mat1, mat2, input, outputs_first=False)


def _product(
    use: Use, x: Tensor, weight: Tensor, bias: Tensor | None, *, outputs_first: bool
) -> Any:
    watches = use.call.watches
    if watches(x) or weight.ndim != 2 or use.axis >= x.ndim - 1 or x.layout != torch.strided:
        return NotImplemented
    matrix = use.free(weight, transposed=outputs_first)
    fan_in, fan_out = matrix.shape
    if bias is not None and bias.shape != (fan_out,):
        return NotImplemented
    # Flattened here, since the gradient at a view could be had only through a copy.
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    output = rows @ matrix if bias is None else torch.addmm(use.free(bias), rows, matrix)
    kept = use.keep(rows).view(x.shape) if watches(weight) else None
    biased = watches(bias)

    def read(grad: Tensor) -> Parts:
        grads = grad.reshape(use.count, -1, fan_out)
        places = _few_places(grads)
        grads = grads if places is None else grads[places]
        if bias is not None and biased:
            yield bias, Dense(grads.sum(1) if grads.shape[1] > 1 else grads[:, 0])
        if kept is not None:
            inputs = use.by_example(kept, fan_in)
            inputs = inputs if places is None else inputs[places]
            yield weight, Outer(inputs, grads) if outputs_first else Outer(grads, inputs)

    shape = (*x.shape[:-1], fan_out)
    output = use.tap(output, read, shape)
    return output if x.ndim == 2 else output.view(shape)


def _few_places(grads: Tensor) -> tuple[Tensor, Tensor] | None:
    """An index that keeps all positions whose gradient is not zero, if it leaves out most others.

    A classifier reads one position, so that most of its last block has no gradient at the others.
    """
    positions = grads.shape[1]
    # An accelerator would lose more by waiting for the answer.
    if positions < _FEWEST_POSITIONS or not grads.is_cpu:
        return None
    if 4 * grads[0, :, 0].count_nonzero() > positions:  # A glance settles most layers.
        return None
    used = (grads.amax(2) != 0) | (grads.amin(2) != 0)
    if 2 * (most := int(used.sum(1).max())) > positions:
        return None
    return torch.arange(len(grads))[:, None], used.byte().topk(max(1, most), 1).indices


def embedding(
    use: Use,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq or use.axis >= input.ndim:
        return NotImplemented
    ids = use.keep(input)

    def read(grad: Tensor) -> Parts:
        yield weight, lookups(use.by_example(ids), grad, weight, padding_idx)

    return use.tap(F.embedding(input, use.free(weight)), read)


def lookups(ids: Tensor, grad: Tensor, table: Tensor, padding: int | None) -> Lookups:
    """For `ids` shaped (examples, positions)."""
    grads = grad.reshape(*ids.shape, table.shape[1])
    if padding is not None:
        grads = grads * (ids != padding % len(table))[:, :, None]
    return Lookups(ids, grads)


@dataclass(frozen=True)
class _Window:
    """How a kernel moves over its input."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int] | str
    dilation: Sequence[int]

    def _sides(self) -> list[int]:
        """The padding before and after each axis, from the last axis on, as `F.pad` takes it."""
        if isinstance(self.padding, str):
            reaches = zip(self.dilation, self.kernel, strict=True)
            totals = [step * (size - 1) * (self.padding == "same") for step, size in reaches]
        else:
            totals = [2 * side for side in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def patches(self, x: Tensor) -> Tensor:
        """(rows, channels·kernel, positions), through strides: far faster than `F.unfold`."""
        if any(sides := self._sides()):
            x = F.pad(x, sides)
        rank = x.ndim - 2
        for axis, step in enumerate(self.dilation):
            reach = step * (self.kernel[axis] - 1) + 1
            x = x.unfold(2 + axis, reach, self.stride[axis])[..., ::step]
        x = x.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
        return x.reshape(len(x), x.shape[1 : 2 + rank].numel(), -1)


def _convolution(
    function: Function,
    use: Use,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    watches, rank = use.call.watches, weight.ndim - 2
    if watches(input) or use.axis or input.ndim != weight.ndim:
        return NotImplemented

    def each(value: Any) -> Any:
        values = [value] if isinstance(value, int) else value
        return values * rank if len(values) == 1 else values

    window = _Window(weight.shape[2:], each(stride), each(padding), each(dilation))
    x, biased = use.keep(input) if watches(weight) else None, watches(bias)

    def read(grad: Tensor) -> Parts:
        grads = grad.flatten(2)
        if bias is not None and biased:
            yield bias, Dense(grads.unflatten(0, (use.count, -1)).sum((1, 3)))
        if x is not None:
            yield weight, _of_kernel(window, x, grads, weight, groups, use.count)

    output = function(input, use.free(weight), use.free(bias), stride, padding, dilation, groups)
    return use.tap(output, read)


def _of_kernel(
    window: _Window, x: Tensor, grads: Tensor, weight: Tensor, groups: int, count: int
) -> Gradient:
    rows, fan_in, positions = len(x), weight.shape[1:].numel(), grads.shape[2]
    if groups == 1 and outer_is_smaller(positions * rows // count, fan_in, len(weight)):
        patches = window.patches(x).mT
        return Outer(patches.reshape(count, -1, fan_in), grads.mT.reshape(count, -1, len(weight)))
    grads = grads.reshape(rows, groups, -1, positions)
    result = grads.new_empty(rows, groups, grads.shape[2], fan_in)
    block = max(1, _PATCH_BLOCK // (groups * fan_in * positions)) if x.is_cpu else rows
    for start in range(0, rows, block):
        part = slice(start, start + block)
        patches = window.patches(x[part]).reshape(-1, groups, fan_in, positions)
        torch.matmul(grads[part], patches.mT, out=result[part])
    return Dense(
        result.flatten(1) if rows == count else result.view(count, rows // count, -1).sum(1)
    )


RULES: dict[Function, Function] = {
    F.linear: linear,
    F.embedding: embedding,
    torch.addmm: addmm,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], matmul),
    **{f: functools.partial(_convolution, f) for f in (F.conv1d, F.conv2d, F.conv3d)},
}
