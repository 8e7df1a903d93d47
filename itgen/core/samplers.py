"""Which examples each step reads. No sampler looks at the data or repeats an index in a batch."""

import numpy as np

from itgen.core.streams import stream
from itgen.errors import InputError, check_choice, check_integer

SAMPLINGS = ("full", "shuffle", "uniform", "poisson")


def check_batch_size(sampling: str, batch_size: int | None, n: int) -> int:
    """The nominal batch size, which is n for full batches."""
    check_choice("sampling", sampling, SAMPLINGS)
    if batch_size is None:
        if sampling != "full":
            raise InputError(f"sampling={sampling!r} needs a batch_size")
        return n
    if check_integer("batch_size", batch_size) > n:
        raise InputError(
            f"batch_size {batch_size:,} is larger than the {n:,} training examples; "
            "lower it, or use sampling='full'"
        )
    if sampling == "full" and batch_size != n:
        raise InputError(
            f"sampling='full' reads all {n:,} examples at each step, but batch_size is "
            f"{batch_size:,}; leave batch_size out, or use sampling='poisson'"
        )
    return int(batch_size)


class Sampler:
    """The batch of step t as a pure function of the seed and t."""

    def __init__(self, sampling: str, *, n: int, batch_size: int | None, seed: int) -> None:
        self.batch_size = check_batch_size(sampling, batch_size, n)
        self.sampling, self.n, self.seed = sampling, n, seed
        self._shuffled_pass = (-1, np.arange(0))

    def indices(self, step: int) -> np.ndarray:
        """The examples of `step`, which counts from 1."""
        if self.sampling == "full":
            return np.arange(self.n)
        if self.sampling == "shuffle":
            number, position = divmod(step - 1, -(-self.n // self.batch_size))
            if self._shuffled_pass[0] != number:
                order = stream(self.seed, "shuffle", number).permutation(self.n)
                self._shuffled_pass = (number, order)
            start = position * self.batch_size
            return self._shuffled_pass[1][start : start + self.batch_size]
        generator = stream(self.seed, "batch", step)
        size = self.batch_size
        if self.sampling == "poisson":
            # A binomial count and a uniform subset have the law of n separate coins.
            size = int(generator.binomial(self.n, self.batch_size / self.n))
        return generator.choice(self.n, size, replace=False, shuffle=False)


def deal_folds(n: int, folds: int, *, seed: int) -> np.ndarray:
    """Each example's fold: at random, blind to the data, with sizes that differ by at most one."""
    return stream(seed, "folds").permutation(n) % folds


def set_aside(n: int, count: int, *, seed: int) -> list[np.ndarray]:
    """The `count` examples of a learned start or prior, and the others: at random, and blind."""
    return np.split(stream(seed, "prior split").permutation(n), [count])
