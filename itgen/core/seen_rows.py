"""Knowing a run's rows again within one process, whatever container or options they come with."""

from dataclasses import dataclass

import numpy as np

from itgen.core.examples import Examples, row_hash
from itgen.core.guards.generators import Generators

_COMPARED_ROWS, _KEPT_HASHES = 64, 1024
_NOTABLE_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class SeenRows:
    """A small record of a training set.

    Attributes:
        keys: any one of them is shared only by the same rows in the same order.
        least: the smallest of the rows' hashes, which two sets sample alike.
    """

    keys: frozenset[int | str]
    least: np.ndarray

    @classmethod
    def of(cls, rows: Examples, fingerprint: str, *other_forms: Examples) -> "SeenRows":
        keys = frozenset[int | str]([fingerprint, *map(order_key, (rows, *other_forms))])
        return cls(keys, np.unique(rows.survey.hashes)[:_KEPT_HASHES].copy())

    def are(self, other: "SeenRows") -> bool:
        return not self.keys.isdisjoint(other.keys)

    def overlap(self, other: "SeenRows") -> bool:
        """Whether a notable share of these rows equal some of the `other`."""
        is_whole = len(other.least) < _KEPT_HASHES
        comparable = self.least if is_whole else self.least[self.least <= other.least[-1]]
        return bool(np.isin(comparable, other.least).sum() > _NOTABLE_SHARE * len(comparable))


def order_key(rows: Examples) -> int:
    """From the values of evenly spaced rows, with any augmentation held fixed."""
    places = np.unique(np.linspace(0, len(rows) - 1, _COMPARED_ROWS).astype(int))
    with Generators(rows.dataset).seeded(0):
        return hash((len(rows), *(row_hash(rows.row(place)) for place in places.tolist())))
