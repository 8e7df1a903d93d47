"""What a data frame's labels tell beyond its cells: another order, or groups of rows."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from itgen.data.groups import is_identifier, repeats_as_identifier
from itgen.errors import InputError

_MISALIGNED = (
    "The index of {} lists the rows in another order than that of {}. itgen pairs them by "
    "position, so if the index is right, THE CERTIFICATE DOES NOT HOLD. Put them in one order, as "
    "with .loc[X.index], or pass an array if the positions are right."
)
_GROUPED = (
    "{!r} looks like an identifier, yet its {:,} values repeat over {:,} rows. If rows with one "
    "value belong together, they are not independent and THE CERTIFICATE DOES NOT HOLD for new "
    "ones: pass it as groups, and keep each group on one side of any split."
)


def index_of(values: Any) -> Any:
    return values.index if hasattr(values, "iloc") else None


def columns_of(values: Any) -> list[Any] | None:
    return list(values.columns) if hasattr(values, "columns") else None


def misaligned(inputs: Any, indices: Mapping[str, Any]) -> list[str]:
    """A warning for each of the named `indices` that is a reordering of the first that exists."""
    columns = inputs.items() if isinstance(inputs, Mapping) else ()
    named = {"the inputs": index_of(inputs)}
    named |= {f"the column {name!r}": index_of(column) for name, column in columns}
    present = [
        (name, index) for name, index in (named | dict(indices)).items() if index is not None
    ]
    return [
        _MISALIGNED.format(name, present[0][0])
        for name, index in present[1:]
        if not index.equals(present[0][1]) and _reordered(present[0][1], index)
    ]


def forgotten_groups(inputs: Any, *, in_columns: bool) -> list[str]:
    """A warning for each level of a pandas index, or each column too, that seems to name groups."""
    if (index := index_of(inputs)) is None:
        return []
    named = [(name, index.get_level_values(level)) for level, name in enumerate(index.names)]
    named += list(inputs.items()) if in_columns and inputs.ndim == 2 else []
    rows = len(index)
    return [
        _GROUPED.format(name, count, rows)
        for name, values in named
        if isinstance(name, str)
        and is_identifier(name)
        and repeats_as_identifier(name, count := values.astype(str).nunique(), rows)
    ]


def check_column_order(trained: Collection[Any] | None, inputs: Any) -> None:
    """For a model that knows its columns by their places."""
    old, new = ([*map(str, names or ())] for names in (trained, columns_of(inputs)))
    # Numbers are often only places, so a shift in them alone means nothing.
    named = {name for name in set(old) & set(new) if not name.isdecimal()}
    moved = len(old) == len(new) and any(old.index(name) != new.index(name) for name in named)
    if moved or _reordered(old, new):
        raise InputError(
            "the columns are in another order than in training, and this model reads them by "
            f"position; select them in the order that begins {list(trained or ())[:5]}"
        )


def _reordered(first: Any, second: Any) -> bool:
    if first is None or second is None:
        return False
    return list(first) != list(second) and Counter(first) == Counter(second)
