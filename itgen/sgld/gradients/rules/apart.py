"""The rule for any other call: each example goes through it alone, with weights of its own.

The weights are views of the real ones, so the same backward pass leaves each example's gradient in
them. Nothing is computed twice, which a call that draws random numbers would not survive.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from itgen.core.calling import tensors_in, with_tensors
from itgen.sgld.gradients.layers import Dense
from itgen.sgld.gradients.rules.survey import Axes, Call
from itgen.sgld.gradients.rules.use import Notes, Use


def apart(call: Call, axes: Axes, count: int, notes: Notes, looped: set[Any]) -> Any:
    """Through `vmap`, or in a loop for the sites in `looped`, where `vmap` has failed before."""
    pairs = list(zip(call.tensors, axes.inputs, strict=True))
    if not axes.divisible or any(axis is not None and t.shape[axis] != count for t, axis in pairs):
        raise call.refusal(
            f"goes into `{call.name}` with arguments that cannot be split by example"
        )
    use = Use(call, count, 0, notes)
    stacks = [
        _copies(use, t) if call.watches(t) else t if axis is None else t.unsqueeze(axis + 1)
        for t, axis in pairs
    ]
    along = [0 if call.watches(tensor) else axis for tensor, axis in pairs]
    results: list[Any] = []

    def of_one(*tensors: Tensor) -> list[Tensor]:
        results.append(call.run(tensors))
        return tensors_in(results[-1])

    outputs = None
    if call.site not in looped:
        try:
            with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                outputs = torch.vmap(of_one, tuple(along), randomness="different")(*stacks)
        except (RuntimeError, ValueError, NotImplementedError):
            looped.add(call.site)
    if outputs is None:
        singles = [
            [stack] * count if axis is None else stack.unbind(axis)
            for stack, axis in zip(stacks, along, strict=True)
        ]
        rows = [of_one(*tensors) for tensors in zip(*singles, strict=True)]
        outputs = [torch.stack(column) for column in zip(*rows, strict=True)]
    return with_tensors(results[-1], _joined(call, outputs, axes.outputs))


def _copies(use: Use, tensor: Tensor) -> Tensor:
    copies = tensor.detach().expand(use.count, *tensor.shape).requires_grad_()
    return use.tap(copies, lambda grad: [(tensor, Dense(grad.to_dense().reshape(use.count, -1)))])


def _joined(call: Call, stacks: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
    """The batch's results, from a stack of each result for batches of one."""
    outputs = []
    for stack, axis in zip(stacks, axes, strict=True):
        if axis is None and not stack.requires_grad:
            outputs.append(stack[0])
        elif axis is not None and stack.shape[axis + 1 : axis + 2] == (1,):
            outputs.append(stack.squeeze(axis + 1).movedim(0, axis).contiguous())
        else:
            raise call.refusal(f"gives a result in `{call.name}` that has no axis for the examples")
    return outputs
