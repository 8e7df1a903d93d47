import numpy as np
import pytest
from scipy import stats

from itgen.runs import Predictor, RunFolder, load_config
from itgen.runs.held_out import fit_held_out
from itgen.runs.prepare import prepare


def test_the_baseline_leaves_its_share_of_delta_in_the_tail_of_its_test_errors(tmp_path):
    config = load_config({"data.train_size": 200, "delta": 0.1, "candidates": 4})
    fit_held_out(config, prepared := prepare(config), tmp_path)
    test = prepared.split.test
    errors = np.count_nonzero(Predictor(tmp_path).predict_encoded(test.inputs) != test.targets)
    risk = RunFolder(tmp_path).result()["bounds"]["certificate"]["risk"]
    assert stats.binom.cdf(errors, len(test), risk) == pytest.approx(0.1 / 4)
