"""A model's layers, modes and weights, and refusing those that keep data without noise."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from itgen.core.checksums import checksum
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SPECTRAL = (
    "spectral_norm refines its estimate {!r} in every forward pass. That reads no data, but it "
    "makes the model another function for each chunk of a batch, so that its gradients cannot be "
    "checked. Register a parametrization that divides by the exact norm, as in "
    "w / torch.linalg.matrix_norm(w.flatten(1), 2), or use weight_norm"
)


def check_layers(model: nn.Module) -> None:
    _check_has_modes(model)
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


def _check_has_modes(model: nn.Module) -> None:
    if not all(hasattr(module, "training") for module in model.modules()):
        raise InputError(
            "a part of the model comes from torch.jit.freeze, which hides its weights from the "
            "checks; use the module that it was made from, with requires_grad_(False)"
        )


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Puts back each module's own mode; `model.train()` would unfreeze a batch normalization."""
    _check_has_modes(model)
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_buffers()) | dict(model.named_parameters())


@contextmanager
def trial_weights(
    model: nn.Module, parameters: Sequence[Tensor], *, shake: float = 0.1
) -> Iterator[None]:
    """Shake the weights for a check, since a layer that starts at zero hides all below it.

    Afterwards the model and the global random generators are as they were.
    """
    state = _state(model)
    saved = {name: tensor.detach().clone() for name, tensor in state.items()}
    try:
        with seeded_globals(0, "trial", device=parameters[0].device):
            for p in parameters:
                fan_in = p[0].numel() if p.ndim > 1 and p.numel() else 1
                p.data.add_(torch.randn_like(p), alpha=shake / fan_in**0.5)
            yield
    finally:
        now = _state(model)
        for name, tensor in state.items():
            if tensor.shape != saved[name].shape:
                tensor.data = saved[name]
            elif isinstance(tensor, nn.Parameter) or checksum(tensor) != checksum(saved[name]):
                tensor.data.copy_(saved[name])
            if now.get(name) is not tensor:
                owner, _, attribute = name.rpartition(".")
                setattr(dict(model.named_modules())[owner], attribute, tensor)


def check_modes_keep_weights(model: nn.Module) -> None:
    """`evaluation_mode` puts back only the flags, so such a layer would stay merged."""
    for name, module in model.named_modules():
        if type(module).train is nn.Module.train:
            continue
        weights = [p for p in module.parameters() if p.is_floating_point()]
        if weights and not any(map(nn.parameter.is_lazy, weights)) and _merges(module, weights):
            raise InputError(
                f"the layer {name or type(module).__name__!r} rewrites its weights in train() or "
                "eval(), as when it merges an adapter into them; turn that off, with "
                "merge_weights=False for loralib, and merge after training"
            )


def _merges(module: nn.Module, weights: Sequence[Tensor]) -> bool:
    modes = {layer: layer.training for layer in module.modules()}
    with trial_weights(module, weights):
        before = [int(checksum(p)) for p in weights]
        module.train(not modes[module])
        after = [int(checksum(p)) for p in weights]
        module.train(modes[module])
    for layer, training in modes.items():
        layer.training = training
    return before != after


def check_state_stays(model: nn.Module, forward: Callable[[], object]) -> None:
    """Refuse a model whose tensors, or whose own random generators, move during `forward`."""

    def marks() -> tuple[dict[str, int], dict[str, bytes]]:
        generators = {
            f"{prefix}.{name}".lstrip("."): pickle.dumps(value)
            for prefix, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        }
        return {name: int(checksum(t)) for name, t in _state(model).items()}, generators

    sums, generators = marks()
    forward()
    new_sums, new_generators = marks()
    if changed := [name for name, value in new_sums.items() if sums.get(name) != value]:
        if _is_spectral(model, changed[0]):
            raise InputError(_SPECTRAL.format(changed[0]))
        raise InputError(
            f"the model's buffer or parameter {changed[0]!r} changes in a forward pass, so it "
            "would learn from the data without noise; keep it fixed while training"
        )
    if changed := [name for name, value in new_generators.items() if generators.get(name) != value]:
        raise InputError(
            f"the model draws from its own random generator {changed[0]!r}, so itgen cannot make "
            "sure that each example gets its own draw; use torch's random functions instead"
        )


def _is_spectral(model: nn.Module, name: str) -> bool:
    """Whether the buffer is that of either of torch's two `spectral_norm`s."""
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    # The older one keeps `weight_orig` beside `weight_u` and `weight_v`.
    known = type(module).__name__ == "_SpectralNorm" or hasattr(module, f"{attribute[:-2]}_orig")
    return known and attribute.endswith(("_u", "_v"))
