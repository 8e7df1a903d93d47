"""Repeated rows, and initial weights that have seen the rows."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, Subset, TensorDataset

import itgen
from itgen import InputError
from itgen.core.examples import Examples
from itgen.core.guards import check_repeats, check_start
from itgen.core.guards.repeats import check_distinct_sources
from itgen.core.training_loss import ExampleLoss
from itgen.errors import ItgenWarning
from tests.helpers import blobs, make_accountant, train

DATA = blobs(200)
X, Y = DATA.tensors


class Lazy(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.read(index)


def any_row_of(label):
    return DATA[random.choice((label == Y).nonzero()[:, 0].tolist())]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ConcatDataset([DATA] * 3), "400 of its 600"),
        (ConcatDataset([Subset(DATA, range(9)), Subset(DATA + DATA, [208, 50])]), "1 of its 11"),
        (Subset(DATA, [199, 3, -1]), "1 of its 3"),
        (TensorDataset(X[:120], Y[:120]) + TensorDataset(X[100:], Y[100:].clone()), "20 of its"),
        (list(DATA) * 2, "200 of its 400"),
        (Lazy(lambda i: DATA[random.randrange(200)]), "another label"),
        (Lazy(lambda i: (X[i], torch.randint(3, ()))), "another label"),
        (Lazy(lambda i: any_row_of(i % 3)), "rows at random"),
    ],
)
def test_certain_repeats_are_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        make_accountant(data=data)


def test_a_chain_of_one_dataset_twice_is_refused():
    with pytest.raises(InputError, match="repeats"):
        check_distinct_sources(ChainDataset([ChainDataset([DATA]), DATA]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        Subset(DATA, range(100)) + Subset(DATA, range(100, 200)),
        TensorDataset(X[::2], Y[::2]) + TensorDataset(X[1::2], Y[1::2]),
        Subset(DATA + DATA, range(100, 300)),
        Lazy(lambda i: (X[i] + 0.1 * torch.randn(4), Y[i])),
        Lazy(lambda i: (X[i].flip(0) if random.random() < 0.5 else X[i], Y[i])),
    ],
)
def test_distinct_rows_pass_in_any_wrapper(data):
    assert check_repeats(Examples(data)) == []


@pytest.mark.parametrize("wrap", [lambda data: data, list])
def test_equal_rows_are_counted_and_still_train(wrap):
    inputs = (X > 0).double()
    equal = 200 - len(torch.cat([inputs, Y[:, None]], 1).unique(dim=0))
    with pytest.warns(ItgenWarning, match=f"{equal} of the 200"):
        report = train(make_accountant(data=wrap(TensorDataset(inputs, Y))), 2).report()
    assert "certificate" in report.bounds
    assert report.warnings[0].startswith(f"{equal} of the 200")


def test_discrete_rows_under_augmentation_are_not_refused():
    data = Lazy(lambda i: (((X[i] > 0) ^ (torch.rand(4) < 0.4)).double(), Y[i]))
    assert len(check_repeats(Examples(data))) == 1


def trained_by_adam(data, outputs, loss_fn):
    inputs, targets = data.tensors
    model = nn.Linear(inputs.shape[1], outputs)
    adam = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        adam.zero_grad()
        loss_fn(model(inputs), targets).backward()
        adam.step()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("task", ["coins", "rare class", "regression"])
def test_a_start_that_was_trained_on_the_rows_is_warned_of(task):
    torch.manual_seed(0)
    targets = (torch.rand(200) < (0.5 if task == "coins" else 0.15)).long()
    options, outputs = {"loss_fn": F.cross_entropy}, 2
    if task == "regression":
        capped = itgen.EvaluatedLoss(lambda o, t: (o - t).abs().clamp(max=1), low=0, high=1)
        options, outputs = {"loss_fn": F.mse_loss, "evaluated_loss": capped}, 1
        targets = torch.randn(200, 1)
    data = TensorDataset(torch.randn(200, 300), targets)
    model = trained_by_adam(data, outputs, options["loss_fn"])
    assert (
        not make_accountant(model, data, {"independent_start": True}, **options).report().warnings
    )
    with pytest.warns(ItgenWarning, match="already beat chance"):
        report = train(make_accountant(model, data, **options), 1).report()
    assert "certify on the others" in report.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.05])
def test_a_fresh_network_is_not_warned_of_where_luck_can_make_it_right(share):
    torch.manual_seed(0)
    targets = (torch.rand(300) < share).long()
    inputs = torch.randn(300, 3) + 4 * targets[:, None] - 2
    examples, loss = Examples(TensorDataset(inputs, targets)), ExampleLoss(F.cross_entropy)
    models = [nn.Linear(3, 2) for _ in range(40)]
    assert max((m(inputs).argmax(1) == targets).float().mean() for m in models) > 0.97
    assert not any(check_start(model, examples, loss, 300) for model in models)
