"""Bounds for a LightningModule of your own that trains with `itgen.SGLD`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from itgen.core import guards, provenance
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss
from itgen.core.guards.repeats import check_distinct_sources
from itgen.core.ranks import Ranks
from itgen.errors import InputError, check_integer
from itgen.lightning.dashboard import Dashboard
from itgen.lightning.loop import LogTimer, check_replicated, show_progress
from itgen.lightning.metrics import blank_named_bounds, stop_warnings
from itgen.lightning.monitor_checks import Checks, partial_epoch_warnings, sampler_of
from itgen.lightning.sgld import tightest_gaps
from itgen.sgld.audit.statistics import FIXED_STATE_CHANGED
from itgen.sgld.bounds.curves import step_curves
from itgen.sgld.bounds.information import Tally
from itgen.sgld.optimizer import SGLD
from itgen.theory import Report

# Beside the checkpoints: checksums by which a later process knows their weights as trained.
TRAINED_FILE = ".itgen-trained-weights"
_POINTS = 100  # of a line in TensorBoard's charts; the tags themselves have every step
_SKIPPED = (
    "the gradient scaler skipped a step because of what the batch held; use precision='bf16-mixed' "
    "or '32-true'"
)


class Monitor(pl.Callback):
    """Logs the bounds that hold for any loader, accumulation and precision, at every step.

    Those are `gradient_norm`, and `pensia` if the Trainer or the optimizer clips the gradient's
    norm. The others need the batches of an `Accountant`, as `SGLDModule` has them. It works with
    the Trainers of `pytorch_lightning` and `lightning.pytorch`.

    Args:
        n: the number of training examples; by default the length of the loader's dataset.
        evaluated_loss: the loss that the gap bounds speak of; 0-1 by default.

    Examples:
        >>> class Classifier(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.network = nn.Linear(2, 2)
        ...     def training_step(self, batch, index):
        ...         return F.cross_entropy(self.network(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return itgen.SGLD(self.parameters(), lr=0.1, noise_std=0.1, max_grad_norm=1.0)
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> monitor = itgen.lightning.Monitor()
        >>> trainer = pl.Trainer(max_epochs=1, callbacks=[monitor], barebones=True)
        >>> trainer.fit(Classifier(), DataLoader(TensorDataset(x, y), batch_size=100))
        >>> sorted(monitor.report().bounds)
        ['gradient_norm', 'pensia']
    """

    def __init__(self, *, n: int | None = None, evaluated_loss: EvaluatedLoss = ZERO_ONE) -> None:
        self._given_n = None if n is None else check_integer("n", n)
        self._n, self._loss = 0, evaluated_loss
        self._optimizer: SGLD | None = None
        self._model: nn.Module = nn.Module()
        self._tally: Tally | None = None
        self._checks: Checks | None = None
        self._dashboard, self._log_timer = Dashboard([]), LogTimer()
        self._steps_before = 0

    def report(self, *, train_error: float | None = None) -> Report:
        """Compute the bounds for the steps so far.

        Args:
            train_error: the frozen model's mean loss on all n examples, if you want estimates of
                the risk too.

        Returns:
            The bounds that hold, and why the others do not.
        """
        if self._optimizer is None:
            raise InputError(
                "the monitor has seen no training in this process; call trainer.fit first"
            )
        if self._checks is not None:
            self._checks.check_state()
            if self._loss is not ZERO_ONE:
                self._checks.check_range(self._loss)
        self._optimizer.release.settle(self._model)
        report = self._optimizer.report(
            n=self._n, evaluated_loss=self._loss, train_error=train_error
        )
        return replace(report, notes=(*report.notes, *(self._checks.notes if self._checks else ())))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        Dashboard.announce(trainer, ["gap_bound/pensia", "gap_bound/gradient_norm"])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        check_replicated(trainer)
        found = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, SGLD)]
        if not found:
            raise InputError("itgen's Monitor needs configure_optimizers to return an itgen.SGLD")
        self._optimizer, self._model = (optimizer := found[0]), pl_module
        self._n = self._given_n or _dataset_size(trainer.train_dataloader)
        ranks, release = Ranks.current(), optimizer.release
        release.join(ranks)
        provenance.share_through(Path(trainer.default_root_dir) / TRAINED_FILE, pl_module)
        self._checks = Checks(trainer, release, self._n)
        if self._loss is ZERO_ONE:
            self._checks.check_classification()
        else:
            self._checks.check_range(self._loss)
        for message in [] if self._given_n else partial_epoch_warnings(trainer, self._n):
            release.warn(message)

        self._tally = Tally(release.settle(pl_module))
        if len(trainer.optimizers) > 1:
            release.void("a second optimizer updates the model without being counted")
        if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            release.void("the learning rate follows a metric; use a schedule of the step")
        if trainer.early_stopping_callbacks:
            release.void("EarlyStopping picks the last step; these bounds need it fixed")
        clips_norm = trainer.gradient_clip_algorithm in (None, "norm")
        if trainer.gradient_clip_val and clips_norm and release.declared_bound is None:
            release.declared_bound = float(trainer.gradient_clip_val)
        release.agree(ranks)
        every = max(1, _planned_steps(trainer) // _POINTS)
        self._dashboard = Dashboard(trainer.loggers if trainer.is_global_zero else [], every=every)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._checks is not None and not self._given_n:
            self._checks.check_size(trainer.train_dataloader, self._n)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        assert self._optimizer is not None
        self._steps_before = self._optimizer.steps - trainer.global_step
        blank_named_bounds(trainer)
        try:
            guards.check_layers(pl_module)
        except InputError as error:
            self._optimizer.release.void(str(error), step=self._optimizer.steps)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._checks is not None:
            self._checks.check_start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        optimizer = self._optimizer
        assert optimizer is not None
        if optimizer.steps - trainer.global_step < self._steps_before:
            optimizer.release.void(_SKIPPED, step=optimizer.steps + 1)
        if self._log_timer.due(optimizer.steps):
            self._log(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._optimizer is not None
        self._optimizer.release.agree(Ranks.current())

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._optimizer is not None
        for message in stop_warnings(trainer):
            self._optimizer.release.warn(message)
        self._log(trainer)
        report = self.report()
        self._dashboard.conclude(report, dict(pl_module.hparams) | self._settings(), {})
        self._dashboard = Dashboard([])

    def _settings(self) -> dict[str, Any]:
        assert self._optimizer is not None
        optimizer = self._optimizer
        own: dict[str, Any] = {"n": self._n, "steps": optimizer.steps, **optimizer.defaults}
        own["gradient_bound"] = optimizer.release.declared_bound
        return {f"itgen/{name}": value for name, value in own.items()}

    def _log(self, trainer: Any) -> None:
        if self._optimizer is None or self._tally is None:
            return
        release = self._optimizer.release
        if not release.fixed_state(self._model):
            release.void(FIXED_STATE_CHANGED, step=min(self._tally.steps + 1, release.steps))
        release.recorder.flush()
        curves = step_curves(self._tally, n=self._n, sub_gaussian=self._loss.constant)
        self._dashboard.steps(curves)
        if len(curves["step"]):
            show_progress(trainer, tightest_gaps(curves))


def _planned_steps(trainer: Any) -> int:
    """Roughly, and only to space the points of the charts."""
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
    steps = epochs * trainer.num_training_batches / trainer.accumulate_grad_batches
    steps = min(steps, trainer.max_steps if trainer.max_steps > 0 else math.inf)
    # A long run gets more points, so that its charts still move while it trains.
    return int(min(steps, 20 * _POINTS)) if math.isfinite(steps) else 10 * _POINTS


def _dataset_size(loader: Any) -> int:
    dataset = loader.dataset if isinstance(loader, DataLoader) else None
    if dataset is None or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError("the size of the training set is unknown; pass Monitor(n=...)")
    whole = ("RandomSampler", "SequentialSampler", "DistributedSampler")
    sampler = sampler_of(loader)
    if type(sampler).__name__ not in whole:
        raise InputError(
            f"a {type(sampler).__name__} may leave part of the dataset out of the training set; "
            "pass Monitor(n=...) with the number of training examples"
        )
    check_distinct_sources(dataset)
    return len(dataset)
