"""A model's buffers and weights, held to values that no certified row has touched."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from itgen.core.checksums import Checksummer, checksum
from itgen.errors import InputError


def norm_layers(model: nn.Module) -> list[_NormBase]:
    """The normalizations that keep running statistics."""
    return [m for m in model.modules() if isinstance(m, _NormBase) and m.running_mean is not None]


def check_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{repr(name) if name else 'the model'} is scripted or traced, so itgen cannot see "
                "whether it carries data between folds; use the module that it was made from, or "
                "train with itgen.Accountant"
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise InputError(
                f"the synchronized batch norm {name!r} mixes the batches of different folds; use "
                "ordinary batch norm, and leave sync_batchnorm off"
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"the embedding {name!r} has max_norm, so a forward pass changes this parameter "
                "and carries data between folds; turn max_norm off"
            )


class Buffers:
    """The clean value of every buffer, to be put back after each batch."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [
            (prefix, module, dict(_table(module))) for prefix, module in model.named_modules()
        ]
        self._clean = {
            (module, name): tensor.detach().clone()
            for _, module, table in self._tables
            for name, tensor in table.items()
            if tensor is not None
        }

    def put_back(self) -> None:
        for _, module, table in self._tables:
            if now := _table(module):
                now.clear()
            now.update(table)
        for (module, name), clean in self._clean.items():
            tensor = getattr(module, name)
            if tensor.shape != clean.shape or tensor.is_sparse or 0 in tensor.stride():
                tensor.data = clean.to(tensor.device, copy=True)
            else:
                tensor.data.copy_(clean)

    def accept(self, layers: Iterable[nn.Module]) -> None:
        """Take the buffers of `layers` as clean; only reserved rows may have changed them."""
        for layer in layers:
            for name, tensor in layer.named_buffers(recurse=False):
                self._clean[layer, name].copy_(tensor)

    def changed(self, but: Sequence[nn.Module] = ()) -> str | None:
        """The name of a buffer that is not clean."""
        for prefix, module, table in self._tables:
            now = _table(module)
            for name in (table | now) if module not in but else ():
                tensor, clean = now.get(name), self._clean.get((module, name))
                if _mark(tensor) != _mark(clean):
                    return f"{prefix}.{name}".lstrip(".")
        return None

    def state_dict(self) -> list[Tensor]:
        return [clean.clone() for clean in self._clean.values()]

    def load_state_dict(self, state: Sequence[Tensor]) -> None:
        for clean, saved in zip(self._clean.values(), state, strict=True):
            clean.copy_(saved)
        self.put_back()


def _table(module: nn.Module) -> dict[str, Tensor | None]:
    return vars(module)["_buffers"]


def _mark(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, int(checksum(tensor)))


class Weights:
    """Checksums of all parameters, frozen ones too, as the last step left them."""

    def __init__(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        self._model, self._checksummer = model, Checksummer()
        self._trained, self._trained_checksummer = trained, Checksummer()
        self._sums: list[int] = []
        self._noted: list[Tensor] = []

    def accept(self) -> None:
        self._sums, self._noted = self._checksummer(list(self._model.parameters())).tolist(), []

    def note(self) -> None:
        """Before each batch: weights that are shifted for a while leave no trace at the step."""
        self._noted.append(self._trained_checksummer(self._trained))

    def changed(self) -> str | None:
        """The name of a parameter that has changed since."""
        named = dict(self._model.named_parameters())
        now = self._trained_checksummer(self._trained)
        if (moved := (torch.stack([now, *self._noted]) != now).any(0)).any():
            first = self._trained[int(moved.nonzero()[0])]
            return next((name for name, p in named.items() if p is first), list(named)[-1])
        sums = self._checksummer(list(named.values())).tolist()
        if sums == self._sums:
            return None
        pairs = zip(named, sums, self._sums, strict=False)
        return next((name for name, now, then in pairs if now != then), list(named)[-1])

    def state_dict(self) -> dict[str, Any]:
        return {"sums": list(self._sums)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = list(state["sums"])
