import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

from itgen import Certifier, InputError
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


def train_with(data, read):
    model, _, certifier = make(data=data, steps=1)
    for x, y in certifier.batches():
        other_x, other_y = read() or (x, y)
        F.cross_entropy(model(torch.cat([x, other_x])), torch.cat([y, other_y])).backward()
        certifier.step()
    return certifier.report()


@pytest.mark.parametrize("lasting", [False, True])
def test_passes_of_a_single_batch_are_warned_of(lasting):
    whole = DataLoader(data := blobs(120), 120)
    attributes, cycle = set(vars(whole)), itertools.cycle(whole) if lasting else None
    with pytest.warns(UserWarning, match="Another DataLoader"):
        assert train_with(data, lambda: next(cycle or iter(whole))).warnings
    assert set(vars(whole)) == attributes


def test_an_evaluation_between_the_batches_is_not():
    whole = DataLoader(data := blobs(120), 120)

    @torch.no_grad()
    def evaluate():
        list(whole)

    assert not train_with(data, evaluate).warnings


def test_a_collate_fn_that_drops_rows_is_named():
    def collate(rows):
        return torch.utils.data.default_collate([row for row in rows if row[1] > 0])

    model = torch.nn.Linear(len((data := blobs(120))[0][0]), 3)
    optimizer, loader = (
        torch.optim.Adam(model.parameters()),
        DataLoader(data, 8, collate_fn=collate),
    )
    with pytest.raises(InputError, match="keep them all"):
        train(model, Certifier(model, optimizer, loader, steps=1))
