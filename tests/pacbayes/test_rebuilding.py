"""A posterior that is loaded, pickled or given rows must stay the function that was certified."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from itgen import InputError
from itgen.pacbayes import GaussianNetwork, Learner, SignNetwork, evaluate, learn_prior, predict

X = np.random.default_rng(0).random((200, 4), np.float32)
Y = (X[:, 0] > 0.5).astype(int)


class RandomFeatures(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.matrix = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))

    def forward(self, x):
        return x @ self.matrix


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda k: SignNetwork(4, classes=["ab"[k], "ba"[k]]), "classes"),
        (lambda k: GaussianNetwork(nn.Linear(4, 2), classes=[k, 1 - k]), "classes"),
        (lambda k: SignNetwork(4, classes=[(True, False), 2][k]), "classes"),
        (lambda k: SignNetwork(4, classes=[(1.0, 2.0), 2][k]), "classes"),
        (lambda k: SignNetwork(4, input_scale=5 + k), "input_scale"),
        (lambda k: SignNetwork(4, hidden=(2, 2), posterior=["shared", "tree"][k]), "posterior"),
        (lambda k: SignNetwork(4, feature_map=RandomFeatures(k)), "matrix"),
        (lambda k: GaussianNetwork(nn.Sequential(RandomFeatures(k), nn.Linear(4, 2))), "0.matrix"),
    ],
)
def test_loading_into_a_model_that_was_built_otherwise_is_warned_of(build, said, recwarn):
    build(0).load_state_dict(state := build(0).state_dict())
    assert not recwarn
    build(1).load_state_dict(state)
    assert [said in str(x.message) for x in recwarn] == [True]


def test_the_order_of_the_columns_travels_with_the_model():
    frame, model, loaded = pd.DataFrame(X), SignNetwork(4), SignNetwork(4)
    Learner(model, (frame, Y))
    loaded.load_state_dict(model.state_dict())
    for copy in (pickle.loads(pickle.dumps(model)), loaded):
        assert len(predict(copy, frame)) == len(X)
        with pytest.raises(InputError, match="another order"):
            predict(copy, frame[[1, 0, 2, 3]])


def test_a_feature_map_that_works_in_place_leaves_the_rows_alone():
    rows = X - 0.5
    evaluate(SignNetwork(4, feature_map=nn.ReLU(inplace=True)), (rows, Y))
    np.testing.assert_array_equal(rows, X - 0.5)


def test_near_copies_are_found_before_the_prior_takes_most_of_them():
    cases, noise = np.random.default_rng(0).normal(size=(2, 400, 12))
    rows, model = cases[np.arange(400) // 2] + 0.02 * noise, SignNetwork(12)
    rest = learn_prior(model, (rows, np.arange(400) // 2 % 2), fraction=0.9, steps=1)
    with pytest.warns(UserWarning, match="near copies"):
        assert Learner(model, rest).report().warnings
