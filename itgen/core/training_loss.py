"""The loss that is trained on, example by example."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from itgen.core.calling import (
    call_loss,
    can_vectorize,
    count_examples,
    map_tensors,
    one_by_one,
    scores,
    tensors_in,
    with_tensors,
)
from itgen.errors import InputError


def restore_batch(outputs: Any, targets: Any) -> Any:
    """A model that ends in `.squeeze()` drops the first dimension of a batch of one."""
    alone = isinstance(outputs, Tensor) and outputs.shape[:1] != (1,)
    return outputs[None] if alone and count_examples(targets) == 1 else outputs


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


def relative_weights(class_weights: Any) -> tuple[float, ...]:
    """A user's weight for each class, over the largest."""
    given = class_weights.cpu() if isinstance(class_weights, Tensor) else class_weights
    try:
        if isinstance(given, Mapping):
            given = [given[position] for position in range(len(given))]
        weights = np.asarray(given, np.float64)
    except (TypeError, ValueError, KeyError):
        weights = np.zeros(0)
    if weights.ndim != 1 or len(weights) < 2 or not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError(
            "class_weights must hold a positive number for each class, from class 0 on. To balance "
            "the classes, take 1 over their counts among rows that are not in the training set; "
            f"got {class_weights!r}"
        )
    return tuple((weights / weights.max()).tolist())


def _averages_labels(function: Any, args: Any, options: dict[str, Any]) -> bool:
    """Whether this is one of the calls in which torch divides by the targets' total weight."""
    return (
        function in (F.cross_entropy, F.nll_loss)
        and options.get("reduction") == "mean"
        and options.get("size_average") is options.get("reduce") is None
        and not args[1].is_floating_point()
    )


class ClassWeights(TorchFunctionMode):
    """Watches the class weights that torch's losses are given, from wherever they are called."""

    largest, averaged = 1.0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in (
            F.cross_entropy,
            F.nll_loss,
            F.binary_cross_entropy,
            F.binary_cross_entropy_with_logits,
        ):
            for weight in tensors_in([options.get("weight"), options.get("pos_weight")]):
                self.largest = max(self.largest, float(weight.detach().max()))
                self.averaged |= _averages_labels(func, args, options)
        return func(*args, **options)


class _KeepWeights(TorchFunctionMode):
    """Divides by the number of labels. Their total weight would cancel in a batch of one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if not _averages_labels(func, args, options):
            return func(*args, **options)
        labels = (args[1] != options["ignore_index"]).sum()
        return func(*args, **options | {"reduction": "sum"}) / labels.clamp(min=1)


class ExampleLoss:
    """Each example's training loss, from a `loss_fn` that may average over its batch."""

    def __init__(self, loss_fn: Callable[..., Tensor]) -> None:
        if not callable(loss_fn):
            raise InputError("loss_fn must be a function of (outputs, targets)")
        self._loss_fn = loss_fn
        self._unreduced: Callable[..., Tensor] | None = None
        self._sums = False
        self._ignored: int | None = None
        self._vectorizes = True
        # Only torch's own losses are known to treat each example on its own.
        base = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        if not str(getattr(base, "__module__", "")).startswith("torch.nn"):
            return
        if isinstance(loss_fn, nn.Module) and hasattr(loss_fn, "reduction"):
            self._sums = loss_fn.reduction in ("sum", "batchmean")
            self._unreduced = copy.copy(loss_fn)
            vars(self._unreduced)["reduction"] = "none"
            self._ignored = getattr(loss_fn, "ignore_index", None)
        elif reduction := inspect.signature(loss_fn).parameters.get("reduction"):
            self._sums = reduction.default in ("sum", "batchmean")
            self._unreduced = functools.partial(loss_fn, reduction="none")
            if ignored := inspect.signature(loss_fn).parameters.get("ignore_index"):
                self._ignored = ignored.default

    def __call__(self, outputs: Any, targets: Any) -> Tensor:
        if self._unreduced is not None:
            outputs = restore_batch(scores(outputs), targets)
            targets = align_targets(outputs, targets)
            return self._reduce(self._unreduced(outputs, targets), targets)
        # A batch of one cannot mix examples, whatever the function does or broadcasts.
        batch, count = (restore_batch(outputs, targets), targets), count_examples(targets)
        if self._vectorizes and can_vectorize(batch, count):

            def of_one(tensors: list[Tensor]) -> Tensor:
                return self._of_batch_of_one(*with_tensors(batch, (t[None] for t in tensors)))

            try:
                return torch.vmap(of_one, randomness="different")(tensors_in(batch))
            except (RuntimeError, ValueError):
                self._vectorizes = False
        return torch.stack([self._of_batch_of_one(*one) for one in one_by_one(batch, count)])

    def of_batch(self, outputs: Any, targets: Any, *, aligned: bool) -> Tensor:
        """What an ordinary loop would differentiate, with or without `align_targets`."""
        outputs = outputs if self._unreduced is None else scores(outputs)
        targets = align_targets(outputs, targets) if aligned else targets
        return call_loss(self._loss_fn, outputs, targets).mean()

    def _reduce(self, losses: Tensor, targets: Tensor) -> Tensor:
        """One loss for each example, from one for each of its positions."""
        if losses.ndim == 1:
            return losses
        losses = losses.flatten(1)
        if self._sums:
            return losses.sum(1)
        if self._ignored is None or targets.is_floating_point():
            return losses.mean(1)
        labels = (targets != self._ignored).flatten(1).sum(1).clamp(min=1)
        return losses.mean(1) / (labels.to(losses.dtype) / losses.shape[1])

    def _of_batch_of_one(self, outputs: Any, targets: Any) -> Tensor:
        with _KeepWeights():
            try:
                loss = call_loss(self._loss_fn, outputs, targets)
            except ValueError as error:
                # A function that squeezes its outputs has just lost the first dimension too.
                try:
                    loss = call_loss(self._loss_fn, outputs, map_tensors(torch.squeeze, targets))
                except (RuntimeError, ValueError, IndexError):
                    raise error from None
        loss = torch.as_tensor(loss)
        return loss.mean(dtype=None if loss.is_floating_point() else torch.float64)
