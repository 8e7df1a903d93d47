"""Inputs that are no single array: dicts of fields, and rows that a `collate_fn` makes a batch."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from itgen.core.calling import one_by_one, split_batch
from itgen.core.examples import Examples, row_arrays
from itgen.errors import InputError

Collate = Callable[[list[Any]], Any] | None

_CHUNK_ROWS, _TABLE_COLUMNS = 256, 256


@dataclass(frozen=True, eq=False)
class Records:
    """Some rows of `source`, which index like an array."""

    source: Examples
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Records":
        index = index.cpu().numpy() if isinstance(index, Tensor) else index
        return replace(self, rows=self.rows[index])

    @property
    def collated(self) -> bool:
        return self.source.collate_fn is not None

    def examples(self) -> Examples:
        rows = Subset(self.source.dataset, self.rows.tolist())
        return Examples(rows, collate_fn=self.source.collate_fn)


Inputs = Tensor | Records


def batch_of(inputs: Inputs, like: Tensor) -> Any:
    """What the network is called with. It is a copy, which the network may overwrite."""
    if isinstance(inputs, Tensor):
        return inputs.clone()
    return inputs.source.gather(inputs.rows, like)[0]


def singles_of(inputs: Inputs, like: Tensor) -> Iterator[Any]:
    """Each row as a batch of one, so that no other row decides its padding."""
    if isinstance(inputs, Records) and inputs.collated:
        return (batch_of(inputs[k : k + 1], like) for k in range(len(inputs)))
    return one_by_one(batch_of(inputs, like), len(inputs))


def table_of(inputs: Inputs) -> Tensor:
    """Numbers by which rows are compared: for records, the first of them and a hash of all."""
    if isinstance(inputs, Tensor):
        return inputs
    table = np.zeros((len(inputs), _TABLE_COLUMNS), np.float32)
    for line, index in zip(table, inputs.rows, strict=True):
        row = inputs.source.row(index)
        arrays = row_arrays(row if inputs.collated else split_batch(row)[0])
        line[:2] = divmod(zlib.crc32(b"".join(array.tobytes() for array in arrays)), 1 << 16)
        numbers = np.concatenate(arrays)[: _TABLE_COLUMNS - 2]
        line[2 : 2 + len(numbers)] = numbers
    return torch.from_numpy(table)


def is_dataset(rows: Any) -> bool:
    """Whether `rows` is a sequence of labelled rows, and not their columns or an array."""
    if isinstance(rows, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        return True
    if isinstance(rows, tuple | str | Mapping | Records) or hasattr(rows, "ndim"):
        return False
    if isinstance(rows, list):
        return bool(rows) and isinstance(rows[0], Mapping | tuple)
    return hasattr(rows, "__len__") and hasattr(rows, "__getitem__")


def is_augmented(dataset: Any, collate_fn: Collate) -> bool:
    examples = Examples(dataset, collate_fn=collate_fn)
    examples.fingerprint()
    return examples.augmented


def read_dataset(dataset: Any, collate_fn: Collate) -> tuple[Inputs, Any]:
    """The inputs and labels of a map-style dataset. Each row is read once, and then kept."""
    examples = Examples(dataset, collate_fn=collate_fn)
    rows = np.arange(len(examples))
    if not examples.in_memory:
        examples = Examples([examples.row(k) for k in rows.tolist()], collate_fn=collate_fn)
    stacked: list[Tensor] = []
    labels: list[Any] = []
    for chunk in np.array_split(rows, math.ceil(len(rows) / _CHUNK_ROWS)):
        inputs, targets = examples.gather(chunk)
        labels += targets.tolist() if isinstance(targets, Tensor) else targets
        if collate_fn is None and isinstance(inputs, Tensor):
            stacked.append(inputs)
    if len({part.shape[1:] for part in stacked}) > 1:
        raise InputError("the rows differ in shape; pad them to one length, or pass a collate_fn")
    return torch.cat(stacked) if stacked else Records(examples, rows), labels


def read_fields(fields: Mapping[str, Any]) -> Records:
    """Inputs that the network takes as `network(**fields)`."""
    if len({len(column) for column in fields.values()}) != 1:
        raise InputError("each field of the inputs must have one entry for each row")
    rows = [
        dict(zip(fields, values, strict=True)) | {"labels": 0}
        for values in zip(*fields.values(), strict=True)
    ]
    return Records(Examples(rows), np.arange(len(rows)))
