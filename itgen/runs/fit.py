"""The life of one run, whatever its method: claim the folder, resume, fit, store."""

import contextlib
import dataclasses
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.strategies import DDPStrategy

from itgen.config.loading import config_text, flatten
from itgen.config.schema import Config, TrainerConfig
from itgen.core.ranks import Ranks
from itgen.errors import InputError
from itgen.lightning.loop import StepHooks
from itgen.runs import folder, resuming
from itgen.runs.callbacks import Keeper, ProgressBar
from itgen.runs.prepare import Prepared, prepare
from itgen.runs.result import write_result
from itgen.runs.signals import StoppedError

SECTIONS = {
    "sgld": ("data", "features", "model", "sgld", "trainer"),
    "pacbayes": ("data", "features", "pacbayes", "trainer"),
}
_EXTENDED = (
    "This run was extended beyond the {:,} steps that it began with. The certificate holds "
    "regardless; bounds on the average hold only if that choice did not follow from its results."
)


@contextlib.contextmanager
def _quiet_lightning() -> Iterator[None]:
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
        return "cpu"
    if config.devices > gpus:
        raise InputError(
            f"trainer.devices is {config.devices}, but this machine has {gpus} GPUs; lower it, "
            "or set trainer.accelerator=cpu"
        )
    return "cuda"


def _trainer(config: TrainerConfig, out: Path) -> pl.Trainer:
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
    with _quiet_lightning():
        return _trainer(config, Path()).is_global_zero


class Run:
    """A run in its folder. Every rank makes the same calls, and only the first one writes.

    Attributes:
        config: the given settings; on a resume, completed from the stored ones.
        prepared: the split and its features.
        resumed: whether `fit` will load a checkpoint.
        dtype: of the weights that the config asks for.
    """

    def __init__(
        self,
        method: str,
        config: Config,
        path: Path,
        trainer: pl.Trainer,
        prepared: Prepared | None,
    ) -> None:
        self.method, self.path, self._trainer = method, path, trainer
        self._stored: Config | None = None
        self._checkpoint: dict[str, Any] | None = None
        if (path / folder.CHECKPOINT).exists():
            self._checkpoint = folder.read_tensors(path / folder.CHECKPOINT)
            if self._checkpoint["method"] != method:
                raise InputError(
                    f"{path} holds a {self._checkpoint['method']} run; use its own command"
                )
            self._stored = folder.RunFolder(path).config()
            folder.check_factory(self._stored.model.factory, config.model.factory)
            config = resuming.inherit(config, self._stored)
        elif others := set(folder.contents(path)) - {folder.CONFIG, folder.EVENTS}:
            raise InputError(
                f"{path} holds {min(others)} but no checkpoint to resume; choose another --out"
            )
        self.prepared = prepared or prepare(config)
        if self._checkpoint and self._checkpoint["data"] != self.prepared.split.fingerprint:
            raise InputError(
                f"cannot resume: the run in {path} was counted on other data. Give it the "
                "original data, or start a new run in another --out"
            )
        if config.trainer.progress and trainer.is_global_zero and prepared is None:
            print(self.prepared.split.summary, file=sys.stderr)
        self.config = self.prepared.resolved(config)
        self.resumed = self._checkpoint is not None
        self.dtype = torch.float64 if config.trainer.precision == 64 else torch.float32

    def fit(self, config: Config, module: StepHooks) -> None:
        """Train `module`, which was built from the fully resolved `config`, to its last step."""
        self.config, sections = config, SECTIONS[self.method]
        self._planned_steps = module.steps
        if self._checkpoint is not None and self._stored is not None:
            resuming.check_unchanged(config, self._stored, sections)
            module.load_state_dict(self._checkpoint["state"])
            self._planned_steps = self._checkpoint["planned_steps"]
            if module.steps_done > module.steps:
                raise InputError(
                    f"the run has already taken {module.steps_done:,} steps; "
                    f"{self.method}.steps cannot be {module.steps:,}"
                )
        shown = (*sections, "")
        module.settings = {
            k: v for k, v in flatten(config).items() if k.rpartition(".")[0] in shown
        }

        def save() -> None:
            content = {"method": self.method, "planned_steps": self._planned_steps}
            content |= {"data": self.prepared.split.fingerprint, "state": module.state_dict()}
            folder.write_tensors(self.path / folder.CHECKPOINT, content)

        keeper = Keeper(save, seconds=config.trainer.checkpoint_seconds)
        callbacks = vars(self._trainer)["callbacks"]
        callbacks.append(keeper)
        if self._trainer.is_global_zero:
            folder.write_bytes(self.path / folder.CONFIG, config_text(config, sections).encode())
            # The module writes its history again, so that no step appears twice.
            shutil.rmtree(self.path / folder.EVENTS, ignore_errors=True)
            if config.trainer.progress:
                callbacks.append(ProgressBar(self.method))
        try:
            self._trainer.fit(module)
        except InputError:
            # With no step saved, a retry must derive its defaults from its own settings.
            if self._trainer.is_global_zero and not (self.path / folder.CHECKPOINT).exists():
                (self.path / folder.CONFIG).unlink(missing_ok=True)
            raise
        finally:
            keeper.flag.remove()
        if keeper.stopped_by:
            # A launcher ends all ranks when one exits, so none leaves before the save is done.
            Ranks.current().gather(None)
            raise StoppedError(
                f"stopped after step {module.steps_done:,} of {module.steps:,}, and saved",
                keeper.stopped_by,
            )

    def finish(
        self, module: StepHooks, *, model: Mapping[str, Any], fields: Mapping[str, Any]
    ) -> None:
        """Store the curves, the predictor and the result; see `write_result`."""
        report = module.report
        if module.steps != self._planned_steps:
            notes = (*report.notes, _EXTENDED.format(self._planned_steps))
            report = dataclasses.replace(report, notes=notes)
        if self._trainer.is_global_zero:
            folder.write_arrays(self.path / folder.STEPS, module.history.steps.columns())
            folder.write_arrays(
                self.path / folder.EVALUATIONS, module.history.evaluations.columns()
            )
            write_result(
                self.path,
                method=self.method,
                config=self.config,
                prepared=self.prepared,
                report=report,
                model=model,
                fields={"test_error": module.figures.get("error/test"), **fields},
            )
        Ranks.current().gather(None)


@contextlib.contextmanager
def open_run(
    method: str,
    config: Config,
    out: str | os.PathLike[str],
    *,
    resume: bool,
    prepared: Prepared | None = None,
) -> Iterator[Run]:
    """Hold the folder for one run. `prepared` saves reading data that the caller already has."""
    path = Path(out)
    with _quiet_lightning(), contextlib.ExitStack() as stack:
        trainer = _trainer(config.trainer, path)
        if trainer.is_global_zero:
            stack.enter_context(folder.claim(path, resume=resume))
        yield Run(method, config, path, trainer, prepared)
