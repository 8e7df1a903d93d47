"""Finding rows that come in small, tight clusters, as a patient's visits or altered copies do.

Rows from a smooth distribution have neighbours at all distances. A row has near copies if the
distance at least doubles from one of its neighbours to the next, and then hardly grows.
"""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import median_filter

NOTABLE_SHARE = 0.25
ROWS_IN_MEMORY, ROWS_TO_READ = 16_384, 4096

_ASKED_ROWS, _BLOCK_ROWS, _TRIED_COLUMNS = 128, 64, 1024
_FEWEST_COLUMNS, _MOST_COLUMNS, _FEW_VALUES = 8, 64, 16
_MOST_ROW_NUMBERS = 2
_SPIKE, _SPIKE_WINDOW = 3, 15
_FEWEST_SHARED_COLUMNS, _FAR_OUT = 6, 10  # The latter is in interquartile ranges.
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
        self._views = _views(read, self._rows) if self._largest > 1 else []

    def share_with_copies(self, owners: np.ndarray, among: np.ndarray | None = None) -> float:
        """Of the rows, or those in the mask `among`: how many have near copies of another owner."""
        asked = np.arange(len(self._rows)) if among is None else np.flatnonzero(among[self._rows])
        asked, owners = asked[:_ASKED_ROWS], owners[self._rows]
        found = np.zeros(len(asked), bool)
        for ranks in self._views if len(asked) else ():
            for k, distances in enumerate(_distances(ranks[asked], ranks)):
                distances[asked[k]] = np.inf
                found[k] |= (owners[distances <= self._reach(distances)] != owners[asked[k]]).any()
        return float(found.sum() / max(1, len(asked)))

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


def _views(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
    """The rows as they are, and without what may be missing: one such cell moves a row far away."""
    sample = read(rows[:_ASKED_ROWS])
    tried = np.random.default_rng(0).permutation(sample.shape[1])[:_TRIED_COLUMNS]
    counts = {k: np.unique(sample[:, k], return_counts=True)[1] for k in tried}
    # Separate examples often agree in categories, and mostly empty columns tell less than others.
    detailed = [k for k in tried if len(counts[k]) > _FEW_VALUES]
    filled = [k for k in detailed if 2 * counts[k].max() < len(sample)]
    is_sparse = len(filled) < _FEWEST_COLUMNS
    if len(detailed) < _FEWEST_COLUMNS:
        return []
    columns = _read_columns(read, rows, (detailed if is_sparse else filled)[:_MOST_COLUMNS])
    gaps = np.stack([_may_be_missing(values) for values in columns])
    whole = map(_steps, columns) if is_sparse else map(_ranks, columns, np.zeros_like(gaps))
    views = [whole, map(_ranks, columns, gaps)][: 1 + bool(gaps.any())]
    return [np.stack(list(view), 1) for view in views]


def _read_columns(
    read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, chosen: list[int]
) -> np.ndarray:
    blocks = np.array_split(rows, 1 + len(rows) // _BLOCK_ROWS)
    columns = np.concatenate([read(block)[:, chosen] for block in blocks]).T
    # Where many columns look like row numbers, they are fine measurements.
    if (numbering := np.array(list(map(_is_row_number, columns)))).sum() <= _MOST_ROW_NUMBERS:
        columns = columns[~numbering]
    return columns


def _may_be_missing(values: np.ndarray) -> np.ndarray:
    """NaN, a code far from the other values, or one that is much commoner than those around it."""
    gaps = ~np.isfinite(values := values.astype(np.float64))
    distinct, counts = np.unique(values[~gaps], return_counts=True)
    if len(distinct) > 1:
        low, high = np.quantile(distinct, [0.25, 0.75])
        gaps |= np.abs(values - (low + high) / 2) > _FAR_OUT * (high - low)
        usual = median_filter(counts, _SPIKE_WINDOW, mode="constant", cval=1)
        gaps |= np.isin(values, distinct[counts > _SPIKE * usual])
        if counts.max() > 2 * np.sort(counts)[-2]:
            gaps |= values == distinct[counts.argmax()]
    return gaps


def _ranks(values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Ranks give every column the same scale, whatever its unit and its outliers."""
    known = np.sort(values[~gaps])
    return np.where(
        gaps, np.nan, np.searchsorted(known, values) * len(values) // max(1, len(known))
    )


def _steps(values: np.ndarray) -> np.ndarray:
    """Ranks among the distinct values, so that a common zero lies next to the smallest number."""
    distinct, places = np.unique(values, return_inverse=True)
    return (places * len(values) // len(distinct)).astype(np.float64)


def _distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Root mean squares over the columns that both rows have; NaN if those are too few."""
    (a, has_a), (b, has_b) = ((np.nan_to_num(x), np.isfinite(x) * 1.0) for x in (some, others))
    squares, shared = a**2 @ has_b.T + has_a @ (b**2).T - 2 * a @ b.T, has_a @ has_b.T
    return np.sqrt(squares / np.where(shared < _FEWEST_SHARED_COLUMNS, np.nan, shared))


def _is_row_number(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all()) and len(np.unique(values)) == len(values)
