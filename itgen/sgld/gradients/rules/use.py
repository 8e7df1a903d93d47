"""What a rule works with: a call on a batch, and the places where it reads gradients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from itgen.sgld.gradients.layers import Gradient
from itgen.sgld.gradients.rules.survey import Call

# From a gradient with the examples first, to each watched tensor's part of the examples' gradients.
Reader = Callable[[Tensor], Iterable[tuple[Tensor, Gradient]]]


def edits(tensor: Tensor) -> int:
    """How often its memory has been written in place."""
    return tensor._version


@dataclass(frozen=True)
class Tap:
    """A place on the graph whose gradient is wanted. In `shape`, `axis` runs over the examples."""

    edge: GradientEdge | Tensor
    shape: tuple[int, ...]
    axis: int
    read: Reader
    parameters: frozenset[Tensor]

    def examples_first(self, grad: Tensor) -> Tensor:
        grad = grad if grad.shape == self.shape else grad.reshape(self.shape)
        return grad.movedim(self.axis, 0) if self.axis else grad


@dataclass
class Notes:
    """What the rules leave behind in one forward pass.

    Attributes:
        single: stand-ins for watched tensors, which the graph may use only once.
        kept: inputs that a reader needs, with their count of edits.
    """

    taps: list[Tap] = field(default_factory=list)
    single: dict[Tensor, frozenset[Tensor]] = field(default_factory=dict)
    kept: list[tuple[Tensor, int, frozenset[Tensor]]] = field(default_factory=list)


@dataclass(frozen=True)
class Use:
    """A call on `count` examples, which run along `axis` of its result."""

    call: Call
    count: int
    axis: int
    notes: Notes

    def free(self, tensor: Any, *, transposed: bool = False) -> Any:
        """A watched tensor's value, cut off from it so that any other use of it shows."""
        if not self.call.watches(tensor):
            return tensor.T if transposed else tensor
        value = (tensor.detach().T if transposed else tensor.detach()).requires_grad_()
        self.notes.single[value] = self.call.parameters
        return value

    def keep(self, tensor: Tensor) -> Tensor:
        kept = tensor.detach()
        self.notes.kept.append((kept, edits(kept), self.call.parameters))
        return kept

    def tap(self, output: Tensor, read: Reader, shape: tuple[int, ...] | None = None) -> Tensor:
        """Have `read` get the gradient at `output`; go on with the tensor that is returned."""
        shape = shape or output.shape
        self.check_size(shape[self.axis])
        if output.is_leaf:
            edge: GradientEdge | Tensor = output
        else:
            if output._is_view():
                # An in-place activation on a view would route its gradient around this edge.
                output = output.clone(memory_format=torch.preserve_format)
            edge = get_gradient_edge(output)
        self.notes.taps.append(Tap(edge, shape, self.axis, read, self.call.parameters))
        return output

    def check_size(self, size: int) -> None:
        if not size or size % self.count:
            raise self.call.refusal("meets a tensor that has no axis for the examples")

    def by_example(self, tensor: Tensor, *rest: int) -> Tensor:
        """An input that is laid out as the result is, shaped (examples, positions, *rest)."""
        tensor = tensor.movedim(self.axis, 0) if self.axis else tensor
        return tensor.reshape(self.count, -1, *rest)
