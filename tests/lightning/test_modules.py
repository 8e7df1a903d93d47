import copy
import importlib
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import FSDPStrategy
from tensorboard.plugins.hparams import metadata
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from itgen import InputError, pacbayes
from itgen.lightning import PacBayesModule, SGLDModule
from itgen.lightning.dashboard import text_card
from itgen.lightning.loop import check_replicated
from itgen.sgld.bounds.records import RECORDS
from itgen.theory import Report
from tests.helpers import blobs, flat, logged, make_accountant, make_trainer, mlp, run_python, train

pytestmark = pytest.mark.slow

NAMES = [record.name for record in RECORDS if not record.conditional]
PACKAGES = {"pytorch_lightning": "itgen.lightning", "lightning.pytorch": "itgen.lightning.unified"}


def accountant(**options):
    model = mlp(dtype=torch.float32)
    return make_accountant(model, sampling="poisson", batch_size=3, clip_norm=1, **options)


def module(package="pytorch_lightning", steps=57):
    modules = importlib.import_module(PACKAGES[package])
    return modules.SGLDModule(accountant(), steps=steps, test_set=blobs(seed=1), evaluate_every=20)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("package", PACKAGES)
def test_a_trainer_gives_the_plain_loops_run(package, precision, tmp_path):
    trainer = make_trainer(tmp_path, package, precision=precision)
    trainer.fit(fitted := module(package))
    plain = train(accountant(), 57)
    assert torch.equal(flat(fitted.parameters()), flat(plain.model.parameters()))
    assert fitted.report == plain.report()
    assert trainer.global_step == 57


def test_a_report_does_not_outlive_its_weights(tmp_path):
    make_trainer(tmp_path).fit(fitted := module(steps=2))
    assert fitted.report is fitted.report
    assert "certificate" in fitted.report.bounds
    fitted.model.load_state_dict(mlp().state_dict())
    assert not fitted.report.bounds


def test_the_event_file_has_every_step_once_with_its_true_value(tmp_path):
    make_trainer(tmp_path).fit(fitted := module())
    tags, plain = logged(tmp_path), accountant(planned_steps=57)
    bounds = [train(plain, 1).bounds() for _ in range(57)]
    for name in NAMES:
        for family in ("information", "information_step", "gap_bound"):
            assert [step for step, _ in tags[f"{family}/{name}"]] == list(range(1, 58))
        totals = [b[name].information for b in bounds]
        assert [x for _, x in tags[f"information/{name}"]] == pytest.approx(totals, rel=1e-6)
        increments = [x for _, x in tags[f"information_step/{name}"]]
        assert np.cumsum(increments) == pytest.approx(totals, rel=1e-5)
        assert tags[f"gap_bound/{name}"][-1][1] == pytest.approx(bounds[-1][name].gap)
        assert fitted.history.steps.columns()[f"information/{name}"].tolist() == totals
    for name in ("lr", "noise_std", "gradient_norm", "clipped_share"):
        assert len(tags[f"train/{name}"]) == 57
    assert (tags["train/lr"][0][1], tags["train/noise_std"][0][1]) == pytest.approx((0.3, 0.05))
    for tag in ("error/train", "error/test", "measured_gap", "certificate/risk"):
        assert [step for step, _ in tags[tag]] == [1, 20, 40, 57]
    assert tags["measured_gap"][-1][1] == pytest.approx(
        plain.evaluate(blobs(seed=1)) - plain.evaluate()
    )
    assert tags["final/certificate/risk"] == [(57, pytest.approx(bounds[-1]["certificate"].risk))]
    assert tags["train/example_gradient_norm"][-1][1].histo.num > 0
    assert b"Poisson or full batches" in tags["bounds/text_summary"][0][1].tensor.string_val[0]
    assert {"custom_scalars__config__", metadata.SESSION_START_INFO_TAG} <= set(tags)
    assert "hp_metric" not in tags


def test_the_estimate_is_drawn_beside_the_measured_figures(tmp_path):
    make_trainer(tmp_path).fit(SGLDModule(make_accountant(clip_norm=1), steps=2))
    tags, plain = logged(tmp_path), train(make_accountant(clip_norm=1), 2)
    estimate = plain.report().estimates["leave_one_out"]
    assert tags["leave_one_out/risk"][-1] == (2, pytest.approx(estimate.risk))
    assert tags["leave_one_out/gap"][-1] == (2, pytest.approx(estimate.gap))


@pytest.mark.parametrize("route", ["ckpt_path", "weights only", "second fit"])
def test_the_ledger_travels_with_the_weights(route, tmp_path):
    (trainer := make_trainer(tmp_path)).fit(first := module(steps=13))
    trainer.save_checkpoint(path := tmp_path / "saved.ckpt", weights_only=route == "weights only")
    second = first if route == "second fit" else module()
    second.steps = 57
    if route == "weights only":
        second.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    make_trainer(tmp_path).fit(second, ckpt_path=path if route == "ckpt_path" else None)
    assert second.report == train(accountant(planned_steps=13), 57).report()
    assert second.history.steps.columns()["step"].tolist() == list(range(1, 58))


def test_weights_stripped_of_their_ledger_get_no_bound(tmp_path):
    stripped = {f"model.{k}": v + 1 for k, v in mlp(dtype=torch.float32).state_dict().items()}
    (fresh := module(steps=2)).load_state_dict(stripped, strict=False)
    make_trainer(tmp_path).fit(fresh)
    assert not fresh.report.bounds
    assert not any(tag.startswith("gap_bound") for tag in logged(tmp_path))


def test_a_loader_or_half_precision_is_refused(tmp_path):
    with pytest.raises(InputError, match="draws its own batches"):
        make_trainer(tmp_path).fit(module(), DataLoader(blobs()))
    with pytest.raises(InputError, match="precision"):
        make_trainer(tmp_path, precision="bf16-true").fit(module())


def test_text_stays_text_on_the_card():
    card = text_card(Report(n=1, steps=1, unavailable={"folds": "layer '<b>|*x*\n# y'"}))
    assert not any(markup in card for markup in ("<b>", "*x*", "|*", "\n#"))


def test_regression_under_the_default_loss_logs_information_but_no_gap(tmp_path):
    inputs = blobs().tensors[0]
    data = TensorDataset(inputs, inputs[:, :3] / 7)
    make_trainer(tmp_path).fit(SGLDModule(make_accountant(data=data, loss_fn=F.mse_loss), steps=3))
    assert "information/folds" in logged(tmp_path)
    assert not any(tag.startswith(("gap_bound", "certificate")) for tag in logged(tmp_path))


@pytest.mark.parametrize(
    "options", [{"monitor": "x"}, {"train_time_interval": timedelta(seconds=1)}]
)
def test_a_checkpoint_callback_that_would_save_nothing_is_refused(options, tmp_path):
    callbacks = [ModelCheckpoint(**options)]
    with pytest.raises(InputError, match="every_n_train_steps"):
        make_trainer(tmp_path, callbacks=callbacks, enable_checkpointing=True).fit(module())


def test_a_checkpoint_between_evaluations_resumes_in_double_precision(tmp_path):
    callbacks = [ModelCheckpoint(tmp_path, "saved", every_n_train_steps=33)]
    options = {"precision": "64-true", "enable_checkpointing": True}
    make_trainer(tmp_path, callbacks=callbacks, **options).fit(whole := module())
    make_trainer(tmp_path, **options).fit(resumed := module(), ckpt_path=tmp_path / "saved.ckpt")
    assert resumed.report == whole.report
    assert resumed.report.bounds


def test_sharded_strategies_are_refused():
    with pytest.raises(InputError, match="FSDPStrategy"):
        check_replicated(SimpleNamespace(strategy=FSDPStrategy()))


@pytest.mark.long
def test_spawned_ranks_continue_a_run_and_hand_its_ledger_back(tmp_path):
    spawned, alone = run_python(Path(__file__).with_name("spawned.py"), tmp_path).split("=====")
    assert "12 steps" in alone
    assert spawned.strip() == alone.strip()


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 3}], ids=str)
def test_callbacks_follow_the_certificate_and_a_checkpoint_carries_it(saving, tmp_path):
    best = ModelCheckpoint(monitor="certificate/risk", **saving)
    stop = EarlyStopping("certificate/risk", patience=1, min_delta=1)
    stopped = SGLDModule(make_accountant(), steps=20, evaluate_every=4)
    trainer = make_trainer(tmp_path, callbacks=[best, stop], enable_checkpointing=True)
    trainer.fit(stopped)
    assert stopped.steps_done == 8 and list(stopped.accountant.report().bounds) == ["certificate"]
    assert trainer.callback_metrics["certificate/risk"] == stopped.report.bounds["certificate"].risk

    checkpoint = torch.load(best.best_model_path, weights_only=True)
    loaded = SGLDModule(make_accountant(), steps=20)
    loaded.load_state_dict(checkpoint["state_dict"])
    assert list(loaded.report.bounds) == ["certificate"]
    risk = loaded.report.bounds["certificate"].risk
    assert checkpoint["certificate"]["risk"] == best.best_model_score == risk


def test_any_logger_gets_the_hyperparameters_and_callbacks_get_every_bound(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.logger = CSVLogger(tmp_path)
    trainer.fit(trained := SGLDModule(make_accountant(), steps=3))
    assert trainer.logger.experiment.hparams["noise_std"] == 0.05
    assert trainer.callback_metrics["gap_bound/folds"] == trained.report.bounds["folds"].gap


def test_a_checkpoint_with_other_weights_has_no_certificate_and_gets_none(tmp_path):
    class Averaging(pl.Callback):
        """It saves a copy from before the fit, with new weights, as Lightning's own does."""

        def setup(self, trainer, fitted, stage):
            self.first = copy.deepcopy(fitted.state_dict())

        def on_save_checkpoint(self, trainer, fitted, checkpoint):
            now = fitted.model.state_dict(prefix="model.")
            checkpoint["state_dict"] = self.first | {
                k: (x + self.first[k]) / 2 for k, x in now.items()
            }

    (trainer := make_trainer(tmp_path, callbacks=[Averaging()])).fit(module(steps=3))
    with pytest.warns(UserWarning, match="carries no certificate"):
        trainer.save_checkpoint(tmp_path / "file")
    saved = torch.load(tmp_path / "file")
    assert "certificate" not in saved
    (loaded := module()).load_state_dict(saved["state_dict"])
    assert not train(loaded.accountant, 1).bounds()


@pytest.mark.parametrize("method", ["sgld", "pacbayes"])
def test_a_kept_report_does_not_outlast_a_changed_attribute(method, tmp_path):
    model = nn.Sequential(mlp(), nn.Threshold(-9, 0))
    if method == "sgld":
        fitted = SGLDModule(make_accountant(model), steps=2)
    else:
        posterior = pacbayes.GaussianNetwork(model, classes=3)
        fitted = PacBayesModule(pacbayes.Learner(posterior, blobs().tensors, draws=1), steps=2)
        model = posterior.network
    make_trainer(tmp_path).fit(fitted)
    assert fitted.report is fitted.report and not fitted.report.warnings
    model[1].threshold = 9
    with pytest.warns(UserWarning) if method == "sgld" else pytest.raises(InputError):
        assert fitted.report.warnings


def test_a_subclass_with_its_own_hook_still_knows_of_early_stopping(tmp_path):
    own = type("Own", (SGLDModule,), {"on_train_start": lambda self: None})(accountant(), steps=2)
    make_trainer(tmp_path, callbacks=[EarlyStopping("certificate/risk")]).fit(own)
    assert list(own.report.bounds) == ["certificate"]


def test_an_averaged_module_is_not_traced_as_its_last_iterate():
    averaged = SGLDModule(train(make_accountant(sgld={"average_power": 0}), 2), steps=2)
    with pytest.raises(InputError, match=r"accountant.predictor\(\)"):
        averaged.to_torchscript(method="trace", example_inputs=blobs().tensors[0])
    with pytest.raises(InputError, match=r"accountant.predictor\(\)"):
        torch.fx.symbolic_trace(averaged)
