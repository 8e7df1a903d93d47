"""Rows from another model's split, whose ids are the same positions."""

import pytest
import torch

from itgen import InputError
from itgen.pacbayes import Learner, SignNetwork, learn_prior


def splits(width):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(300, width, generator=generator), torch.arange(300) % 2
    order, model = torch.randperm(300, generator=generator), SignNetwork(width)
    stale = learn_prior(SignNetwork(width), (x, y), steps=1)
    return model, learn_prior(model, (x[order] / 2, y[order]), steps=1), stale


def test_rescaled_rows_that_the_prior_saw_are_refused():
    model, own, stale = splits(30)
    loaded = SignNetwork(30)
    loaded.load_state_dict(model.state_dict())
    for prior in (model, loaded):
        with pytest.raises(InputError, match="the prior saw about"):
            Learner(prior, stale)
    part = (own.inputs[:99].astype(float), 1 - own.targets[:99], own.ids[:99])
    assert not Learner(loaded, part).report().warnings


def test_where_few_columns_cannot_tell_there_is_a_warning():
    model, _, stale = splits(1)
    with pytest.warns(UserWarning, match="another split"):
        assert Learner(model, stale).report().warnings
