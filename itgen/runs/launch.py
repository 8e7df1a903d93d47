"""The Trainer of a run, its logger, and the processes that it starts."""

import contextlib
import dataclasses
import logging
import os
import shutil
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy

from itgen.config.loading import KEYS, flatten
from itgen.config.schema import Config, TrainerConfig
from itgen.errors import InputError
from itgen.lightning.dashboard import Dashboard, Placement, events
from itgen.lightning.dashboard.hparams import FIRST_NOISE, numbers_in
from itgen.lightning.dashboard.logger import PlacedLogger
from itgen.methods import METHODS, Method
from itgen.runs import folder

# HParams opens with the first five of these that a run has.
_LEADING = (
    *("sgld.lr", FIRST_NOISE, "sgld.steps", "pacbayes.lr", "pacbayes.steps"),
    *("sgld.clip_norm", "pacbayes.prior_fraction", "model.kind", "seed", "delta"),
)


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


def _is_shown(key: str, sections: tuple[str, ...]) -> bool:
    return key.rpartition(".")[0] in (*sections, "")


def shown_settings(config: Config, method: type[Method]) -> dict[str, Any]:
    """A run's row in HParams."""
    sections = method.sections_for(config)
    own = {key: x for key, x in flatten(config).items() if _is_shown(key, sections)}
    return {"Method": method.words.label, **own, **numbers_in(own)}


def placed(method: type[Method], placement: Placement | None) -> Placement:
    """`placement`, or that of a single run, with a column for every method's settings."""
    placement = placement or Placement(title=method.words.label)
    every = tuple(section for each in METHODS.values() for section in each.sections)
    columns = {
        key: not {int, float, bool}.isdisjoint(typing.get_args(field.type) or [field.type])
        and typing.get_origin(field.type) is not list
        for key, field in KEYS.items()
        if _is_shown(key, every)
    }
    sections = every if placement.role == "part" else method.sections
    leading = placement.leading or tuple(key for key in _LEADING if _is_shown(key, sections))[:5]
    return dataclasses.replace(placement, columns=columns | {FIRST_NOISE: True}, leading=leading)


def remove_events(out: Path, placement: Placement) -> None:
    shutil.rmtree(out / folder.EVENTS, ignore_errors=True)
    if placement.lines is not None:
        events.remove_files(placement.lines, placement.title)


@contextlib.contextmanager
def fresh_dashboard(
    out: Path, placement: Placement, *, steps: int | None = None
) -> Iterator[Dashboard]:
    """For what has no Trainer. It replaces the events that `out` had."""
    remove_events(out, placement)
    with folder.writing_events(path := out / folder.EVENTS):
        yield Dashboard([PlacedLogger(path, placement)], steps=steps)


def make_trainer(
    config: TrainerConfig, out: Path, placement: Placement | None = None
) -> pl.Trainer:
    devices, nodes = config.devices, config.num_nodes
    if "TORCHELASTIC_RUN_ID" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    return pl.Trainer(
        accelerator=accelerator(dataclasses.replace(config, devices=devices)),
        devices=devices,
        num_nodes=nodes,
        strategy=DDPStrategy(broadcast_buffers=False) if devices * nodes > 1 else "auto",
        logger=PlacedLogger(out / folder.EVENTS, placement or Placement()),
        max_epochs=-1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def is_first_rank(config: TrainerConfig) -> bool:
    with quiet_lightning():
        return make_trainer(config, Path()).is_global_zero
