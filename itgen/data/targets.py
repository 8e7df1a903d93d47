"""Whether the target is a class or a number, and each row's number if it is one."""

import numpy as np
from numpy.typing import NDArray

from itgen.data import limits
from itgen.data.config import DataConfig
from itgen.data.source import Source
from itgen.data.text import counted, quoted
from itgen.errors import InputError, check_choice

KINDS = CLASSIFICATION, REGRESSION = ("classification", "regression")
MOST_NUMBERED_CLASSES = 20


def choose_kind(source: Source, config: DataConfig, kind: str | None) -> str:
    """`kind`, or else regression for a target of many numbers that do not count classes.

    This reads every row, as a refusal does: it picks the question, and shapes neither answer.
    """
    known = config.classes is not None or source.classes or source.listed_classes
    if kind is None:
        many = not known and config.rules != 1 and _is_measured(source)
        return REGRESSION if many else CLASSIFICATION
    check_choice("task.kind", kind, KINDS)
    if kind == REGRESSION and config.classes is not None:
        raise InputError("data.classes lists classes, but task.kind is regression: remove one")
    return kind


def _is_measured(source: Source) -> bool:
    column = source.numbers
    if column is None or column.dates is not None:
        return False
    numbers = column.numbers[~np.isnan(column.numbers)]
    values, words = np.unique(numbers), len(column.word_rows())
    if len(values) <= MOST_NUMBERED_CLASSES:
        return False
    if np.any(values != np.floor(values)):
        return 10 * words < len(numbers)
    counting = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return not words and not (counting and len(values) <= limits.CLASSES)


def numeric_targets(source: Source) -> tuple[NDArray[np.float64], list[str]]:
    """Each row's target in its own units, NaN if it has none, and a warning about those."""
    column, target = source.numbers, f"the target {quoted(source.target)}"
    if column is None or column.dates is not None or np.isnan(column.numbers).all():
        raise InputError(
            f"{target} of {source.name} holds no numbers to predict: name another column in "
            "data.target, or set task.kind=classification"
        )
    if column.problem is not None:
        raise InputError(column.problem)
    if len(rows := np.union1d(column.word_rows(), np.flatnonzero(np.isinf(column.numbers)))):
        text = source.labels.values[source.labels.codes[rows[0]]]
        raise InputError(
            f"{source.where(int(rows[0]))}: {quoted(text)} in {target} is no finite number "
            f"({len(rows):,} such in all). Correct it, or list the value in data.missing"
        )
    warnings = []
    if len(rows := np.flatnonzero(np.isnan(column.numbers))):
        warnings.append(
            f"Dropped {counted(len(rows), 'row')} without a number in {target}, the first at "
            f"{source.where(int(rows[0]))}. The bounds speak of rows that have one."
        )
    if any(str(text).rstrip().endswith("%") for text in source.labels.values):
        warnings.append(
            f"Percentages in {target} are read as fractions, so 12% is 0.12. The cap, the errors "
            "and the bounds are fractions too: 0.03 means 3 percentage points."
        )
    return column.numbers.astype(np.float64), warnings
