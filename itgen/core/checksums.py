"""Telling whether tensors have changed."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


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


def digest(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of the tensors' shapes and contents."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(str(tuple(tensor.shape)).encode())
        if tensor.numel():
            hasher.update(_raw_bytes(tensor).cpu().numpy().data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class Unchanged:
    """Checksums that must agree; compared only when asked, since that waits for the device."""

    before: Tensor | None
    now: Tensor

    def __bool__(self) -> bool:
        return self.before is None or self.before.tolist() == self.now.tolist()


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in its order, without the names that make it slow."""
    found: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        if (module := stack.pop()) is not None and module not in found:
            found[module] = None
            stack += reversed(module._modules.values())
    return list(found)


class FixedState:
    """A model's buffers, and the parameters that the optimizer does not own."""

    def __init__(self, places: Sequence[int] = (), sums: Tensor | None = None) -> None:
        self.places, self.sums = list(places), sums

    def compare(self, model: nn.Module, owned: Sequence[Tensor], *, first: bool) -> Unchanged:
        """Their state now, against that of the `first` step."""
        slots = [
            t for m in all_modules(model) for t in (*m._buffers.values(), *m._parameters.values())
        ]
        skipped = {id(None), *map(id, owned)}
        fixed = {k: t for k, t in enumerate(slots) if t is not None and id(t) not in skipped}
        now = checksums(fixed.values(), owned[0].device)
        if first or self.sums is None:
            self.places, self.sums = list(fixed), now
        elif set(fixed) < set(self.places):  # The optimizer has adopted the others.
            self.places, self.sums = list(fixed), self.sums[[self.places.index(k) for k in fixed]]
        return Unchanged(self.sums, now)
