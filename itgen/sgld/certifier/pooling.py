"""Max pooling for passes that need no gradient.

On the CPU torch's own also finds each maximum's place, which only a backward pass reads. That can
take half of a small CNN's forward pass.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from itgen.core.checksums import all_modules

_PLAIN = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}


def quick_pooling(model: nn.Module) -> AbstractContextManager[Any]:
    """Inside this block `model` gives the same numbers, sooner."""
    convolves = any(type(m) is nn.Conv2d and m.weight.is_cpu for m in all_modules(model))
    return _QuickPooling() if convolves else nullcontext()


class _QuickPooling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is F.max_pool2d and len(args) == 2 and type(args[0]) is Tensor:
            (x, size), stride = args, options.get("stride") or args[1]
            plain = all(options.get(name, value) == value for name, value in _PLAIN.items())
            if plain and _suits(x, size, stride):
                return _pooled(_pooled(x, 2, size, stride), 3, size, stride).contiguous()
        return func(*args, **options)


def _suits(x: Tensor, size: Any, stride: Any) -> bool:
    if not (type(size) is type(stride) is int and x.ndim == 4 and x.is_cpu):
        return False
    fits = 2 <= size <= min(3, *x.shape[2:]) and stride > 0
    return fits and x.is_contiguous() and x.is_floating_point() and not x.requires_grad


def _pooled(x: Tensor, axis: int, size: int, stride: int) -> Tensor:
    return functools.reduce(torch.maximum, x.unfold(axis, size, stride).unbind(-1))
