"""A certificate for a LightningModule of your own."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import nn
from torch.utils.data import DataLoader

from itgen.core import provenance
from itgen.core.claims import Claim
from itgen.errors import InputError, check_integer, warn
from itgen.lightning import metrics
from itgen.lightning.certify import trainers
from itgen.lightning.certify.checkpoints import Checkpoints
from itgen.lightning.certify.data import CertifiedLoader, Source, certified_datamodule
from itgen.lightning.certify.fitting import Fitting
from itgen.lightning.certify.outcome import Mailbox, Outcome, marks
from itgen.lightning.certify.pacing import Pacing
from itgen.lightning.certify.reporting import ABOUT, TAGS, Reporting
from itgen.lightning.dashboard import Dashboard
from itgen.lightning.monitor import TRAINED_FILE
from itgen.sgld.certifier.plan import Options
from itgen.sgld.certifier.setting import choose_sizes
from itgen.theory import Report

_ELSEWHERE = (
    "Certify must draw the training batches itself, since batches from elsewhere mix the folds; "
    "call trainer.fit(module, certify.loader(train_loader)), or pass "
    "datamodule=certify.datamodule(dm), with one loader"
)
_NO_CALLBACK = "certify.loader(...) works only in trainer.fit, with Trainer(callbacks=[certify])"
_NO_LEDGER = (
    "this checkpoint was not saved under Certify, so its weights have seen data without noise; "
    "start from fresh weights, or if they saw none of these rows, load them into the module and "
    "pass independent_start=True"
)
_NO_END = "the noise depends on the run's length; set max_epochs or max_steps, or Certify(steps=)"


class Certify(pl.Callback):
    """Certifies the error of your own module, with its own training step, optimizer and loader.

    It works with the Trainers of `pytorch_lightning` and `lightning.pytorch`. An epoch is still one
    pass, and the optimizer steps once for each round of the folds. Validation, checkpoints and the
    module after the fit all have the certified weights. `certificate/risk`, `error/train` and
    `information/certificate` go to `callback_metrics` and to the loggers.

    Args:
        seed: the seed of the folds, the batches, the noise and all random draws within a batch;
            None draws one.
        noise: a factor on the noise. More noise costs accuracy, and brings the certificate closer
            to the error.
        losses: a function of (module, batch) that gives each row's loss in [0, 1]. By default it is
            the 0-1 loss, of (input, target) pairs or of dicts with `labels`.
        eval_set: the loader's rows in the same order, without augmentation.
        independent_start: declare that the initial weights never saw these rows, as is usual for a
            pretrained model.
        folds: the batches for each step; by default 16, or fewer for a small dataset.
        smoothing: the share of its earlier gradients that each fold keeps; by default from the
            sizes.
        average_power: predict with the average of the iterates that weights step t by t^power; None
            predicts with the last iterate.
        delta: the chance that the certificate may fail.
        candidates: the number of configurations, fixed in advance, that this one is chosen from.
        groups: the group of each row, as for `itgen.Certifier`.
        claims: what to certify beside the error: `recall`, `precision`, or any `Claim`.
        steps: the planned steps of the optimizer, for which the noise is chosen; by default those
            of `max_epochs` or `max_steps`. Give it if you expect to stop much earlier.
        evaluate_every: epochs between certificates, each of which costs a pass over the rows.

    Examples:
        >>> class Classifier(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.network = nn.Linear(2, 2)
        ...     def forward(self, x):
        ...         return self.network(x)
        ...     def training_step(self, batch, index):
        ...         return F.cross_entropy(self(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.5)
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> loader = DataLoader(TensorDataset(x, y), batch_size=50)
        >>> certify = itgen.lightning.Certify(seed=0)
        >>> trainer = pl.Trainer(max_epochs=2, callbacks=[certify], barebones=True)
        >>> trainer.fit(Classifier(), certify.loader(loader))
        itgen takes one optimizer step for every 4 batches, one from each fold ...
        >>> certify.report().bounds["certificate"].risk < 1, certify.predictor()(x).shape
        (True, torch.Size([200, 2]))
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        noise: float = 1.0,
        losses: Callable[[Any, Any], Any] | None = None,
        eval_set: Any = None,
        independent_start: bool = False,
        folds: int | None = None,
        smoothing: float | None = None,
        average_power: float | None = 3,
        delta: float = 0.05,
        candidates: int = 1,
        groups: Any = None,
        claims: Sequence[Claim | str] = (),
        steps: int | None = None,
        evaluate_every: int = 1,
    ) -> None:
        self._options = Options(
            seed=seed,
            noise=noise,
            losses=losses,
            eval_set=eval_set,
            independent_start=independent_start,
            folds=folds,
            smoothing=smoothing,
            average_power=average_power,
            delta=delta,
            candidates=candidates,
            groups=groups,
            claims=claims,
        )
        self._steps = None if steps is None else check_integer("steps", steps)
        self._evaluate_every = check_integer("evaluate_every", evaluate_every)
        self._mailbox, self._checkpoints = Mailbox(), Checkpoints()
        self._outcome: Outcome | None = None
        self._trainer: Any = None  # during a fit
        self._fit: tuple[Fitting, Reporting, Pacing] | None = None
        self._resumed: dict[str, Any] | None = None
        self._own_accumulation, self._turns, self._steps_before = 1, 1, 0
        self._estimated = self._failed = False
        self._left: list[int] = []  # the module's marks, as a failed fit left it

    def loader(self, loader: DataLoader) -> CertifiedLoader:
        """Wrap the training loader, so that each batch comes from one fold.

        Args:
            loader: an ordinary `DataLoader` of i.i.d. rows. Only its sampler is replaced.

        Returns:
            The loader to give to `trainer.fit`.
        """
        return CertifiedLoader(loader, Source(self._epoch_length, self._epoch))

    def datamodule(self, datamodule: Any) -> Any:
        """Wrap a data module's training loader, as `loader` does.

        Args:
            datamodule: a `LightningDataModule` with one training loader.

        Returns:
            The data module to give to `trainer.fit`.

        Examples:
            >>> rows = TensorDataset(torch.randn(200, 2), torch.randint(2, (200,)))
            >>> certify = itgen.lightning.Certify(seed=0)
            >>> data = certify.datamodule(pl.LightningDataModule.from_datasets(rows, batch_size=50))
        """
        return certified_datamodule(datamodule, Source(self._epoch_length, self._epoch))

    def report(self) -> Report:
        """Certify `predictor()`, during a fit or after it. During a fit, every rank must call it.

        Returns:
            The report. The figure to quote is its `bounds["certificate"].risk`.
        """
        if self._fit is None:
            outcome = self._finished()
            return self._checkpoints.report(outcome.report, outcome.marks)
        report = self._fit[1].report()
        return self._checkpoints.report(report, self._left) if self._failed else report

    def predictor(self) -> nn.Module:
        """The module that the certificate speaks of.

        Returns:
            A frozen copy, in evaluation mode.
        """
        if self._fit is None:
            return self._finished().predictor()
        with self._fit[0].holding(predictor=False):
            return self._fit[0].results.predictor(without=self)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" or not self._failed:
            self._close()
        if stage == "fit":
            trainers.check_trainer(trainer)
            self._trainer, self._own_accumulation = trainer, trainer.accumulate_grad_batches
            self._resumed, self._failed = None, False
            self._outcome = self._mailbox.collect() or self._outcome
        # No callback hears of a checkpoint that has only weights, or sees what later hooks do.
        trainer.strategy.save_checkpoint = functools.partial(self._save, trainer)
        trainer.save_checkpoint = functools.partial(self._save_predictor, trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None:
            self._resumed = checkpoint.get("itgen")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._estimated = trainer.train_dataloader is not None
        Dashboard.announce(trainer, TAGS)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        wrapped = trainer.train_dataloader
        if not isinstance(wrapped, CertifiedLoader) or wrapped.source.epoch != self._epoch:
            raise InputError(_ELSEWHERE)
        if trainer.ckpt_path is not None and self._resumed is None:
            raise InputError(_NO_LEDGER)
        provenance.share_through(Path(trainer.default_root_dir) / TRAINED_FILE, pl_module)
        planned = trainer.estimated_stepping_batches
        if not (self._steps or 0 < planned < math.inf):
            raise InputError(_NO_END)
        if not pl_module.automatic_optimization:
            planned = max(1, planned // self._turns)
        earlier, self._outcome = self._outcome, None
        self._mailbox.empty()
        fitting = Fitting(trainer, wrapped.loader, self._steps or int(planned), self._options)
        try:
            if self._resumed is not None:
                fitting.load_state_dict(self._resumed, new_optimizer=False)
            elif earlier is not None and earlier.marks == marks(pl_module):
                fitting.load_state_dict(earlier.state, new_optimizer=True)
            reporting = Reporting(trainer, fitting, every=self._evaluate_every)
        except InputError:
            self._outcome = earlier
            fitting.close()
            raise
        former = len(wrapped.loader) / self._own_accumulation / fitting.setting.sizes.steps_per_pass
        pacing = Pacing(trainer, planned, former, estimated=self._estimated)
        self._fit, self._resumed = (fitting, reporting, pacing), None
        if trainer.is_global_zero:
            print(fitting.setting.summary() + pacing.note())

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._fit is None or self._fit[0].run.open is None:
            raise InputError(_ELSEWHERE)
        self._steps_before = self._fit[0].run.steps
        metrics.blank_named_bounds(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        assert self._fit is not None
        fitting, reporting, pacing = self._fit
        fitting.end_batch()
        if fitting.run.steps > self._steps_before:
            pacing.advance()
        if fitting.run.steps and metrics.checkpoint_is_due(trainer, TAGS):
            reporting.show()
        if trainer.is_last_batch:
            fitting.lend_predictor()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None and self._fit[0].has_begun and not self._failed:
            fitting, reporting, _ = self._fit
            fitting.take_back()
            reporting.show() if reporting.is_due else fitting.run.audit()
            fitting.validation.begin()
            fitting.hold_predictor()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None and self._fit[0].has_begun and not self._failed:
            self._fit[0].validation.end()
            self._fit[0].lend_predictor()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._fit is not None
        fitting, reporting, _ = self._fit
        fitting.take_back()
        if fault := fitting.validation.reactive_scheduler():
            fitting.run.refuse(fault)
        if reporting.is_due:
            reporting.show()
        fitting.lend_predictor()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._stamp(trainer, checkpoint, resumable=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._fit is not None
        fitting, reporting, _ = self._fit
        fitting.take_back()
        fitting.close()
        fitting.check_predict_step()
        report, state = reporting.conclude(), fitting.state_dict()
        frozen: nn.Module | str
        try:
            frozen = self.predictor().cpu()
        except (TypeError, RuntimeError, InputError) as error:  # A copy must not cost the training.
            frozen = str(error)
        fitting.hold_predictor()
        self._outcome = Outcome(
            report=report,
            frozen=frozen,
            state=state,
            marks=marks(pl_module),
            trained=fitting.trained_names(),
        )
        self._fit = None
        self._checkpoints.watch(pl_module)
        if not isinstance(frozen, str):
            probe = fitting.setting.view.kept_probe(fitting.setting.claims)
            self._checkpoints.compare_with(frozen, probe)
        if trainer.is_global_zero:
            self._mailbox.post(self._outcome)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._resumed is not None:  # The checkpoint had nothing left to train.
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)
        if self._outcome is not None and (
            self._outcome.marks != marks(pl_module)
            or self._checkpoints.predicts_otherwise(pl_module)
        ):
            warn("The module was changed after training. The certificate is about predictor().")
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """The run stays, to be saved and reported. The module gets the predictor's weights."""
        if self._fit is not None and not self._failed:
            fitting = self._fit[0]
            fitting.take_back()
            fitting.close()
            self._left = []
            self._checkpoints.watch(pl_module)
            with suppress(Exception):  # The module may fail again; the report then warns.
                if fitting.has_begun:
                    fitting.hold_predictor()
                self._left = marks(pl_module)
        self._failed = True
        if self._trainer is not None:
            trainer.accumulate_grad_batches, self._trainer = self._own_accumulation, None

    def _close(self) -> None:
        if self._trainer is not None:
            self._trainer.accumulate_grad_batches = self._own_accumulation
        if self._fit is not None:
            self._fit[0].close()
        self._trainer = self._fit = None

    def _finished(self) -> Outcome:
        self._outcome = self._mailbox.collect() or self._outcome
        self._mailbox.empty()
        if self._outcome is None:
            raise InputError("Certify has seen no training; call trainer.fit first")
        return self._outcome

    def _epoch_length(self, loader: DataLoader) -> int:
        """Lightning asks just before it reads `accumulate_grad_batches` to count the steps."""
        if (trainer := self._trainer) is None:
            return len(loader)
        sizes = choose_sizes(trainer.lightning_module, loader, self._options)
        self._turns = sizes.turns(trainer.world_size)
        if trainer.lightning_module.automatic_optimization:
            trainer.accumulate_grad_batches = self._turns
        return sizes.steps_per_pass * self._turns

    def _epoch(self, loader: DataLoader) -> Iterator[Any]:
        if self._fit is None or self._trainer is None:
            raise InputError(_NO_CALLBACK)
        return self._fit[0].epoch(loader)

    def _as_predictor(self) -> AbstractContextManager[None]:
        begun = self._fit is not None and self._fit[0].has_begun
        return self._fit[0].holding(predictor=True) if self._fit and begun else nullcontext()

    def _save_predictor(self, trainer: Any, *args: Any, **options: Any) -> None:
        """A hook may save the weights in its own way, as with `save_pretrained`."""
        with self._as_predictor():
            type(trainer).save_checkpoint(trainer, *args, **options)

    def _save(self, trainer: Any, checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        if "callbacks" not in checkpoint:
            self._stamp(trainer, checkpoint, resumable=False)
        module, entry = trainer.lightning_module, checkpoint.get("certificate")
        with self._as_predictor():
            if isinstance(entry, dict) and entry.get("about") == ABOUT:
                if self._fit is not None and self._fit[0].has_begun:
                    self._checkpoints.confirm(checkpoint, module, self._fit[0].trained_names())
                elif self._outcome is not None and self._outcome.marks == marks(module):
                    self._checkpoints.confirm(checkpoint, module, self._outcome.trained)
                else:
                    self._checkpoints.confirm(checkpoint, None, ())
            type(trainer.strategy).save_checkpoint(trainer.strategy, checkpoint, *args, **options)

    def _stamp(self, trainer: Any, checkpoint: dict[str, Any], *, resumable: bool) -> None:
        if self._fit is not None and self._fit[0].has_begun:
            fitting, reporting, _ = self._fit
            reporting.stamp(checkpoint, evaluate=reporting.is_due and not self._failed)
            checkpoint.update({"itgen": fitting.state_dict()} if resumable else {})
        elif self._outcome is not None and self._outcome.marks == marks(trainer.lightning_module):
            report = self._checkpoints.report(self._outcome.report, self._outcome.marks)
            checkpoint["certificate"] = metrics.checkpoint_entry(report, ABOUT)
            checkpoint.update({"itgen": self._outcome.state} if resumable else {})
