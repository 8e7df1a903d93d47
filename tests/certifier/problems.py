"""Small problems for the certifier, and the loop that its tests share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import itgen
from tests.helpers import blobs, mlp


def normed():
    return mlp(nn.BatchNorm1d(6), nn.Dropout(0.2))


def make(model=None, data=None, *, loader=None, optimizer=None, **options):
    """A model, its optimizer and its certifier."""
    model = normed() if model is None else model
    data = blobs(120) if data is None else data
    loader = DataLoader(data, batch_size=8, shuffle=True) if loader is None else loader
    optimizer = torch.optim.AdamW(model.parameters(), 0.05) if optimizer is None else optimizer
    options = {"steps": 6, "seed": 0, "folds": 4, "independent_start": True} | options
    return model, optimizer, itgen.Certifier(model, optimizer, loader, **options)


def train(model, certifier, steps=None, scheduler=None):
    for x, y in certifier.batches(steps):
        F.cross_entropy(model(x), y).backward()
        if certifier.step() and scheduler is not None:
            scheduler.step()
    return certifier


def same_state(first, second):
    a, b = first.state_dict(), second.state_dict()
    return list(a) == list(b) and all(torch.equal(a[name], b[name]) for name in a)


def why_void(certifier):
    report = certifier.report()
    assert not report.bounds
    return report.unavailable["certificate"]
