"""Recognizing rows whose columns have been renamed, reordered, rounded or rescaled.

A row's id follows from its exact content, so any such edit loses it. What survives is the row's
rank in each column. A sketch keeps those ranks, coarsely, for the rows that a model has seen.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.stats import binom, rankdata

from itgen.data.encoding.features import NumberFeature
from itgen.data.lazy import blocks
from itgen.data.source import Indices
from itgen.data.split import Split

Floats = NDArray[np.float64]

_MOST_COLUMNS, _FEWEST_COLUMNS, _MOST_RANKS = 64, 16, 2**24
_LEVELS = np.linspace(0, 1, 129)
_COARSENESS = 1 / 64  # of the levels and of ranks in a byte, together
_SAMPLE = 1000
_CERTAIN = 1e-9
_MOST_PIXELS, _THUMBNAIL = 4096, 8


class Values:
    """The columns of some rows by name, in their original units.

    Attributes:
        steady: whether an edited copy keeps its ranks. One of a text or of an image file need not.
    """

    def __init__(
        self,
        parts: Sequence[Any],
        names: Sequence[str] = (),
        numbers: Sequence[NumberFeature] = (),
        *,
        steady: bool = True,
    ) -> None:
        self.steady = steady
        self._parts = [part for part in parts if len(part)]
        self._shape = tuple(parts[0].shape[1:])
        self._numbers = {feature.column: feature for feature in numbers}
        self.names = list(names) or [f"input {k}" for k in range(math.prod(self._shape))]
        self.rows = sum(map(len, parts))

    @classmethod
    def of_split(cls, split: Split) -> Self:
        """The training rows, then the reserved rows, then the test rows."""
        parts = [rows.inputs for rows in (split.train, split.reserved, split.test)]
        numbers = [f for f in split.encoder.features if isinstance(f, NumberFeature)]
        names = split.feature_names
        if split.encoder.text is not None:
            parts = [np.hstack([x[:, :-1].astype(np.float32), _words(x[:, -1])]) for x in parts]
            names = (*names[:-1], *(f"words of the text {k}" for k in range(_MOST_COLUMNS)))
        elif split.encoder.resized and math.prod(split.encoder.image_shape) > _MOST_PIXELS:
            parts = [_thumbnails(part) for part in parts if len(part)]
            names = tuple(f"patch {k}" for k in range(parts[0].shape[1]))
        steady = split.encoder.text is None and not split.encoder.resized
        return cls(parts, names, numbers, steady=steady)

    def columns(self, positions: Sequence[int], most: int | None = None) -> Floats:
        """These columns, shaped (columns, rows); of at `most` so many rows from each part."""
        pieces = [
            np.asarray(part[start : min(start + 1024, most or len(part))])
            .reshape(-1, len(self.names))[:, positions]
            for part in self._parts
            for start in range(0, min(len(part), most or len(part)), 1024)
        ]  # fmt: skip
        columns = np.concatenate(pieces).T.astype(np.float64, order="C")
        for k, position in enumerate(positions):
            if (feature := self._numbers.get(self.names[position])) is not None:
                columns[k] = feature.original(columns[k])
        return columns


@dataclass(frozen=True, kw_only=True, eq=False)
class Sketch:
    """What is kept of the rows that a model saw. One without columns rules nothing out.

    Attributes:
        cleared: the ids of rows that need no comparison: they were dealt together with the seen
            rows, so their ids tell, or they have been compared before.
        names: of the columns that tell rows apart best.
        ranks: (seen rows, columns), from 0 to 255, among all `rows` of their file.
        marks, shares: (columns, marks): values, and the share of that file below each.
    """

    cleared: Indices
    names: tuple[str, ...] = ()
    rows: int = 0
    ranks: NDArray[np.uint8] = field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    marks: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    shares: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of(cls, values: Values, *, seen: Indices | slice, cleared: Indices) -> Self:
        sample = values.columns(range(len(values.names)), most=_SAMPLE // 4)
        count = int(np.clip(_MOST_RANKS // values.rows, _FEWEST_COLUMNS, _MOST_COLUMNS))
        chosen = np.argsort(-rankdata(sample, axis=1).var(1), kind="stable")[:count].tolist()
        columns = values.columns(chosen)
        levels = np.quantile(columns, _LEVELS, axis=1, method="lower").T
        # A mark on either side of each level, since equal values come back with rounding errors.
        margin = 1e-5 * (levels[:, -2:-1] - levels[:, 1:2]) + 1e-12
        marks = np.concatenate([levels - margin, levels + margin], axis=1)
        return cls(
            cleared=cleared,
            names=tuple(values.names[k] for k in chosen),
            rows=values.rows,
            ranks=_ranks(columns)[seen],
            marks=marks,
            shares=_shares(columns, marks),
        )

    def copies(self, values: Values, rows: Indices) -> int:
        """About how many of these `rows` are seen rows, if some certainly are; otherwise 0."""
        found = 0
        for own, theirs in (self._by_name(values), self._by_content(values)):
            if own:
                new = _ranks(values.columns(theirs))[rows]
                found = found or _count_copies(self.ranks[:, own], new)
        return found

    def rules_out(self, values: Values, rows: Indices) -> bool:
        """Whether each of these `rows` ranks far from every seen row, in a column of one name.

        Between two files, a copy's rank moves by at most the largest gap between their
        distributions; or, if the column was rescaled, by the gap between two samples.
        """
        own, theirs = self._by_name(values)
        if not own or not values.steady:
            return False
        columns = values.columns(theirs)
        gaps = np.abs(_shares(columns, self.marks[own]) - self.shares[own]).max(1)
        by_chance = 1.5 * math.sqrt(1 / self.rows + 1 / values.rows)
        reach = 255 * (np.maximum(gaps, by_chance) + _COARSENESS)
        tree, new = KDTree(self.ranks[:, own] / reach), _ranks(columns)[rows] / reach
        return all(
            np.isinf(tree.query(block, p=np.inf, distance_upper_bound=1)[0]).all()
            for block in np.array_split(new, math.ceil(len(new) / 64))
        )

    def to_state(self) -> dict[str, Any]:
        """Plain values and tensors, which `torch.load(weights_only=True)` accepts."""
        import torch

        return {
            key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for key, value in vars(self).items()
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{k: v.cpu().numpy() if hasattr(v, "numpy") else v for k, v in state.items()})

    def _by_name(self, values: Values) -> tuple[list[int], list[int]]:
        place = {name: k for k, name in enumerate(values.names)}
        own = [k for k, name in enumerate(self.names) if name in place]
        return own, [place[self.names[k]] for k in own]

    def _by_content(self, values: Values) -> tuple[list[int], list[int]]:
        """Each column with the one whose values are distributed most like its own."""
        sample = values.columns(range(len(values.names)), most=_MOST_RANKS // len(values.names))
        levels = np.quantile(sample, _LEVELS, axis=1, method="lower").T
        own = self.marks[:, : len(_LEVELS)]
        return list(range(len(own))), [int(np.abs(levels - x).mean(1).argmin()) for x in own]


def _words(texts: NDArray[Any]) -> NDArray[np.float32]:
    """Each text's words as a few numbers, whatever their case, accents and punctuation."""
    from sklearn.feature_extraction.text import HashingVectorizer

    if not len(texts):
        return np.zeros((0, _MOST_COLUMNS), np.float32)
    counter = HashingVectorizer(n_features=_MOST_COLUMNS, strip_accents="unicode", dtype=np.float32)
    return np.asarray(counter.transform(texts).toarray())


def _thumbnails(images: Any) -> NDArray[np.float32]:
    import torch

    small = [
        torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(block), _THUMBNAIL).flatten(1)
        for block in blocks(images)
    ]
    return torch.cat(small).numpy()


def _ranks(columns: Floats) -> NDArray[np.uint8]:
    """(rows, columns). Equal values share the middle of their ranks."""
    ranks = [(rankdata(column) - 0.5) * (256 / len(column)) for column in np.nan_to_num(columns)]
    return np.stack([rank.astype(np.uint8) for rank in ranks], axis=1)


def _shares(columns: Floats, marks: Floats) -> Floats:
    below = [np.searchsorted(np.sort(c), at) for c, at in zip(columns, marks, strict=True)]
    return np.stack(below) / columns.shape[1]


def _count_copies(ranks: NDArray[np.uint8], new_ranks: NDArray[np.uint8]) -> int:
    """Copies stand far closer to one old row than to the next, and more often than old rows do."""
    if len(ranks) < 3:
        return 0
    # Ranks are evenly spaced, so in few columns those of any two files would coincide.
    blur, random = max(1, 256 / min(len(ranks), len(new_ranks))), np.random.default_rng(0)
    old, new = (
        part + blur * random.standard_normal(part.shape, np.float32) for part in (ranks, new_ranks)
    )
    asked, control = (rows[:: math.ceil(len(rows) / _SAMPLE)] for rows in (new, old))
    hits, chance = _twins(old, asked, skip=0), _twins(old, control, skip=1)
    share = len(asked) / (len(asked) + len(control))
    excess = hits / len(asked) - chance / len(control)
    certain = binom.sf(hits - 1, hits + chance, share) < _CERTAIN and 2 * excess > hits / len(asked)
    return round(excess * len(new)) if certain else 0


def _twins(old: NDArray[Any], rows: NDArray[Any], *, skip: int) -> int:
    """How many old rows are under half as far from one of `rows` as its next neighbour is."""
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=skip + 2, algorithm="brute").fit(old)
    distances, neighbours = search.kneighbors(rows)
    return len(set(neighbours[2 * distances[:, skip] < distances[:, skip + 1], skip].tolist()))
