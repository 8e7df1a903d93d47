"""Every config runs, shortened, on small stand-ins for its data."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from itgen.runs import load_config, run_pacbayes, run_sgld
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

SHORT = {"data.name": None, "data.reserved": 60, "data.train_size": 300, "data.test_size": 40}
SHORT |= {"sgld.steps": 3, "pacbayes.steps": 3}
SHORT |= {"trainer.progress": False}
SHORT |= {"features.backbone": None, "features.revision": None, "features.image_size": None}
SHORT |= {"data.text": None, "data.test_path": None, "data.target": None, "data.classes": None}
SHORT |= {"data.header": None}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda p: p.stem)
def test_a_shortened_config_gives_a_certificate(path, tmp_path):
    config, digits = load_config(path), load_digits()
    images = np.pad(digits.images[:400].repeat(3, 1).repeat(3, 2), [(0, 0), (2, 2), (2, 2)])
    pacbayes = path.parent.name == "pacbayes"
    inputs = digits.data[:400] if config.data.name == "adult" else (15 * images).astype(np.uint8)
    np.savez(tmp_path / "rows.npz", x=inputs, y=digits.target[:400] % (2 if pacbayes else 10))
    changes = {
        "data.path": tmp_path / "rows.npz",
        "features.whiten": config.features.whiten and 30,
        "sgld.batch_size": config.sgld.batch_size and 30,
    }
    if config.pacbayes.network == "sign":
        changes |= {"pacbayes.prior_steps": 3, "pacbayes.extractor_epochs": 1}
    else:
        changes |= {"model.epochs": 1, "pacbayes.draws": 1}
    run = (run_pacbayes if pacbayes else run_sgld)(
        load_config(path, SHORT, changes), tmp_path / "run"
    )
    result = run.result()
    assert result["train_error"] < result["bounds"]["certificate"]["risk"] <= 1
    assert result["candidates"] == config.candidates
