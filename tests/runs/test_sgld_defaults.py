"""What a run chooses by itself, and the estimates that it shows beside its bounds."""

import csv
import dataclasses

import numpy as np
import pytest

from itgen import InputError
from itgen.cli import main
from itgen.methods import Langevin
from itgen.runs import RunFolder, load_config, run_comparison, run_sgld
from itgen.runs.prepare import prepare
from itgen.studies import plan_training, run_gap

pytestmark = pytest.mark.slow

QUIET = {"trainer.progress": False}
SMALL = QUIET | {"data.name": "breast-cancer", "sgld.steps": 6, "sgld.evaluate_every": 6}


def resolved(*settings):
    config = load_config(SMALL, {"sgld.steps": None}, *settings)
    return Langevin(config, prepare(config).problem).config.sgld


def write_table(path, inputs, labels):
    rows = [f"{a},{b},{label}" for (a, b), label in zip(inputs, labels, strict=True)]
    path.write_text("\n".join(["a,b,y", *rows, ""]))
    return {"data.path": str(path), "data.target": "y"}


def test_only_the_reserved_rows_shape_the_defaults():
    config = load_config({"data.name": "breast-cancer"})
    problem = prepare(config).problem

    def with_garbled(part):
        rows = getattr(problem, part)
        garbled = dataclasses.replace(rows, inputs=rows.inputs[::-1] / 2)
        return Langevin(config, dataclasses.replace(problem, **{part: garbled})).config

    usual = Langevin(config, problem).config
    assert with_garbled("train") == with_garbled("test") == usual != with_garbled("reserved")


def test_a_given_noise_leaves_the_other_defaults_and_a_given_rate_gets_no_momentum():
    usual = resolved()
    assert usual.momentum == 0.8
    assert resolved({"sgld.noise_std": 0.3}) == dataclasses.replace(usual, noise_std=0.3)
    assert resolved({"sgld.lr": 2}).momentum == 0
    assert resolved({"sgld.inverse_temperature": 100}).momentum == 0


@pytest.mark.parametrize(
    "budget", [{}, {"plan.gap": 0.1}, {"plan.gap": 0.1, "plan.solve": "steps"}]
)
def test_training_with_a_plans_changes_is_the_planned_run(budget):
    plan = plan_training(load_config(SMALL, {"sgld.steps": None}, budget))
    trained = resolved(plan.changes)
    assert trained == plan.config.sgld and trained.momentum == 0.8


def test_small_batches_keep_their_bounds_unless_smoothing_is_asked_for(tmp_path):
    small = SMALL | {"sgld.batch_size": 20, "sgld.steps": 60, "sgld.evaluate_every": 60}
    plain = run_sgld(load_config(small), tmp_path / "plain").result()
    smooth = run_sgld(load_config(small, {"sgld.smoothing": 0.9}), tmp_path / "smooth").result()
    assert "subsampled" in plain["bounds"] and any("smoothing" in x for x in plain["notes"])
    for name in ("subsampled", "leave_one_out", "haghifam"):
        assert "smoothing" in smooth["unavailable"][name]
    assert smooth["estimates"] == {} and not (tmp_path / "smooth" / "memorized.csv").exists()
    budget = {"kind": "budget", "gap": 0.1, "bound": "subsampled"}
    with pytest.raises(InputError, match="without smoothing"):
        resolved({"sgld.smoothing": 0.9, "sgld.noise_std": budget})


def test_the_most_memorized_rows_are_the_mislabelled_ones_by_their_place_in_the_file(
    tmp_path, capsys
):
    inputs = np.random.default_rng(0).normal(size=(300, 2))
    inputs[:, 0] += 2 * np.sign(inputs[:, 0])
    labels, wrong = np.where(inputs[:, 0] > 0, "=up", "down"), np.arange(5, 300, 30)
    labels[wrong] = np.where(labels[wrong] == "down", "=up", "down")
    labels[0] = ""  # A row that is dropped still counts in the numbers of the others.
    write_table(tmp_path / "rows.csv", inputs, labels)
    words = [f"--data.path={tmp_path / 'rows.csv'}", "--data.target=y", "--sgld.evaluate_every=40"]
    assert main(["train", *words, "--sgld.noise_std=0.2", f"--out={tmp_path / 'run'}"]) == 0
    with (tmp_path / "run" / "memorized.csv").open() as file:
        leading = list(csv.DictReader(file))[:4]
    for row in leading:
        assert int(row["row"]) - 2 in wrong
        assert row["target"] == labels[int(row["row"]) - 2].replace("=", "'=")
    result = RunFolder(tmp_path / "run").result()
    estimate = result["estimates"]["leave_one_out"]
    assert estimate["gap"] == pytest.approx(estimate["risk"] - result["train_error"])
    assert f"{estimate['risk']:.2%} errors (leave_one_out" in capsys.readouterr().out
    assert {"trajectory_cmi", "haghifam"} <= result["bounds"].keys()


def test_the_estimates_change_nothing_in_the_run(tmp_path):
    config = load_config(SMALL)
    problem = prepare(config).problem
    off = load_config(config, {"sgld.leave_one_out": False})
    runs = [Langevin(config, problem), Langevin(off, dataclasses.replace(problem, test=None))]
    for run in runs:
        run.train()
    full, bare = (run.accountant.report() for run in runs)
    assert full.bounds["certificate"] == bare.bounds["certificate"]
    assert {"leave_one_out", "haghifam"} <= bare.unavailable.keys() - full.unavailable.keys()


def test_test_rows_that_repeat_the_training_rows_are_no_partners():
    config = load_config(SMALL)
    problem = prepare(config).problem
    run = Langevin(config, dataclasses.replace(problem, test=problem.train))
    run.train()
    assert "trajectory_cmi" in run.information().unavailable


def test_a_study_pairs_rows_within_its_supersamples(tmp_path):
    sizes = {"data.train_size": 40, "gap": {"supersamples": 2, "splits": 2, "workers": 1}}
    bounds = run_gap(load_config(SMALL, sizes), tmp_path).bounds
    for name in ("trajectory_cmi", "haghifam"):
        assert bounds[name].gap == pytest.approx(np.sqrt(2 * bounds[name].information / 40))
    assert 0 < bounds["trajectory_cmi"].information <= 40 * np.log(2)


def test_every_method_says_when_a_constant_would_do_as_well(tmp_path):
    generator = np.random.default_rng(0)
    labels = (generator.random(300) < 0.2).astype(int)
    data = write_table(tmp_path / "rows.csv", generator.normal(size=(300, 2)), labels)
    short = {"sgld.steps": 2, "pacbayes": {"hidden": [], "steps": 2, "prior_steps": 2}}
    config = load_config(QUIET, data, short)
    targets = prepare(config).split.train.targets
    for part in run_comparison(config, tmp_path / "out"):
        result = part.result()
        assert result["commonest_class_error"] == pytest.approx(targets.mean())
        assert sum("commonest class" in note for note in result["notes"]) == 1
