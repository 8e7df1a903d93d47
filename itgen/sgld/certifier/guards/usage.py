"""Noticing a loop that ignores the batch that it was given, and so trains on another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from itgen.core.calling import leaves, map_tensors

ELSEWHERE = (
    "the gradient was not computed from the batch that certifier.batches() gave; batches from "
    "elsewhere mix the folds, so train only on the batches that it yields"
)


def traced(batch: Any, model: nn.Module) -> tuple[Any, Callable[[], bool]]:
    """The same batch, and a function that tells whether any of its tensors has been read."""
    compiled = any(
        hasattr(module, "_orig_mod")
        or isinstance(module, torch.jit.ScriptModule)
        or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )
    if compiled or not all(map(_is_plain_tensor, leaves(batch))):
        return batch, lambda: True
    reads: list[bool] = []

    class BatchTensor(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            reads[:] = [True]
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self.as_subclass(Tensor).__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Tensor:
            return self.clone()

    return map_tensors(lambda t: t.as_subclass(BatchTensor), batch), lambda: bool(reads)


def _is_plain_tensor(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
