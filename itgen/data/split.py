"""A split, and how many rows each of its parts gets."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from itgen.data.config import DataConfig
from itgen.data.encoding.encoder import Encoder
from itgen.data.lazy import select
from itgen.data.source import Source
from itgen.errors import InputError


@dataclass(frozen=True, eq=False)
class Rows:
    """Examples, in uniformly random order.

    Attributes:
        inputs: float32, shaped (N, features), or (N, channels, height, width) within [0, 1]. Those
            of a large npy file stay on disk: index them, or call `np.asarray`. With `data.text`
            they are objects, and each row ends in its text.
        targets: positions in `Split.classes`; -1 for any other label, which is always an error. For
            regression, float64 in the target's units.
        ids: an identity of each row that follows from its content, whatever the seed.
        groups: with `data.group`, a number for each row's group, whatever the seed. The groups are
            then in uniformly random order, each with its rows together.

    Examples:
        >>> split = itgen.data.load_split(itgen.data.DataConfig(name="breast-cancer"), seed=0)
        >>> split.train.take(slice(5)).inputs.shape
        (5, 30)
    """

    inputs: Any
    targets: NDArray[Any]
    ids: NDArray[np.int64]
    groups: NDArray[np.int64] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: ArrayLike | slice) -> "Rows":
        """Select some of the rows.

        Args:
            indices: positions, a boolean mask or a slice.

        Returns:
            Those rows, with their targets, ids and groups.
        """
        rows: Any = indices if isinstance(indices, slice) else np.asarray(indices)
        rows = rows if isinstance(rows, slice) or rows.size else rows.astype(np.int64)
        groups = None if self.groups is None else self.groups[rows]
        return Rows(select(self.inputs, rows), self.targets[rows], self.ids[rows], groups=groups)


@dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    """Three disjoint sets of rows. Only `reserved` shaped the encoder and the list of classes.

    Attributes:
        name: the name of the data set or file.
        train: the rows to train on.
        test: the rows for the test error.
        reserved: the rows on which the preprocessing was fitted, which no bound counts.
        test_dealt: True if the test rows were drawn at random with the others, and False if they
            come from a test file.
        classes: the labels as the file spells them; target k stands for `classes[k]`. Empty for
            regression.
        feature_names: one for each input; empty for images.
        encoder: the fitted preprocessing, for new rows.
        fingerprint: a SHA-256 of the content, the same for any path, row order and seed.
        summary: what was read, dropped and found suspect, safe to print.
        warnings: the summary's warnings by themselves.
        config: the config with its sizes filled in; with the same seed it gives this split.
        kind: `classification` or `regression`.
        train_lines: where each training row stands in its file: its row in a table, as a
            spreadsheet numbers it, its index in an array, or the path of its image.
        train_hashes: equal for training rows that are equal in all their columns.

    Examples:
        >>> split = itgen.data.load_split(itgen.data.DataConfig(name="breast-cancer"), seed=0)
        >>> len(split.train), len(split.test), len(split.reserved)
        (406, 113, 50)
    """

    name: str
    train: Rows
    test: Rows
    reserved: Rows
    test_dealt: bool
    classes: tuple[str, ...]
    feature_names: tuple[str, ...]
    encoder: Encoder
    fingerprint: str
    summary: str
    warnings: tuple[str, ...] = ()
    config: DataConfig
    kind: str = "classification"
    train_lines: NDArray[Any] | None = None
    train_hashes: NDArray[np.uint64] | None = None


def default_reserved(rows: int) -> int:
    """Enough rows to meet every common class and category, at a small cost in n."""
    return min(max(round(3 * math.sqrt(rows)), rows // 50), rows // 4, 5_000)


def with_sizes(config: DataConfig, source: Source, rows: int, held_out: int) -> DataConfig:
    """`config` with its sizes filled in, from the counts of rows, or of groups, in both files."""
    unit = "rows" if source.groups is None else "groups"
    reserved = config.reserved
    if reserved is None:
        reserved = source.reserved or default_reserved(rows - (source.test_size or 0))
    test = config.test_size
    if held_out:
        test = test or held_out
        if test > held_out:
            raise InputError(
                f"data.test_size is {test:,}, but the test file has {held_out:,} {unit}: "
                "lower it, or set it to null for all of them"
            )
    elif test is None and source.test_size != 0:
        test = source.test_size or min(rows // 5, 50_000)
        test = max(1, min(test, rows - reserved - (config.train_size or 0)))
    drawn = 0 if held_out else test or 0
    left = rows - reserved - drawn
    if left < (config.train_size or 2):
        wanted = f"data.train_size is {config.train_size:,}" if config.train_size else "n < 2"
        raise InputError(
            f"{wanted}: of the {rows:,} {unit} of {source.name}, {reserved:,} are reserved and "
            f"{drawn:,} go to the test, which leaves {max(left, 0):,}. Lower data.train_size, "
            f"data.reserved or data.test_size, or bring more {unit}"
        )
    return replace(config, train_size=config.train_size or left, test_size=test, reserved=reserved)
