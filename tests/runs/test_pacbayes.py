import numpy as np
import pytest

from itgen.config.loading import flatten
from itgen.data import load_split
from itgen.errors import InputError
from itgen.runs import Predictor, load_config, run_pacbayes
from itgen.studies import run_sweep
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

QUICK = {"trainer.progress": False, "trainer.accelerator": "cpu", "pacbayes.draws": 3}
LINEAR = QUICK | {"pacbayes.hidden": [], "pacbayes.prior_fraction": 0, "pacbayes.steps": 5}
CNN = QUICK | {
    "pacbayes.extractor": [8],
    "pacbayes.extractor_epochs": 4,
    "pacbayes.prior_steps": 60,
    "pacbayes.steps": 4,
    "pacbayes.evaluate_every": 100,
}


def run(out, settings, **options):
    return run_pacbayes(load_config(settings), out, **options)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return run(tmp_path_factory.mktemp("learned"), CNN)


def table(path, rows, columns="abc"):
    values = np.random.default_rng(0).standard_normal((600, 4)).round(4)[rows]
    kept = values[:, ["abcd".index(name) for name in columns]]
    lines = [
        ",".join([*map(str, x), "yes" if y else "no"])
        for x, y in zip(kept, values[:, 1] > 0, strict=True)
    ]
    path.write_text("\n".join([",".join([*columns, "label"]), *lines]))
    return LINEAR | {"data.path": str(path), "data.target": "label", "pacbayes.lr": 1.0}


def test_a_linear_model_with_a_random_prior_certifies_digits(tmp_path):
    config = load_config(
        LINEAR | {"pacbayes.steps": 150, "pacbayes.decay_steps": 150, "pacbayes.lr": 0.3}
    )
    result = run_pacbayes(config, tmp_path).result()
    assert result["n"] == 1450
    assert result["bounds"]["certificate"]["risk"] <= 0.40


def test_a_learned_prior_and_feature_map_certify_the_other_half(learned):
    result = learned.result()
    assert (result["method"], result["n"], result["prior_rows"]) == ("pacbayes", 725, 725)
    assert result["test_error"] < result["bounds"]["certificate"]["risk"] < 0.5


@pytest.mark.parametrize(("vote", "field"), [(False, "test_error"), (True, "vote_test_error")])
def test_the_stored_predictor_has_the_reported_error(learned, vote, field):
    test = load_split(learned.config().data, seed=0).test
    predicted = Predictor(learned.path, vote=vote).predict_encoded(test.inputs)
    assert np.mean(predicted != test.targets) == pytest.approx(learned.result()[field], abs=0.03)


def test_an_extended_run_equals_an_uninterrupted_one(learned, tmp_path):
    run(tmp_path, CNN | {"pacbayes.steps": 2})
    resumed = run(tmp_path, CNN, resume=True)
    for key in ("bounds", "train_error", "test_error"):
        assert resumed.result()[key] == learned.result()[key]
    np.testing.assert_equal(resumed.steps(), learned.steps())


def test_rows_that_an_earlier_run_saw_leave_n(learned, tmp_path):
    settings = QUICK | {"pacbayes.prior_run": str(learned.path), "pacbayes.prior_fraction": 0}
    with pytest.raises(InputError, match="leaves none to certify"):
        run(tmp_path, settings)
    result = run(tmp_path, settings | {"seed": 1, "pacbayes.steps": 1}).result()
    old, new = (load_split(learned.config().data, seed=seed) for seed in (0, 1))
    assert result["n"] == np.isin(new.train.ids, old.test.ids).sum()
    assert result["prior_rows"] == 1500
    assert result["train_error"] < 0.25


def test_transfer_between_tables_matches_columns_and_refuses_a_biased_overlap(tmp_path):
    source = run(tmp_path / "source", table(tmp_path / "a.csv", slice(300))).path
    transfer = {"pacbayes.prior_run": str(source), "pacbayes.steps": 1, "pacbayes.lr": 1e-6}
    separate = table(tmp_path / "b.csv", slice(300, 600), "bd") | transfer
    with pytest.raises(InputError, match=r"cannot rule out.*independent_prior"):
        run(tmp_path / "b", separate)
    result = run(tmp_path / "b", separate | {"pacbayes.independent_prior": True}).result()
    assert result["n"] == result["data"]["train_size"]
    assert result["train_error"] < 0.15
    with pytest.raises(InputError, match="would bias the rest"):
        run(tmp_path / "c", table(tmp_path / "c.csv", slice(200, 500)) | transfer)


def test_a_test_file_is_no_random_part_of_the_pooled_data(tmp_path):
    table(tmp_path / "test.csv", slice(300, 600))
    settings = table(tmp_path / "a.csv", slice(300)) | {
        "data.test_path": str(tmp_path / "test.csv")
    }
    transfer = {"pacbayes.prior_run": str(run(tmp_path / "source", settings).path)}
    with pytest.raises(InputError, match="would bias the rest"):
        run(tmp_path / "pooled", table(tmp_path / "both.csv", slice(600)) | transfer)


@pytest.mark.parametrize("key", ["seed", "pacbayes.steps"])
def test_a_sweep_is_a_prior_only_if_its_pick_read_no_other_rows(tmp_path, key):
    settings = table(tmp_path / "a.csv", slice(600))
    grid = {"sweep.method": "pacbayes", "sweep.workers": 1, "sweep.grid": {key: [1, 2]}}
    sweep = run_sweep(load_config(settings, grid), tmp_path / "sweep")
    transfer = settings | {"seed": 7, "pacbayes.prior_run": str(sweep.path)}
    if key == "seed":
        with pytest.raises(InputError, match="multiply candidates by 2"):
            run(tmp_path / "new", transfer)
    else:
        assert run(tmp_path / "new", transfer).result()["prior_rows"] == 480


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/pacbayes/*.yaml")), ids=lambda p: p.stem)
def test_each_config_lies_in_the_lattice_that_it_pays_for(path):
    config, default = load_config(path), load_config({})
    lattice = {
        "features.power": [0.5, 1],
        "features.center": [False, True],
        "features.unit_norm": [False, True],
        "pacbayes.hidden": [[], [4], [10], [24]],
        "pacbayes.input_scale": [1.5, 5, 20],
        "pacbayes.weight_scale": [3, 10, 50],
        "pacbayes.prior_fraction": [0],
    }
    ways_to_train = 1
    if path.stem.endswith("-prior"):
        ways_to_train = 2
        lattice = {
            "features.center": [False, True],
            "pacbayes.hidden": [[], [12]],
            "pacbayes.prior_fraction": [0.4, 0.5, 0.7],
            "pacbayes.extractor": [None, [16, 32], [16, 32, 64], [32, 64]],
            "pacbayes.extractor_epochs": [5, 10, 20, 40],
        }
    if path.stem == "mnist-gaussian":
        lattice = {"features.power": [0.5, 1], "model.kind": ["mlp"], "model.hidden": [[32], [100]]}
        lattice |= {"pacbayes.prior_fraction": [0], "pacbayes.prior_scale": [None, 1]}
        lattice |= {"pacbayes.steps": [1000, 2000], "pacbayes.lr": [0.05, 0.2]}
    elif path.stem == "mnist-gaussian-prior":
        ways_to_train = 1
        lattice = {"model.kind": ["cnn"], "model.hidden": [[16, 32], [32, 64]]}
        lattice |= {"model.max_pool": [None, [True, True]], "model.epochs": [5, 10]}
        lattice |= {"pacbayes.prior_fraction": [0.5, 0.7], "pacbayes.prior_scale": [0.01, 0.03]}
        lattice |= {"features.center": [False], "model.shift": [1], "pacbayes.draws": [6]}
    if "gaussian" in path.stem:
        lattice |= {"data.reserved": [200], "pacbayes.network": ["model"]}
        lattice = {
            "pacbayes.draws": [10],
            "pacbayes.evaluate_every": [config.pacbayes.evaluate_every],
        } | lattice
    assert config.candidates == ways_to_train * np.prod([len(axis) for axis in lattice.values()])
    free = {"data.name", "candidates"}
    free |= {
        f"pacbayes.{key}" for key in ("steps", "decay_steps", "warmup_steps", "lr", "batch_size")
    }
    for key, value in flatten(config).items():
        assert key in free or value in lattice.get(key, [flatten(default)[key]]), key
