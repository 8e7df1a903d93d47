"""The Trainer of a run, and the processes that it starts."""

import contextlib
import dataclasses
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.strategies import DDPStrategy

from itgen.config.schema import TrainerConfig
from itgen.errors import InputError
from itgen.runs import folder


@contextlib.contextmanager
def quiet_lightning() -> Iterator[None]:
    """Its banners and hints speak of loaders and checkpoints that these runs do not use."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def accelerator(config: TrainerConfig) -> str:
    gpus = torch.cuda.device_count()
    if config.accelerator == "cpu" or (config.accelerator == "auto" and not gpus):
        if config.devices > (most := max(16, 2 * (os.cpu_count() or 1))):
            raise InputError(
                f"trainer.devices is {config.devices:,}, and each is a process with a copy of the "
                f"data; use at most {most} on this machine"
            )
        return "cpu"
    if config.devices > gpus:
        raise InputError(
            f"trainer.devices is {config.devices}, but this machine has {gpus} GPUs; lower it, "
            "or set trainer.accelerator=cpu"
        )
    return "cuda"


def make_trainer(config: TrainerConfig, out: Path) -> pl.Trainer:
    devices, nodes = config.devices, config.num_nodes
    if "TORCHELASTIC_RUN_ID" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    return pl.Trainer(
        accelerator=accelerator(dataclasses.replace(config, devices=devices)),
        devices=devices,
        num_nodes=nodes,
        strategy=DDPStrategy(broadcast_buffers=False) if devices * nodes > 1 else "auto",
        logger=TensorBoardLogger(out, name=folder.EVENTS, version="", default_hp_metric=False),
        max_epochs=-1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def is_first_rank(config: TrainerConfig) -> bool:
    with quiet_lightning():
        return make_trainer(config, Path()).is_global_zero
