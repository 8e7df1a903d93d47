"""Which rows each run trains on. Everything here is a pure function of the seed and the run."""

import itertools
from dataclasses import dataclass

import numpy as np

from itgen.core.streams import stream, stream_seed
from itgen.errors import InputError

_MOST_BY_DEFAULT = 10_000


def default_pairs(pool: int, supersamples: int) -> int:
    """As many pairs as let the supersamples share no row, which makes them independent."""
    return min(_MOST_BY_DEFAULT, max(2, pool // (2 * supersamples)))


def check_fits(name: str, n: int, pool: int) -> None:
    if 2 * n > pool:
        raise InputError(
            f"a supersample of {n:,} pairs needs {2 * n:,} rows, and the data has {pool:,} to draw "
            f"from; lower {name} to {pool // 2:,} or less, or bring more rows"
        )


@dataclass(frozen=True, kw_only=True)
class Design:
    """`supersamples` of `n` pairs from `pool` rows, and `splits` runs on each.

    No draw depends on the number of supersamples or splits, so a study can be extended.
    """

    pool: int
    n: int
    supersamples: int
    splits: int
    seed: int

    @property
    def disjoint(self) -> int:
        """How many supersamples the pool holds side by side."""
        return self.pool // (2 * self.n)

    @property
    def overlapping(self) -> bool:
        return self.supersamples > self.disjoint

    def runs(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.supersamples), range(self.splits)))

    def rows(self, supersample: int) -> np.ndarray:
        """Positions in the pool, shaped (pairs, slots). A pool that is used up is dealt anew."""
        deal, block = divmod(supersample, self.disjoint)
        order = stream(self.seed, "supersamples", deal).permutation(self.pool)
        return order[2 * self.n * block : 2 * self.n * (block + 1)].reshape(self.n, 2)

    def coins(self, supersample: int, split: int) -> np.ndarray:
        """For each pair, the slot that is trained on."""
        return stream(self.seed, "coins", supersample, split).integers(2, size=self.n)

    def run_seed(self, supersample: int, split: int) -> int:
        """The learner's seed; 32 bits, as scikit-learn takes no more."""
        return stream_seed(self.seed, "learner", supersample, split, bits=32)
