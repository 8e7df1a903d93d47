"""Finding rows that count more than once. Every bound takes the n rows as n independent draws."""

import hashlib
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ChainDataset, ConcatDataset, Subset, TensorDataset

from itgen import _near_copies
from itgen.core.calling import leaves, tensors_in
from itgen.core.examples import Examples, row_arrays, row_hash
from itgen.core.groups import Grouping
from itgen.core.guards.copies import Copies, count_copies, repeats_across, share_with_near_copies
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError

_REREAD_ROWS, _HELD_ROWS = 128, 32
_HONEST = "If separate examples happen to be equal, as in discrete data, the bounds hold."
_FIX = (
    "the bounds need distinct examples; pass each row once, and use more steps or class weights "
    "in the place of oversampling"
)


def check_repeats(examples: Examples, grouping: Grouping | None = None) -> list[str]:
    """Refuse rows that are certain to be repeated, and return a warning about equal or close ones.

    Within one group, rows may repeat as they like.
    """
    # A file's rows are compared when it is read, in the columns that are no features too.
    if getattr(examples.dataset, "checked_for_repeats", False):
        return []
    check_distinct_sources(examples.dataset, grouping)
    owners = np.arange(len(examples)) if grouping is None else grouping.owners
    if not examples.in_memory:
        _check_rows_last(examples)
        survey = examples.survey
        _, first, counts = np.unique(survey.hashes, return_index=True, return_counts=True)
        repeats = repeats_across(survey.hashes[:, None], owners[survey.indices])
        with seeded_globals(0, "repeats"):
            _check_fixed_labels(examples)
            if repeats >= max(3, len(survey.hashes) / 200):
                _check_fixed_rows(examples, first[counts > 1][:_REREAD_ROWS])
    copies = count_copies([examples], [owners])
    share = _share_beside(copies, [examples], owners)
    near = _near_copies.warnings_of(share, "training rows", grouped=grouping is not None)
    if not copies.count:
        return near
    rows = "training rows" if copies.checked == len(examples) else "training rows checked"
    earlier = "an earlier row" if grouping is None else "a row of another group"
    return [
        f"{copies.count:,} of the {copies.checked:,} {rows} equal {earlier}, {copies.how}. If "
        "they are repeated copies of one example, as after oversampling, the bounds do not hold: "
        f"pass each example once. {_HONEST}",
        *near,
    ]


def _share_beside(copies: Copies, sources: list[Examples], owners: np.ndarray) -> float:
    """Of rows with near copies. A few equal rows must not hide those; many say it already."""
    many = copies.count > _near_copies.NOTABLE_SHARE * copies.checked / 2
    return 0.0 if many else share_with_near_copies(sources, owners)


def check_shared_rows(
    seen: Examples | np.ndarray, certified: Examples, *, learner: str
) -> list[str]:
    """A warning if rows that are to be certified have copies among those that trained `learner`.

    Args:
        seen: those rows; or their `row_marks`, where the rows themselves are not kept.
        learner: such as "the prior" or "the start".
    """
    if isinstance(seen, Examples):
        if getattr(certified.dataset, "checked_for_repeats", False):
            return []
        owners = [np.zeros(len(seen), np.int64), np.ones(len(certified), np.int64)]
        copies = count_copies([seen, certified], owners)
        share = _share_beside(copies, [seen, certified], np.hstack(owners))
        if share > _near_copies.NOTABLE_SHARE:
            return [
                f"About {round(share, 1):.0%} of the certified rows have near copies among those "
                f"that trained {learner}. If they belong together, as altered copies or one "
                "patient's visits do, THE BOUNDS DO NOT HOLD: keep each case on one side."
            ]
    else:
        shared = int(np.isin(row_marks(certified), seen).sum()) if len(seen) else 0
        copies = Copies(shared, len(certified))
    if not copies.count:
        return []
    return [
        f"At least {copies.count:,} of the {len(certified):,} certified rows equal a row that "
        f"trained {learner}, {copies.how}. If they are copies of one example, as after "
        "oversampling, THE BOUNDS DO NOT HOLD: remove the copies before the rows are divided, or "
        f"name them as a group. {_HONEST}"
    ]


def row_marks(examples: Examples) -> np.ndarray:
    """A hash of each row that is the same in any process, and in single or double precision."""

    def mark(arrays: Iterable[np.ndarray]) -> bytes:
        hasher = hashlib.blake2b(digest_size=8)
        for array in arrays:
            # Adding 0 turns -0 into 0, and padding at the end does not count.
            hasher.update((array.astype(np.float32) + 0).tobytes().rstrip(b"\0") + b"|")
        return hasher.digest()

    with seeded_globals(0, "marks"):
        marks = [mark(row_arrays(examples.row(index))) for index in range(len(examples))]
    return np.frombuffer(b"".join(marks), "<i8").astype(np.int64)


def check_distinct_sources(dataset: Any, grouping: Grouping | None = None) -> None:
    """Refuse torch's wrappers, nested in any way, where they lead to one stored row twice."""
    origins = _origins(dataset, {})
    owners = np.arange(len(origins)) if grouping is None else grouping.owners
    if repeats := repeats_across(origins, owners):
        raise InputError(
            f"the training set repeats an index or an object: {repeats:,} of its "
            f"{len(origins):,} rows are rows that it holds already, but {_FIX}"
        )


def _origins(dataset: Any, sources: dict[Hashable, int]) -> np.ndarray:
    """For each row, the number of its source and its place there."""
    if isinstance(dataset, Subset):
        return _origins(dataset.dataset, sources)[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset | ChainDataset):
        return np.concatenate([_origins(part, sources) for part in dataset.datasets])
    source: Hashable = id(dataset)
    places = np.arange(len(dataset) if hasattr(dataset, "__len__") else 1)
    if type(dataset) is TensorDataset and all(t.layout == torch.strided for t in dataset.tensors):
        # Slices of one tensor share its memory. The widest tensor is the example's own.
        widest = max(dataset.tensors, key=lambda t: t.shape[1:].numel() * bool(t.stride(0)))
        if widest.stride(0) and widest.numel():
            source = widest.device
            places = widest.data_ptr() + places * widest.stride(0) * widest.element_size()
    elif type(dataset) in (list, tuple) and len(dataset) and _holds_arrays(dataset[0]):
        # Python may share rows of plain numbers by itself, but never rows of arrays.
        source, places = "objects", np.array([id(row) for row in dataset])
    number = sources.setdefault(source, len(sources))
    return np.stack([np.full(len(places), number), places], 1)


def _holds_arrays(row: Any) -> bool:
    return any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves(row))


def _check_rows_last(examples: Examples) -> None:
    """A batch is stacked only when all its rows have been read."""
    with seeded_globals(0, "lasting rows"):
        rows = map(examples.row, examples.drawn_rows(_HELD_ROWS))
        held = [(row, row_hash(row)) for row in rows]
    if any(row_hash(row) != mark for row, mark in held):
        raise InputError(
            "reading one row of the dataset changes the rows that it gave before, as when "
            "__getitem__ refills one dict or buffer, so a batch would hold copies of its last "
            "row; return a new object each time"
        )


def _check_fixed_labels(examples: Examples) -> None:
    """Augmentation may move a mask or a box along with its image, but it keeps a label."""
    indices = np.resize(examples.drawn_rows(_REREAD_ROWS), _REREAD_ROWS)
    first, second = (tensors_in(examples.gather(indices)[1]) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        if a.numel() == b.numel() == len(indices) and not a.allclose(b, equal_nan=True):
            raise InputError(
                "the dataset gives another label when an index is read again, so it draws its "
                f"rows or labels at random; each index must stand for one example, as {_FIX}"
            )


def _check_fixed_rows(examples: Examples, places: np.ndarray) -> None:
    """Rows that turned up under several indices must at least keep turning up under their own."""
    survey = examples.survey
    rows = [examples.row(index) for index in survey.indices[places]]
    kept = np.mean([row_hash(row) for row in rows] == survey.hashes[places])
    # Rows of a few discrete values can meet by chance, after honest augmentation too.
    detailed = all(
        any(len(np.unique(a)) > 16 or np.count_nonzero(a % 1) > 1 for a in row_arrays(row))
        for row in rows
    )
    if kept < 0.25 and detailed:
        raise InputError(
            "the dataset gives the same row under several indices, and another when an index is "
            "read again, so it draws its rows at random; each index must stand for one example, "
            f"as {_FIX}"
        )
