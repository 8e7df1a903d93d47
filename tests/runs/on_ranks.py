"""Several runs in one launch of test_devices.py, with each rank saving its own weights."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import itgen
from itgen.runs import in_folder, load_config, run_pacbayes, run_sgld
from tests.helpers import blobs, make_trainer, mlp


def with_dropout(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Dropout(0.5), nn.Linear(8, classes))


class Own(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = mlp()

    def training_step(self, batch, index):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return itgen.SGLD(self.parameters(), lr=0.2, noise_std=0.1)


class Unsynchronized(Own):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        super().training_step(batch, index).backward()
        self.optimizers().step()


def main(out, devices, cases):
    finish = in_folder.OpenRun.finish

    def keep_replica(run):
        finish(run)
        module = run.training.module
        name = f"{run.path.name}-rank{module.trainer.global_rank}.pt"
        torch.save(module.model.state_dict(), out / name)

    in_folder.OpenRun.finish = keep_replica
    for name, settings in cases.items():
        run = run_pacbayes if name.startswith("pacbayes") else run_sgld
        run(load_config(settings, {"trainer.devices": devices}), out / name, resume=True)

    monitor, module = itgen.lightning.Monitor(), Own()
    trainer = make_trainer(
        out / "own", callbacks=[monitor], max_epochs=2, devices=devices, strategy="ddp"
    )
    trainer.fit(module, DataLoader(blobs(61), batch_size=8))
    report = monitor.report()
    outcome = {"n": report.n, "information": report.bounds["gradient_norm"].information}
    torch.save(outcome | module.model.state_dict(), out / f"own-rank{trainer.global_rank}.pt")

    monitor = itgen.lightning.Monitor()
    trainer = make_trainer(
        out / "own", callbacks=[monitor], max_epochs=1, devices=devices, strategy="ddp"
    )
    trainer.fit(Unsynchronized(), DataLoader(blobs(61), batch_size=8))
    assert "replicas' weights differ" in monitor.report().unavailable["gradient_norm"]
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
