"""Certifies alone and on three spawned processes, and compares. Four folds share out unevenly."""

import copy
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from itgen import InputError, pacbayes
from itgen.pacbayes import GaussianNetwork
from tests.certifier.problems import make, normed, same_state, train
from tests.helpers import blobs
from tests.lightning.learners import Learner, fit, one_cycle


class PlainLoops(pl.Callback):
    """Borrows the trainer's processes for loops of its own."""

    def __init__(self, expected):
        self.expected = expected
        model, _, certifier = make(Projected(0))
        train(model, certifier, 2)
        self.saved = model.state_dict(), certifier.state_dict()

    def on_fit_end(self, trainer, module):
        model, _, certifier = make(DistributedDataParallel(normed()))
        assert train(model, certifier).report() == self.expected

        hidden = DistributedDataParallel(normed())
        hidden.eval()(torch.zeros(2, 4).double())
        assert train(hidden.train(), make(hidden.module)[2]).report() == self.expected

        static = DistributedDataParallel(normed(), static_graph=True)
        with pytest.raises(InputError, match="static_graph"):
            train(static, make(static)[2])

        nested = nn.Sequential(DistributedDataParallel(nn.Linear(4, 4).double()), normed())
        plain = nn.Sequential(copy.deepcopy(nested[0].module), copy.deepcopy(nested[1]))
        assert train(nested, make(nested)[2]).report() == train(plain, make(plain)[2]).report()

        torch.manual_seed(0)
        wide = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 3)).double()
        wide[0].weight.register_hook(all_reduce)
        with pytest.raises(InputError, match="averages them"):
            train(wide, make(wide, folds=6)[2])

        # The run began in one process, where no other model could be compared with its own.
        model, _, certifier = make(Projected(trainer.global_rank))
        model.load_state_dict(self.saved[0])
        certifier.load_state_dict(self.saved[1])
        assert "ranks' models give different" in "".join(certifier.report().warnings)

        network = GaussianNetwork(Projected(trainer.global_rank), classes=3)
        report = pacbayes.Learner(network, blobs(120).tensors, draws=1).report()
        assert "ranks' models give different" in "".join(report.warnings)
        network = GaussianNetwork(Projected(0), classes=3)
        assert not pacbayes.Learner(network, blobs(120).tensors, draws=1).report().warnings


class Projected(nn.Linear):
    def __init__(self, seed):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.matrix = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))

    def forward(self, x):
        return super().forward(x.float() @ self.matrix)


def all_reduce(gradient):
    torch.distributed.all_reduce(total := gradient.clone())
    return total


class Gathering(Learner):
    """Trains on the rows of all processes, as contrastive losses do."""

    def training_step(self, batch, batch_idx):
        return super().training_step([self.all_gather(x).flatten(0, 1) for x in batch], batch_idx)


if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["tests.lightning.learners", "torch._dynamo"])
    model, _, certifier = make()
    loops = PlainLoops(train(model, certifier).report())
    module, alone, _ = fit(sys.argv[1], Learner(one_cycle), validate=True)
    strategy = pl.strategies.DDPStrategy(start_method="forkserver")
    options = {"devices": 3, "strategy": strategy, "callbacks": [loops], "validate": True}
    shared, together, trainer = fit(sys.argv[1], Learner(one_cycle), **options)
    assert together.report() == alone.report()
    assert same_state(shared, module) and same_state(together.predictor(), module)
    options = {"devices": 2, "strategy": pl.strategies.DDPStrategy(start_method="forkserver")}
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="all_gather in a train"):
        fit(sys.argv[1], Gathering(), **options)
    print(float(trainer.callback_metrics["certificate/risk"]))
    print(alone.report().bounds["certificate"].risk)
