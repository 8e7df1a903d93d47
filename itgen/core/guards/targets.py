"""Noticing targets that reach the model's inputs while the rows are made into a batch."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from itgen.core.calling import fields, label_key, split_batch, tensors_in, with_fields
from itgen.core.checksums import digest
from itgen.core.examples import Examples
from itgen.core.guards.generators import Generators

_ROWS = 32
_LEAK = (
    "The model's inputs change with the targets, through the collate_fn or a batch hook, as with "
    "teacher forcing or an augmentation by class. The bounds are about such inputs, and NOT ABOUT "
    "PREDICTIONS WITHOUT THE TARGETS. Make the evaluated inputs from the row's inputs alone."
)


def check_targets_stay_out(
    examples: Examples, collate_fn: Callable[[Any], Any] | None
) -> list[str]:
    """A warning if `collate_fn` makes other inputs of rows that have exchanged their targets."""
    if collate_fn is None:
        return []
    generators = Generators(examples.dataset, collate_fn)

    def inputs_of(rows: list[Any]) -> str:
        with generators.seeded(0):
            return digest(tensors_in(split_batch(collate_fn(copy.deepcopy(rows)))[0]))

    try:
        with generators.seeded(1):
            rows = [examples.row(index) for index in examples.rows_of_all_kinds(_ROWS)]
        exchanged = list(map(_with_target_of, rows, [*rows[1:], rows[0]]))
        first = inputs_of(rows)
        return [_LEAK] * (first != inputs_of(exchanged) and first == inputs_of(rows))
    except Exception:  # The rows may have any form, and a target may fit only its own row.
        return []


def _with_target_of(row: Any, other: Any) -> Any:
    key = label_key(row) if isinstance(row, Mapping) else 1
    return with_fields(row, (fields(row) or {}) | {key: split_batch(other)[1]})
