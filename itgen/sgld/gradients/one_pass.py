"""Per-example gradients from a single backward pass, for models made of stock layers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from itgen.core.calling import call_model, tensors_in
from itgen.core.examples import Sample
from itgen.core.streams import stream
from itgen.core.training_loss import ExampleLoss, graph_nodes
from itgen.sgld.gradients.attention import SelfAttention
from itgen.sgld.gradients.layers import (
    SUPPORTED,
    Gradient,
    UnsupportedError,
    layer_gradients,
    smallest_input_rank,
)

_REORDERING = ("Index", "Gather", "Take", "Scatter", "MaskedScatter", "Flip", "Roll", "Sort")


def _edits(tensor: Tensor) -> int:
    """How often its memory has been written in place."""
    return tensor._version


class OnePass:
    """Keeps each layer's input and the gradient at its output; autograd forms no weight gradient.

    Every call checks on the graph that each parameter is used once, and by its own layer, and
    that the layers see the examples in the order of their losses.
    """

    name = "one_pass"

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], loss: ExampleLoss) -> None:
        self._model, self._loss = model, loss
        self._parameters = set(parameters)
        self._layers: dict[nn.Module, str] = {}
        self._attention: dict[nn.Module, SelfAttention] = {}
        modules = dict(model.named_modules())
        for name, module in list(modules.items()):
            trained = not self._parameters.isdisjoint(module.parameters())
            if type(module) is nn.MultiheadAttention and trained and "forward" not in vars(module):
                self._attention[module] = stand_in = SelfAttention(module)
                modules |= {name: stand_in.into, f"{name}.out_proj": stand_in.out}
        for name, module in modules.items():
            own = {k for k, p in module.named_parameters(recurse=False) if p in self._parameters}
            if not own:
                continue
            self._layers[module] = f"{type(module).__name__} {name!r}"
            stock = type(module) in SUPPORTED and "forward" not in vars(module)
            if not stock or not own <= {"weight", "bias"}:
                raise UnsupportedError(f"{self._layers[module]} is not a layer that it knows")
        # Embeddings whose one row of indices serves the whole batch, as positions do.
        self._shared: set[nn.Module] = set()

    def find_shared_embeddings(self, batches: Sequence[Any]) -> None:
        """From inputs of different batch sizes, find the embeddings that see no difference."""
        shapes: dict[nn.Module, set[torch.Size]] = {}

        def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
            shapes.setdefault(layer, set()).update(x.shape for x in tensors_in(args))

        embeddings = [layer for layer in self._layers if isinstance(layer, nn.Embedding)]
        hooks = [layer.register_forward_pre_hook(note) for layer in embeddings]
        try:
            for inputs in batches if embeddings else ():
                call_model(self._model, inputs)
        finally:
            for hook in hooks:
                hook.remove()
        self._shared = {layer for layer, seen in shapes.items() if len(seen) == 1}

    def __call__(self, sample: Sample) -> tuple[Tensor, dict[Tensor, Gradient]]:
        (inputs, targets), count = sample.batch(), len(sample)
        calls: dict[nn.Module, tuple[Tensor, int, GradientEdge]] = {}

        def record(layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            if not output.requires_grad:
                return output
            if layer in calls:
                raise UnsupportedError(f"{self._layers[layer]} is called more than once")
            if not args:
                raise UnsupportedError(f"{self._layers[layer]} is called by keyword")
            x = args[0].detach()
            if layer in self._shared and (x.ndim == 1 or len(x) == 1):
                x = x.expand(count, *(x.shape[1:] or x.shape))
                output = output.expand(*x.shape, -1)
            if x.ndim < smallest_input_rank(layer) or x.shape[0] != count:
                raise UnsupportedError(f"{self._layers[layer]} does not get the examples first")
            if output._is_view():
                # An in-place activation on a view would route its gradient around this edge.
                output = output.clone()
            calls[layer] = (x, _edits(x), get_gradient_edge(output))
            return output

        hooks = [layer.register_forward_hook(record, prepend=True) for layer in self._layers]
        try:
            for module, stand_in in self._attention.items():
                vars(module)["forward"] = stand_in
            losses = self._loss(call_model(self._model, inputs), targets)
        finally:
            for module in self._attention:
                vars(module).pop("forward", None)
            for hook in hooks:
                hook.remove()
        total = losses.sum()
        nodes = list(graph_nodes(total))
        uses = Counter(node.variable for node in nodes if hasattr(node, "variable"))
        edges = [edge for _, _, edge in calls.values()]
        grads: Sequence[Tensor | None] = ()
        if uses and edges:
            doubtful = count > 1 and any(map(_may_reorder, nodes))
            grads = torch.autograd.grad(total, edges, allow_unused=True, retain_graph=doubtful)
            if doubtful:
                _check_order(losses, edges, grads)

        gradients: dict[Tensor, Gradient] = {}
        with torch.no_grad():
            for (layer, (x, version, _)), grad in zip(calls.items(), grads, strict=False):
                if _edits(x) != version:
                    raise UnsupportedError(f"the input of {self._layers[layer]} is overwritten")
                if grad is not None:
                    gradients |= dict(layer_gradients(layer, x, grad))
        if any(uses[p] != (p in gradients) for p in self._parameters):
            raise UnsupportedError("a parameter is tied, or used outside its own layer")
        return losses.detach(), {p: g for p, g in gradients.items() if p in self._parameters}


def _may_reorder(node: Node) -> bool:
    """Whether an operation could move values along the first dimension."""
    name = node.name()
    if not name.startswith(_REORDERING):
        return False
    if name == "IndexBackward0":
        # Picking one position of each row, as in `h[arange(n), last]`, keeps the order.
        rows = node._saved_indices[0]  # type: ignore[attr-defined]
        return rows is not None and not torch.equal(rows.flatten().cpu(), torch.arange(len(rows)))
    dim = getattr(node, "_saved_dim", 0)
    return not 0 < dim < 64  # A negative dimension is stored as a huge number.


def _check_order(losses: Tensor, edges: list[GradientEdge], grads: Sequence[Tensor | None]) -> None:
    """Weight each example's loss: row i of every layer's gradient must scale by weight i alone.

    The weights are powers of two, so the two backward passes round alike.
    """
    powers = stream(0, "order").permutation(len(losses)) % 32
    weights = losses.new_tensor(np.where(powers % 2, -1.0, 1.0) * 2.0 ** (powers // 2 - 8))
    weighted = torch.autograd.grad(losses, edges, weights, allow_unused=True)
    for plain, scaled in zip(grads, weighted, strict=True):
        if plain is not None:
            plain, scaled = (grad.reshape(len(losses), -1) for grad in (plain, scaled))
            error = (scaled / weights[:, None] - plain).norm(dim=1)
            if (error > 1e-3 * plain.norm(dim=1) + 1e-6 * plain.abs().max()).any():
                raise UnsupportedError("it reorders the examples of a batch")
