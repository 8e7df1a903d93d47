"""Refusing models through which the data could reach the predictor without noise."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from itgen.core.calling import tensors_in
from itgen.core.checksums import checksum
from itgen.core.examples import Examples
from itgen.core.torch_streams import seeded_torch
from itgen.errors import InputError


def check_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            raise InputError(
                f"the batch normalization {name!r} uses batch statistics, which mix the examples "
                "and keep them without noise; use GroupNorm or LayerNorm, or freeze it with "
                ".eval(), again after each model.train()"
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.max_norm is not None or module.scale_grad_by_freq
        ):
            raise InputError(
                f"the embedding {name!r} has max_norm or scale_grad_by_freq, which let the batch "
                "change it without noise; turn them off"
            )


@contextmanager
def evaluation_mode(model: nn.Module, *, differentiable: bool = False) -> Iterator[None]:
    """Puts back each module's own mode; `model.train()` would unfreeze a batch normalization."""
    modes = {module: module.training for module in model.modules()}
    recurrent = {m: m.dropout for m in modes if isinstance(m, nn.RNNBase) and differentiable}
    try:
        model.eval()
        for layer in recurrent:  # cuDNN differentiates these in training mode only.
            layer.training, layer.dropout = True, 0.0
        yield
    finally:
        for layer, dropout in recurrent.items():
            layer.dropout = dropout
        for module, training in modes.items():
            module.training = training


@contextmanager
def trial_weights(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Shake the weights for a check, since a layer that starts at zero hides all below it."""
    state = dict(model.named_buffers()) | dict(model.named_parameters())
    saved = {name: tensor.detach().clone() for name, tensor in state.items()}
    try:
        with seeded_torch(0, "trial", device=parameters[0].device):
            for p in parameters:
                fan_in = p[0].numel() if p.ndim > 1 else 1
                p.data.add_(torch.randn_like(p), alpha=0.1 / fan_in**0.5)
            yield
    finally:
        for name, tensor in state.items():
            if tensor.shape != saved[name].shape:
                tensor.data = saved[name]
            elif checksum(tensor) != checksum(saved[name]):
                tensor.data.copy_(saved[name])
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)


def trial_batch(examples: Examples, size: int, start: int = 0) -> np.ndarray:
    return np.arange(start, start + size) % len(examples)


@torch.no_grad()
def check_examples_stay_apart(model: nn.Module, examples: Examples, like: Tensor) -> None:
    """Refuse a model whose output depends on the rest of the batch, or on earlier batches."""

    def predictions() -> list[Tensor]:
        with evaluation_mode(model), seeded_torch(0, "trial", device=like.device):
            return tensors_in(model(examples.gather(trial_batch(examples, 3), like)[0]))

    with evaluation_mode(model):
        _check_neighbours(model, examples, like)
    before = predictions()
    _check_neighbours(model, examples, like)
    if any(_differ(a, b) for a, b in zip(before, predictions(), strict=True)):
        raise InputError(
            "the model remembers something of the batches that it has seen, without noise; "
            "remove its running statistics"
        )


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a.double() - b.double()).abs().max() > 1e-5 * a.double().abs().max())


def _check_neighbours(model: nn.Module, examples: Examples, like: Tensor) -> None:
    """Run one example among two sets of neighbours: its output, and the model, must not change."""
    first, _ = examples.gather(trial_batch(examples, 3), like)
    second, _ = examples.gather(trial_batch(examples, 3, start=3), like)
    for own, other in zip(tensors_in(first), tensors_in(second), strict=True):
        other[1] = own[1]

    def state() -> dict[str, int]:
        tensors = [*model.named_buffers(), *model.named_parameters()]
        return {name: int(checksum(tensor)) for name, tensor in tensors}

    before, outputs = state(), []
    for inputs in (first, second):
        with seeded_torch(0, "trial", device=like.device):
            outputs.append(tensors_in(model(inputs)))
    if changed := [name for name, value in state().items() if before.get(name) != value]:
        raise InputError(
            f"the model's buffer or parameter {changed[0]!r} changes in a forward pass, so it "
            "would learn from the data without noise; keep it fixed while training"
        )
    for a, b in zip(*outputs, strict=True):
        if a.ndim == 0 or len(a) != 3:
            raise InputError(
                f"the model gave an output of shape {tuple(a.shape)} for 3 examples; "
                "its first dimension must run over the examples"
            )
        if _differ(a[1], b[1]):
            raise InputError(
                "the model's output for one example depends on the others in its batch, or on "
                "earlier batches; remove statistics that are taken across examples"
            )
