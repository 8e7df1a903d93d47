"""Rows that belong together, such as a patient's visits. The independent example is the group."""

from typing import Any

import numpy as np
import torch

from itgen.core.checksums import digest
from itgen.core.streams import stream
from itgen.errors import InputError


class Grouping:
    """The groups of some rows, numbered in the order in which they first appear.

    Attributes:
        owners: each row's group.
        names, sizes, firsts: each group's name, its number of rows, and its first row.
    """

    def __init__(self, groups: Any, rows: int) -> None:
        numbers: dict[Any, int] = {}
        names = _names(groups, rows)
        self.owners = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)
        self.names = list(numbers)
        _check_spelling(self.names)
        self.sizes = np.bincount(self.owners)
        self._order = np.argsort(self.owners, kind="stable")
        self._starts = np.cumsum(self.sizes) - self.sizes
        self.firsts = self._order[self._starts]

    @classmethod
    def of(cls, groups: Any, rows: int) -> "Grouping | None":
        return None if groups is None else cls(groups, rows)

    def __len__(self) -> int:
        return len(self.sizes)

    def rows_of(self, chosen: np.ndarray) -> np.ndarray:
        """The rows of the `chosen` groups, group after group."""
        sizes = self.sizes[chosen]
        shifts = self._starts[chosen] - (np.cumsum(sizes) - sizes)
        return self._order[np.arange(sizes.sum()) + shifts.repeat(sizes)]

    def one_row_each(self, generator: np.random.Generator | None = None) -> np.ndarray:
        """A random row of each group: independent rows, by default the same at each call."""
        # One draw for each group, so that no group's size has a say in another's row.
        draws = (generator or stream(0, "one row each")).random(len(self))
        return self._order[self._starts + (draws * self.sizes).astype(np.int64)]

    def shares(self) -> np.ndarray:
        """Each row's part of its group."""
        return 1 / self.sizes[self.owners]

    def fingerprint(self) -> str:
        return digest([torch.from_numpy(self.owners)])


def by_example(values: np.ndarray, grouping: Grouping | None) -> np.ndarray:
    """From values for each row, their means for each group, column by column.

    A NaN is passed over, and a group that has nothing else gets NaN.
    """
    if grouping is None:
        return values
    if values.ndim == 2:
        return np.stack([by_example(column, grouping) for column in values.T], 1)
    counted = ~np.isnan(values)
    owners = grouping.owners[counted]
    sums, counts = (np.bincount(owners, x, len(grouping)) for x in (values[counted], None))
    return np.divide(sums, counts, out=np.full(len(grouping), np.nan), where=counts > 0)


def count_independent(groups: np.ndarray | None, rows: int) -> int:
    """The number of independent examples among so many rows."""
    return rows if groups is None else len(np.unique(groups))


def _check_spelling(names: list[Any]) -> None:
    """One group under two names would count as two independent examples."""
    spelled: dict[str, Any] = {}
    for name in names if any(isinstance(name, str) for name in names) else ():
        if (other := spelled.setdefault(str(name).strip(), name)) is not name:
            raise InputError(
                f"the groups {other!r} and {name!r} differ only in spaces or in type; give one "
                "group one name, and different groups clearly different ones"
            )


def _names(groups: Any, rows: int) -> list[Any]:
    if isinstance(groups, torch.Tensor):
        groups = groups.detach().cpu()
    elif isinstance(groups, list | tuple) or (hasattr(groups, "iloc") and groups.ndim == 1):
        groups = list(map(_plain, groups))
        if all(isinstance(x, tuple) for x in groups):  # such as (site, patient)
            groups = np.fromiter(groups, object, len(groups))
    array = np.asarray(groups, dtype=object if isinstance(groups, list) else None)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"groups must name one group for each of the {rows:,} rows; got shape {array.shape}"
        )
    names = array.ravel().tolist()
    for row, name in enumerate(names):
        if _is_missing(name):
            raise InputError(
                f"row {row:,} has no group; give each row its group, or a new one if it belongs "
                "with no other row"
            )
    return names


def _plain(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    return name.tolist() if isinstance(name, torch.Tensor) else name


def _is_missing(name: Any) -> bool:
    if isinstance(name, tuple):
        return any(map(_is_missing, name))
    # NaN and its kin differ from themselves, so each would pass for a group of its own.
    same = name == name
    return name is None or not (isinstance(same, bool | np.bool_) and same)
