import pandas as pd
import pytest
import torch

from itgen import InputError
from itgen.core.groups import Grouping

KEYS = [("a", 1), ("b", 1), ("a", 1), ("a", 2)]


@pytest.mark.parametrize(
    "groups",
    [
        KEYS,
        pd.Series(KEYS),
        [(a, torch.tensor(b)) for a, b in KEYS],
        pd.Series(list(torch.tensor([5, 3, 5, 4])), dtype=object),
    ],
)
def test_a_group_may_be_named_by_several_parts_or_by_a_tensor(groups):
    assert Grouping(groups, 4).owners.tolist() == [0, 1, 0, 2]


def test_a_name_that_lacks_a_part_is_refused():
    with pytest.raises(InputError, match="row 4 has no group"):
        Grouping([*KEYS, ("a", float("nan"))], 5)


@pytest.mark.parametrize("groups", [["p1", "p2", "p1 "], [1, 2, "1"]])
def test_one_group_under_two_spellings_is_refused(groups):
    with pytest.raises(InputError, match="only in spaces or in type"):
        Grouping(groups, 3)
