"""Tensors that a model reads but its `state_dict` lacks, so a rebuilt model may have others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.checksums import digest
from itgen.models.copying import same_outputs

ADVICE = "Register each with register_buffer, and keep layers in an nn.ModuleList or nn.ModuleDict."
_DEEPEST, _MOST_ITEMS, _FEWEST_NUMBERS, _SAMPLED_NUMBERS = 3, 256, 4, 2**20

Array = Tensor | np.ndarray


def unsaved(model: nn.Module) -> dict[str, Array]:
    """By name: those of plain attributes, non-persistent buffers and unregistered layers."""
    saved: list[Tensor] = [*model.parameters()]
    for module in model.modules():
        left_out = vars(module).get("_non_persistent_buffers_set", ())
        saved += [x for name, x in module.named_buffers(recurse=False) if name not in left_out]
    places = {x.untyped_storage().data_ptr() for x in saved if _is_plain(x)}
    seen = set(map(id, model.modules()))
    return {
        name: value
        for prefix, module in model.named_modules()
        for name, value in _arrays(prefix, _attributes(module), seen, 0)
        if isinstance(value, np.ndarray) or value.untyped_storage().data_ptr() not in places
    }


def digests(arrays: Mapping[str, Array]) -> dict[str, str]:
    """In single precision, since a Trainer may have converted the model."""
    return {name: digest([_numbers(value)]) for name, value in arrays.items()}


def drawn_and_read(model: nn.Module, probe: Callable[[], list[Tensor]]) -> dict[str, Array]:
    """Those of `unsaved` that show no rule, and that change what `probe` gives."""
    found = {name: x for name, x in unsaved(model).items() if _looks_drawn(_numbers(x))}
    outputs = probe() if found else []

    def is_read(value: Array) -> bool:
        try:
            with _rolled(value):
                return not same_outputs(outputs, probe())
        except (RuntimeError, ValueError, IndexError):
            return True

    return {name: value for name, value in found.items() if is_read(value)}


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Lightning saves the hyperparameters, and an argument that is among them."""
    table = {k: v for k, v in vars(module).items() if not k.startswith(("_hparams", "_modules"))}
    given = set(map(id, dict(vars(module).get("_hparams") or {}).values()))
    tables = {**table.pop("_parameters", {}), **table.pop("_buffers", {})}
    return {k: v for k, v in (table | tables).items() if id(v) not in given}


def _arrays(path: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Tensor | np.ndarray | nn.Module):
        if id(value) in seen:
            return
        seen.add(id(value))
    parts: Any = ()
    if isinstance(value, Tensor | np.ndarray):
        yield from [(path, value)] * _is_plain(value)
    elif isinstance(value, nn.Module):
        parts, depth = [*_attributes(value).items(), *value.named_children()], 0
    elif isinstance(value, dict | list | tuple) and (not depth or len(value) <= _MOST_ITEMS):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
    for key, part in parts if depth < _DEEPEST else ():
        yield from _arrays(f"{path}.{key}".lstrip("."), part, seen, depth + 1)


def _is_plain(value: Array) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.flags.writeable
    special = value.is_meta or value.is_quantized or nn.parameter.is_lazy(value)
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (special or value.grad_fn)
    )


def _numbers(value: Array) -> Tensor:
    tensor = torch.from_numpy(value.astype(np.float32)) if isinstance(value, np.ndarray) else value
    return tensor.detach().real.float().cpu()


def _looks_drawn(numbers: Tensor) -> bool:
    """Masks and tables of positions or frequencies change little from one entry to the next."""
    numbers = numbers.squeeze().nan_to_num(0, -1e9, -1e9).double()
    if numbers.numel() < _FEWEST_NUMBERS:
        return False
    numbers = numbers[: max(64, _SAMPLED_NUMBERS // numbers[0].numel())]
    if numbers.ndim > 1 and torch.equal(numbers[..., 1:, 1:], numbers[..., :-1, :-1]):
        return False
    for axis in (axis for axis, size in enumerate(numbers.shape) if size >= _FEWEST_NUMBERS):
        steps = numbers.diff(dim=axis)
        # For independent draws, the mean square of a step is twice the variance.
        is_smooth = steps.square().mean() < numbers.var(axis).mean() / 2
        if is_smooth or (steps >= 0).all() or (steps <= 0).all():
            return False
    return True


@contextmanager
def _rolled(value: Array) -> Iterator[None]:
    """The same numbers in other places, so that indices stay valid."""
    if isinstance(value, np.ndarray):
        kept = value.copy()
        try:
            value[...] = np.roll(kept, 1)
            yield
        finally:
            value[...] = kept
        return
    data = value.data
    try:
        value.data = data.roll(1)
        yield
    finally:
        value.data = data
