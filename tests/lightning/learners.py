"""Ordinary LightningModules, for either package."""

import importlib

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import itgen
from tests.certifier.problems import normed
from tests.helpers import blobs, make_trainer


class Steps:
    def __init__(self, schedule=None):
        super().__init__()
        self.net, self.schedule = normed(), schedule

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        if self.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.schedule(optimizer, self.trainer)}


class Learner(Steps, pl.LightningModule):
    pass


def learner_of(package):
    return type("Learner", (Steps, importlib.import_module(package).LightningModule), {})


def one_cycle(optimizer, trainer):
    steps = trainer.estimated_stepping_batches
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
    return {"scheduler": scheduler, "interval": "step"}


def training_loader():
    """With 4 folds and 6 reserved rows, 4 steps to an epoch."""
    return DataLoader(blobs(120), batch_size=8, shuffle=True)


def validation_loader():
    return DataLoader(blobs(30, seed=1), batch_size=30)


def make_certify(**options):
    return itgen.lightning.Certify(**{"seed": 0, "folds": 4, "independent_start": True} | options)


def fit(folder, module=None, *, certify=None, callbacks=(), validate=False, resume=None, **options):
    """The module, its callback and its trainer, after a fit of two epochs."""
    module, certify = module or Learner(), certify or make_certify()
    options = {"max_epochs": 2, "enable_checkpointing": True} | options
    trainer = make_trainer(folder, callbacks=[certify, *callbacks], **options)
    validation = validation_loader() if validate is True else validate or None
    trainer.fit(module, certify.loader(training_loader()), validation, ckpt_path=resume)
    return module, certify, trainer
