import importlib

import numpy as np
import pytest
import torch

from itgen.pacbayes import Learner, SignNetwork
from tests.helpers import blobs, logged


def learner(**options):
    return Learner(SignNetwork(4, [3], classes=3), blobs().tensors, draws=40, **options)


def trainer(package, path):
    lightning = importlib.import_module(package)
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=-1,
        logger=lightning.loggers.TensorBoardLogger(path, default_hp_metric=False),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "home"),
    [("pytorch_lightning", "itgen.lightning"), ("lightning.pytorch", "itgen.lightning.unified")],
)
def test_a_resumed_trainer_equals_the_plain_loop_and_logs_every_step(package, home, tmp_path):
    build = importlib.import_module(home).PacBayesModule
    first = trainer(package, tmp_path / "first")
    first.fit(build(learner(), steps=3, evaluate_every=2))
    first.save_checkpoint(tmp_path / "weights.pt", weights_only=True)
    module = build(learner(), steps=7, evaluate_every=2, test_set=blobs(8, seed=1).tensors)
    module.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True)["state_dict"])
    trainer(package, tmp_path / "second").fit(module)

    report, curves = learner().fit(7).report(), logged(tmp_path / "second")
    assert module.report == report
    last = {
        "information/kl": report.bounds["kl"].information,
        "gap_bound/kl": report.bounds["kl"].gap,
        "pacbayes/kl_over_n": report.bounds["kl"].information / 60,
        "certificate/risk": report.bounds["certificate"].risk,
        "error/train": report.train_error,
    }
    for tag, value in last.items():
        assert curves[tag][-1] == (7, pytest.approx(value, rel=1e-6))
    for tag in ("monitoring/batch_gibbs_error", "monitoring/batch_bound", "pacbayes/c"):
        np.testing.assert_array_equal([step for step, _ in curves[tag]], range(1, 8))
