"""Models that differ between ranks in a tensor that is not registered."""

import pytest
import torch
from torch import nn

from itgen.sgld.audit.replicas import replica_warnings


class Projected(nn.Linear):
    def __init__(self, seed):
        super().__init__(3, 2, bias=False)
        nn.init.zeros_(self.weight)
        self.projection = torch.randn(3, 3, generator=torch.Generator().manual_seed(seed))

    def forward(self, x):
        return super().forward(x @ self.projection)


class InTurn:
    """Two ranks, of which the second sees what the first sent."""

    size = 2

    def __init__(self):
        self.sent = []

    def gather(self, value):
        self.sent.append(value)
        return self.sent


@pytest.mark.parametrize("seed", [0, 1])
def test_only_a_different_tensor_is_warned_of(seed):
    ranks, first, second = InTurn(), Projected(0), Projected(seed)
    replica_warnings(first, ranks, lambda: first(torch.eye(3)))
    assert len(replica_warnings(second, ranks, lambda: second(torch.eye(3)))) == seed
    assert not second.weight.any()
