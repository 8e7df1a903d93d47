"""Telling whether tensors have changed, and whether weights were trained before."""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from itgen._ranks import Ranks

_TRAINED = "_itgen_trained"
# Digests of trained weights that left this process's models through `state_dict`.
_exported_digests: set[str] = set()


def _raw_bytes(tensor: Tensor) -> Tensor:
    dense = tensor.to_dense() if tensor.layout != torch.strided else tensor
    return dense.detach().contiguous().view(-1).view(torch.uint8)


def _words(tensor: Tensor) -> list[Tensor]:
    """The bytes as whole 64-bit words and a remainder; views, if the memory allows it."""
    if not tensor.numel():
        return [torch.zeros(0, dtype=torch.int64, device=tensor.device)]
    raw = _raw_bytes(tensor)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = raw.numel() // 8 * 8
    return [raw[:whole].view(torch.int64), *([raw[whole:]] if whole < raw.numel() else [])]


def _sum_words(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].sum() if len(parts) == 1 else parts[0].sum() + parts[1].sum()


def checksum(tensor: Tensor) -> Tensor:
    """A wrapping sum of the bits: exact, the same on any device, and computed without a sync."""
    return _sum_words(_words(tensor))


def checksums(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    sums = [checksum(tensor).to(device) for tensor in tensors]
    return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.int64)


class Checksummer:
    """`checksums` for tensors that are read at every step, with their views kept."""

    def __init__(self) -> None:
        self._places: list[tuple[int, int, bool]] = []
        self._views: list[list[Tensor]] | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        places = [(t.data_ptr(), t.nbytes, t.is_contiguous()) for t in tensors]
        if places != self._places:
            views = [_words(tensor) for tensor in tensors]
            shared = [v[0].data_ptr() for v in views] == [t.data_ptr() for t in tensors]
            together = len({tensor.device for tensor in tensors}) == 1
            self._places, self._views = places, views if shared and together else None
        if self._views is None:
            return checksums(tensors, tensors[0].device)
        return torch.stack([_sum_words(parts) for parts in self._views])


def fixed_state(model: nn.Module, trained: Sequence[Tensor]) -> Tensor:
    """Checksums of all that the optimizer does not own, which must stay as it is."""
    owned = set(map(id, trained))
    slots = [t for m in model.modules() for t in (*m._buffers.values(), *m._parameters.values())]
    return checksums((t for t in slots if t is not None and id(t) not in owned), trained[0].device)


def digest(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of the tensors' shapes and contents."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(str(tuple(tensor.shape)).encode())
        if tensor.numel():
            hasher.update(_raw_bytes(tensor).cpu().numpy().data)
    return hasher.hexdigest()


def mark_trained(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        setattr(parameter, _TRAINED, True)


def is_marked(parameters: Iterable[Tensor]) -> bool:
    return any(hasattr(parameter, _TRAINED) for parameter in parameters)


def was_trained(parameters: list[Tensor]) -> bool:
    """Whether these weights are known to come out of an earlier SGLD run."""
    if is_marked(parameters):
        return True
    return bool(_exported_digests) and any(digest([p]) in _exported_digests for p in parameters)


class _ExportWatcher:
    """Remembers a model's largest trained tensor whenever its `state_dict` is taken."""

    file: Path | None = None

    def __call__(self, model: nn.Module, *_: object) -> None:
        trained = [p for p in model.parameters() if is_marked([p])]
        # Zeros, which a run without noise may leave, are also how fresh weights start.
        if not trained or not (largest := max(trained, key=Tensor.numel)).any():
            return
        _exported_digests.add(line := digest([largest]))
        if self.file is not None and Ranks.current().rank == 0:
            with contextlib.suppress(OSError), self.file.open("a") as lines:
                lines.write(line + "\n")


def watch_exports(model: nn.Module, file: Path | None = None) -> None:
    """Recognize the weights that leave `model`; through `file`, in later processes too."""
    watchers = [h for h in model._state_dict_pre_hooks.values() if isinstance(h, _ExportWatcher)]
    if not watchers:
        model.register_state_dict_pre_hook(watcher := _ExportWatcher())
        watchers = [watcher]
    if file is not None:
        watchers[0].file = file
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            _exported_digests.update(file.read_text(errors="replace").split())
