"""Certifies alone and on three spawned processes, and compares. Four folds share out unevenly."""

import sys

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.parallel import DistributedDataParallel

from itgen import InputError
from tests.certifier.problems import make, normed, same_state, train
from tests.lightning.learners import Learner, fit, one_cycle


class PlainLoops(pl.Callback):
    """Borrows the trainer's processes for loops of its own."""

    def __init__(self, expected):
        self.expected = expected

    def on_fit_end(self, trainer, module):
        model, _, certifier = make(DistributedDataParallel(normed()))
        assert train(model, certifier).report() == self.expected

        hidden = DistributedDataParallel(normed())
        with pytest.raises(InputError, match="averages them"):
            train(hidden, make(hidden.module)[2])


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
