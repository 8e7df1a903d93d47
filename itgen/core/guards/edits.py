"""Noticing that rows were shuffled or edited during a run. Each must stay in its own fold."""

import zlib

import numpy as np

from itgen.core.checksums import checksum, digest
from itgen.core.examples import Examples, row_arrays
from itgen.core.torch_streams import seeded_globals

EDITED = (
    "the training rows were shuffled or edited in place during the run, so they are no longer in "
    "the folds that were counted; itgen draws the batches itself, so leave the dataset as it is. "
    "Rows or labels that were corrected by what a run showed cannot be certified"
)
_GLANCED_ROWS, _WATCHED_ROWS = 8, 1024
_READ_TWICE = 128


class RowWatch:
    """Remembers the rows: tensors in memory whole, and of other datasets a sample."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        private = getattr(examples.dataset, "checked_for_repeats", False)
        self._rows = examples.drawn_rows(0 if private else _WATCHED_ROWS)
        self._fields: list[int] | None = None
        if len(self._rows) and not examples.in_memory:
            # Fields that are augmented at random say nothing. Their row's other fields do.
            first, second = (self._read(self._rows[:_READ_TWICE], seed) for seed in (1, 2))
            pairs = list(zip(first, second, strict=True))
            fields = range(min(len(row) for row in first + second))
            if any(a != b for a, b in pairs):
                self._fields = [k for k in fields if all(a[k] == b[k] for a, b in pairs)]
        self._marks = {whole: self._mark(whole) for whole in (False, True)}

    def holds(self, *, whole: bool) -> bool:
        """Whether the rows are as they were. Unless `whole`, only a few are looked at."""
        if not len(self._rows):
            return True
        examples = self._examples
        return len(examples.dataset) == len(examples) and self._mark(whole) == self._marks[whole]

    def _mark(self, whole: bool) -> str:
        rows = self._rows if whole else self._rows[:_GLANCED_ROWS]
        if not len(rows):
            return ""
        if not self._examples.in_memory:
            read = self._read(rows, 0)
            return str(
                [row if self._fields is None else [row[k] for k in self._fields] for row in read]
            )
        # A checksum sees any edit, and the rows of the sample see a new order.
        sums = [checksum(t).cpu() for t in self._examples.stored_tensors] if whole else []
        return digest([*self._examples.gather(rows), *sums])

    def _read(self, rows: np.ndarray, seed: int) -> list[list[int]]:
        with seeded_globals(seed, "row watch"):
            return [
                [zlib.crc32(a.tobytes()) for a in row_arrays(self._examples.row(i))] for i in rows
            ]
