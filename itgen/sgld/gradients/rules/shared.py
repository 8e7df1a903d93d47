"""Values that are made from parameters and serve all examples, as position embeddings do.

Such a value is watched as if it were a parameter. Its examples' gradients are then taken back
through the call that made it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from itgen.sgld.gradients.layers import Dense, Gradient, Outer
from itgen.sgld.gradients.rules.combining import combined
from itgen.sgld.gradients.rules.products import Parts, lookups
from itgen.sgld.gradients.rules.survey import Call
from itgen.sgld.gradients.rules.use import edits


@dataclass(frozen=True)
class Shared:
    """A call without examples.

    Attributes:
        inputs: for each watched tensor that it took, the stand-in that it was really given.
        outputs: for each watched value that it gave, the result that this copies.
    """

    call: Call
    inputs: dict[Tensor, Tensor]
    outputs: dict[Tensor, Tensor]

    @classmethod
    def run(cls, call: Call) -> tuple[Any, "Shared"]:
        others = [tensor for tensor in call.tensors if not call.watches(tensor)]
        if any(tensor.grad_fn is not None for tensor in others):
            raise call.refusal("meets a tensor that has no axis for the examples")
        inputs = {tensor: tensor.detach().requires_grad_() for tensor in call.watched}
        # It keeps what its backward pass needs, also under checkpointing; see `versions`.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            result = call.run([inputs.get(tensor, tensor) for tensor in call.tensors])
        result, outputs = call.share(result)
        return result, cls(call, inputs, outputs)

    def versions(self) -> list[int]:
        """They must stay as they are until the gradients are taken back."""
        return [edits(tensor) for tensor in (*self.call.tensors, *self.outputs.values())]

    def take_back(self, parts: dict[Tensor, list[Gradient]], count: int) -> Parts:
        """Its inputs' parts of the gradients, from its outputs', which leave `parts`."""
        found = {value: parts.pop(value) for value in self.outputs if value in parts}
        if len(found) == len(self.inputs) == 1:
            [(tensor, stand_in)], [(value, own)] = list(self.inputs.items()), list(found.items())
            if self.outputs[value] is stand_in:
                yield from ((tensor, part) for part in own)
                return
            products = [part for part in own if isinstance(part, Outer)]
            if len(products) == len(own) and self._transposes(value):
                yield from ((tensor, Outer(part.grads, part.inputs)) for part in products)
                return
        results = [self.outputs[value] for value in found]
        grads = [
            combined(own, result).written_out(slice(None), result).reshape(count, *result.shape)
            for own, result in zip(found.values(), results, strict=True)
        ]
        if grads and self.call.function is F.embedding:
            (ids, table), padding = self.call.tensors, self.call.kwargs.get("padding_idx")
            yield table, lookups(ids.flatten().expand(count, -1), grads[0], table, padding)
        elif grads:
            for tensor, grad in zip(self.inputs, self._backward(results, grads), strict=True):
                yield tensor, Dense(grad.reshape(count, -1))

    def _transposes(self, value: Tensor) -> bool:
        call, swaps = self.call, ((0, 1), (1, 0), (-1, -2), (-2, -1))
        named = call.name in ("T", "mT", "t") or (
            call.name == "transpose" and call.args[1:] in swaps
        )
        return named and value.ndim == 2

    def _backward(self, results: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        inputs = list(self.inputs.values())

        def of_one(*own: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.grad(
                results, inputs, own, retain_graph=True, materialize_grads=True
            )

        try:
            return list(torch.vmap(of_one)(*grads))
        except RuntimeError:
            rows = [of_one(*own) for own in zip(*grads, strict=True)]
            return [
                torch.stack([g.to_dense() for g in column]) for column in zip(*rows, strict=True)
            ]
