import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import itgen


class Hooked(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())

    def forward(self, x):
        return self.network(x).flatten()

    def on_after_batch_transfer(self, batch, index):
        return batch[0], batch[1].float()

    def training_step(self, batch, index):
        return F.binary_cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.slow
def test_a_single_output_behind_a_batch_hook_needs_its_rule():
    loader = DataLoader(TensorDataset(torch.randn(80, 3), torch.arange(80) % 2), 10)
    certify = itgen.lightning.Certify(seed=0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with pytest.raises(itgen.InputError, match="a logit or a probability"):
        pl.Trainer(max_epochs=1, callbacks=[certify], **quiet).fit(Hooked(), certify.loader(loader))
