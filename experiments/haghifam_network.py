"""The network of configs/haghifam-mnist-mlp.yaml.

The built-in MLP scales each layer, which would change what the paper's step sizes and noise mean.
"""

import math

from torch import nn


def build(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 500),
        nn.ReLU(),
        nn.Linear(500, 500),
        nn.ReLU(),
        nn.Linear(500, classes),
    )
