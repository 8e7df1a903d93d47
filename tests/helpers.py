"""Small problems and readers that several test files share."""

import importlib
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn
from torch.utils.data import TensorDataset

import itgen

ROOT = Path(__file__).parent.parent


def blobs(n=60, features=4, classes=3, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (n,), generator=generator)
    inputs = torch.randn(n, features, generator=generator, dtype=dtype)
    return TensorDataset(inputs + 2 * F.one_hot(labels, features), labels)


def mlp(*middle, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).to(dtype)


class Apply(nn.Module):
    """A layer from a function, which a test may replace in the middle of a run."""

    def __init__(self, function, *, only_training=False):
        super().__init__()
        self.function, self.only_training = function, only_training

    def forward(self, x):
        return x if self.only_training and not self.training else self.function(x)


def make_accountant(model=None, data=None, sgld=None, **options):
    model = mlp() if model is None else model
    settings = {"lr": 0.3, "noise_std": 0.05, "seed": 0} | (sgld or {})
    optimizer = itgen.SGLD(settings.pop("params", None) or model.parameters(), **settings)
    options = {"loss_fn": F.cross_entropy} | options
    return itgen.Accountant(model, optimizer, blobs() if data is None else data, **options)


def train(accountant, steps):
    for batch in accountant.batches(steps=steps):
        accountant.backward(batch)
        accountant.optimizer.step()
    return accountant


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def looped_gradients(model, inputs, targets, loss_fn=F.cross_entropy):
    """(examples, d), by one plain backward pass for each example."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows = []
    for x, y in zip(inputs, targets, strict=True):
        loss = loss_fn(model(x[None]), y[None])
        rows.append(flat(torch.autograd.grad(loss, parameters, materialize_grads=True)))
    return torch.stack(rows)


def logged(folder):
    """Every value in the event files, as {tag: [(step, value)]}, repeats included."""
    values = defaultdict(list)
    for path in sorted(Path(folder).rglob("events.out.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                simple = value.WhichOneof("value") == "simple_value"
                values[value.tag].append((event.step, value.simple_value if simple else value))
    return dict(values)


def child_environment():
    return os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


def run_python(*words, **options):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=400, env=child_environment(), **options
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def make_trainer(folder, package="pytorch_lightning", **options):
    lightning = importlib.import_module(package)
    logger = lightning.loggers.TensorBoardLogger(folder, default_hp_metric=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    settings = {"max_epochs": -1, "accelerator": "cpu", "enable_checkpointing": False} | options
    return lightning.Trainer(default_root_dir=folder, logger=logger, **quiet, **settings)
