"""Counting the copies of rows, behind a field of their own or behind augmentation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from itgen import _near_copies
from itgen.core.calling import leaves
from itgen.core.examples import Examples, as_table, field_hashes, one_table, row_arrays
from itgen.core.guards.generators import Generators

_REREAD_ROWS, _SEEDED_ROWS, _LOOKED_AT = 128, 4096, 16
# A field with no more values than this is a category, or a mask of a few lengths.
_FEW_VALUES = 16
_LONG_TEXT, _MANY_BENDS = 24, 8
_NEAR_ROWS, _NEAR_NUMBERS, _LABELS_READ = 2048, 256, 32


@dataclass(frozen=True)
class Copies:
    """`count` of the `checked` rows turn up again under another owner, equal as `how` says."""

    count: int
    checked: int
    how: str = "in input and target"


@dataclass(frozen=True, eq=False)
class _Rows:
    """Rows of one or more datasets: their fields' hashes, their owners, and where they are."""

    fields: np.ndarray
    owners: np.ndarray
    sources: list[Examples]
    places: np.ndarray  # (rows, 2): the source, and the index there

    def row(self, position: int) -> Any:
        source, index = self.places[position]
        return self.sources[source].row(index)


def count_copies(sources: Sequence[Examples], owners: Sequence[np.ndarray]) -> Copies:
    """The most copies that any comparison finds. `owners` has each source's owner of each row."""
    generators = Generators(*(examples.dataset for examples in sources if not examples.in_memory))

    def gather(read: Callable[[Examples], tuple[np.ndarray, np.ndarray]]) -> _Rows:
        indices, fields = zip(*map(read, sources), strict=True)
        places = [np.stack([np.full(len(own), k), own], 1) for k, own in enumerate(indices)]
        owned = np.concatenate([own[at] for own, at in zip(owners, indices, strict=True)])
        return _Rows(one_table(fields), owned, list(sources), np.concatenate(places))

    def hashes(examples: Examples, indices: np.ndarray, seed: int) -> np.ndarray:
        with generators.seeded(seed):
            return one_table([field_hashes(examples.row(index)) for index in indices])

    def alike(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        indices = examples.drawn_rows(_SEEDED_ROWS)
        return indices, one_table([hashes(examples, index, 0) for index in indices[:, None]])

    def varies(examples: Examples, seeds: tuple[int, int]) -> bool:
        if examples.in_memory:
            return False
        indices = examples.drawn_rows(_REREAD_ROWS)
        first, second = (hashes(examples, indices, seed) for seed in seeds)
        return not np.array_equal(first, second)

    rows = gather(lambda examples: (examples.survey.indices, examples.survey.fields))
    with generators.seeded(0):
        found = [*_equal(rows)]
        # Augmentation hides the copies of a row, unless each gets the same random numbers.
        if any(varies(examples, (1, 2)) for examples in sources):
            found += _equal(rows := gather(alike))
            if any(varies(examples, (1, 1)) for examples in sources):
                found += _near(rows)
    return max(found, key=lambda copies: copies.count / copies.checked)


def share_with_near_copies(sources: Sequence[Examples], owners: np.ndarray) -> float:
    """Of the last source's rows, how many have a near copy of another owner in any source."""
    homes = np.arange(len(sources)).repeat([len(examples) for examples in sources])
    places = np.concatenate([np.arange(len(examples)) for examples in sources])

    def read(rows: np.ndarray) -> np.ndarray:
        table = np.zeros((len(rows), width), np.float32)
        for home in np.unique(homes[rows]):
            own = homes[rows] == home
            table[own] = _measurements(sources[home], places[rows[own]], width)
        return table

    stored = [examples.dataset for examples in sources if not examples.in_memory]
    most = _near_copies.ROWS_TO_READ if stored else _near_copies.ROWS_IN_MEMORY
    with Generators(*stored).seeded(0), np.errstate(over="ignore"):
        width, classes = len(_measured(sources[-1].row(0))), _count_classes(sources[-1])
        near = _near_copies.Neighbourhoods(read, len(homes), most=most, classes=classes)
    return near.share_with_copies(owners, homes == len(sources) - 1)


def _measurements(examples: Examples, indices: np.ndarray, width: int) -> np.ndarray:
    """`_measured` for some rows, each cut or padded to `width`."""
    if examples.in_memory:
        tables = map(as_table, leaves(examples.gather(indices)))
        kept = (table.real for table in tables if table.dtype != np.int64)
        return np.hstack([*kept, np.zeros((len(indices), width), np.float32)])[:, :width]
    return np.stack([np.pad(_measured(examples.row(i)), (0, width))[:width] for i in indices])


def _measured(row: Any) -> np.ndarray:
    """Long integers are ids of tokens or categories, where closeness means nothing."""
    fields = (leaf for leaf in leaves(row) if row_arrays(leaf)[0].dtype != np.int64)
    return np.concatenate([np.zeros(0), *map(_numbers, fields)])


def _count_classes(examples: Examples) -> int:
    """The values of the coarsest field that varies, unless it holds measurements."""
    survey, counts = examples.survey, []
    for field, column in enumerate(survey.fields.T):
        _, firsts = np.unique(column, return_index=True)
        if 1 < len(firsts) < len(survey.indices):
            rows = survey.indices[np.sort(firsts)[:_LABELS_READ]]
            values = [x for row in rows for x in leaves(examples.row(row))[field : field + 1]]
            if all(_may_be_a_label(value, len(firsts)) for value in values):
                counts.append(len(firsts))
    return min(counts, default=1)


def _may_be_a_label(leaf: Any, classes: int) -> bool:
    """Classes are numbered from 0 or 1, with integers. An age or a price is whole too."""
    if len(numbers := _numbers(leaf)) != 1:
        return not (numbers % 1).any()
    return row_arrays(leaf)[0].dtype.kind in "biu" and abs(numbers[0]) <= 1.1 * classes + 1


def repeats_across(keys: np.ndarray, owners: np.ndarray) -> int:
    """How often a row of `keys` turns up again under a further owner."""
    codes = _codes(keys)
    return int(_distinct(_codes(np.column_stack([codes, owners]))) - _distinct(codes))


def _codes(keys: np.ndarray) -> np.ndarray:
    """A number from 0 on for each distinct row of `keys`."""
    codes = np.zeros(len(keys), np.int64)
    for column in keys.T:
        own = np.unique(column, return_inverse=True)[1]
        codes = np.unique(codes * len(keys) + own, return_inverse=True)[1]
    return codes


def _distinct(codes: np.ndarray) -> int:
    return int(codes.max()) + 1


def _equal(rows: _Rows) -> Iterator[Copies]:
    """Rows that are equal as a whole, and in each choice of fields that tells examples apart."""
    count, width = rows.fields.shape
    yield Copies(repeats_across(rows.fields, rows.owners), count)
    if width < 3:
        return
    columns = [_codes(rows.fields[:, [k]]) for k in range(width)]
    first = leaves(rows.row(0))
    # All but what may be an index, a copy's number or a name.
    content = [k for k, leaf in enumerate(first) if not _is_tag(leaf)]
    for chosen, telling in [*(([k], _is_rich) for k in range(width)), (content, _is_varied)]:
        keys = rows.fields[:, chosen]
        codes = _codes(keys)
        if not _FEW_VALUES < _distinct(codes) < count:
            continue
        others = [own for k, own in enumerate(columns) if k not in chosen]
        labels = [own for own in others if 1 < _distinct(own) < count]
        # Copies share their label too, which rows that only share a category or a mask do not.
        agree = any(_determines(codes, label) for label in labels) if labels else len(chosen) > 1
        if not agree:
            continue
        _, firsts, sizes = np.unique(codes, return_index=True, return_counts=True)
        repeated = firsts[sizes > 1]
        looked_at = (leaves(rows.row(at)) for at in repeated[:: 1 + len(repeated) // _LOOKED_AT])
        told = [any(telling(row[k]) for k in chosen if k < len(row)) for row in looked_at]
        if np.mean(told) > 0.5:
            yield Copies(
                repeats_across(keys, rows.owners), count, "but for a field such as an index"
            )


def _determines(codes: np.ndarray, other: np.ndarray) -> bool:
    """Whether nearly all rows that repeat a code repeat its value in `other` too."""
    together = len(codes) - _distinct(_codes(np.column_stack([codes, other])))
    return together >= 0.9 * (len(codes) - _distinct(codes))


def _numbers(leaf: Any) -> np.ndarray:
    """Of a numeric field or an image; none for a text or another object."""
    array = np.concatenate(row_arrays(leaf))
    numeric = array.dtype != np.uint8 or hasattr(leaf, "shape") or hasattr(leaf, "size")
    return np.nan_to_num(array.real.astype(np.float64)) if numeric else np.zeros(0)


def _is_tag(leaf: Any) -> bool:
    numbers = _numbers(leaf)
    return len(numbers) <= 1 and not (numbers % 1).any()


def _is_varied(leaf: Any) -> bool:
    """Not so for a padding mask, a one-hot code or a range of positions."""
    numbers = _numbers(leaf)
    return _is_rich(leaf) or bool(np.count_nonzero(np.diff(numbers, 2)) >= _MANY_BENDS)


def _is_rich(leaf: Any) -> bool:
    """Whether separate examples would hardly share such a field, whatever the others hold."""
    if isinstance(leaf, str | bytes):
        return len(leaf) >= _LONG_TEXT
    numbers = _numbers(leaf)
    values = np.unique(numbers)
    measured = np.count_nonzero(values % 1) > 1 and len(values) > min(2, len(numbers) - 1)
    bends = np.count_nonzero(np.diff(numbers, 2))
    return bool(measured or (len(values) > _FEW_VALUES and bends >= _MANY_BENDS))


def _near(rows: _Rows) -> Iterator[Copies]:
    """Where draws cannot be repeated: rows that are as close as two readings of one row are."""
    positions = np.arange(len(rows.owners))[:: 1 + (len(rows.owners) - 1) // _NEAR_ROWS]
    asked = positions[:: 1 + len(positions) // _REREAD_ROWS]

    def widest(position: int) -> np.ndarray:
        numbers = max(map(_numbers, leaves(rows.row(position))), key=len)
        places = np.random.default_rng(0).permutation(len(numbers))[:_NEAR_NUMBERS]
        return np.pad(numbers[places], (0, _NEAR_NUMBERS - len(places)))

    table = np.stack([widest(position) for position in positions])
    if np.count_nonzero(table.std(0)) < _FEW_VALUES:  # In few dimensions all rows have neighbours.
        return
    distances = cdist(np.stack([widest(position) for position in asked]), table)
    own = distances[np.arange(len(asked)), np.searchsorted(positions, asked)]
    close = distances <= 1.5 * own[:, None]
    # Only a draw that is slight beside the distances between rows tells anything.
    close &= (5 * own < np.median(distances, axis=1))[:, None]
    sizes = np.array(
        [
            len({rows.owners[at], *rows.owners[positions[row]]})
            for at, row in zip(asked, close, strict=True)
        ]
    )
    if (share := np.mean(1 - 1 / sizes)) > 0.1:
        yield Copies(round(share * len(positions)), len(positions), "but for their augmentation")
