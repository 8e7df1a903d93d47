import itertools

import pytest
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

from tests.certifier.problems import make, train
from tests.helpers import blobs


def train_beside(data, second):
    model, _, certifier = make(data=data, steps=1)
    extra = itertools.cycle(DataLoader(second, 8, shuffle=True))
    for (x, y), (other_x, other_y) in zip(certifier.batches(), extra, strict=False):
        (F.cross_entropy(model(x), y) + F.cross_entropy(model(other_x), other_y)).backward()
        certifier.step()
    return certifier.report()


def test_a_second_loader_of_the_training_rows_is_warned_of():
    data = blobs(120)
    with pytest.warns(UserWarning, match="Another DataLoader"):
        assert train_beside(data, Subset(data, range(60))).warnings


def test_other_rows_and_a_loader_that_was_only_peeked_at_are_not():
    data = blobs(180)
    assert not train_beside(Subset(data, range(120)), Subset(data, range(120, 180))).warnings
    next(left_over := iter(DataLoader(data, 8)))
    model, _, certifier = make(data=data, steps=1)
    assert not train(model, certifier).report().warnings
    assert len(next(left_over)[0]) == 8
