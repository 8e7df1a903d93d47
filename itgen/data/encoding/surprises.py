"""Values in new rows that are unlike those that a feature was fitted on."""

from collections.abc import Callable

import numpy as np

from itgen.data.encoding.features import CategoryFeature, Feature, NumberFeature
from itgen.data.source import Column, Indices
from itgen.data.text import listed, quoted
from itgen.errors import InputError

# Half of the rows that were trained on lie within one spread of their median.
_FAR_SPREADS, _FAR_SHARE, _FEWEST_ROWS, _VERY_FAR_SPREADS = 10, 0.75, 20, 50
_CENTURY = 36_525  # in days
_SAME_SOURCE = "certificate covers only rows from the same source."

Where = Callable[[int], str]


def surprise(feature: Feature, column: Column, where: Where) -> str | None:
    """A note for the user. Numbers that cannot be the dates that they stand for are refused."""
    if isinstance(feature, CategoryFeature):
        return _unlisted_values(feature, column, where)
    return _far_values(feature, column, where) or _lost_variation(feature, column)


def _unlisted_values(feature: CategoryFeature, column: Column, where: Where) -> str | None:
    name, trained = quoted(feature.column), listed(feature.categories, 5)
    if (unknown := feature.positions(column) < 0).mean() > 0.5:
        return (
            f"{where(int(unknown.argmax()))}: column {name} holds none of the values that were "
            f"trained on ({trained}) here, nor in most other rows. It has no say in the "
            "predictions for those rows."
        )
    if gaps := feature.respelled_gaps(column):
        return (
            f"Column {name} was trained on with the value {quoted(gaps[0])}, but its gaps are now "
            "written otherwise, and count as another value. pandas reads 'None' and 'NA' as "
            "empty, unless it is given keep_default_na=False."
        )
    if (row := feature.common_stranger(column)) is None:
        return None
    return (
        f"{where(row)}: column {name} holds a value that is common here, but is none of those "
        f"that were trained on ({trained}). Check how it is spelled."
    )


def _far_values(feature: NumberFeature, column: Column, where: Where) -> str | None:
    if not len(far := _far_rows(feature, column)):
        return None
    place = f"{where(int(far[0]))}: column {quoted(feature.column)}"
    value = column.numbers[far[0]]
    shown, usual = f"{value:g}", f" (about {feature.median:g})"
    if feature.kind == "date":
        if abs(value - feature.median) > _CENTURY and not column.all_dates().any():
            raise InputError(
                f"{place} was trained on dates, but holds the number {value:.15g}. Write it as a "
                "date, such as 2024-01-31"
            )
        shown, usual = "an early date", ""
    return (
        f"{place} holds {shown}, and like most of its values that is far from those that were "
        f"trained on{usual}. Check its units and the order of the columns; the {_SAME_SOURCE}"
    )


def _far_rows(feature: NumberFeature, column: Column) -> Indices:
    """None, unless they are most rows. Later dates are to be expected."""
    with np.errstate(over="ignore"):
        ahead = column.numbers.astype(np.float64) - feature.median
        spreads = np.abs(ahead) / feature.spread
    later = (feature.kind == "date") & (ahead > 0) & (column.all_dates() | (ahead <= _CENTURY))
    far = np.flatnonzero((spreads > _FAR_SPREADS) & ~later)
    most = len(far) >= _FAR_SHARE * int(np.count_nonzero(~np.isnan(spreads)))
    if len(far) < _FEWEST_ROWS:  # A few rows may all be outliers, so they must lie farther out.
        most = most and bool((spreads[far] > _VERY_FAR_SPREADS).all())
    return far if most else far[:0]


def _lost_variation(feature: NumberFeature, column: Column) -> str | None:
    known = column.numbers[np.isfinite(column.numbers)]
    varied = feature.kind == "number" and len(np.unique(known)) >= _FEWEST_ROWS
    if len(column.numbers) >= _FEWEST_ROWS and not (len(known) or feature.flags_missing):
        fault = "is empty in every row, and so has no say in the predictions"
    elif varied and np.ptp(known) * _FAR_SPREADS < feature.spread:
        fault = "varies far less than in training, so check its units (12% is read as 0.12)"
    else:
        return None
    return f"Column {quoted(feature.column)} {fault}. The {_SAME_SOURCE}"
