"""Per-example gradients of any module, each from a batch of one. They are the oracle."""

import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from itgen.core.calling import call_model, can_vectorize, tensors_in, with_tensors
from itgen.core.examples import Sample
from itgen.core.training_loss import ExampleLoss
from itgen.sgld.gradients.layers import Dense, Gradient, UnsupportedError


def plain_gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    if not loss.requires_grad:
        return [torch.zeros_like(p) for p in parameters]
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    # In torch 2.6 the zeros of an unused parameter require a gradient themselves.
    return [grad.detach().to_dense() for grad in grads]


def slots_of(model: nn.Module, wanted: Collection[Tensor]) -> dict[str, Tensor]:
    """One name for each place that holds a wanted parameter, for `functional_call`.

    A module that is listed under two names would be swapped twice, and left holding the stand-in.
    """
    return {
        slot: p
        for prefix, module in model.named_modules()
        for slot, p in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        if p in wanted
    }


class Looped:
    """One backward pass for each example."""

    name = "loop"

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], loss: ExampleLoss) -> None:
        self._model, self._parameters, self._loss = model, parameters, loss

    def __call__(self, sample: Sample) -> tuple[Tensor, dict[Tensor, Gradient]]:
        losses, rows = [], []
        for x, y in (single.batch() for single in sample.singles()):
            loss = self._loss(call_model(self._model, x), y).sum()
            rows.append(plain_gradients(loss, self._parameters))
            losses.append(loss.detach())
        stacked = [
            Dense(torch.stack(grads).reshape(len(rows), -1)) for grads in zip(*rows, strict=True)
        ]
        return torch.stack(losses), dict(zip(self._parameters, stacked, strict=True))


class Vectorized:
    """The same batches of one, through `vmap`."""

    name = "vmap"

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], loss: ExampleLoss) -> None:
        self._model, self._loss = model, loss
        wanted = set(parameters)
        self._named = {name: p for name, p in model.named_parameters() if p in wanted}
        first_name: dict[Tensor, str] = {p: name for name, p in self._named.items()}
        self._slots = {slot: first_name[p] for slot, p in slots_of(model, wanted).items()}

    def _loss_of_one(self, weights: dict[str, Tensor], tensors: list[Tensor], batch: Any) -> Tensor:
        x, y = with_tensors(batch, (tensor[None] for tensor in tensors))
        slots = {slot: weights[name] for slot, name in self._slots.items()}

        def model(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self._model, slots, args, kwargs, tie_weights=False)

        return self._loss(call_model(model, x), y).sum()

    def __call__(self, sample: Sample) -> tuple[Tensor, dict[Tensor, Gradient]]:
        batch = sample.batch()
        if not can_vectorize(batch, len(sample)):
            raise UnsupportedError("vmap needs batches of tensors, with the examples first")
        of_one = torch.func.grad_and_value(functools.partial(self._loss_of_one, batch=batch))
        differentiate = torch.vmap(of_one, in_dims=(None, 0), randomness="different")
        weights = {name: p.detach() for name, p in self._named.items()}
        try:
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                grads, losses = differentiate(weights, tensors_in(batch))
        except (RuntimeError, ValueError, NotImplementedError) as error:
            raise UnsupportedError("vmap cannot trace this model") from error
        return losses, {
            p: Dense(grads[name].reshape(len(losses), -1)) for name, p in self._named.items()
        }
