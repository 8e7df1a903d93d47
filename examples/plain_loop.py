"""A loop of your own, with mixup, dropout, batch norm, augmentation and a scheduler, certified.

python examples/plain_loop.py
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import itgen


class Jittered(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = super().__getitem__(index)
        return image + 0.05 * torch.randn_like(image), label


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    images, labels = load_digits(return_X_y=True)
    rows = (torch.tensor(images / 16).float(), torch.tensor(labels))
    loader = DataLoader(Jittered(*rows), batch_size=24, shuffle=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(64, eps=0.03), nn.Dropout(0.05), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    # With eval_set, the certificate speaks of the images without their jitter.
    certifier = itgen.Certifier(
        model, optimizer, loader, steps=steps, seed=0, eval_set=TensorDataset(*rows)
    )
    for x, y in certifier.batches():
        share, partners = 1 - 0.2 * torch.rand(()), torch.randperm(len(x))
        scores = model(share * x + (1 - share) * x[partners])
        own, other = F.cross_entropy(scores, y), F.cross_entropy(scores, y[partners])
        (share * own + (1 - share) * other).backward()
        if certifier.step():  # in the place of optimizer.step() and optimizer.zero_grad()
            scheduler.step()

    print(certifier.report())
    print("The first ten digits:", certifier.predictor()(rows[0][:10]).argmax(1).tolist())
