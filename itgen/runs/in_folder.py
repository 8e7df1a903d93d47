"""The life of one run, whatever its method: claim the folder, resume, fit, store."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from itgen.config.limits import lacks_memory, overflows
from itgen.config.schema import Config
from itgen.core.ranks import Ranks
from itgen.data import Split
from itgen.errors import InputError
from itgen.lightning.dashboard import Placement
from itgen.methods import Langevin, PacBayes, SteppedMethod
from itgen.methods.problem import Prepared
from itgen.runs import folder, resuming
from itgen.runs.callbacks import Keeper, ProgressBar
from itgen.runs.fit import Fit
from itgen.runs.folder import RunFolder
from itgen.runs.launch import make_trainer, placed, quiet_lightning, remove_events, shown_settings
from itgen.runs.memorized import write_memorized
from itgen.runs.prepare import prepare, print_summary, ready_for, with_sizes
from itgen.runs.signals import StoppedError, ending_with_first_rank, leading_ranks

_DRAWN_POINTS = 1000
_EXTENDED = (
    "This run was extended beyond the {:,} steps that it began with. The certificate holds "
    "regardless; bounds on the average hold only if that choice did not follow from its results."
)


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
            checkpoint = folder.read_checkpoint(path)
            if checkpoint["method"] != method.name:
                raise InputError(f"{path} holds a {checkpoint['method']} run; use its own command")
            stored = folder.resumed_config(path)
            folder.check_factory(stored.model.factory, config.model.factory)
            config = resuming.inherit(config, stored)
        elif others := set(folder.contents(path)) - {folder.CONFIG, folder.EVENTS}:
            raise InputError(
                f"{path} holds {min(others)} but no checkpoint to resume; choose another --out"
            )
        try:
            read = prepared or prepare(config)
        except InputError as error:
            if checkpoint is None:
                raise
            raise InputError(
                f"cannot resume, perhaps because the data has changed: {error}"
            ) from None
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
            resuming.check_unchanged(self.training.config, stored, method.sections_for(stored))
            self._load(checkpoint)

    def _load(self, checkpoint: Mapping[str, Any]) -> None:
        module = self.training.module
        with folder.reading(self.path / folder.CHECKPOINT, "does not fit this run's model"):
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

    def train(self, placement: Placement) -> None:
        """Go on to the last step, with checkpoints and curves."""
        config, module = self.training.config, self.training.module
        module.settings = shown_settings(config, type(self.training))
        module.warnings = self._prepared.split.warnings
        keeper = Keeper(self._save, seconds=config.trainer.checkpoint_seconds)
        callbacks = vars(self._trainer)["callbacks"]
        callbacks.append(keeper)
        if self._trainer.is_global_zero:
            folder.write_config(self.path, config, self.training.sections_for(config))
            # The module writes its history again, so that no step appears twice.
            remove_events(self.path, placement)
            if config.trainer.progress:
                callbacks.append(ProgressBar(self.training.name))
        try:
            with leading_ranks(), folder.writing_events(self.path / folder.EVENTS):
                self._trainer.fit(module)
        except Exception as error:
            # With no step saved, a retry must derive its defaults from its own settings.
            refused = isinstance(error, InputError) or lacks_memory(error) or overflows(error)
            saved = (self.path / folder.CHECKPOINT).exists()
            if refused and not saved and self._trainer.is_global_zero:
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
    if split.encoder.axes is not None and split.classes:
        rows = split.train.take(slice(_DRAWN_POINTS))
        folder.write_arrays(path / folder.POINTS, {"inputs": rows.inputs, "targets": rows.targets})
    write_memorized(path / folder.MEMORIZED, fit.memorized, split)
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
    placement: Placement | None = None,
) -> RunFolder:
    """One run. `prepared` saves reading data that the caller already has.

    `placement` says where it stands in the dashboard of a comparison or a sweep.
    """
    path, placement = Path(out), placed(method, placement)
    with ending_with_first_rank(), quiet_lightning():
        trainer = make_trainer(config.trainer, path, placement)
        first = trainer.is_global_zero
        with folder.claim(path, resume=resume) if first else contextlib.nullcontext():
            run = OpenRun(method, config, path, trainer, prepared)
            run.train(placement)
            run.finish()
    return RunFolder(path)


def run_sgld(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Train with SGLD, and store the bounds, the certificate and the predictor, as `itgen train`.

    Args:
        config: the settings, from `load_config`.
        out: the folder to write to. It must be new or empty, unless `resume` is set.
        resume: continue the run in `out`.

    Returns:
        The folder of the finished run.

    Raises:
        StoppedError: if Ctrl-C or SIGTERM stopped the run, which was saved first.

    Examples:
        >>> config = itgen.runs.load_config({"data.name": "breast-cancer", "sgld.steps": 2})
        >>> run = itgen.runs.run_sgld(config, "run")
        >>> run.result()["bounds"]["certificate"]["risk"] < 1
        True
    """
    return run_method(Langevin, config, out, resume=resume)


def run_pacbayes(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Learn a posterior, and store its certificate and its predictor, as `itgen pacbayes`.

    Args:
        config: the settings, from `load_config`.
        out: the folder to write to. It must be new or empty, unless `resume` is set.
        resume: continue the run in `out`.

    Returns:
        The folder of the finished run.

    Raises:
        StoppedError: if Ctrl-C or SIGTERM stopped the run, which was saved first.

    Examples:
        >>> short = {"hidden": [], "prior_steps": 2, "steps": 2}
        >>> config = itgen.runs.load_config({"data.name": "breast-cancer", "pacbayes": short})
        >>> itgen.runs.run_pacbayes(config, "run").result()["bounds"]["certificate"]["risk"] < 1
        True
    """
    return run_method(PacBayes, config, out, resume=resume)
