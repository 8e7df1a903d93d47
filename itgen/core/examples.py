"""Reading batches from a map-style dataset of (input, target)."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from itgen.core.calling import map_tensors, tensors_in
from itgen.core.checksums import digest
from itgen.errors import InputError

_FINGERPRINT_ROWS = 128


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Examples:
    """A dataset's rows by index. Tensors in memory are gathered without a loop over examples."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, name) for name in ("__len__", "__getitem__")
        ):
            raise InputError(
                f"expected a map-style dataset of (input, target), got {type(dataset).__name__}; "
                "itgen draws the batches itself, so pass the dataset and not a loader"
            )
        if not len(dataset):
            raise InputError("the dataset is empty")
        self._rows = np.arange(len(dataset))
        while type(dataset) is Subset:
            self._rows, dataset = np.asarray(dataset.indices)[self._rows], dataset.dataset
        self._dataset = dataset
        self.augmented = False  # found out by `fingerprint`
        self._in_memory = type(dataset) is TensorDataset
        first = dataset[int(self._rows[0])]
        if not isinstance(first, tuple | list) or len(first) != 2:
            raise InputError("each item of the dataset must be a pair (input, target)")

    def __len__(self) -> int:
        return len(self._rows)

    def has_repeats(self) -> bool:
        return len(np.unique(self._rows)) < len(self._rows)

    def gather(self, indices: np.ndarray, like: Tensor | None = None) -> tuple[Any, Any]:
        """Inputs and targets; on the device of `like`, and floats in its dtype."""
        rows = self._rows[indices]
        if self._in_memory:
            index = torch.from_numpy(rows).long()
            batch = [t.index_select(0, to_device(index, t.device)) for t in self._dataset.tensors]
        else:
            batch = default_collate([self._dataset[row] for row in rows.tolist()])
        if like is not None:
            batch = map_tensors(functools.partial(_place, like=like), batch)
        return batch[0], batch[1]

    def fingerprint(self) -> str:
        """Of all rows in memory; otherwise of a sample, less what is augmented at random."""
        if self._in_memory:
            return digest([*self._dataset.tensors, torch.from_numpy(self._rows).long()])
        sample = np.unique(np.linspace(0, len(self) - 1, _FINGERPRINT_ROWS).astype(int))
        with torch.random.fork_rng(devices=[]):
            first, second = (tensors_in(self.gather(sample)) for _ in range(2))
        stable = [a for a, b in zip(first, second, strict=True) if digest([a]) == digest([b])]
        self.augmented = len(stable) < len(first)
        return digest(stable)


def _place(tensor: Tensor, like: Tensor) -> Tensor:
    tensor = to_device(tensor, like.device)
    return tensor.to(like.dtype) if tensor.is_floating_point() else tensor
