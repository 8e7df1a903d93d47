"""Finding rows that come in small, tight clusters, as a patient's visits or altered copies do.

Rows from a smooth distribution have neighbours at all distances. A row has near copies if the
distance at least doubles from one of its neighbours to the next, and then hardly grows.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

NOTABLE_SHARE = 0.25
ROWS_IN_MEMORY, ROWS_TO_READ = 16_384, 4096

_ASKED_ROWS, _BLOCK_ROWS, _TRIED_COLUMNS = 128, 64, 1024
_FEWEST_COLUMNS, _MOST_COLUMNS, _FEW_VALUES = 8, 64, 16
_MOST_ROW_NUMBERS = 2
_GAP, _PLATEAU_RISE, _PLATEAU_ROWS = 2.0, 1.5, 10
# A cluster must be far smaller than a class, or classes that lie well apart would count.
_FEWEST_CLUSTERS, _CLUSTERS_IN_A_CLASS = 20, 4


class Neighbourhoods:
    """The distances between at most `most` of `count` rows, by their ranks in detailed columns.

    Args:
        read: from the indices of some rows to their numbers, shaped (rows, columns).
        classes: their number; 1 if the targets are no classes.
    """

    def __init__(
        self, read: Callable[[np.ndarray], np.ndarray], count: int, *, most: int, classes: int
    ) -> None:
        self._rows = np.random.default_rng(0).permutation(count)[:most]
        self._largest = len(self._rows) // max(_FEWEST_CLUSTERS, _CLUSTERS_IN_A_CLASS * classes)
        self._ranks = _ranks(read, self._rows) if self._largest > 1 else None

    def share_with_copies(self, owners: np.ndarray, among: np.ndarray | None = None) -> float:
        """Of the rows, or those in the mask `among`: how many have near copies of another owner."""
        asked = np.arange(len(self._rows)) if among is None else np.flatnonzero(among[self._rows])
        asked, owners = asked[:_ASKED_ROWS], owners[self._rows]
        if self._ranks is None or not len(asked):
            return 0.0
        found = 0
        for row, distances in zip(asked, cdist(self._ranks[asked], self._ranks), strict=True):
            distances[row] = np.inf
            found += (owners[distances <= self._reach(distances)] != owners[row]).any()
        return float(found / len(asked))

    def _reach(self, distances: np.ndarray) -> float:
        """The distance to the farthest near copy; −1 if there is none."""
        ordered = np.sort(distances)
        last, first, later = (ordered[k:][: self._largest - 1] for k in (0, 1, _PLATEAU_ROWS))
        ends = (first > _GAP * last) & (later <= _PLATEAU_RISE * first)
        return float(last[ends].max(initial=-1))


def warnings_of(share: float, rows: str, *, grouped: bool) -> list[str]:
    """A warning if the `share` of the `rows` that has near copies is notable."""
    if share <= NOTABLE_SHARE:
        return []
    place = " in another group" if grouped else ""
    remedy = (
        "check that the groups are in the order of the rows, and that each holds all of its rows"
        if grouped
        else "name their groups, or keep one row of each"
    )
    return [
        f"About {round(share, 1):.0%} of the {rows} have near copies{place}: a few rows that are "
        "far closer to them than all others. If those belong together, as one patient's visits or "
        f"altered copies of one example do, THE BOUNDS DO NOT HOLD for new ones: {remedy}. If "
        "separate examples happen to lie so close, the bounds hold."
    ]


def _ranks(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray | None:
    """Ranks give every column the same scale, whatever its unit and its outliers."""
    sample = read(rows[:_ASKED_ROWS])
    tried = np.random.default_rng(0).permutation(sample.shape[1])[:_TRIED_COLUMNS]
    chosen = [k for k in tried if _is_detailed(sample[:, k])][:_MOST_COLUMNS]
    if len(chosen) < _FEWEST_COLUMNS:
        return None
    blocks = np.array_split(rows, 1 + len(rows) // _BLOCK_ROWS)
    columns = np.concatenate([read(block)[:, chosen] for block in blocks]).T
    # Where many columns look like row numbers, they are fine measurements.
    if (numbering := np.array(list(map(_is_row_number, columns)))).sum() <= _MOST_ROW_NUMBERS:
        columns = columns[~numbering]
    return np.stack([np.searchsorted(np.sort(x), x) for x in columns], 1).astype(np.float64)


def _is_row_number(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all()) and len(np.unique(values)) == len(values)


def _is_detailed(values: np.ndarray) -> bool:
    """Separate examples often agree in categories, and in columns that are mostly zero."""
    counts = np.unique(values, return_counts=True)[1]
    return len(counts) > _FEW_VALUES and 2 * counts.max() < len(values)
