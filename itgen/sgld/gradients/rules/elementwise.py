"""Rules for scales and shifts: in torch's normalizations, and wherever a parameter is broadcast."""

import functools
import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from itgen.sgld.gradients.layers import Dense
from itgen.sgld.gradients.rules.products import Parts
from itgen.sgld.gradients.rules.use import Use
from itgen.sgld.gradients.rules.watching import Function

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
# By name, which covers the function, the method and the operator.
BROADCASTS = frozenset(
    {prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")}
    | {"addcmul", "addcdiv", "lerp", "where", "maximum", "minimum", "multiply", "divide"}
)


def broadcast(use: Use) -> Any:
    """Give each example a view of its own, whose gradient autograd sums over that example alone."""
    call = use.call
    rank = max(tensor.ndim for tensor in call.tensors)
    if use.axis >= rank:
        return NotImplemented
    sizes = {tensor: _aligned(tensor, rank)[use.axis] for tensor in call.tensors}
    if any(sizes[tensor] > 1 for tensor in call.watched):
        return NotImplemented
    size = max(sizes.values())
    return call.run([_views(use, t, rank, size) if call.watches(t) else t for t in call.tensors])


def repeat(use: Use) -> Any:
    """A parameter that is expanded or repeated to a batch, as a class token is."""
    call = use.call
    tensor, shape = call.tensors[0], call.run([t.detach() for t in call.tensors]).shape
    own = _aligned(tensor, len(shape))
    if len(call.watched) > 1 or use.axis >= len(shape) or own[use.axis] > 1:
        return NotImplemented
    if any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
        return NotImplemented
    views = _views(use, tensor, len(shape), shape[use.axis]).expand(shape)
    return views.clone() if call.name in ("repeat", "tile") else views


def _aligned(tensor: Tensor, rank: int) -> list[int]:
    return [*[1] * (rank - tensor.ndim), *tensor.shape]


def _views(use: Use, tensor: Tensor, rank: int, size: int) -> Tensor:
    shape = _aligned(tensor, rank)
    value = tensor.detach().view(shape)
    shape[use.axis], numbers = size, value.numel()

    def read(grad: Tensor) -> Parts:
        grads = grad.reshape(use.count, -1, numbers)
        yield tensor, Dense(grads.sum(1) if size > use.count else grads[:, 0])

    return use.tap(value.expand(shape).requires_grad_(), read)


@functools.cache
def _argument_names(function: Function) -> list[str]:
    return list(inspect.signature(function).parameters)


def _normalization(function: Function, use: Use, *args: Any, **kwargs: Any) -> Any:
    """weight·normalized + bias, on the last axes or, for the others, on the channels."""
    given = dict(zip(_argument_names(function), args, strict=False)) | kwargs
    x, watches = given.pop("input"), use.call.watches
    affine = {name: given.pop(name) for name in ("weight", "bias") if watches(given.get(name))}
    trailing = "normalized_shape" in given
    if len(affine) != len(use.call.watched) or given.get("training"):
        return NotImplemented
    like = next(iter(affine.values()))
    if use.axis >= (x.ndim - like.ndim if trailing else 1):
        return NotImplemented
    kept, numbers = use.keep(x) if "weight" in affine else None, like.numel()

    def summed(values: Tensor) -> Dense:
        if trailing:
            return Dense(values.reshape(use.count, -1, numbers).sum(1))
        return Dense(values.reshape(use.count, len(values) // use.count, numbers, -1).sum((1, 3)))

    def read(grad: Tensor) -> Parts:
        if "bias" in affine:
            yield affine["bias"], summed(grad)
        if kept is not None:
            plain = {name: value for name, value in given.items() if name != "bias"}
            normalized = function(kept, **plain).movedim(use.axis, 0)
            yield affine["weight"], summed(normalized.mul_(grad))

    free = {name: use.free(tensor) for name, tensor in affine.items()}
    return use.tap(function(x, **given, **free), read)


RULES: dict[Function, Function] = {
    function: functools.partial(_normalization, function)
    for function in (F.layer_norm, F.rms_norm, F.group_norm, F.instance_norm, F.batch_norm)
}
