import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from tests.certifier.problems import make, normed, train
from tests.helpers import Apply, blobs


@pytest.mark.parametrize("learns", [False, True])
def test_a_tensor_outside_the_model_that_learns_is_warned_of(learns, recwarn):
    table = torch.zeros(3).double()

    class Reader(nn.Module):
        def forward(self, outputs):
            return outputs + table

    model, _, certifier = make(nn.Sequential(normed(), Reader()), steps=2)
    assert not train(model, certifier, 1).report().warnings
    table[0] += 0.05 * learns
    warnings = train(model, certifier, 1).report().warnings
    assert ["THE CERTIFICATE DOES NOT HOLD" in text for text in warnings] == [True] * learns
    assert len(recwarn) == learns


def test_a_start_that_cannot_be_checked_is_warned_of():
    def losses(model, batch):
        return (model(batch[0]).argmax(1) != batch[1]).double()

    triples = TensorDataset(*blobs(120).tensors, torch.ones(120))
    with pytest.warns(UserWarning, match="finds no target"):
        next(iter(make(data=triples, losses=losses, independent_start=False)[2].batches()))


def test_a_report_is_made_anew_when_something_outside_changes_after_the_last():
    rule = {"sign": 1}

    def losses(model, batch):
        return ((rule["sign"] * model(batch[0])).argmax(1) != batch[1]).double()

    model, _, certifier = make(losses=losses)
    first = train(model, certifier).report()
    assert certifier.report() is first
    rule["sign"] = -1
    with pytest.warns(UserWarning, match="changed outside it"):
        assert certifier.report().train_error > 0.7 > first.train_error


def test_a_claim_whose_condition_changes_between_reports_is_warned_of():
    limit = {"low": -9}
    claim = itgen.Claim("high", given=lambda x, outputs, y: x[:, 0] > limit["low"])
    model, _, certifier = make(claims=[claim], steps=1)
    everyone = train(model, certifier).report().claims["high"].n
    limit["low"] = 1
    with pytest.warns(UserWarning, match="than in the last report"):
        assert certifier.report().claims["high"].n < everyone / 2


def test_a_random_model_keeps_its_report_without_a_warning():
    model, _, certifier = make(nn.Sequential(normed(), Apply(lambda x: x + torch.randn_like(x))))
    first = train(model, certifier, 1).report()
    assert certifier.report() == first and not first.warnings
