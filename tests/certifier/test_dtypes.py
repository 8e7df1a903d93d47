"""Targets that the model's dtype would round, under `losses`."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from itgen import Certifier, InputError

X = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
STAMPS = 1.7e9 + 20 * X[:, 0].double()


def losses(model, batch):
    return ((1.7e9 + model(batch[0])[:, 0] - batch[1]).abs() > 10).float()


def certified(inputs):
    model, loader = nn.Linear(3, 1), DataLoader(TensorDataset(inputs, STAMPS), 50)
    certifier = Certifier(
        model, torch.optim.Adam(model.parameters()), loader, steps=1, losses=losses
    )
    for x, _ in certifier.batches():
        model(x.float()).square().mean().backward()
        certifier.step()
    return certifier


def test_the_function_gets_the_batch_in_its_own_dtypes():
    certifier = certified(X)
    expected = losses(certifier.predictor(), (X, STAMPS)).mean().item()
    assert expected > 0.5
    assert (report := certifier.report()).train_error == pytest.approx(expected, abs=0.03)
    assert report.bounds["certificate"].risk > expected


def test_where_it_needs_a_cast_the_rounding_is_refused():
    with pytest.raises(InputError, match="would round the targets"):
        certified(X.double()).report()
