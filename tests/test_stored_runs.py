"""Folders that earlier releases wrote. They are never regenerated."""

import shutil

import numpy as np
import pytest

from itgen.cli import main
from itgen.runs import Predictor, RunFolder
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

METHODS = {"sgld": "train", "pacbayes": "pacbayes"}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "stored")


@pytest.mark.parametrize("method", METHODS)
def test_a_stored_run_resumes_with_all_that_it_had_counted(stored, method):
    run = RunFolder(stored / "comparison" / method)
    before, steps = run.result(), run.steps()
    words = [METHODS[method], f"--out={run.path}", "--resume", f"--data.path={stored / 'rows.csv'}"]
    assert main(words) == 0
    for name, bound in before["bounds"].items():
        for key in bound.keys() & {"information", "gap", "risk", "delta"}:
            assert run.result()["bounds"][name][key] == pytest.approx(bound[key], rel=1e-5)

    assert main([*words, f"--{method}.steps={before['steps'] + 3}"]) == 0
    assert run.result()["bounds"].keys() >= before["bounds"].keys()
    for tag, column in steps.items():
        np.testing.assert_array_equal(run.steps()[tag][:-3], column)


@pytest.mark.parametrize("part", ["sgld", "pacbayes", "held-out"])
def test_a_stored_model_predicts_as_it_did(stored, part):
    predictor = Predictor(stored / "comparison" / part, vote=part == "pacbayes")
    expected = (stored / f"{part}-predictions.csv").read_text().split()[1:]
    assert predictor.predict_file(stored / "rows.csv") == expected


def test_a_stored_comparison_gets_its_report(stored, tmp_path):
    assert main(["report", str(stored / "comparison"), f"--out={tmp_path / 'report'}"]) == 0
    table = (tmp_path / "report" / "bounds.csv").read_text()
    assert all(name in table for name in ("pensia", "subsampled", "certificate", "vote"))
