"""Showing a fit's certificate to Lightning's callbacks, progress bar, loggers and checkpoints."""

import math
from typing import Any

from torch import Tensor

from itgen.errors import InputError
from itgen.lightning import metrics
from itgen.lightning.certify.fitting import Fitting
from itgen.lightning.dashboard import Dashboard
from itgen.lightning.loop import show_progress
from itgen.theory import Report

TAGS = (metrics.CERTIFICATE, "error/train", "information/certificate")
ABOUT = "the module with the weights in this checkpoint's state_dict, in evaluation mode"


class Reporting:
    """Every rank must make the same calls."""

    def __init__(self, trainer: Any, fitting: Fitting, *, every: int) -> None:
        self._trainer, self._fitting, self._every = trainer, fitting, every
        self._dashboard = Dashboard(trainer.loggers if trainer.is_global_zero else [])
        self._figures: dict[str, float] = {}
        self._logged_step, self._compared = 0, (0, 0)
        followers = metrics.followers(trainer)
        fitting.setting.release.recorder.ledger.step_is_picked |= bool(followers)
        for callback in (c for c in followers if c.monitor in TAGS):
            if every > 1 or vars(callback).get("_train_time_interval"):
                raise InputError(
                    f"{type(callback).__name__} would follow an old {callback.monitor}; leave out "
                    "evaluate_every and train_time_interval"
                )
        self._dashboard.hyperparameters(self._settings())

    @property
    def is_due(self) -> bool:
        """Whether this epoch gets a certificate."""
        epochs = self._trainer.current_epoch + 1
        return epochs % self._every == 0 or epochs == self._trainer.max_epochs

    def report(self) -> Report:
        with self._fitting.holding(predictor=False):
            report = self._fitting.results.report()
            if (moment := (self._trainer.current_epoch, self._fitting.run.steps)) != self._compared:
                self._compared = moment
                if not self._fitting.agrees_with_trainer():
                    report = self._fitting.results.report()  # It has gained a warning.
            return report

    def show(self) -> Report:
        report, trainer = self.report(), self._trainer
        figures = metrics.report_figures(report)
        if certificate := report.bounds.get("certificate"):
            figures["information/certificate"] = certificate.information or 0.0
        metrics.publish(trainer, figures, self._figures)
        self._figures = figures
        risk = figures.get(metrics.CERTIFICATE)
        show_progress(trainer, {} if risk is None else {"certificate": risk})
        if report.steps > self._logged_step:
            self._logged_step = report.steps
            row = {"step": trainer.global_step, **figures}
            self._dashboard.scalars(row)
            # Only on the charts, since the module may log something else under these tags.
            self._dashboard.draw({"step": trainer.global_step, **self._schedules()})
        return report

    def conclude(self) -> Report:
        report = self.show()
        settings = dict(self._trainer.lightning_module.hparams) | self._settings()
        self._dashboard.conclude(report, settings, self._figures)
        return report

    def stamp(self, checkpoint: dict[str, Any], *, evaluate: bool) -> None:
        """Make the checkpoint's weights the predictor's, which is what its certificate is about."""
        if evaluate:
            checkpoint["certificate"] = metrics.checkpoint_entry(self.report(), ABOUT)
        weights = checkpoint["state_dict"]
        with self._fitting.holding(predictor=True):
            for name, value in self._trainer.lightning_module.state_dict().items():
                if name in weights and isinstance(value, Tensor):
                    weights[name] = value.clone()

    def _schedules(self) -> dict[str, float]:
        setting = self._fitting.setting
        rates = [float(group["lr"]) for group in setting.optimizer.param_groups if "lr" in group]
        return {"train/lr": max(rates, default=math.nan), "train/noise_std": setting.levels.noise}

    def _settings(self) -> dict[str, Any]:
        setting = self._fitting.setting
        options, release = setting.options, setting.release
        settings = {
            "n": setting.sizes.n,
            "reserved": setting.sizes.reserved,
            "folds": setting.sizes.folds,
            "batch_size": setting.sizes.batch_size,
            "steps": release.recorder.ledger.planned,
            "smoothing": setting.levels.smoothing,
            "noise": options.noise,
            "noise_std": setting.levels.noise,
            "average_power": options.average_power,
            "delta": options.delta,
            "candidates": release.candidates,
            "seed": options.seed,
        }
        return {f"itgen/{name}": value for name, value in settings.items()}
