import pytest
import torch
from torch import nn

from tests.certifier.problems import make, normed, train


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
