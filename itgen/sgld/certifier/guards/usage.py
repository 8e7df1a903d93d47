"""Noticing a loop that ignores the batch that it was given, and so trains on another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from itgen.core.calling import leaves, map_tensors

ELSEWHERE = (
    "the gradient was not computed from the batch that itgen gave; batches from "
    "elsewhere mix the folds, so train only on the batches that it yields"
)
IDENTICAL = (
    "all folds gave the same gradient, so it was not computed from their batches; batches from "
    "elsewhere mix the folds, so train only on the batch that the step is given"
)
# Neither moving a tensor nor asking for its shape is a use of its rows.
_MOVES = {"to", "cpu", "cuda", "pin_memory", "contiguous", "clone", "detach", "type_as"}
_MOVES |= {"float", "double", "half", "bfloat16", "long", "int", "bool"}
_MOVES |= {"view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose"}
_QUERIES = {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "is_cuda"}
_QUERIES |= {"is_floating_point", "requires_grad", "layout"}
_FEWEST_ROWS = 16  # Fewer discrete rows may be equal by chance.


def are_identical(gradients: Tensor, batch_size: int) -> bool:
    """Whether the folds' gradients, one in each row, are all the same and not zero."""
    first = gradients[0]
    if len(gradients) * batch_size < _FEWEST_ROWS or not first.any():
        return False
    return all((other - first).norm() <= 1e-5 * first.norm() for other in gradients[1:])


def is_compiled(model: nn.Module) -> bool:
    return any(
        hasattr(module, "_orig_mod")
        or vars(module).get("_compiled_call_impl")
        or vars(module).get("_compiler_ctx")
        for module in model.modules()
    )


def traced(batch: Any, model: nn.Module) -> tuple[Any, Callable[[], bool]]:
    """The same batch, and a function that tells whether any of its tensors has been read."""
    if is_compiled(model) or not all(map(_is_plain_tensor, leaves(batch))):
        return batch, lambda: True
    reads: list[bool] = []

    class BatchTensor(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
                if torch.compiler.is_compiling() or (name := _name(func)) not in _MOVES | _QUERIES:
                    reads[:] = [True]
                elif (
                    name in _MOVES
                    and args
                    and isinstance(args[0], cls)
                    and not isinstance(result, cls)
                ):
                    return result.as_subclass(cls)
                return result

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self.as_subclass(Tensor).__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Tensor:
            return self.clone()

    return map_tensors(lambda t: t.as_subclass(BatchTensor), batch), lambda: bool(reads)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _is_plain_tensor(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
