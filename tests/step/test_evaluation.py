"""The shortcuts of the pass over all rows change no loss."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import itgen
from itgen.core.evaluation import losses as evaluation
from itgen.core.examples import Examples
from itgen.core.guards import MixingError
from itgen.core.ranks import Ranks
from itgen.sgld.certifier import pooling


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(5, 9), st.integers(5, 9)),
    size=st.sampled_from([1, 2, 3, (2, 3)]),
    options=st.sampled_from(
        [{}, {"stride": 1}, {"stride": 2}, {"dilation": 2}, {"ceil_mode": True}]
    ),
)
def test_quick_pooling_is_torchs(shape, size, options):
    x, layer = torch.randn(2, 3, *shape), nn.MaxPool2d(size, **options)
    x[0, 0, 1, 1] = torch.nan
    with pooling.quick_pooling(nn.Conv2d(1, 1, 1)):
        quick = layer(x)
    torch.testing.assert_close(quick, layer(x), rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_quick_pooling_leaves_gradients_to_torch(monkeypatch):
    monkeypatch.setattr(pooling, "_pooled", lambda x, *_: -x)
    x = torch.ones(1, 1, 2, 2)
    with pooling.quick_pooling(nn.Conv2d(1, 1, 1)):
        assert nn.MaxPool2d(2)(x).shape == x.shape
        assert nn.MaxPool2d(2)(x.requires_grad_()).shape == (1, 1, 1, 1)


class Reduce(nn.Linear):
    def __init__(self, how):
        super().__init__(1, 1)
        self.how = how

    def forward(self, x):
        return self.how(x, 1)


def losses(how, widths):
    def pad(rows):
        inputs = nn.utils.rnn.pad_sequence([x for x, _ in rows], batch_first=True)
        widths.append(inputs.numel())
        return inputs, torch.zeros(len(rows))

    lengths = np.random.default_rng(0).integers(1, 40, 150)
    rows = Examples([(torch.ones(n), 0) for n in lengths], collate_fn=pad)
    loss = itgen.EvaluatedLoss(lambda outputs, _: outputs, low=0, high=40)
    torch.manual_seed(0)
    return evaluation.example_losses(Reduce(how), rows, loss, 8, Ranks()), lengths


def test_rows_of_like_length_go_together_and_come_back_in_order(monkeypatch):
    mixed, together = [], []
    for most, widths in ((1, mixed), (100, together)):
        monkeypatch.setattr(evaluation, "_SORTED_ROWS", most)
        np.testing.assert_array_equal(*losses(torch.sum, widths))
    assert sum(together) < 0.8 * sum(mixed)


def test_padding_that_matters_is_still_found():
    with pytest.raises(MixingError):
        losses(torch.mean, [])
