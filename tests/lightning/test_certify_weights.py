"""Which function a certificate speaks of: the predictor, a checkpoint, or the module."""

import pickle

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F

from tests.certifier.problems import normed, same_state
from tests.helpers import blobs, make_trainer, mlp
from tests.lightning.learners import Learner, fit, make_certify, training_loader, validation_loader

pytestmark = pytest.mark.slow


def error_of(model):
    x, y = blobs(120).tensors
    return float((model(x).argmax(1) != y).double().mean())


class Fading(Learner):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x) * (1 if self.current_epoch else -1)


def test_a_forward_that_reads_the_epoch_is_certified_as_its_copies_run(tmp_path):
    with pytest.warns(UserWarning, match="depend on its trainer"):
        module, certify, trainer = fit(tmp_path, Fading(), max_epochs=4)
    path = trainer.checkpoint_callback.best_model_path
    assert certify.report().train_error == error_of(certify.predictor()) != error_of(module)
    entry = torch.load(path)["certificate"]
    assert entry["train_error"] == error_of(Fading.load_from_checkpoint(path))


class Silent(Learner):
    """torch cannot compile `self.log`."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


def test_the_predictor_of_a_compiled_module_runs_on_its_own(tmp_path):
    module, certify = Silent(), make_certify()
    trainer = make_trainer(tmp_path, callbacks=[certify], max_epochs=1)
    trainer.fit(torch.compile(module, backend="eager"), certify.loader(training_loader()))
    predictor, x = certify.predictor(), blobs().tensors[0]
    module.net.load_state_dict(normed().state_dict())
    assert torch.equal(predictor(x), predictor.net(x))


class Rewriting(pl.Callback):
    def __init__(self, rewrite):
        self.rewrite = rewrite

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = self.rewrite(checkpoint["state_dict"])


@pytest.mark.filterwarnings("ignore:This checkpoint carries no certificate")
@pytest.mark.parametrize(
    ("rewrite", "kept"),
    [
        (lambda weights: {name: 2 * value for name, value in weights.items()}, False),
        (lambda weights: {k: v for k, v in weights.items() if k != "net.0.weight"}, False),
        (lambda weights: {k: v for k, v in weights.items() if k != "net.0.bias"}, True),
        (lambda weights: {k: v for k, v in weights.items() if "running" not in k}, False),
        (lambda weights: {f"model.{name}": value for name, value in weights.items()}, True),
    ],
)
def test_a_checkpoint_keeps_its_certificate_only_with_the_weights(tmp_path, rewrite, kept):
    module = Learner()
    module.net[0].bias.requires_grad_(False)
    _, _, trainer = fit(tmp_path, module, callbacks=[Rewriting(rewrite)], max_epochs=1)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    for path in (trainer.checkpoint_callback.best_model_path, tmp_path / "after.ckpt"):
        assert ("certificate" in torch.load(path)) == kept


def test_the_report_tells_when_the_module_has_an_earlier_checkpoints_weights(tmp_path):
    worst = pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max")
    module, certify, trainer = fit(tmp_path, callbacks=[worst], validate=True, max_epochs=3)
    before = certify.report()
    trainer.validate(module, validation_loader(), ckpt_path="best", verbose=False)
    assert not before.warnings and not same_state(module, certify.predictor())
    risk = torch.load(worst.best_model_path)["certificate"]["risk"]
    with pytest.warns(UserWarning, match=f"whose certificate is {risk:.4f}"):
        after = certify.report()
    assert after.bounds == before.bounds and "no longer about the module" in after.warnings[0]
    assert pickle.loads(pickle.dumps(certify)).report() == before
