"""`pacbayes.network: model` in a run folder, and in studies."""

import numpy as np
import pytest
import torch

from itgen.errors import InputError
from itgen.runs import Predictor, load_config, run_pacbayes
from itgen.studies import run_gap, run_sweep
from tests.runs import networks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::itgen.errors.ItgenWarning")]
INPUTS = np.random.default_rng(0).normal(size=(400, 12))


@pytest.fixture
def config(tmp_path):
    np.savez(tmp_path / "rows.npz", X=INPUTS, y=(INPUTS[:, 0] > 0).astype(int))
    base = {
        "data": {"path": str(tmp_path / "rows.npz"), "test_size": 10},
        "model.epochs": 1,
        "pacbayes": {"network": "model", "steps": 2, "evaluate_every": 4, "draws": 2},
        "gap": {"method": "pacbayes", "supersamples": 2, "splits": 2, "workers": 1},
        "sweep": {"method": "pacbayes", "workers": 1},
        "trainer": {"accelerator": "cpu", "progress": False},
    }
    return lambda *changes: load_config(base, *changes)


MLP = {"model.kind": "mlp", "model.hidden": [4]}


def test_a_run_resumes_exactly_and_with_its_own_network_only(config, tmp_path):
    longer = {"pacbayes.steps": 4}
    whole = run_pacbayes(config(MLP, longer), tmp_path / "whole").result()
    run_pacbayes(config(MLP), tmp_path / "run")
    with pytest.raises(InputError, match=r"model\.activation"):
        run_pacbayes(config(MLP, {"model.activation": "tanh"}), tmp_path / "run", resume=True)
    resumed = run_pacbayes(config(MLP, longer), tmp_path / "run", resume=True).result()
    assert resumed["bounds"] == whole["bounds"]
    assert resumed["parameters"] == 13 * 4 + 5 * 2


def test_predictions_need_the_factory_that_built_the_certified_function(
    config, tmp_path, monkeypatch
):
    factory = "tests.runs.networks:drawing"
    run = run_pacbayes(config({"model.factory": factory}), tmp_path / "run")
    with pytest.raises(InputError, match="factory"):
        Predictor(run.path)
    votes = Predictor(run.path, factory=factory, vote=True).predict(INPUTS[:40])
    draws = Predictor(run.path, factory=factory).predict(INPUTS[:40])
    assert np.mean(np.array(votes) == draws) > 0.8
    monkeypatch.setitem(networks.SETTINGS, "sign", -1.0)
    with pytest.raises(InputError, match="other outputs"):
        Predictor(run.path, factory=factory)


def test_a_factory_that_knows_the_rows_is_warned_of_before_its_prior_is_learned(config, tmp_path):
    run = run_pacbayes(config({"model.factory": "tests.runs.networks:pretrained"}), tmp_path / "a")
    assert "THE BOUNDS DO NOT HOLD" in run.result()["warnings"][0]


def test_another_runs_mean_is_the_prior_of_the_rows_that_it_never_saw(config, tmp_path):
    first = run_pacbayes(config(MLP, {"data.train_size": 100}), tmp_path / "first")
    settings = {"pacbayes.prior_run": str(first.path), "pacbayes.prior_fraction": 0, "seed": 1}
    for other, words in (
        ({"model.kind": "mlp"}, "hidden"),
        ({"pacbayes.network": "sign"}, "=model"),
    ):
        with pytest.raises(InputError, match=words):
            run_pacbayes(config(settings, other), tmp_path / "refused")
    second = run_pacbayes(config(settings), tmp_path / "second")
    assert second.config().model.hidden == [4]
    assert second.result()["prior_rows"] == 160
    assert second.result()["n"] <= 240
    old, new = (torch.load(run.path / "model.pt")["model"]["state"] for run in (first, second))
    shift = 0.03 * old["sizes"][0] * old["shift"][:48].view(4, 12)
    torch.testing.assert_close(new["network.1.weight"], old["network.1.weight"] + shift)


def test_a_study_of_the_gap_learns_the_prior_once(config, tmp_path):
    factory = {"model.factory": "tests.runs.networks:whole", "data.train_size": 60}
    run_gap(config(factory), tmp_path / "gap")
    assert "tests.runs.networks:whole" in (tmp_path / "gap" / "config.yaml").read_text()


def test_a_sweep_over_the_network_pays_for_its_grid(config, tmp_path):
    run_sweep(config(MLP, {"sweep.grid": {"model.hidden": [[2], [3]]}}), tmp_path / "sweep")
    assert "kind: mlp" in (tmp_path / "sweep" / "config.yaml").read_text()
    assert "candidates: 2" in next((tmp_path / "sweep").glob("*/*/config.yaml")).read_text()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pacbayes.hidden": [3]}, "for sign networks"),
        ({"pacbayes.prior_scale": [0.1, 0]}, "prior_scale must be"),
        ({"pacbayes.prior_scale": 0.1, "pacbayes.network": "sign"}, "needs pacbayes.network"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(config, change, words):
    with pytest.raises(InputError, match=words):
        config(change)
