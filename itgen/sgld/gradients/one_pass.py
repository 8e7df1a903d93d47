"""Per-example gradients from a single backward pass, for models made of stock layers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from itgen.core.calling import tensors_in
from itgen.core.training_loss import ExampleLoss, graph_nodes
from itgen.sgld.gradients.attention import SelfAttention
from itgen.sgld.gradients.layers import (
    SUPPORTED,
    Gradient,
    UnsupportedError,
    layer_gradients,
    smallest_input_rank,
)


class OnePass:
    """Keeps each layer's input and the gradient at its output; autograd forms no weight gradient.

    Every call checks on the graph that each parameter is used once, and by its own layer.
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
                self._model(inputs)
        finally:
            for hook in hooks:
                hook.remove()
        self._shared = {layer for layer, seen in shapes.items() if len(seen) == 1}

    def __call__(self, inputs: Any, targets: Any) -> tuple[Tensor, dict[Tensor, Gradient]]:
        count = tensors_in(targets)[0].shape[0]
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
            calls[layer] = (x, x._version, get_gradient_edge(output))
            return output

        hooks = [layer.register_forward_hook(record, prepend=True) for layer in self._layers]
        try:
            for module, stand_in in self._attention.items():
                vars(module)["forward"] = stand_in
            losses = self._loss(self._model(inputs), targets)
        finally:
            for module in self._attention:
                vars(module).pop("forward", None)
            for hook in hooks:
                hook.remove()
        total = losses.sum()
        uses = _count_uses(total)
        edges = [edge for _, _, edge in calls.values()]
        grads = torch.autograd.grad(total, edges, allow_unused=True) if uses and edges else ()

        gradients: dict[Tensor, Gradient] = {}
        with torch.no_grad():
            for (layer, (x, version, _)), grad in zip(calls.items(), grads, strict=False):
                if x._version != version:
                    raise UnsupportedError(f"the input of {self._layers[layer]} is overwritten")
                if grad is not None:
                    gradients |= dict(layer_gradients(layer, x, grad))
        if any(uses[p] != (p in gradients) for p in self._parameters):
            raise UnsupportedError("a parameter is tied, or used outside its own layer")
        return losses.detach(), {p: g for p, g in gradients.items() if p in self._parameters}


def _count_uses(result: Tensor) -> Counter[Tensor]:
    """How many operations read each leaf tensor."""
    return Counter(node.variable for node in graph_nodes(result) if hasattr(node, "variable"))
