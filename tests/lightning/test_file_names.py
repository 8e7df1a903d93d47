"""A bound in a checkpoint's name is that of the weights in the file, or none."""

import math

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from itgen import pacbayes
from itgen.lightning import Monitor, PacBayesModule, SGLDModule
from tests.helpers import blobs, make_accountant, make_trainer
from tests.lightning.learners import Learner, fit, make_certify, training_loader
from tests.lightning.test_monitor import Own

pytestmark = pytest.mark.slow


def naming(folder, tag="certificate/risk", **options):
    pattern = "{step}_{" + tag + "}"
    return ModelCheckpoint(folder, pattern, save_top_k=-1, auto_insert_metric_name=False, **options)


def named_and_stored(folder):
    """None stands for no bound."""
    pairs = []
    for path in sorted(folder.glob("*.ckpt")):
        named = float(path.stem.partition("_")[2])
        stored = torch.load(path, weights_only=False).get("certificate", {}).get("risk")
        pairs.append((None if math.isnan(named) else named, stored))
    return pairs


def test_certify_evaluates_for_a_name_within_an_epoch(tmp_path):
    fit(tmp_path, callbacks=[naming(tmp_path, every_n_train_steps=3)])
    pairs = named_and_stored(tmp_path)
    assert len(pairs) == 2 and all(named == stored > 0 for named, stored in pairs)


def test_an_epoch_without_a_certificate_gets_none_in_its_name(tmp_path):
    certify = make_certify(evaluate_every=2)
    fit(tmp_path, certify=certify, callbacks=[naming(tmp_path)], max_epochs=4)
    pairs = named_and_stored(tmp_path)
    assert all(named == stored for named, stored in pairs)
    assert sum(named is None for named, _ in pairs) == 2 and len(pairs) == 4


def test_early_stopping_still_reads_the_certificate_that_a_name_shows(tmp_path):
    certify = make_certify()
    callbacks = [EarlyStopping("certificate/risk", patience=9), naming(tmp_path), certify]
    trainer = make_trainer(tmp_path, callbacks=callbacks, max_epochs=3, enable_checkpointing=True)
    trainer.fit(Learner(), certify.loader(training_loader()))
    pairs = named_and_stored(tmp_path)
    assert len(pairs) == 3 and all(named == stored > 0 for named, stored in pairs)


def test_an_sgld_module_evaluates_for_a_name(tmp_path):
    callbacks = [naming(tmp_path, every_n_train_steps=2)]
    module = SGLDModule(make_accountant(clip_norm=1), steps=5, evaluate_every=5)
    make_trainer(tmp_path, callbacks=callbacks, enable_checkpointing=True).fit(module)
    pairs = named_and_stored(tmp_path)
    assert len(pairs) == 2 and all(named == stored > 0 for named, stored in pairs)
    assert "per_example" in module.report.bounds  # A name picks no step.


@pytest.mark.parametrize("monitored", [True, False])
def test_a_bound_that_callbacks_never_see_is_not_named_as_zero(monitored, tmp_path):
    tag, data = "gap_bound/pensia" if monitored else "certificate/risk", blobs(dtype=torch.float32)
    callbacks = [naming(tmp_path, tag, every_n_train_steps=2), *[Monitor()] * monitored]
    trainer = make_trainer(tmp_path, callbacks=callbacks, max_steps=2, enable_checkpointing=True)
    if monitored:
        trainer.fit(Own(), DataLoader(data, 10))
    else:
        trainer.fit(
            PacBayesModule(pacbayes.Learner(pacbayes.SignNetwork(4, classes=3), data), steps=2)
        )
    assert [named for named, _ in named_and_stored(tmp_path)] == [None]
