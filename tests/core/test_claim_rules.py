"""Recall and precision beside a loss that may predict by a rule of its own."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from tests.helpers import make_accountant, train

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(300, 2, generator=GENERATOR, dtype=torch.float64)
Y = (X[:, 1] - X[:, 0] + torch.randn(300, generator=GENERATOR) > 0).long()
COSTS = torch.tensor([[0.0, 0.0], [1.0, 0.0]])


@pytest.mark.parametrize("way", ["accountant", "module", "function"])
@pytest.mark.parametrize(
    ("function", "own_rule"),
    [
        (lambda o, y: ((o.softmax(1)[:, 1] > 0.2) != y).double(), True),
        (lambda o, y: ((o.softmax(1)[:, 1] > 0.8) != y) * o[:, 0].sigmoid(), True),
        (lambda o, y: ((o.softmax(1)[:, 1] > 0.9999) != y).double(), True),
        (lambda o, y: COSTS[y, o.argmax(1)], False),
        (lambda o, y: (o.softmax(1)[:, 1] - y).square(), False),
    ],
    ids=["threshold", "weighed threshold", "never crossed", "costs", "brier"],
)
def test_a_loss_with_a_threshold_of_its_own_is_warned_of(function, own_rule, way):
    model = nn.Linear(2, 2, bias=False).double()
    model.weight.data = torch.eye(2).double()
    options = {
        "claims": ["precision/1"],
        "evaluated_loss": itgen.EvaluatedLoss(function, low=0, high=1),
    }
    if way == "accountant":
        start = {"independent_start": True}
        result = train(
            make_accountant(model, TensorDataset(X, Y), sgld=start, **options), 1
        ).report()
        said = " ".join(result.notes)
    else:
        result = itgen.certify_held_out(
            model if way == "module" else model.forward, X, Y, **options
        )
        said = result.conditions
    assert ["NOT ABOUT THAT RULE" in text for text in result.warnings] == [True] * own_rule
    assert "take the largest score" in said


def test_a_single_output_that_is_fitted_to_the_labels_may_be_meant_for_one_half():
    model, rows = nn.Linear(2, 1, bias=False).double(), TensorDataset(X, Y.double()[:, None])
    accountant = train(make_accountant(model, rows, loss_fn=nn.functional.mse_loss), 1)
    with pytest.warns(UserWarning, match="suggests a threshold of 0.5"):
        accountant.report()
