"""Every way to the predictor of an accountant gives the function that was certified."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import itgen
from tests.helpers import blobs

ROWS = blobs(60)
X = ROWS.tensors[0]
ELSEWHERE = {}


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(4, 4).double(), nn.Dropout(0.5)
        self.block = lambda x: self.drop(self.layer(x))

    def forward(self, x):
        return self.block(x)


class Roundabout(Closing):
    def forward(self, x):
        return F.linear(x, ELSEWHERE["weight"], self.layer.bias)


def trained(model):
    optimizer = itgen.SGLD(model.parameters(), lr=1.0, noise_std=0.1, average_power=1, seed=0)
    accountant = itgen.Accountant(model, optimizer, ROWS, loss_fn=F.cross_entropy, clip_norm=1.0)
    for batch in accountant.batches(steps=3):
        accountant.backward(batch)
        optimizer.step()
    return accountant


def test_a_lambda_leads_neither_the_copy_nor_the_module_to_dropout_or_the_iterate():
    accountant = trained(model := Closing())
    with accountant.optimizer.predictor_weights():
        expected = model.layer(X)
    predictor = accountant.predictor()
    assert torch.equal(itgen.lightning.SGLDModule(accountant, steps=3)(X), expected)
    report = accountant.report()
    assert model.training and "certificate" in report.bounds and not report.warnings
    model.layer.reset_parameters()
    assert torch.equal(predictor(X), expected)


def test_a_copy_that_reads_the_original_is_warned_of():
    ELSEWHERE["weight"] = (model := Roundabout()).layer.weight
    accountant = trained(model)
    with pytest.warns(UserWarning, match="gives other outputs"):
        accountant.predictor()
    assert "NOT ABOUT the copy" in accountant.report().warnings[0]


def test_a_feature_map_is_copied_with_its_lambdas():
    original = Closing()
    model = itgen.pacbayes.SignNetwork(4, feature_map=original)
    expected = original.layer(X)
    original.layer.reset_parameters()
    assert torch.equal(model.feature_map(X), expected)


def test_the_held_out_bound_names_the_mode_that_it_speaks_of():
    assert "evaluation mode" in itgen.certify_held_out(Closing(), *ROWS.tensors).conditions
