"""A module's own hooks: those that change batches, predict, or save weights."""

import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

import itgen
from itgen import certify_held_out
from itgen.errors import collected_warnings
from tests.certifier.problems import same_state
from tests.helpers import blobs, make_trainer
from tests.lightning.learners import Learner, fit, make_certify, training_loader, validation_loader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::itgen.errors.ItgenWarning")]
X, Y = blobs(120).tensors


class Single(Learner):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()).double()

    def forward(self, x):
        return self.net(x).flatten()

    def transfer_batch_to_device(self, batch, device, index):
        return -batch[0].to(device), batch[1].to(device)

    def on_after_batch_transfer(self, batch, index):
        return batch[0] + self.trainer.training, (batch[1] > 0).double()

    def training_step(self, batch, index):
        return F.binary_cross_entropy(self(batch[0]), batch[1])


def test_all_batch_hooks_are_applied_as_in_validation(tmp_path):
    _, certify, _ = fit(tmp_path, Single(), max_epochs=1)
    errors = (certify.predictor()(-X) > 0.5) != (Y > 0)
    assert certify.report().train_error == float(errors.double().mean())


class Predicting(Learner):
    rule = None

    def predict_step(self, batch, index):
        return type(self).rule(self, *batch)


def begin(module, folder):
    return fit(folder, module, max_steps=1, enable_checkpointing=False)[1].report()


@pytest.mark.parametrize(
    "rule",
    [
        lambda m, x, y: m(x).softmax(1),
        lambda m, x, y: [(int(row.argmax()), row) for row in m(x)],
        lambda m, x, y: {
            "label": m(x).argmax(1).numpy() + 1,
            "true": y,
            "id": torch.arange(len(y)),
        },
        lambda m, x, y: (m(x).softmax(1).max(1)[0], ["abc"[k] for k in m(x).argmax(1)]),
        lambda m, x, y: (m.net[0](x), y),
    ],
)
def test_the_usual_predict_steps_pass(tmp_path, rule):
    report = begin(type("Usual", (Predicting,), {"rule": rule})(), tmp_path)
    assert not report.warnings and any("predict_step" in note for note in report.notes)


@pytest.mark.parametrize(
    "rule",
    [
        lambda m, x, y: (m(x), m(x).softmax(1)[:, 1] > 0.2, y),
        lambda m, x, y: (m(x) + m(x.flip(1))).softmax(1),
        lambda m, x, y: m(F.dropout(x)).argmax(1),
        lambda m, x, y: np.array(["a", "b"], object)[(m(x).softmax(1)[:, 1] > 0.2).long()],
        lambda m, x, y: m(x).argmax(1).where(m(x).softmax(1).amax(1) > 0.42, -1),
        lambda m, x, y: F.one_hot(m(x).argmin(1), 3),
        lambda m, x, y: m.results.append(m(x)),
        lambda m, x, y: [{"label": int(p > 0.2), "p": p} for p in m(x).softmax(1)[:, 1]],
        lambda m, x, y: (m(x).argmax(1) + 1) % 3,
    ],
)
def test_a_predict_step_with_another_rule_is_warned_of(tmp_path, rule):
    with pytest.warns(UserWarning, match="NOT ABOUT trainer.predict"):
        begin(type("Other", (Predicting,), {"rule": rule})(), tmp_path)


class Saving(Learner):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["net"] = self.net.state_dict()
        self.keep("checkpoint")

    def on_validation_end(self):
        self.keep("validation")

    def on_train_epoch_end(self):
        self.keep("epoch")

    def keep(self, name):
        torch.save(self.net.state_dict(), f"{self.trainer.default_root_dir}/{name}.pt")


def test_hooks_that_save_the_weights_get_the_predictor(tmp_path):
    _, certify, trainer = fit(tmp_path, Saving(), validate=True, max_epochs=1)
    saved = [torch.load(tmp_path / f"{name}.pt") for name in ("checkpoint", "validation", "epoch")]
    for weights in (*saved, torch.load(trainer.checkpoint_callback.best_model_path)["net"]):
        torch.testing.assert_close(weights, certify.predictor().net.state_dict(), rtol=0, atol=0)


class Shrinking(Learner):
    def on_train_epoch_end(self):
        self.net[0].weight.data.mul_(0.9)


def test_a_hook_that_writes_to_the_lent_weights_is_still_refused(tmp_path):
    with pytest.raises(itgen.InputError, match="changed by something other"):
        fit(tmp_path, Shrinking())


class Interrupting(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 14:
            raise OSError


def test_a_failed_fit_leaves_the_predictor_and_tells_of_other_weights(tmp_path):
    module, certify = Learner(), make_certify()
    first = copy.deepcopy(module)
    trainer = make_trainer(tmp_path, callbacks=[certify, Interrupting()], max_epochs=1)
    with pytest.raises(OSError):
        trainer.fit(module, certify.loader(training_loader()))
    trainer.validate(module, validation_loader(), verbose=False)
    assert "certificate" in certify.report().bounds and same_state(module, certify.predictor())
    module.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="no longer about the module"):
        certify.report()
    assert same_state(module, first)


class Featured(Learner):
    def __init__(self, kind):
        with torch.random.fork_rng():  # The network seeds torch.
            super().__init__()
        self.save_hyperparameters()
        seeded = torch.Generator().manual_seed(0) if kind == "seeded" else None
        self.mix, self.unused = torch.randn(4, 4, generator=seeded).double(), torch.randn(50)
        self.layers = [nn.Linear(4, 4).double()] if kind == "listed" else []
        if kind in ("table", "listed"):
            self.mix = torch.arange(16.0).view(4, 4).div(9).sin().double()

    def forward(self, x):
        return self.net(nn.Sequential(*self.layers)(x) @ self.mix)


@pytest.mark.parametrize("kind", ["seeded", "table"])
def test_unsaved_tensors_that_are_built_alike_pass(tmp_path, kind):
    begin(Featured(kind), tmp_path)


@pytest.mark.parametrize(("kind", "name"), [("drawn", "mix"), ("listed", "layers.0.weight")])
def test_unsaved_tensors_that_are_drawn_are_warned_of(tmp_path, kind, name):
    with pytest.warns(UserWarning, match=f"read {name},"):
        _, _, trainer = fit(tmp_path, Featured(kind), max_epochs=1)
    entry = torch.load(trainer.checkpoint_callback.best_model_path)["certificate"]
    assert "no checkpoint holds" in entry["warnings"][0]


class Centred(Learner):
    def __init__(self, mean=0.0, *, saves=False):
        super().__init__()
        self.mean = mean
        if saves:
            self.save_hyperparameters()

    def forward(self, x):
        return self.net(x - self.mean)


class CentredInSetup(Centred):
    def setup(self, stage):
        self.mean = torch.arange(4.0)


class Restoring(CentredInSetup):
    def on_load_checkpoint(self, checkpoint):
        self.setup("fit")


@pytest.mark.parametrize("make", [lambda: Centred(3.0), CentredInSetup])
def test_a_checkpoint_that_loads_as_another_function_is_warned_of(tmp_path, make):
    with pytest.warns(UserWarning, match="load_from_checkpoint gives another function"):
        module, _, trainer = fit(tmp_path, make(), max_epochs=1)
    path = trainer.checkpoint_callback.best_model_path
    assert "another function" in torch.load(path)["certificate"]["warnings"][0]
    assert not torch.allclose(type(module).load_from_checkpoint(path).eval()(X), module.eval()(X))


@pytest.mark.parametrize("make", [lambda: Centred(3.0, saves=True), Restoring])
def test_a_checkpoint_that_loads_as_the_same_function_passes(tmp_path, make):
    module, _, trainer = fit(tmp_path, make(), max_epochs=1)
    loaded = type(module).load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert torch.allclose(loaded.eval()(X), module.eval()(X))


def test_an_attribute_that_is_set_after_training_is_warned_of(tmp_path):
    class Shifting(Centred):
        def on_train_end(self):
            self.mean = 2.0

    with pytest.warns(UserWarning, match="changed after training"):
        module, certify, _ = fit(tmp_path, Shifting(), max_epochs=1)
    with pytest.warns(UserWarning, match="predicts differently"):
        assert certify.report().warnings
    module.mean, module.unread = 0.0, 5
    assert not certify.report().warnings and module.training


def test_the_other_trainers_tell_of_unsaved_tensors_too():
    def module():
        model = Featured("drawn").eval()
        model.net = nn.Linear(4, 4).double()
        optimizer = itgen.SGLD(model.parameters(), lr=1.0, noise_std=0.1, seed=0)
        accountant = itgen.Accountant(model, optimizer, blobs(120), loss_fn=F.cross_entropy)
        return itgen.lightning.SGLDModule(accountant, steps=1)

    with pytest.warns(UserWarning, match="other values in mix"):
        module().load_state_dict(module().state_dict())
    model = Featured("drawn")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    certifier = itgen.Certifier(
        model, optimizer, training_loader(), steps=1, independent_start=True
    )
    list(certifier.batches(0))
    assert any("such as mix." in note for note in certifier.report().notes)


def test_a_global_that_changes_after_the_fit_is_warned_of_in_reports_and_files(tmp_path):
    rule = {"sign": 1}
    module = type("Reading", (Learner,), {"forward": lambda m, x: rule["sign"] * m.net(x)})()
    _, certify, trainer = fit(tmp_path, module, max_epochs=1)
    assert not certify.report().warnings
    rule["sign"] = -1
    with pytest.warns(UserWarning, match="until that is put back"):
        trainer.save_checkpoint(tmp_path / "file")
        assert certify.report().warnings
    assert torch.load(tmp_path / "file")["certificate"]["warnings"]


def test_a_users_file_may_be_named_as_lightnings_is(tmp_path):
    def predict_step(self, batch, index):
        return self(batch[0]).argmin(1)

    def on_after_batch_transfer(self, batch, index):
        return batch

    predict_step.__module__, on_after_batch_transfer.__module__ = "my.core.module", "my.core.hooks"
    own = {"predict_step": predict_step, "on_after_batch_transfer": on_after_batch_transfer}
    with pytest.warns(UserWarning, match="other classes"):
        report = begin(type("Own", (Learner,), own)(), tmp_path)
    assert any("batch hooks" in note for note in report.notes)


def test_other_ways_to_predict_are_named_beside_either_bound(tmp_path):
    own = type("Own", (Learner,), {"on_predict_start": lambda self: self.train()})()
    assert any("its own on_predict_start." in note for note in begin(own, tmp_path).notes)
    assert not certify_held_out(Learner(), *blobs().tensors).warnings
    with pytest.warns(UserWarning, match="its own predict_step, but"):
        certify_held_out(Predicting(), *blobs().tensors)


def test_a_module_with_predict_is_still_asked_for_its_step():
    both = type("Both", (Predicting,), {"predict": lambda m, x: m.eval()(x).argmax(1)})()
    with pytest.warns(UserWarning, match="its own predict_step, but the bound is about predict"):
        certify_held_out(both, *blobs().tensors)
    (headed := Learner()).predict = torch.nn.Linear(6, 3)
    assert certify_held_out(headed, *blobs().tensors) == certify_held_out(
        Learner(), *blobs().tensors
    )


@pytest.mark.parametrize("always", [True, False])
def test_a_hook_that_augments_the_certified_rows_is_warned_of(always, tmp_path):
    class Noisy(Learner):
        def on_after_batch_transfer(self, batch, index):
            noisy = always or self.trainer.training
            return batch[0] + noisy * torch.randn_like(batch[0]), batch[1]

    with collected_warnings():
        found = begin(Noisy(), tmp_path).warnings
    assert ["augmented rows" in message for message in found] == [True] * always
