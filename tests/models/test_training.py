import numpy as np
import pytest
import torch.nn.functional as F
from torch import nn

from itgen.data import Rows
from itgen.models import ModelConfig, build_network
from itgen.models.training import train_plainly


def rows(count, label):
    inputs = np.random.default_rng(0).normal(size=(count, 20)).astype(np.float32) / 20**0.5
    return Rows(inputs, label(inputs).astype(np.int64), np.arange(count))


@pytest.mark.slow
def test_a_long_run_is_made_only_where_there_is_more_to_learn():
    def steps(label):
        config = ModelConfig(kind="mlp", hidden=[32])
        network = build_network(config, input_shape=(20,), classes=2, seed=0)
        return train_plainly(network, config, rows(600, label), F.cross_entropy, seed=0)

    assert steps(lambda x: np.random.default_rng(1).random(len(x)) < 0.5) < 100
    assert steps(lambda x: x[:, 0] * x[:, 1] > 0) == 300


def test_a_pass_that_ends_with_one_row_does_not_break_batch_norm():
    network = nn.Sequential(nn.Linear(20, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    config, own = ModelConfig(factory="a:b", epochs=1), rows(129, lambda x: x[:, 0] > 0)
    train_plainly(network, config, own, F.cross_entropy, seed=0)
    assert network[1].num_batches_tracked > 0
