"""itgen reads rows by position. Where pandas' labels tell of another order, the user is told."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from itgen.errors import InputError

_MISALIGNED = (
    "The index of {} lists the rows in another order than that of the inputs. itgen pairs them by "
    "position, so if the index is right, THE CERTIFICATE DOES NOT HOLD. Put them in one order, as "
    "with .loc[X.index], or pass an array if the positions are right."
)


def index_of(values: Any) -> Any:
    return values.index if hasattr(values, "iloc") else None


def columns_of(values: Any) -> list[Any] | None:
    return list(values.columns) if hasattr(values, "columns") else None


def misaligned(inputs: Any, indices: Mapping[str, Any]) -> list[str]:
    """A warning for each of the named `indices` that is a reordering of the inputs' own."""
    own = index_of(inputs)
    return [_MISALIGNED.format(name) for name, index in indices.items() if _reordered(own, index)]


def check_column_order(trained: Sequence[Any] | None, inputs: Any) -> None:
    """For a model that knows its columns by their places."""
    if _reordered(trained, columns_of(inputs)):
        raise InputError(
            "the columns are in another order than in training, and this model reads them by "
            f"position; select them in the order that begins {list(trained or ())[:5]}"
        )


def _reordered(first: Any, second: Any) -> bool:
    if first is None or second is None:
        return False
    return list(first) != list(second) and Counter(first) == Counter(second)
