"""The loss that is trained on, example by example."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from itgen.core.calling import count_examples, map_tensors, one_by_one, tensors_in
from itgen.errors import InputError


def restore_batch(outputs: Any, targets: Any) -> Any:
    """A model that ends in `.squeeze()` drops the first dimension of a batch of one."""
    alone = isinstance(outputs, Tensor) and outputs.shape[:1] != (1,)
    return outputs[None] if alone and tensors_in(targets)[0].shape[0] == 1 else outputs


def align_targets(outputs: Any, targets: Any) -> Any:
    """Targets shaped (B,) against outputs shaped (B, 1), or the reverse, would broadcast."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return targets
    if outputs.shape == (*targets.shape, 1):
        return targets.unsqueeze(-1)
    labels_in_a_column = (
        outputs.ndim == 2 and outputs.shape[1] > 1 and not targets.is_floating_point()
    )
    if targets.shape == (*outputs.shape, 1) or (labels_in_a_column and targets.shape[1:] == (1,)):
        return targets.squeeze(-1)
    return targets


def graph_nodes(result: Tensor) -> Iterator[Node]:
    """The operations on the way to `result`, each once for every operation that reads it."""
    stack = [] if result.grad_fn is None else [result.grad_fn]
    seen = set(stack)
    yield from stack
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None:
                yield node
                if node not in seen:
                    seen.add(node)
                    stack.append(node)


class ExampleLoss:
    """Each example's training loss, from a `loss_fn` that may average over its batch."""

    def __init__(self, loss_fn: Callable[..., Tensor]) -> None:
        if not callable(loss_fn):
            raise InputError("loss_fn must be a function of (outputs, targets)")
        self._loss_fn = loss_fn
        self._unreduced: Callable[..., Tensor] | None = None
        self._sums = False
        self._vectorizes = True
        # Only torch's own losses are known to treat each example on its own.
        base = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        if not str(getattr(base, "__module__", "")).startswith("torch.nn"):
            return
        if isinstance(loss_fn, nn.Module) and hasattr(loss_fn, "reduction"):
            self._sums = loss_fn.reduction in ("sum", "batchmean")
            self._unreduced = copy.copy(loss_fn)
            vars(self._unreduced)["reduction"] = "none"
        elif reduction := inspect.signature(loss_fn).parameters.get("reduction"):
            self._sums = reduction.default in ("sum", "batchmean")
            self._unreduced = functools.partial(loss_fn, reduction="none")

    def __call__(self, outputs: Any, targets: Any) -> Tensor:
        outputs = restore_batch(outputs, targets)
        if self._unreduced is not None:
            losses = self._unreduced(outputs, align_targets(outputs, targets))
            if losses.ndim == 1:
                return losses
            return losses.flatten(1).sum(1) if self._sums else losses.flatten(1).mean(1)
        # A batch of one cannot mix examples, whatever the function does or broadcasts.
        if self._vectorizes:
            try:
                return torch.vmap(self._of_one, randomness="different")(outputs, targets)
            except (RuntimeError, ValueError):
                self._vectorizes = False
        singles = one_by_one((outputs, targets), count_examples(targets))
        return torch.stack([self._of_batch_of_one(*one) for one in singles])

    def _of_one(self, output: Any, target: Any) -> Tensor:
        return self._of_batch_of_one(*map_tensors(lambda tensor: tensor[None], (output, target)))

    def _of_batch_of_one(self, outputs: Any, targets: Any) -> Tensor:
        try:
            loss = self._loss_fn(outputs, targets)
        except ValueError as error:
            # A function that squeezes its outputs has just lost the first dimension too.
            try:
                loss = self._loss_fn(outputs, map_tensors(torch.squeeze, targets))
            except (RuntimeError, ValueError, IndexError):
                raise error from None
        loss = torch.as_tensor(loss)
        return loss.mean(dtype=None if loss.is_floating_point() else torch.float64)
