"""The user's loader with its sampler replaced, so that each batch comes from one fold."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from itgen.core.groups import Grouping
from itgen.core.ranks import Ranks
from itgen.core.samplers import deal_folds
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.sgld.certifier.plan import Sizes

_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def batching(loader: Any) -> tuple[int, bool]:
    """The batch size and `drop_last` of a loader that reads each of its rows once in a pass."""
    if not isinstance(loader, data.DataLoader):
        raise InputError(f"expected one torch DataLoader, but got {type(loader).__name__}")
    if isinstance(loader.dataset, data.IterableDataset) or not hasattr(loader.dataset, "__len__"):
        raise InputError(
            "an iterable dataset cannot be divided into random folds; use a map-style dataset, "
            "which has __len__ and __getitem__"
        )
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise InputError(
            f"{type(loader).__name__} iterates in its own way, which itgen cannot keep; use a "
            "plain DataLoader, and move that work into its collate_fn"
        )
    batches = loader.batch_sampler
    if batches is None:
        raise InputError("the loader has no batch_size, so itgen cannot form its batches; set one")
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches
    if not _reads_each_row_once(sampler, len(loader.dataset)):
        raise InputError(
            f"the loader's sampler, a {type(sampler).__name__}, picks or weights the rows, but "
            "itgen must draw them at random from its folds; use shuffle=True, on a Subset if only "
            "some rows are for training, and put class weights into the loss"
        )
    return batches.batch_size, batches.drop_last  # type: ignore[attr-defined]


def _reads_each_row_once(sampler: Any, rows: int) -> bool:
    if type(sampler) is data.DistributedSampler:
        return len(sampler.dataset) == rows  # type: ignore[arg-type]
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source) == rows
    return type(sampler) is data.SequentialSampler and len(sampler) == rows


class Request(NamedTuple):
    """One batch. A rank's `turn` counts its batches within the step."""

    step: int
    turn: int
    fold: int
    rows: list[int]
    spare: bool  # It only keeps a rank in step with the others, and its gradient is dropped.


class FoldBatches:
    """Which rows are reserved, and each step's batches. All follows from the seed and the sizes.

    With a `grouping` the sizes count groups, and each pass reads one random row of each.

    Attributes:
        certified: the rows that count, as indices into the loader's dataset.
        reserved: the others.
    """

    def __init__(
        self,
        loader: data.DataLoader,
        sizes: Sizes,
        seed: int,
        ranks: Ranks,
        grouping: Grouping | None,
    ) -> None:
        self._sizes, self._seed, self._ranks, self._grouping = sizes, seed, ranks, grouping
        order = stream(seed, "reserved rows").permutation(sizes.n + sizes.reserved)
        self.reserved, self.certified = order[: sizes.reserved], np.sort(order[sizes.reserved :])
        homes = deal_folds(sizes.n, sizes.folds, seed=seed)
        self._members = [self.certified[homes == fold] for fold in range(sizes.folds)]
        if grouping is not None:
            self.reserved, self.certified = map(grouping.rows_of, (self.reserved, self.certified))
        self._pass: tuple[int, list[list[np.ndarray]]] = (-1, [])
        self._reader, self._queue = _Reader(loader.dataset, loader.collate_fn, seed), _Queue()
        self._loader = data.DataLoader(
            self._reader,
            batch_size=None,
            sampler=self._queue,
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(0),  # Spares the global one.
            **{name: getattr(loader, name) for name in _KEPT},
        )

    def request(self, step: int, turn: int) -> Request:
        number, place = divmod(step - 1, self._sizes.steps_per_pass)
        if self._pass[0] != number:
            generator = stream(self._seed, "fold batches", number)
            orders = [generator.permutation(members) for members in self._members]
            if self._grouping is not None:
                picked = self._grouping.one_row_each(generator)
                orders = [picked[order] for order in orders]
            self._pass = (number, [self._cut(order) for order in orders])
        laps, fold = divmod(turn * self._ranks.size + self._ranks.rank, self._sizes.folds)
        return Request(step, turn, fold, self._pass[1][fold][place].tolist(), spare=laps > 0)

    def read(self, request: Request) -> Any:
        return self._reader[request]

    def between(self, step: int, turn: int, last_step: int) -> Iterator[tuple[Request, Any]]:
        """This rank's batches from that turn of that step on, read by the user's workers."""
        turns = self._sizes.turns(self._ranks.size)
        places = range((step - 1) * turns + turn, last_step * turns)
        requests = (self.request(place // turns + 1, place % turns) for place in places)
        self._queue.requests, served = itertools.tee(requests)
        return zip(served, self._loader, strict=False)

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        size, count = self._sizes.batch_size, self._sizes.steps_per_pass
        rows = rows[: size * count]
        ends = [size * number for number in range(1, count)]
        if ends and len(rows) - ends[-1] < max(2, size / 2):
            # Batch norm fails on one row, and a tiny batch's gradient is mostly noise.
            ends[-1] = (ends[-1] - size + len(rows)) // 2
        return np.split(rows, ends)


class _Queue:
    """A sampler whose requests can be replaced while persistent workers live on."""

    def __init__(self) -> None:
        self.requests: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.requests


class _Reader(data.Dataset):
    """Reads a batch under a seed of its own, in whichever process.

    How many random numbers an augmentation uses may depend on the row. With one stream for each
    worker, that would carry one fold's data into the next fold's batch.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], seed: int) -> None:
        vars(self)["_parts"] = (dataset, collate_fn, seed)

    def __getitem__(self, request: Request) -> Any:
        dataset, collate_fn, seed = self._parts
        with seeded_globals(seed, "reading", request.step, request.fold):
            if read_many := getattr(dataset, "__getitems__", None):
                return collate_fn(read_many(request.rows))
            return collate_fn([dataset[row] for row in request.rows])

    # A worker_init_fn expects the user's own dataset under get_worker_info().
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parts":
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)


def _unchanged(batch: Any) -> Any:
    return batch
