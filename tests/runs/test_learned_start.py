import csv

import numpy as np
import pytest

from itgen import InputError
from itgen.methods import Langevin, PacBayes
from itgen.runs import load_config, run_sgld
from itgen.runs.fit import fit, prepare_arrays
from itgen.runs.prepare import prepare
from itgen.studies import plan_training, run_gap

START = {"sgld.start_fraction": 0.5, "model.epochs": 3, "trainer.progress": False}


def test_the_start_and_a_prior_learn_from_the_same_rows(rows):
    config = load_config(rows, START, {"pacbayes.prior_fraction": 0.5})
    problem = prepare(config).problem
    start, prior = (set(method(config, problem).seen) for method in (Langevin, PacBayes))
    assert start == prior
    assert len(start) == round(problem.n / 2)


@pytest.mark.slow
def test_a_start_that_memorizes_coins_certifies_nothing():
    generator = np.random.default_rng(0)
    inputs, coins = generator.normal(size=(500, 400)), generator.integers(2, size=500)
    config = load_config(START, {"model.epochs": 30, "sgld.steps": 5, "sgld.precondition": "kfac"})
    prepared = prepare_arrays(config, inputs, coins)
    result = fit(Langevin, config, prepared).result
    assert result.n + result.prior_rows == prepared.problem.n
    assert result.certificate.risk > 0.5
    assert not result.warnings


def test_the_start_takes_whole_groups():
    generator = np.random.default_rng(0)
    inputs, groups = generator.normal(size=(400, 5)), generator.integers(120, size=400)
    config = load_config(START, {"sgld.steps": 2})
    problem = prepare_arrays(config, inputs, inputs[:, 0] > 0, groups=groups).problem
    training = Langevin(config, problem)
    seen = np.isin(problem.train.ids, training.seen)
    own, others = (set(problem.train.groups[part]) for part in (seen, ~seen))
    assert own.isdisjoint(others)
    assert training.information().n == len(others) == problem.n - round(problem.n / 2)


@pytest.mark.slow
def test_a_run_resumes_plans_and_names_only_certified_rows(rows, tmp_path):
    settings = {"sgld.precondition": "kfac", "sgld.lr": 1, "sgld.noise_std": 0.05}
    config = load_config(rows, START, settings)
    whole = run_sgld(config, tmp_path / "whole").result()
    run_sgld(load_config(config, {"sgld.steps": 2}), tmp_path / "parts")
    resumed = run_sgld(config, tmp_path / "parts", resume=True).result()
    assert resumed["bounds"]["folds"] == whole["bounds"]["folds"]
    planned = plan_training(config).report
    assert planned.n == whole["n"]
    information = whole["bounds"]["per_example"]["information"]
    assert planned.bounds["per_example"].information == pytest.approx(information)

    prepared = prepare(config)
    seen = np.isin(prepared.split.train.ids, Langevin(config, prepared.problem).seen)
    with (tmp_path / "whole" / "memorized.csv").open() as file:
        named = {int(line["row"]) for line in csv.DictReader(file)}
    assert named == set(prepared.split.train_lines[~seen])


@pytest.mark.slow
def test_a_study_takes_the_start_as_given(rows, tmp_path):
    study = run_gap(load_config(rows, START, {"data.train_size": 80}), tmp_path / "gap")
    assert study.n == 40
    assert any("learned once, on 40 rows" in note for note in study.notes)


def test_a_share_that_leaves_no_rows_is_refused(rows):
    config = load_config(rows, {"sgld.start_fraction": 0.999})
    with pytest.raises(InputError, match="start_fraction"):
        Langevin(config, prepare(config).problem)


def test_a_few_copies_of_the_starts_rows_are_warned_of():
    inputs = np.random.default_rng(0).normal(size=(500, 5))
    inputs[:20] = inputs[20:40]
    config = load_config(START, {"sgld.steps": 1})
    prepared = prepare_arrays(config, inputs, inputs[:, 0] > 0)
    assert not prepared.split.warnings
    with pytest.warns(UserWarning, match="equal a row that trained the start"):
        assert fit(Langevin, config, prepared).result.warnings
