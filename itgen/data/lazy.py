"""Rows that stay on disk until they are asked for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_VALUES = 2**18  # few enough that the passes over a block stay in a CPU's cache


@dataclass(frozen=True, eq=False)
class LazyRows:
    """An array whose rows are read and computed when it is indexed. `np.asarray` reads them all.

    Attributes:
        read: from the numbers of some rows to their values.
        rows: the number of each row of this array.
    """

    read: Callable[[NDArray[np.int64]], NDArray[Any]]
    rows: NDArray[np.int64]
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        rows = self.rows[index]
        if rows.ndim == 0:
            return self.read(rows[None])[0]
        values, start = np.empty((len(rows), *self.row_shape), self.dtype), 0
        for block in replace(self, rows=rows).blocks():
            values[start : (start := start + len(block))] = block
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self[:].astype(dtype or self.dtype, copy=False)

    def blocks(self) -> Iterator[NDArray[Any]]:
        size = max(1, _BLOCK_VALUES // math.prod(self.row_shape))
        return (self.read(self.rows[k : k + size]) for k in range(0, len(self), size))

    def select(self, index: Any) -> "LazyRows":
        """The rows that `index` picks, still unread."""
        return replace(self, rows=self.rows[index])

    def map(self, function: Callable[[NDArray[Any]], Any]) -> "LazyRows":
        """These rows after `function`, which must treat each by itself."""
        read = _Mapped(self.read, function)
        first = read(self.rows[:1] if len(self) else np.zeros(1, np.int64))
        return LazyRows(read, self.rows, first.shape[1:], first.dtype)


@dataclass(frozen=True)
class _Mapped:
    read: Callable[[NDArray[np.int64]], NDArray[Any]]
    function: Callable[[NDArray[Any]], Any]

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(self.function(self.read(rows)))


def select(array: Any, index: Any) -> Any:
    """`array[index]`, but rows on disk stay there."""
    return array.select(index) if isinstance(array, LazyRows) else array[index]


def blocks(array: Any) -> Iterator[NDArray[Any]]:
    return array.blocks() if isinstance(array, LazyRows) else iter([array])
