import numpy as np
import pytest


@pytest.fixture
def rows(tmp_path):
    """Settings for short runs on a file whose label is the sign of its first feature."""
    inputs = np.random.default_rng(0).normal(size=(400, 12))
    noisy = inputs[:, 0] + 0.2 * np.random.default_rng(1).normal(size=400)
    np.savez(tmp_path / "rows.npz", X=inputs, y=(noisy > 0).astype(int))
    return {
        "data.path": str(tmp_path / "rows.npz"),
        "sgld": {"steps": 4, "evaluate_every": 4},
        "pacbayes": {"steps": 4, "evaluate_every": 4, "prior_steps": 20, "hidden": []},
        "gap": {"supersamples": 2, "splits": 2, "workers": 1},
        "sweep": {"workers": 1, "grid": {"sgld.lr": [1, 2]}},
        "trainer": {"accelerator": "cpu"},
    }
