"""The life of one run, whatever its method: claim the folder, resume, fit, store."""

import contextlib
import dataclasses
import logging
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.strategies import DDPStrategy

from itgen.config.loading import flatten
from itgen.config.schema import Config, TrainerConfig
from itgen.core.ranks import Ranks
from itgen.data import Split
from itgen.errors import InputError
from itgen.methods import Langevin, PacBayes, SteppedMethod
from itgen.methods.problem import Prepared
from itgen.runs import folder, resuming
from itgen.runs.callbacks import Keeper, ProgressBar
from itgen.runs.fit import Fit
from itgen.runs.folder import RunFolder
from itgen.runs.prepare import prepare, print_summary, ready_for, with_sizes
from itgen.runs.signals import StoppedError

_DRAWN_POINTS = 1000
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


class OpenRun:
    """A run in its folder. Every rank makes the same calls, and only the first one writes."""

    def __init__(
        self,
        method: type[SteppedMethod],
        config: Config,
        path: Path,
        trainer: pl.Trainer,
        prepared: Prepared | None,
    ) -> None:
        self.path, self._trainer = path, trainer
        checkpoint, stored = None, None
        if (path / folder.CHECKPOINT).exists():
            checkpoint = folder.read_tensors(path / folder.CHECKPOINT)
            if checkpoint["method"] != method.name:
                raise InputError(f"{path} holds a {checkpoint['method']} run; use its own command")
            stored = RunFolder(path).config()
            folder.check_factory(stored.model.factory, config.model.factory)
            config = resuming.inherit(config, stored)
        elif others := set(folder.contents(path)) - {folder.CONFIG, folder.EVENTS}:
            raise InputError(
                f"{path} holds {min(others)} but no checkpoint to resume; choose another --out"
            )
        read = prepared or prepare(config)
        if checkpoint and checkpoint["data"] != read.split.fingerprint:
            raise InputError(
                f"cannot resume: the run in {path} was counted on other data. Give it the "
                "original data, or start a new run in another --out"
            )
        if config.trainer.progress and trainer.is_global_zero and prepared is None:
            print_summary(read.split.summary)
        config = with_sizes(config, read)
        config, self._prepared = ready_for(method, config, read, resumed=bool(checkpoint))
        build = method.resuming if checkpoint else method
        self.training = build(config, self._prepared.problem)
        self._planned_steps = self.training.module.steps
        if checkpoint and stored:
            resuming.check_unchanged(self.training.config, stored, method.sections)
            self._load(checkpoint)

    def _load(self, checkpoint: Mapping[str, Any]) -> None:
        module = self.training.module
        module.load_state_dict(checkpoint["state"])
        self._planned_steps = checkpoint["planned_steps"]
        if module.steps_done > module.steps:
            raise InputError(
                f"the run has already taken {module.steps_done:,} steps; "
                f"{self.training.name}.steps cannot be {module.steps:,}"
            )

    def _save(self) -> None:
        content = {"method": self.training.name, "planned_steps": self._planned_steps}
        content["data"] = self._prepared.split.fingerprint
        content["state"] = self.training.module.state_dict()
        folder.write_tensors(self.path / folder.CHECKPOINT, content)

    def train(self) -> None:
        """Go on to the last step, with checkpoints and curves."""
        config, module = self.training.config, self.training.module
        shown = (*self.training.sections, "")
        module.settings = {
            k: v for k, v in flatten(config).items() if k.rpartition(".")[0] in shown
        }
        module.warnings = self._prepared.split.warnings
        keeper = Keeper(self._save, seconds=config.trainer.checkpoint_seconds)
        callbacks = vars(self._trainer)["callbacks"]
        callbacks.append(keeper)
        if self._trainer.is_global_zero:
            folder.write_config(self.path, config, self.training.sections)
            # The module writes its history again, so that no step appears twice.
            shutil.rmtree(self.path / folder.EVENTS, ignore_errors=True)
            if config.trainer.progress:
                callbacks.append(ProgressBar(self.training.name))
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

    def finish(self) -> None:
        """Store the curves, the predictor and the result."""
        module, fit = self.training.module, Fit.of(self.training, self._prepared)
        if module.steps != self._planned_steps:
            notes = (*fit.result.notes, _EXTENDED.format(self._planned_steps))
            fit = dataclasses.replace(fit, result=dataclasses.replace(fit.result, notes=notes))
        if self._trainer.is_global_zero:
            history = module.history
            folder.write_arrays(self.path / folder.STEPS, history.steps.columns())
            folder.write_arrays(self.path / folder.EVALUATIONS, history.evaluations.columns())
            write_fit(self.path, fit, self._prepared.split)
        Ranks.current().gather(None)


def write_fit(path: Path, fit: Fit, split: Split) -> None:
    """Store the predictor, then `result.json`, which marks the run as finished."""
    if split.encoder.axes is not None:
        rows = split.train.take(slice(_DRAWN_POINTS))
        folder.write_arrays(path / folder.POINTS, {"inputs": rows.inputs, "targets": rows.targets})
    digest = folder.write_tensors(path / folder.MODEL, fit.stored)
    result = dataclasses.replace(fit.result, model_sha256=digest)
    folder.write_json(path / folder.RESULT, result.to_dict())


def run_method(
    method: type[SteppedMethod],
    config: Config,
    out: str | os.PathLike[str],
    *,
    resume: bool,
    prepared: Prepared | None = None,
) -> RunFolder:
    """One run. `prepared` saves reading data that the caller already has."""
    path = Path(out)
    with _quiet_lightning():
        trainer = _trainer(config.trainer, path)
        first = trainer.is_global_zero
        with folder.claim(path, resume=resume) if first else contextlib.nullcontext():
            run = OpenRun(method, config, path, trainer, prepared)
            run.train()
            run.finish()
    return RunFolder(path)


def run_sgld(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Train with SGLD, and store the bounds, the certificate and the predictor in `out`.

    `out` must be new or empty, unless `resume` continues the run that it holds.
    """
    return run_method(Langevin, config, out, resume=resume)


def run_pacbayes(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Learn a prior and a posterior, and store the certificate and the predictor in `out`.

    `out` must be new or empty, unless `resume` continues the run that it holds.
    """
    return run_method(PacBayes, config, out, resume=resume)
