"""Each step's batch, laid out fold by fold."""

from dataclasses import dataclass

import numpy as np

from itgen.core.samplers import Sampler, deal_folds
from itgen.sgld.ahead import STRETCH, Ahead
from itgen.sgld.audit.ledger import Setup

_INDICES_AHEAD = 2**17


@dataclass(frozen=True)
class Draw:
    indices: np.ndarray  # as the sampler gave them
    by_fold: np.ndarray  # the same, sorted by fold
    fold_ends: list[int]  # in `by_fold`, for the folds that are present
    present: list[int]


class Draws:
    """The batches and folds that follow from a seed."""

    def __init__(self, setup: Setup, seed: int) -> None:
        self.setup, self.seed = setup, seed
        self._sampler = Sampler(setup.sampling, n=setup.n, batch_size=setup.batch_size, seed=seed)
        folds = deal_folds(setup.n, setup.folds, seed=seed)
        self._folds = folds.astype(np.min_scalar_type(setup.folds))
        self._full = self._draw(1) if setup.sampling == "full" else None
        self._ahead = Ahead(self._draw, min(STRETCH, 1 + _INDICES_AHEAD // setup.batch_size))

    def at(self, step: int) -> Draw:
        return self._full or self._ahead.take(step)

    def _draw(self, step: int) -> Draw:
        indices = self._sampler.indices(step)
        indices.flags.writeable = False
        folds = self._folds[indices]
        sizes = np.bincount(folds)
        by_fold = indices[np.argsort(folds, kind="stable")]
        return Draw(
            indices, by_fold, np.cumsum(sizes[sizes > 0]).tolist(), np.flatnonzero(sizes).tolist()
        )
