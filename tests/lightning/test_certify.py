"""`Certify` with the things that a Lightning user already has."""

import csv

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim import lr_scheduler

from tests.certifier import problems
from tests.certifier.problems import same_state
from tests.helpers import blobs, logged, make_trainer, run_python
from tests.lightning.learners import (
    Learner,
    fit,
    learner_of,
    make_certify,
    one_cycle,
    training_loader,
    validation_loader,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain():
    model, _, certifier = problems.make(steps=8)
    return problems.train(model, certifier)


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_a_fit_is_the_plain_loop_and_leaves_the_predictor_in_the_module(tmp_path, plain, package):
    module, certify, trainer = fit(tmp_path, learner_of(package)(), package=package, validate=True)
    assert certify.report() == plain.report() and trainer.global_step == 8
    assert same_state(module.net, plain.predictor()) and same_state(module, certify.predictor())
    x, y = validation_loader().dataset.tensors
    expected = F.cross_entropy(plain.predictor()(x), y)
    assert float(trainer.callback_metrics["val_loss"]) == pytest.approx(float(expected))
    risk = plain.report().bounds["certificate"].risk
    assert trainer.callback_metrics["certificate/risk"] == risk
    assert trainer.progress_bar_metrics["certificate"] == risk
    events = logged(tmp_path)
    assert [step for step, _ in events["certificate/risk"]] == [4, 8]
    assert b"itgen/folds" in events["_hparams_/session_start_info"][-1][1].SerializeToString()
    assert trainer.accumulate_grad_batches == 1


class Manual(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.losses = False, []

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        optimizer.step()
        self.losses.append(loss)


class Keeping(Learner):
    def __init__(self):
        super().__init__()
        self.accuracy, self.losses, self.counts = (
            torchmetrics.Accuracy("multiclass", num_classes=3),
            [],
            [],
        )

    def training_step(self, batch):
        loss = F.cross_entropy(scores := self(batch[0]), batch[1])
        self.accuracy(scores, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.losses.append(loss)
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.counts.append((len(self.losses), int((self.accuracy.tp + self.accuracy.fn).sum())))
        self.losses.clear()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Manual, {}),
        (Keeping, {}),
        (Learner, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.01}),
    ],
)
def test_manual_steps_metrics_accumulation_and_clipping_change_nothing(
    tmp_path, plain, kind, options
):
    module, certify, _ = fit(tmp_path, kind(), **options)
    assert not certify.report().warnings
    torch.testing.assert_close(certify.predictor().net.state_dict(), plain.predictor().state_dict())
    assert getattr(module, "counts", [(16, 114)] * 2) == [(16, 114)] * 2


class Scaled(pl.LightningDataModule):
    def setup(self, stage):
        self.rows = blobs(120)
        self.rows.tensors[0].mul_(4)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, batch_size=8)

    def val_dataloader(self):
        return validation_loader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] / 4, batch[1]]


def test_a_datamodule_keeps_its_hooks_and_is_left_as_it_was(tmp_path, plain):
    certify, datamodule = make_certify(), Scaled()
    trainer = make_trainer(
        tmp_path, callbacks=[certify], max_epochs=2, reload_dataloaders_every_n_epochs=1
    )
    trainer.fit(Learner(), datamodule=certify.datamodule(datamodule))
    assert certify.report().bounds == plain.report().bounds
    assert type(datamodule.train_dataloader()) is torch.utils.data.DataLoader


def by_step(make):
    return lambda optimizer, _: {"scheduler": make(optimizer), "interval": "step"}


@pytest.mark.parametrize(
    ("schedule", "calls"),
    [
        (one_cycle, 8),
        (by_step(lambda o: lr_scheduler.CosineAnnealingLR(o, 8)), 8),
        (by_step(lambda o: lr_scheduler.OneCycleLR(o, 0.1, epochs=2, steps_per_epoch=15)), 30),
        (by_step(lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 - t / 30)), 30),
        (lambda o, _: lr_scheduler.StepLR(o, 1), 2),
    ],
)
def test_a_scheduler_reaches_its_end_however_it_was_sized(tmp_path, schedule, calls):
    _, certify, trainer = fit(tmp_path, Learner(schedule))
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == calls
    assert "certificate" in certify.report().bounds


@pytest.mark.parametrize(
    "saving", [{}, {"save_weights_only": True}, {"every_n_train_steps": 3}], ids=str
)
def test_callbacks_follow_the_certificate_and_a_checkpoint_carries_it(tmp_path, saving):
    best = ModelCheckpoint(monitor="certificate/risk", **saving)
    stop = EarlyStopping("certificate/risk", patience=1, min_delta=1)
    _, certify, trainer = fit(tmp_path, callbacks=[best, stop], max_epochs=5)
    assert trainer.global_step == 8 and list(certify.report().bounds) == ["certificate"]
    entry = torch.load(best.best_model_path, weights_only=True)["certificate"]
    assert entry["risk"] == best.best_model_score

    model, _, certifier = problems.make(steps=20)
    problems.train(model, certifier, entry["steps"])
    assert entry["risk"] == certifier.report().bounds["certificate"].risk
    assert same_state(Learner.load_from_checkpoint(best.best_model_path).net, certifier.predictor())


class SavingWithinAStep(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 5):
            trainer.save_checkpoint(f"{trainer.default_root_dir}/within.ckpt")


def test_every_checkpoint_resumes_exactly(tmp_path):
    savers = [
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7),
        SavingWithinAStep(),
    ]
    options = {"max_epochs": 3, "validate": True}
    module, certify, _ = fit(tmp_path, Learner(one_cycle), callbacks=savers, **options)
    for name in ("epoch=0", "step=7", "within", "epoch=2"):
        resumed, again, _ = fit(
            tmp_path / "again",
            Learner(one_cycle),
            certify=make_certify(seed=None),
            resume=tmp_path / f"{name}.ckpt",
            enable_checkpointing=False,
            **options,
        )
        assert again.report() == certify.report() and same_state(resumed, module), name


def test_a_second_fit_goes_on_with_the_ledger(tmp_path):
    module, certify, _ = fit(tmp_path, max_epochs=1)
    first = certify.report().bounds["certificate"].information
    fit(tmp_path, module, certify=certify, max_epochs=1)
    assert certify.report().steps == 8
    assert certify.report().bounds["certificate"].information > first


def test_any_logger_gets_the_figures_and_the_hyperparameters(tmp_path):
    certify, logger = make_certify(evaluate_every=2), pl.loggers.CSVLogger(tmp_path)
    trainer = pl.Trainer(
        default_root_dir=tmp_path, logger=logger, callbacks=[certify], max_epochs=3
    )
    trainer.fit(Learner(), certify.loader(training_loader()))
    with open(f"{logger.log_dir}/metrics.csv") as lines:
        rows = [row for row in csv.DictReader(lines) if row["certificate/risk"]]
    assert [row["step"] for row in rows] == ["8", "12"]
    assert float(rows[-1]["certificate/risk"]) == certify.report().bounds["certificate"].risk
    assert logger.experiment.hparams["itgen/folds"] == 4


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"fast_dev_run": True}, 1),
        ({"limit_train_batches": 6}, 4),
        ({"max_steps": 5, "max_epochs": -1}, 5),
        ({"val_check_interval": 3}, 8),
        ({"precision": "bf16-mixed"}, 8),
    ],
    ids=str,
)
def test_other_trainer_settings(tmp_path, options, steps):
    _, certify, trainer = fit(tmp_path, validate=True, **options)
    assert certify.report().steps == trainer.global_step == steps
    assert "certificate" in certify.report().bounds


@pytest.mark.long
def test_several_processes_give_the_result_of_one(tmp_path):
    shared, alone = run_python("-m", "tests.lightning.certify_on_ranks", tmp_path).split()[-2:]
    assert float(shared) == pytest.approx(float(alone))
