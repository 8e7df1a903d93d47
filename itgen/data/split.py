"""A split, and how many rows each of its parts gets."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from itgen.data.config import DataConfig
from itgen.data.encoding.encoder import Encoder
from itgen.data.source import Source
from itgen.errors import InputError


@dataclass(frozen=True, eq=False)
class Rows:
    """Examples, in uniformly random order.

    Attributes:
        inputs: float32, shaped (N, features), or (N, channels, height, width) within [0, 1].
        targets: positions in `Split.classes`; -1 for any other label, which is always an error.
        ids: an identity of each row that follows from its content, whatever the seed.
    """

    inputs: NDArray[np.float32]
    targets: NDArray[np.int64]
    ids: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: ArrayLike | slice) -> "Rows":
        """The rows that `indices` select: positions, a mask or a slice."""
        if isinstance(indices, slice):
            return Rows(self.inputs[indices], self.targets[indices], self.ids[indices])
        rows = np.asarray(indices)
        rows = rows if rows.size else rows.astype(np.int64)
        return Rows(self.inputs[rows], self.targets[rows], self.ids[rows])


@dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    """Three disjoint sets of rows. Only `reserved` shaped the encoder and the list of classes.

    Attributes:
        test_dealt: whether the test rows were dealt with the others, or are a test file's.
        classes: the labels as the file spells them; target k stands for `classes[k]`.
        feature_names: one for each input; empty for images.
        fingerprint: a SHA-256 of the content, the same for any path, row order and seed.
        summary: what was read, dropped and found suspect, safe to print.
        warnings: the summary's warnings by themselves.
        config: the config with its sizes filled in; with the same seed it gives this split.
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


def default_reserved(rows: int) -> int:
    """Enough rows to meet every common class and category, at a small cost in n."""
    return min(max(round(3 * math.sqrt(rows)), rows // 50), rows // 4, 5_000)


def with_sizes(config: DataConfig, source: Source) -> DataConfig:
    """`config` with the three sizes filled in, from the number of rows alone."""
    rows = len(source.contents) - source.held_out
    reserved = config.reserved
    if reserved is None:
        reserved = source.reserved or default_reserved(rows - (source.test_size or 0))
    test = config.test_size
    if source.held_out:
        test = test or source.held_out
        if test > source.held_out:
            raise InputError(
                f"data.test_size is {test:,}, but the test file has {source.held_out:,} rows: "
                "lower it, or set it to null for all of them"
            )
    elif test is None:
        test = source.test_size or min(rows // 5, 50_000)
        test = max(1, min(test, rows - reserved - (config.train_size or 0)))
    drawn = 0 if source.held_out else test
    left = rows - reserved - drawn
    if left < (config.train_size or 2):
        wanted = f"data.train_size is {config.train_size:,}" if config.train_size else "n < 2"
        raise InputError(
            f"{wanted}: of the {rows:,} rows of {source.name}, {reserved:,} are reserved and "
            f"{drawn:,} go to the test, which leaves {max(left, 0):,}. Lower data.train_size, "
            "data.reserved or data.test_size, or bring more rows"
        )
    return replace(config, train_size=config.train_size or left, test_size=test, reserved=reserved)
