"""Every method meets the interface, in memory and in a folder alike."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from itgen.config import studies
from itgen.methods import METHODS, STEPPED
from itgen.runs import Config, Predictor, load_config
from itgen.runs.fit import fit, prepare_arrays
from itgen.runs.in_folder import run_method
from itgen.runs.prepare import prepare
from itgen.runs.result import RunResult

pytestmark = pytest.mark.slow

CONFIG = load_config(
    {
        "sgld": {"steps": 6, "evaluate_every": 4},
        "pacbayes": {"steps": 6, "evaluate_every": 4, "prior_steps": 60, "hidden": []},
        "trainer": {"progress": False, "accelerator": "cpu"},
    }
)
INPUTS = np.random.default_rng(0).normal(size=(400, 3))
LABELS = np.where(INPUTS[:, 0] + 0.3 * np.random.default_rng(1).normal(size=400) > 0, "yes", "no")
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
every_stepped_method = pytest.mark.parametrize("method", STEPPED.values(), ids=STEPPED)


@pytest.fixture(scope="module")
def prepared():
    return prepare_arrays(CONFIG, INPUTS, LABELS)


def test_the_config_offers_the_methods_of_the_table():
    assert tuple(STEPPED) == studies.METHODS
    sections = {field.name for field in dataclasses.fields(Config)}
    assert all(set(method.sections) <= sections for method in METHODS.values())
    assert all(name in method.sections for name, method in STEPPED.items())


@every_method
def test_a_fit_writes_nothing_and_predicts_as_measured(method, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pytorch_lightning.Trainer.__init__", None)
    fitted = pickle.loads(pickle.dumps(fit(method, CONFIG, prepared)))
    result, test = fitted.result, prepared.split.test
    assert not list(tmp_path.iterdir())
    assert result.trained_by is method and result.parameters > 0
    assert result.test_error < result.certificate.risk < 0.5
    assert "{n:,}" in method.words.evidence
    predictor = Predictor(fitted, seed=0)
    errors = [predictor.predict_encoded(test.inputs) != test.targets for _ in range(30)]
    assert predictor.classes == ("no", "yes")
    assert np.mean(errors) == pytest.approx(result.test_error, abs=0.02 * method.randomized)


@every_stepped_method
def test_a_run_in_a_folder_is_the_fit_in_memory(method, prepared, tmp_path):
    run = run_method(method, CONFIG, tmp_path, resume=False, prepared=prepared)
    fitted = fit(method, CONFIG, prepared)
    assert dataclasses.replace(RunResult.read(run), model_sha256="") == fitted.result
    assert getattr(run.config(), method.name) == getattr(fitted.config, method.name)


@every_stepped_method
def test_a_template_trains_on_other_rows_and_stays_as_it_was(method, prepared):
    first, rows = method(CONFIG, prepared.problem), prepared.problem.test
    resolved = method.resolve(
        CONFIG, prepared.task, (3,), len(prepared.problem.train), prepared.reserved
    )
    assert first.config == resolved and first.checked_steps() == [4, 6]
    assert all(
        load_config({k: x[0]}) for k, x in method.default_grid(CONFIG, lambda: resolved).items()
    )
    config, start = first.template()
    predictions = []
    for _ in range(2):
        training = method(config, dataclasses.replace(prepared.problem, train=rows, start=start))
        training.advance(4)
        report = training.information()
        assert (report.n, report.steps) == (len(rows), 4) and "certificate" not in report.bounds
        predictions.append((report, training.predict(torch.from_numpy(rows.inputs)).tolist()))
    assert predictions[0] == predictions[1]


def test_arrays_are_split_as_their_file_would_be(prepared, tmp_path):
    np.savez(tmp_path / "rows.npz", X=INPUTS, y=LABELS)
    from_file = prepare(load_config(CONFIG, {"data.path": tmp_path / "rows.npz"}))
    np.testing.assert_equal(vars(from_file.problem.train), vars(prepared.problem.train))


def test_the_baseline_leaves_its_share_of_delta_in_the_tail_of_its_test_errors(prepared):
    config, test = load_config(CONFIG, {"delta": 0.1, "candidates": 4}), prepared.split.test
    fitted = fit(METHODS["held_out"], config, prepared)
    errors = np.count_nonzero(Predictor(fitted).predict_encoded(test.inputs) != test.targets)
    tail = stats.binom.cdf(errors, len(test), fitted.result.certificate.risk)
    assert tail == pytest.approx(0.1 / 4)


@pytest.mark.parametrize("delta", [0.001, 0.3])
@every_stepped_method
def test_a_run_spends_the_delta_of_its_config(method, delta, prepared, tmp_path):
    def certificate(name, **settings):
        config = load_config(CONFIG, settings)
        return RunResult.read(
            run_method(method, config, tmp_path / name, resume=False, prepared=prepared)
        ).certificate

    # Both may spend the same, so they agree only if each reads its own delta.
    own, shared = (
        certificate("own", delta=delta),
        certificate("shared", delta=2 * delta, candidates=2),
    )
    assert (own.delta, shared.delta) == (delta, 2 * delta)
    assert own.risk == pytest.approx(shared.risk, rel=1e-9)
    usual = fit(method, CONFIG, prepared).result.certificate
    assert (own.risk - usual.risk) * (0.05 - delta) > 0
