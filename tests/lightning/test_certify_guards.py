"""Each way around the release, under a Trainer."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from itgen import InputError
from tests.certifier.problems import same_state, why_void
from tests.helpers import blobs, make_trainer
from tests.lightning.learners import Learner, fit, make_certify, training_loader

pytestmark = pytest.mark.slow


def test_batches_from_elsewhere_and_a_loader_without_its_callback(tmp_path):
    certify = make_certify()
    for loaders in (training_loader(), [certify.loader(training_loader()), training_loader()]):
        with pytest.raises(InputError, match="from elsewhere"):
            make_trainer(tmp_path, callbacks=[certify], max_epochs=1).fit(Learner(), loaders)
    with pytest.raises(InputError, match=r"callbacks=\[certify\]"):
        make_trainer(tmp_path, max_epochs=1).fit(Learner(), certify.loader(training_loader()))


class TwoOptimizers(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[number].parameters()) for number in (0, -1)]


class Baseline(Learner):
    """Weights its loss by that of the batch before."""

    last = 1.0

    def training_step(self, batch, batch_idx):
        return super().training_step([batch[0] * self.last, batch[1]], batch_idx)

    def on_train_batch_end(self, outputs, *_):
        self.last = float(outputs["loss"])


class Ignoring(Learner):
    def training_step(self, batch, batch_idx):
        return super().training_step(blobs(120).tensors, batch_idx)


class Shrinking(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.net[0].weight.data.mul_(1 / trainer.callback_metrics["train_loss"])


def plateau(monitor, **pace):
    def schedule(optimizer, _):
        scheduler = ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"scheduler": scheduler, "monitor": monitor, **pace}

    return Learner(schedule)


def scaler():
    return pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"module": TwoOptimizers()}, "second optimizer"),
        (lambda: {"module": Baseline()}, r"attribute \(last\)"),
        (lambda: {"module": Ignoring()}, "not computed from the batch"),
        (lambda: {"plugins": [scaler()]}, "gradient scaler"),
        (lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "reads the training"),
        (lambda: {"callbacks": [callbacks.EMAWeightAveraging()]}, "its own average"),
        (lambda: {"callbacks": [callbacks.LearningRateFinder()]}, "by the training loss"),
        (lambda: {"callbacks": [callbacks.ModelPruning("l1_unstructured")]}, "prune before"),
        (lambda: {"callbacks": [Shrinking()]}, "parameter 'net.0.weight'"),
        (lambda: {"module": plateau("train_loss")}, "follows 'train_loss'"),
        (lambda: {"module": plateau("train_loss"), "validate": True}, "follows 'train_loss'"),
        (lambda: {"module": plateau("certificate/risk"), "validate": True}, "follows 'certif"),
        (lambda: {"validate": DataLoader(blobs(120), 60)}, "equal training rows"),
        (lambda: {"max_epochs": -1}, "run's length"),
    ],
)
def test_what_is_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        fit(tmp_path, **options())


def test_a_change_after_the_last_step_voids_the_certificate_and_its_checkpoint(tmp_path):
    _, certify, trainer = fit(tmp_path, callbacks=[Shrinking()], max_epochs=1)
    assert (
        "net.0.weight" in why_void(certify) and "certificate/risk" not in trainer.callback_metrics
    )
    assert torch.load(trainer.checkpoint_callback.best_model_path)["certificate"]["risk"] is None


class Reading(pl.Callback):
    def on_validation_end(self, trainer, module):
        self.last = trainer.callback_metrics["val_loss"]


@pytest.mark.parametrize(
    ("pace", "options"),
    [
        ({}, {}),
        ({}, {"val_check_interval": 0.5}),
        ({}, {"callbacks": [Reading()]}),
        ({"interval": "step", "frequency": 8}, {"val_check_interval": 8}),
    ],
)
def test_the_rate_may_follow_validation(tmp_path, pace, options):
    module = plateau("val_loss", **pace)
    _, certify, trainer = fit(tmp_path, module, validate=True, max_epochs=3, **options)
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.01 and certify.report().bounds


class Careless(Learner):
    def on_validation_model_eval(self):
        pass


class Skipping(Learner):
    def training_step(self, batch, batch_idx):
        return None if batch[1][0] == 0 else super().training_step(batch, batch_idx)


def test_validation_in_training_mode_leaves_no_trace_and_a_skipped_batch_still_steps(tmp_path):
    careless = fit(tmp_path, Careless(), validate=True, num_sanity_val_steps=0)[0]
    assert same_state(careless, fit(tmp_path)[0])
    assert fit(tmp_path, Skipping())[1].report().steps == 8


def test_weights_without_their_ledger(tmp_path):
    trainer = make_trainer(tmp_path, max_epochs=1, enable_checkpointing=True)
    trainer.fit(Learner(), training_loader())
    with pytest.raises(InputError, match="not saved under Certify"):
        fit(tmp_path, resume=trainer.checkpoint_callback.best_model_path)

    module = Learner.load_from_checkpoint(fit(tmp_path)[2].checkpoint_callback.best_model_path)
    _, certify, _ = fit(tmp_path, module, certify=make_certify(independent_start=False))
    assert "without their ledger" in why_void(certify)
