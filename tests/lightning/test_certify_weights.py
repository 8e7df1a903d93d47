"""Which function a certificate speaks of: the predictor, a checkpoint, or the module."""

import pytest
import torch
import torch.nn.functional as F

from tests.certifier.problems import normed
from tests.helpers import blobs, make_trainer, mlp
from tests.lightning.learners import Learner, fit, make_certify, training_loader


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


@pytest.mark.slow
def test_the_predictor_of_a_compiled_module_runs_on_its_own(tmp_path):
    module, certify = Silent(), make_certify()
    trainer = make_trainer(tmp_path, callbacks=[certify], max_epochs=1)
    trainer.fit(torch.compile(module, backend="eager"), certify.loader(training_loader()))
    predictor, x = certify.predictor(), blobs().tensors[0]
    module.net.load_state_dict(normed().state_dict())
    assert torch.equal(predictor(x), predictor.net(x))
