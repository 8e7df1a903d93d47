"""An ordinary CNN with batch norm and AdamW, certified on MNIST. Three lines are itgen's.

python examples/mnist_lightning.py [--root FOLDER_WITH_THE_IDX_FILES]
"""

import argparse

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import itgen


class CNN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 5), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(512, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_error", (self(batch[0]).argmax(1) != batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003)


def mnist(root: str | None) -> list[TensorDataset]:
    """The training and test sets. Without a folder, they are downloaded."""
    config = itgen.data.DataConfig(name="mnist", root=root, reserved=0)
    split = itgen.data.load_split(config, seed=0)
    parts = (split.train, split.test)
    return [TensorDataset(torch.tensor(p.inputs), torch.tensor(p.targets)) for p in parts]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--root")
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()
    train_set, test_set = mnist(arguments.root)
    train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
    pl.seed_everything(0)
    module = CNN()

    certify = itgen.lightning.Certify(seed=0)  # 1
    trainer = pl.Trainer(max_epochs=arguments.epochs, callbacks=[certify])  # 2
    trainer.fit(module, certify.loader(train_loader))  # 3

    trainer.test(module, DataLoader(test_set, batch_size=256))
    print(certify.report())
