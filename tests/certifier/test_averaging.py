"""Telling gradients that were averaged over two ranks from those that are equal by themselves."""

import pytest
import torch

from itgen.sgld.certifier.guards.averaging import are_averaged

PARAMETERS = [torch.zeros(64), torch.zeros(1)]


@pytest.mark.parametrize(
    ("first", "second", "averaged"),
    [
        ([[1, 2]], [[1, 2]], True),
        ([[1, 2], [3, 4]], [[1, 5], [3, 6]], True),
        ([[1, 2], [7, 7], [3, 4]], [[1, 2], [8, 8], [3, 4]], True),
        ([[1, 2], [1, 4]], [[1, 5], [1, 6]], False),
        ([[0, 2], [3, 4]], [[0, 5], [3, 6]], False),
        ([[1, 2], [3, 4]], [[5, 2], [6, 4]], False),
        ([[0, 0]], [[0, 0]], False),
    ],
    ids=["all", "a part", "some batches", "a penalty", "unused", "a small tensor", "none"],
)
def test_only_shared_gradients_that_follow_the_batches_count(first, second, averaged):
    assert are_averaged([first, second], PARAMETERS, 8) == averaged
