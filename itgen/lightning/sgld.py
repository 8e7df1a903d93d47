"""SGLD under a Lightning Trainer."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from itgen.core import provenance
from itgen.core.calling import call_model
from itgen.core.evaluated_loss import NotClassificationError
from itgen.core.guards import evaluation_mode
from itgen.errors import InputError, warn
from itgen.lightning import metrics
from itgen.lightning.loop import StepHooks
from itgen.sgld.accountant import Accountant
from itgen.sgld.bounds.curves import step_curves
from itgen.sgld.bounds.information import Tally
from itgen.sgld.bounds.records import RECORDS
from itgen.sgld.certifier import unsaved
from itgen.theory import Report

_SHOWN = ("n", "sampling", "batch_size", "clip_norm", "folds", "smoothing")
_ABOUT = "accountant.predictor(), after this checkpoint is loaded into the module"
_REPLACED = (
    "This checkpoint carries no certificate, since a callback has replaced its weights, as weight "
    "averaging does. For an average that is certified, use SGLD(..., average_power=...)."
)
_EXPORTED = (
    "a traced or compiled SGLDModule would hold the last iterate, and not the certified average; "
    "export or compile module.accountant.predictor()"
)
_REBUILT = (
    "The model has other values in {} than the one that saved this checkpoint, since no state_dict "
    "holds them. If its predictions read them, THE CHECKPOINT'S CERTIFICATE IS NOT ABOUT THIS "
    f"MODEL; take a new report. {unsaved.ADVICE}"
)


def tightest_gaps(curves: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The smallest gap bound of each kind at the last step, labelled for a progress bar."""
    tightest: dict[str, float] = {}
    for record in RECORDS:
        if (gap := curves.get(f"gap_bound/{record.name}", [np.nan])[-1]) >= 0:
            label = "gap a priori" if record.kind == "a_priori" else "gap estimate"
            tightest[label] = min(float(gap), tightest.get(label, np.inf))
    return tightest


class SGLDHooks(StepHooks):
    """What `SGLDModule` does, for the `LightningModule` of either Lightning package."""

    _may_be_followed = True

    def __init__(
        self,
        accountant: Accountant,
        *,
        steps: int,
        test_set: Any = None,
        evaluate_every: int | None = None,
        test_groups: Any = None,
    ) -> None:
        super().__init__(
            accountant.model, accountant.optimizer, steps=steps, evaluate_every=evaluate_every
        )
        self.accountant, self._test_set = accountant, test_set
        self._test_groups, self._lacks_claims = test_groups, False
        self._tally: Tally | None = None
        self._tightest: dict[str, float] = {}
        self._unsaved = unsaved.digests(unsaved.unsaved(self.model))

    @property
    def steps_done(self) -> int:
        """The number of steps taken so far."""
        return self.accountant.optimizer.steps

    def forward(self, inputs: Any) -> Any:
        """Run the certified predictor: in evaluation mode, with the averaged weights if kept.

        Args:
            inputs: a batch of the model's inputs.

        Returns:
            The model's outputs.
        """
        optimizer = self.accountant.optimizer
        exported = torch.jit.is_tracing() or torch.compiler.is_compiling()
        exported |= isinstance(inputs, torch.fx.Proxy)
        if exported and any("average" in state for state in optimizer.state.values()):
            raise InputError(_EXPORTED)
        with optimizer.predictor_weights(), evaluation_mode(self.model):
            return call_model(self.model, inputs)

    def _position(self) -> list[Any]:
        ledger = self.accountant.optimizer.release.recorder.ledger
        return [*super()._position(), dict(ledger.voided), list(ledger.warnings)]

    def _current_report(self) -> Report | None:
        if self._lacks_claims or super()._current_report() is None:
            return None
        self.accountant.optimizer.release.settle(self.model)  # It finds what no checksum shows.
        return super()._current_report()

    def on_train_start(self) -> None:
        optimizer = self.accountant.optimizer
        ledger = optimizer.release.recorder.flush()
        ledger.step_is_picked |= self._is_followed
        if not self.settings and ledger.setup is not None:
            batches = asdict(ledger.setup)
            self.settings = {
                **{name: batches[name] for name in _SHOWN},
                **optimizer.defaults,
                "steps": self.steps,
                "candidates": optimizer.release.candidates,
            }
        super().on_train_start()

    def on_train_end(self) -> None:
        release = self.accountant.optimizer.release
        is_known = self.interrupted or release.recorder.ledger.step_is_picked
        if self.steps_done < self.steps and not is_known:
            for message in metrics.stop_warnings(self.trainer):
                release.warn(message)
        super().on_train_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("state_dict", {})
        trained = {name for name, p in self.named_parameters() if p.requires_grad}
        if not metrics.has_weights(saved, self, trained):
            if "_extra_state" in saved:  # That of an early copy would call these weights untrained.
                saved["_extra_state"] = self.get_extra_state()
            warn(_REPLACED)
            return
        report = self._current_report()
        # A run folder is saved often and has its own record, so only a callback is worth a pass.
        if report is None and self.trainer.checkpoint_callbacks and not self.trainer.interrupted:
            report = self.accountant.report(claims=False)
        if report is not None:
            checkpoint["certificate"] = metrics.checkpoint_entry(report, _ABOUT)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"unsaved": self._unsaved}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        saved = state.get("unsaved", {})
        if other := [name for name, own in self._unsaved.items() if saved.get(name, own) != own]:
            warn(_REBUILT.format(", ".join(other[:3])))

    def _progress(self) -> dict[str, float]:
        return super()._progress() | self._tightest

    def _backward(self) -> None:
        # Here too, since a subclass may replace the hooks that come before.
        ledger = self.accountant.optimizer.release.recorder.ledger
        ledger.step_is_picked |= bool(metrics.followers(self.trainer))
        self.accountant.backward(next(self.accountant.batches(steps=self.steps - self.steps_done)))

    def _new_steps(self) -> Mapping[str, np.ndarray]:
        release = self.accountant.optimizer.release
        ledger = release.recorder.flush()
        assert ledger.setup is not None
        if self._tally is None or self._tally.ledger is not ledger:
            self._tally = Tally(ledger)
        try:
            sub_gaussian = self.accountant._evaluated_loss().constant
        except NotClassificationError:
            sub_gaussian = np.nan
        picked = release.candidates > 1 or ledger.step_is_picked
        curves = step_curves(
            self._tally, n=ledger.setup.n, sub_gaussian=sub_gaussian, picked=picked
        )
        self._tightest = tightest_gaps(curves)
        unrecorded = curves["step"] > self.history.steps.last_step
        return {tag: values[unrecorded] for tag, values in curves.items()}

    def _evaluate(self, *, final: bool) -> tuple[Report, dict[str, float]]:
        figures = metrics.report_figures(report := self.accountant.report(claims=final))
        setup = self.accountant.optimizer.release.recorder.ledger.setup
        self._lacks_claims = not final and bool(setup and setup.claims)
        if report.claims and self._test_set is not None:
            found = self.accountant.measure_claims(self._test_set, groups=self._test_groups)
            claims = {k: replace(x, measured=found[k]) for k, x in report.claims.items()}
            report = replace(report, claims=claims)
        if report.train_error is not None and self._test_set is not None:
            error = self.accountant.evaluate(self._test_set, groups=self._test_groups)
            figures |= {"error/test": error, "measured_gap": error - report.train_error}
        for name, estimate in report.estimates.items():
            figures |= {f"{name}/risk": estimate.risk, f"{name}/gap": estimate.gap}
        return report, figures

    def _distributions(self) -> Mapping[str, Tensor]:
        norms = self.accountant.optimizer.release.example_norms
        return {} if norms is None else {"train/example_gradient_norm": norms.double().norm(dim=1)}

    def _method_state(self) -> dict[str, Any]:
        return self.accountant.optimizer.state_dict()

    def _load_method_state(self, state: dict[str, Any]) -> None:
        self.accountant.optimizer.load_state_dict(state)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}_extra_state" not in state_dict:
            # Weights without their ledger: what they have seen is unknown.
            provenance.mark_trained(self.parameters())
        super()._load_from_state_dict(state_dict, prefix, *args)


class SGLDModule(SGLDHooks, pl.LightningModule):
    """Runs an `Accountant` under the Trainer of `pytorch_lightning`.

    Give the Trainer `max_epochs=-1` and no loader. `certificate/risk` and the other figures go to
    the loggers and to `callback_metrics`, where `EarlyStopping` and `ModelCheckpoint` may follow
    them.

    Calling the module on a batch runs the certified predictor.

    Args:
        accountant: holds the model, the optimizer and the training set.
        steps: the step at which to stop, counting those that the optimizer has already taken.
        test_set: a dataset for the test error and the measured gap.
        evaluate_every: steps between certificates; by default a twentieth of the run.
        test_groups: the group of each row of `test_set`.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = nn.Linear(2, 2)
        >>> optimizer = itgen.SGLD(model.parameters(), lr=1.0, noise_std=0.05, seed=0)
        >>> accountant = itgen.Accountant(
        ...     model, optimizer, TensorDataset(x, y), loss_fn=F.cross_entropy, clip_norm=1.0
        ... )
        >>> module = itgen.lightning.SGLDModule(accountant, steps=2)
        >>> pl.Trainer(max_epochs=-1, barebones=True).fit(module)
        >>> module.steps_done, module.report.bounds["certificate"].risk < 1
        (2, True)
        >>> module(x).shape
        torch.Size([200, 2])
    """
