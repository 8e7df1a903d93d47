"""Accepting a user's outside rows, which must be none of the certified ones."""

from typing import Any

from itgen.core import guards
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.errors import InputError
from itgen.sgld.gradients.units import Units

_SPLIT = (
    "Split the rows at random first, as torch.utils.data.random_split does, and give one part as "
    "train_set and the other as outside_set"
)


def outside_units(train: Units, dataset: Any, groups: Any) -> Units:
    rows = Examples(dataset, collate_fn=train.rows.collate_fn)
    if shared := rows.count_same_rows(train.rows):
        raise InputError(f"{shared:,} rows of outside_set are rows of train_set. {_SPLIT}")
    if (groups is None) != (train.grouping is None):
        raise InputError(
            "give both groups and outside_groups, or neither: no group may have rows in both "
            "train_set and outside_set, and only their names can show that"
        )
    grouping = Grouping.of(groups, len(rows))
    if grouping and train.grouping:
        # As text, since one table may give a patient's number as 17, and another as "17".
        names = {str(name).removesuffix(".0") for name in train.grouping.names}
        if both := [name for name in grouping.names if str(name).removesuffix(".0") in names]:
            raise InputError(
                f"{len(both):,} groups have rows in both train_set and outside_set, such as "
                f"{both[0]!r}; set whole groups aside"
            )
    return Units(rows, grouping, train.class_weights)


def copy_warnings(train: Units, outside: Units) -> list[str]:
    learner = "the start or the preconditioner (outside_set)"
    return guards.check_shared_rows(outside.rows, train.rows, learner=learner)
