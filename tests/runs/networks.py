"""Factories that are less than their weights, or that know too much."""

import numpy as np
import torch
from torch import nn

SETTINGS = {"sign": 1.0}


class RandomFeatures(nn.Module):
    def __init__(self, shape, classes, *, persistent, source=None):
        super().__init__()
        drawn = (source or np.random.default_rng()).normal(size=(shape[0], 16))
        self.register_buffer("drawn", torch.tensor(drawn).float(), persistent=persistent)
        self.last = nn.Linear(16, classes)

    def forward(self, inputs):
        return self.last(SETTINGS["sign"] * torch.tanh(inputs @ self.drawn))


def forgetful(shape, classes):
    return RandomFeatures(shape, classes, persistent=False)


def drawing(shape, classes):
    return RandomFeatures(shape, classes, persistent=False, source=np.random)


def whole(shape, classes):
    return RandomFeatures(shape, classes, persistent=True)


def pretrained(shape, classes):
    """It predicts the sign of the first feature."""
    network = nn.Linear(shape[0], classes, bias=False)
    with torch.no_grad():
        network.weight.zero_()[:, 0] = torch.tensor([-4.0, 4.0])
    return network
