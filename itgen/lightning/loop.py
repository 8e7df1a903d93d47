"""The Lightning side of a run that draws its own batches.

Left to its defaults, Lightning replaces samplers, pads the data and averages gradients, and each
of those changes a bound. So the loader yields only ticks, optimization is manual, and every step
goes through the same code as a plain loop.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.checksums import checksums
from itgen.errors import InputError, check_integer
from itgen.lightning import metrics
from itgen.lightning.dashboard import Dashboard
from itgen.lightning.history import History
from itgen.theory import Report

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as _Module
else:
    _Module = object

FORMAT = 1
_HISTOGRAM_QUANTILES = 512


def default_evaluate_every(steps: int) -> int:
    return max(1, steps // 20)


def check_replicated(trainer: Any) -> None:
    """Refuse strategies that shard the weights or average them on their own."""
    if type(trainer.strategy).__name__ not in ("SingleDeviceStrategy", "DDPStrategy"):
        raise InputError(
            f"{type(trainer.strategy).__name__} does not keep one whole copy of the weights on "
            "each device, which the bounds need; use one device or strategy='ddp'"
        )


def _model_checkpoints(trainer: Any) -> list[Any]:
    return [c for c in trainer.checkpoint_callbacks if hasattr(c, "_train_time_interval")]


def show_progress(trainer: Any, figures: Mapping[str, float]) -> None:
    """Put bounds on Lightning's progress bar, and take off those that no longer hold."""
    for label in ("certificate", "gap a priori", "gap estimate"):
        trainer.progress_bar_metrics.pop(label, None)
    trainer.progress_bar_metrics.update(figures)


class LogTimer:
    """Says when to move buffered steps to the record: after 50 steps, or a second."""

    def __init__(self) -> None:
        self._step, self._time = 0, time.monotonic()

    def due(self, step: int) -> bool:
        if step - self._step < 50 and time.monotonic() - self._time < 1:
            return False
        self._step, self._time = step, time.monotonic()
        return True


class _Ticks:
    def __init__(self, next_epoch: Callable[[], range]) -> None:
        self._next_epoch = next_epoch

    def __iter__(self) -> Iterator[int]:
        return iter(self._next_epoch())


class StepHooks(_Module):
    """Hooks for a LightningModule of either package; a method supplies the underscored parts.

    The optimizer, its ledger and the history are part of `state_dict`, so they travel with the
    weights, in a weights-only checkpoint too.

    Attributes:
        figures: the scalars of the last evaluation, by tag.
        history: all curves so far.
        interrupted: whether a stopped fit ends with no closing evaluation; alike on all ranks.
        settings: shown as hyperparameters in TensorBoard.
        warnings: about the data, which the report gives before its own.
    """

    # Whether the certificate holds for all steps at once, so that callbacks may pick a step by it.
    _may_be_followed = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        steps: int,
        evaluate_every: int | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self._optimizer = model, optimizer
        self.steps = check_integer("steps", steps)
        self._evaluate_every = default_evaluate_every(steps)
        if evaluate_every is not None:
            self._evaluate_every = check_integer("evaluate_every", evaluate_every)
        self.history = History()
        self._reported: tuple[list[Any], Report] | None = None
        self.figures: dict[str, float] = {}
        self.settings: dict[str, Any] = {}
        self.warnings: tuple[str, ...] = ()
        self._dashboard, self._log_timer = Dashboard([]), LogTimer()
        self.interrupted = self._is_followed = False
        self._last_row: dict[str, float] = {}
        self._published: dict[str, float] = {}

    @property
    def steps_done(self) -> int:
        raise NotImplementedError

    @property
    def report(self) -> Report:
        """The `Report` of the bounds at the current step."""
        return self._current_report() or self._new_report(final=True)

    def _position(self) -> list[Any]:
        """The step, and checksums of the weights, which a user may replace between steps."""
        tensors = [*self.model.parameters(), *self.model.buffers()]
        return [self.steps_done, *checksums(tensors, torch.device("cpu")).tolist()]

    def _current_report(self) -> Report | None:
        position, report = self._reported or (None, None)
        return report if position == self._position() else None

    def _new_report(self, *, final: bool) -> Report:
        report, self.figures = self._evaluate(final=final)
        report = dataclasses.replace(report, warnings=(*self.warnings, *report.warnings))
        self._reported = (self._position(), report)
        return report

    def _backward(self) -> None:
        """Leave the next step's gradients in `.grad`, already summed over the ranks."""
        raise NotImplementedError

    def _new_steps(self) -> Mapping[str, np.ndarray]:
        """Columns by tag, and `step`, for the steps after `history.steps.last_step`."""
        raise NotImplementedError

    def _evaluate(self, *, final: bool) -> tuple[Report, dict[str, float]]:
        """The report and the scalars by tag. Every rank calls it, at the same steps."""
        raise NotImplementedError

    def _distributions(self) -> Mapping[str, Tensor]:
        """Values to show as histograms at an evaluation."""
        return {}

    def _method_state(self) -> dict[str, Any]:
        """All that an exact resume needs beside the model's weights."""
        raise NotImplementedError

    def _load_method_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _progress(self) -> dict[str, float]:
        """The figures for a progress bar, by label."""
        risk = self.figures.get("certificate/risk")
        return {} if risk is None else {"certificate": risk}

    def forward(self, inputs: Any) -> Any:
        return self.model(inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer

    def train_dataloader(self) -> Any:
        return _Ticks(self._next_epoch)

    def _next_epoch(self) -> range:
        """The whole run; but callbacks look at metrics when an epoch ends, so then to the next."""
        done, every = self.steps_done, self._evaluate_every
        end = (done // every + 1) * every if self._is_followed else self.steps
        return range(done, min(end, self.steps))

    def setup(self, stage: str) -> None:
        check_replicated(self.trainer)
        if self.trainer.precision not in ("32-true", "64-true", "bf16-mixed"):
            raise InputError(
                f"precision={self.trainer.precision!r} rounds the noise away or skips steps; "
                "use '32-true' or '64-true'"
            )

        if self.trainer.precision == "64-true":
            self.double()  # Lightning converts only after a checkpoint has been rounded to fit.
        self._check_callbacks()
        # Spawned ranks receive the optimizer's state in one shared memory.
        for state in self._optimizer.state.values():
            state.update({k: v.clone() for k, v in state.items() if isinstance(v, Tensor)})

    def _check_callbacks(self) -> None:
        trainer = self.trainer
        for callback in _model_checkpoints(trainer):
            by_metric = callback.monitor and not self._may_be_followed
            if by_metric or vars(callback)["_train_time_interval"]:
                raise InputError(
                    "with this module a ModelCheckpoint by time, or by this metric, would save "
                    "nothing; use ModelCheckpoint(every_n_train_steps=...)"
                )
        self._is_followed = self._may_be_followed and bool(metrics.followers(trainer))
        epochs = -(-self.steps // self._evaluate_every)
        if self._is_followed and trainer.max_epochs in range(epochs):
            raise InputError(
                f"for callbacks that follow a metric, each of the {epochs:,} evaluations ends an "
                "epoch; pass max_epochs=-1"
            )

    def _check_followers(self) -> None:
        known = self.trainer.callback_metrics
        for callback in metrics.followers(self.trainer) if self._is_followed else ():
            if callback.monitor not in known and not self.trainer.enable_validation:
                raise InputError(
                    f"{type(callback).__name__} follows {callback.monitor!r}, which this module "
                    f"does not measure; follow one of {', '.join(known)}, or save with "
                    "ModelCheckpoint(every_n_train_steps=...)"
                )

    def on_train_start(self) -> None:
        if not isinstance(self.trainer.train_dataloader, _Ticks):
            raise InputError("this module draws its own batches; call trainer.fit(module) alone")
        self._dashboard = Dashboard(
            self.trainer.loggers if self.trainer.is_global_zero else [],
            steps=self.steps,
            every=default_evaluate_every(self.steps),
        )
        self._dashboard.hyperparameters(self.settings)
        self._dashboard.steps(self.history.steps.columns())
        self._dashboard.scalars(self.history.evaluations.columns())
        self._dashboard.histograms(self.history.histograms)
        self.interrupted = False
        self.trainer.should_stop = self.steps_done >= self.steps

    def training_step(self, tick: Any, batch_idx: int) -> None:
        with torch.autocast(self.device.type, enabled=False):
            self._backward()
            self.optimizers().step()  # type: ignore[union-attr]
            step = self.steps_done
            if step >= self.steps:
                self.trainer.should_stop = True
            metrics.blank_named_bounds(self.trainer)
            wanted = self._may_be_followed and metrics.checkpoint_is_due(self.trainer)
            if wanted or step in (1, self.steps) or step % self._evaluate_every == 0:
                self._record_evaluation(final=step == self.steps)
                self._check_followers()
            elif self._log_timer.due(step):
                self._record_steps()

    def on_train_end(self) -> None:
        self._record_steps()
        if not self.interrupted:
            if self._current_report() is None:
                self._record_evaluation(final=True)
            self._dashboard.conclude(self.report, self.settings, self.figures)
        self._dashboard.flush()
        self._dashboard = Dashboard([])

    def get_extra_state(self) -> dict[str, Any]:
        self._record_steps()
        return {
            "format": FORMAT,
            "method": self._method_state(),
            "history": self.history.state_dict(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise InputError(f"this checkpoint has format {state['format']}; upgrade itgen")
        self.history = History.from_state(state["history"])
        self._reported, self.figures = None, {}
        self._load_method_state(state["method"])

    def _record_steps(self) -> None:
        if self.steps_done > self.history.steps.last_step:
            self._dashboard.steps(rows := self.history.steps.extend(self._new_steps()))
            self._last_row = {tag: float(column[-1]) for tag, column in rows.items()}
            self._show_progress()

    def _record_evaluation(self, *, final: bool) -> None:
        self._record_steps()
        step = self.steps_done
        self._new_report(final=final)
        self._show_progress()
        if step <= self.history.evaluations.last_step:
            return
        self._dashboard.scalars(self.history.evaluations.extend({"step": step, **self.figures}))
        for tag, values in self._distributions().items():
            if len(values := values[values.isfinite()].sort().values.cpu()):
                kept = np.linspace(0, len(values) - 1, min(len(values), _HISTOGRAM_QUANTILES))
                self.history.histograms.append((step, tag, values[kept.round().astype(int)]))
                self._dashboard.histograms(self.history.histograms[-1:])

    def _show_progress(self) -> None:
        if self._trainer is None:
            return
        show_progress(self.trainer, self._progress())
        if self._may_be_followed:
            figures = self._last_row | self.figures
            figures = {tag: x for tag, x in figures.items() if tag != "step" and not np.isnan(x)}
            metrics.publish(self.trainer, figures, self._published)
            self._published = figures
            if self._reported is None or self._reported[0][0] != self.steps_done:
                metrics.blank_named_bounds(self.trainer)
