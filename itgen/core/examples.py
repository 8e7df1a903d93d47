"""Reading batches from a map-style dataset of (input, target), or of dicts with `labels`."""

import copy
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from itgen.core.calling import fields, leaves, map_tensors, split_batch, tensors_in, with_fields
from itgen.core.checksums import digest
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError

_FINGERPRINT_ROWS, _MOST_KINDS = 128, 256
# Tensors in memory are surveyed whole. Other rows may each be a file to decode.
_SURVEYED_ROWS = 60_000
_SURVEY_BLOCK = 2**20
_RAGGED = (
    "the rows differ in shape, so they cannot be stacked into a batch; pad them all to one "
    "length, or pass a collate_fn that pads each batch"
)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows that were read once, and can be put into batches in any order and company."""

    items: np.ndarray
    collate: Callable[[np.ndarray], Any]
    like: Tensor | None
    casts: bool = True
    casts_inputs: bool = True

    def __len__(self) -> int:
        return len(self.items)

    def take(self, positions: Sequence[int] | np.ndarray) -> "Sample":
        return dataclasses.replace(self, items=self.items[np.asarray(positions)])

    def singles(self) -> Iterator["Sample"]:
        return (self.take([i]) for i in range(len(self)))

    def batch(self) -> tuple[Any, Any]:
        """Inputs and targets; on the device of `like`, and floats in its dtype."""
        inputs, targets = split_batch(self.collate(self.items))
        if self.items.dtype == object:  # A collate_fn may give one tensor as input and target.
            targets = map_tensors(torch.clone, targets)
        if self.like is None:
            return inputs, targets
        moved = functools.partial(to_device, device=self.like.device)
        cast = functools.partial(place, like=self.like) if self.casts else moved
        return map_tensors(cast if self.casts_inputs else moved, inputs), map_tensors(cast, targets)

    def with_exact_inputs(self) -> "Sample":
        return dataclasses.replace(self, casts_inputs=False)


@dataclass(frozen=True, eq=False)
class Survey:
    """What one pass over the rows at `indices` showed."""

    indices: np.ndarray
    hashes: np.ndarray  # equal for equal rows, within one process
    fields: np.ndarray  # (rows, fields): likewise for each field
    extremes: np.ndarray  # the indices of the longest, shortest, sparsest and largest rows


class BatchedDataset:
    """Inputs and targets that are read a batch at a time, as arrays on disk are best read."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int | np.ndarray) -> list[Tensor]:
        return [torch.as_tensor(array[index]) for array in self.arrays]


class Examples:
    """A dataset's rows by index. Tensors in memory are gathered without a loop over examples."""

    def __init__(
        self, dataset: Any, *, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, name) for name in ("__len__", "__getitem__")
        ):
            raise InputError(
                f"expected a map-style dataset of (input, target), got {type(dataset).__name__}; "
                "itgen draws the batches itself, so pass the dataset and not a loader"
            )
        if not len(dataset):
            raise InputError("the dataset is empty")
        if collate_fn is not None and not callable(collate_fn):
            raise InputError("collate_fn must be a function from a list of rows to a batch")
        self.dataset = dataset
        self.collate_fn = None if collate_fn is default_collate else collate_fn
        self._rows = np.arange(len(dataset))
        while type(dataset) is Subset:
            self._rows, dataset = np.asarray(dataset.indices)[self._rows], dataset.dataset
        self._source = dataset
        self.casts = True  # whether collated floats take the model's dtype
        self.augmented = False  # found out by `fingerprint`
        self.in_memory = type(dataset) is TensorDataset and self.collate_fn is None
        self._batched = isinstance(dataset, BatchedDataset) and self.collate_fn is None
        if self.collate_fn is None:
            split_batch(self.row(0))

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def stored_tensors(self) -> tuple[Tensor, ...]:
        """Those that hold the rows, if they are `in_memory`."""
        return self._source.tensors

    @property
    def origin(self) -> tuple[Any, np.ndarray]:
        """The dataset below any subsets, and the index there of each row."""
        return self._source, self._rows

    def count_same_rows(self, other: "Examples") -> int:
        """How many of these rows are the very rows of `other`, as in two subsets that overlap."""
        (source, rows), (other_source, other_rows) = self.origin, other.origin
        return int(np.isin(rows, other_rows).sum()) if source is other_source else 0

    def row(self, index: int) -> Any:
        return self._source[int(self._rows[index])]

    def read(self, indices: np.ndarray, like: Tensor | None = None) -> Sample:
        if self.in_memory or self._batched:
            return Sample(self._rows[indices], self._select, like)
        rows = np.fromiter(map(self.row, indices), dtype=object, count=len(indices))
        return Sample(rows, self._collate, like, self.casts)

    def gather(self, indices: np.ndarray, like: Tensor | None = None) -> tuple[Any, Any]:
        """Inputs and targets; on the device of `like`, and floats in its dtype."""
        return self.read(indices, like).batch()

    def _select(self, rows: np.ndarray) -> list[Tensor]:
        if self._batched:
            return self._source[rows]
        index = torch.from_numpy(rows).long()
        return [t.index_select(0, to_device(index, t.device)) for t in self._source.tensors]

    def _collate(self, rows: np.ndarray) -> Any:
        if self.collate_fn is None:
            return _stack(list(rows), lists_are_tensors=isinstance(rows[0], Mapping))
        # Collators often take fields out of the dicts that they are given.
        copies = [copy.copy(r) if isinstance(r, dict) else r for r in rows]
        try:
            return self.collate_fn(copies)
        except IndexError as error:
            raise InputError(
                f"collate_fn fails on a batch of {len(rows):,} ({error}). It must take any number "
                "of rows and keep them all; leave bad rows out of the dataset, as with a Subset"
            ) from error

    def fingerprint(self) -> str:
        """Of all rows in memory; otherwise of a sample, less what is augmented at random."""
        if self.in_memory:
            return digest([*self._source.tensors, torch.from_numpy(self._rows).long()])
        sample = np.unique(np.linspace(0, len(self) - 1, _FINGERPRINT_ROWS).astype(int))
        with torch.random.fork_rng(devices=[]):
            first, second = (tensors_in(self.gather(sample)) for _ in range(2))
        stable = [a for a, b in zip(first, second, strict=True) if digest([a]) == digest([b])]
        self.augmented = len(stable) < len(first)
        return digest(stable)

    @functools.cached_property
    def survey(self) -> Survey:
        indices = np.arange(len(self))
        if len(self) > _SURVEYED_ROWS and not self.in_memory:
            indices = np.sort(self.drawn_rows(_SURVEYED_ROWS))
        if self.in_memory or self._batched:
            count, width = len(indices), sum(t.numel() for t in self.row(0))
            blocks = np.array_split(
                self._rows[indices], min(count, 1 + count * width // _SURVEY_BLOCK)
            )
            described = [_describe([as_table(t) for t in self._select(rows)]) for rows in blocks]
        else:
            with seeded_globals(0, "survey"):
                described = [_describe(_row_tables(self.row(i))) for i in indices.tolist()]
        hashes, by_field, measures = (list(part) for part in zip(*described, strict=True))
        sizes = np.concatenate(measures)
        ends = np.stack([sizes.argmax(0), sizes.argmin(0)], 1).ravel()
        return Survey(indices, np.concatenate(hashes), one_table(by_field), indices[ends])

    def drawn_rows(self, count: int) -> np.ndarray:
        """At most `count` distinct indices from all over the dataset; the same at each call."""
        return stream(0, "trial rows").choice(len(self), min(count, len(self)), replace=False)

    def varied_rows(self, count: int) -> np.ndarray:
        """As `drawn_rows`, with the rows first that are most unlike the others."""
        rows = [*self.survey.extremes.tolist(), *self.drawn_rows(count).tolist()]
        return np.array(list(dict.fromkeys(rows))[:count])

    def rows_of_all_kinds(self, count: int) -> np.ndarray:
        """As `drawn_rows`, but up to half are picked for rare values, such as a rare label."""
        survey, rare = self.survey, list[tuple[int, int]]()
        for field in survey.fields.T:
            _, firsts, counts = np.unique(field, return_index=True, return_counts=True)
            if 1 < len(counts) <= _MOST_KINDS:
                rare += zip(counts.tolist(), survey.indices[firsts].tolist(), strict=True)
        picked = [row for _, row in sorted(rare)[: count // 2]]
        return np.array(list(dict.fromkeys([*picked, *self.drawn_rows(count).tolist()]))[:count])


def row_hash(row: Any) -> int:
    """The value that `Survey.hashes` has for such a row."""
    return int(_describe(_row_tables(row))[0][0])


def field_hashes(row: Any) -> np.ndarray:
    """What `Survey.fields` has for such a row, shaped (1, fields)."""
    return np.array([[hash(_canonical(array).tobytes()) for array in row_arrays(row)]], np.int64)


def one_table(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Blocks of field hashes in one table, with zeros where a row has fewer fields."""
    width = max(block.shape[1] for block in blocks)
    return np.concatenate(
        [b if b.shape[1] == width else np.pad(b, [(0, 0), (0, width - b.shape[1])]) for b in blocks]
    )


def row_arrays(row: Any) -> list[np.ndarray]:
    """The numbers of each field of a row; the bytes, for a field that is not numeric."""
    return [table[0] for table in _row_tables(row)]


def as_table(tensor: Tensor) -> np.ndarray:
    """(rows, numbers)."""
    tensor = tensor.detach().cpu().to_dense()
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return tensor.numpy().reshape(len(tensor), -1)


def _row_tables(row: Any) -> list[np.ndarray]:
    tables = []
    for leaf in leaves(row):
        array = as_table(leaf.to_dense()[None]) if isinstance(leaf, Tensor) else _as_array(leaf)
        tables.append(array.reshape(1, -1))
    return tables


def _as_array(leaf: Any) -> np.ndarray:
    try:
        array = np.asarray(leaf)
        if array.dtype.kind in "biuf":
            return array
        return np.frombuffer(pickle.dumps(leaf), np.uint8)
    except (TypeError, ValueError, AttributeError, pickle.PicklingError):
        return np.frombuffer(repr(leaf).encode(), np.uint8)


def _canonical(array: np.ndarray) -> np.ndarray:
    """A copy of a row in another precision is still a copy."""
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False)
    return array.astype(np.int64, copy=False) if array.dtype.kind == "i" else array


def _describe(tables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's hash; its fields'; and its length without padding, its nonzeros and its peak."""
    rows = zip(*map(_canonical, tables), strict=True)
    by_field = [tuple(hash(part.tobytes()) for part in row) for row in rows]
    hashes = list(map(hash, by_field))
    measures = np.zeros((len(hashes), 3))
    for table in (table.real for table in tables if table.shape[1] > 1):
        measures[:, 0] += (table != table[:, -1:]).sum(1) + table.shape[1]
        measures[:, 1] += (table != 0).sum(1)
        measures[:, 2] += np.abs(table).max(1)
    return np.array(hashes, np.int64), np.array(by_field, np.int64), measures


def _stack(values: list[Any], *, lists_are_tensors: bool) -> Any:
    """torch's `default_collate`, for containers and fields of any type."""
    first = values[0]
    if isinstance(first, Tensor | np.ndarray):
        if any(np.shape(value) != first.shape for value in values):
            raise InputError(_RAGGED)
    elif (parts := fields(first)) is not None:
        rows = [fields(value) or {} for value in values]
        if any(row.keys() != parts.keys() for row in rows):
            raise InputError(_RAGGED)
        numbers = isinstance(first, list) and all(isinstance(x, int | float) for x in first)
        if lists_are_tensors and numbers:
            return torch.tensor(values)
        stack = functools.partial(_stack, lists_are_tensors=lists_are_tensors)
        return with_fields(first, {key: stack([row[key] for row in rows]) for key in parts})
    if all(value is None for value in values):
        return None
    try:
        return default_collate(values)
    except TypeError:
        return values


def like_of(model: nn.Module) -> Tensor:
    """The weight whose device and dtype batches take. Quantized weights have no say in it."""
    floats = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    return next(itertools.chain(floats, model.parameters()))


def place(tensor: Tensor, like: Tensor) -> Tensor:
    """On the device of `like`, and in its dtype if it holds floats."""
    tensor = to_device(tensor, like.device)
    return (
        tensor.to(like.dtype) if tensor.is_floating_point() and like.is_floating_point() else tensor
    )
