"""Refusing a `losses` function that scores another model than the one that it is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from itgen.core.calling import eagerly, tensors_in
from itgen.errors import InputError

_UNREAD = (
    "losses= reads none of the weights that are trained, so it scores something else, such as an "
    "earlier model of the same name; let losses= use the model that it is given"
)


class _Reads(TorchFunctionMode):
    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self._weights, self.found = weights, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # Asking a weight for its device or its shape gives no tensor.
        if not self.found and tensors_in(result):
            self.found = any(id(x) in self._weights for x in tensors_in([args, kwargs or {}]))
        return result


@contextmanager
def must_read_weights(model: nn.Module) -> Iterator[None]:
    """A scripted layer hides its calls, so a model that has one passes."""
    reads = _Reads({id(p) for p in model.parameters() if p.requires_grad})
    with eagerly(), reads:
        yield
    if not (reads.found or any(isinstance(x, torch.jit.ScriptModule) for x in model.modules())):
        raise InputError(_UNREAD)
