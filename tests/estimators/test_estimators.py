"""The estimators, as a user of scikit-learn meets them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold

from itgen import InputError
from itgen.config.loading import load_config
from itgen.estimators import PacBayesClassifier, SGLDClassifier, SGLDRegressor
from itgen.methods import Langevin
from itgen.runs.fit import fit, prepare_arrays

QUICK = {"sgld": {"steps": 15, "folds": 4}, "pacbayes": {"steps": 10, "prior_steps": 30}}


def customers(count, seed=0):
    generator = np.random.default_rng(seed)
    ages, plans = generator.uniform(18, 80, count), generator.choice(["<a>", "b", "c"], count)
    spent = 1000 + 10 * ages + 300 * (plans == "b") + 30 * generator.normal(size=count)
    frame = pd.DataFrame({"age": ages, "plan": plans})
    return frame.mask(generator.random(frame.shape) < 0.03), spent


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SGLDClassifier, PacBayesClassifier])
def test_a_frame_with_text_and_gaps_is_certified_without_a_test_split(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (frame, spent), (new, new_spent) = customers(800), customers(4000, seed=1)
    labels, new_labels = (np.where(x > 1700, "<high>", "low") for x in (spent, new_spent))
    model = clone(kind(hidden=(), claims=["recall/<high>"], config=QUICK)).fit(frame, labels)
    assert type(model.certificate_) is float and list(model.classes_) == ["<high>", "low"]
    assert 1 - model.score(new, new_labels) < model.certificate_ < 0.3
    assert "715 to train on, 0 to test, 85 reserved" in model.summary_
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.predict(new[["plan", "age"]]) == model.predict(new)).all()
    shown = model.report_._repr_html_()
    assert "recall/&lt;high&gt;" in shown and "<high>" not in shown
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_settings_are_those_of_the_command():
    (frame, spent), config = customers(300), load_config(QUICK, {"seed": 3, "delta": 0.1})
    expected = fit(Langevin, config, prepare_arrays(config, frame, spent > 1600, test=False))
    model = SGLDClassifier(random_state=3, config=QUICK | {"delta": 0.1}).fit(frame, spent > 1600)
    assert model.certificate_ == expected.result.certificate.risk
    assert (model.classes_[model.predict_proba(frame).argmax(1)] == model.predict(frame)).all()
    assert model.predict(frame).dtype == bool


def test_a_regressor_certifies_groups_in_the_units_of_its_target():
    (frame, spent), (new, new_spent) = customers(1200), customers(4000, seed=1)
    model = SGLDRegressor(cap=300, config=QUICK).fit(frame, spent, groups=np.arange(1200) // 2)
    truth = np.abs(model.predict(new) - new_spent).clip(max=300).mean()
    assert truth < model.certificate_ < 130 and model.cap_ == 300
    assert model.report_.grouped and model.report_.n < 600
    assert "Always predicting" in str(model.report_)


def test_single_rows_get_fresh_draws_and_the_vote_its_own_certificate():
    generator = np.random.default_rng(0)
    inputs, labels = generator.normal(size=(100, 2)), generator.integers(2, size=100)
    config = {"pacbayes": {"steps": 1, "prior_fraction": 0.0, "lr": 1e-6}}
    model = PacBayesClassifier(hidden=(), config=config).fit(inputs, labels)
    assert len({model.predict(inputs[:1])[0] for _ in range(30)}) == 2
    voting = clone(model).set_params(vote=True).fit(inputs, labels)
    assert voting.certificate_ == voting.report_.bounds["vote"].risk > model.certificate_
    with pytest.raises(InputError, match="not of the vote"):
        voting.set_params(claims=["recall"]).fit(inputs, labels)


def test_labels_that_are_read_as_one_class_are_warned_of():
    inputs = np.random.default_rng(0).normal(size=(200, 2))
    labels = np.where(inputs[:, 0] > 0, "B", np.where(inputs[:, 1] > 0, "A", "A."))
    with pytest.warns(UserWarning, match="only in their spelling"):
        assert SGLDClassifier(config={"sgld.steps": 1}).fit(inputs, labels).report_.warnings


@pytest.mark.parametrize(("columns", "warned"), [(40, True), (3, False)])
def test_a_dropped_id_hides_no_copies_among_many_coarse_columns(columns, warned):
    answers = np.random.default_rng(0).integers(5, size=(30, columns)).repeat(10, 0)
    table = pd.DataFrame(answers).add_prefix("q").assign(id=np.arange(300))
    split = prepare_arrays(load_config({"data.drop": ["id"]}), table, answers[:, 0] > 1).split
    assert any("too fine to agree by chance" in text for text in split.warnings) == warned


@pytest.mark.slow
def test_groups_that_a_search_keeps_to_itself_are_warned_of():
    inputs = np.random.default_rng(0).normal(size=(200, 2))
    search = GridSearchCV(SGLDClassifier(config={"sgld.steps": 1}), {}, cv=GroupKFold(2))
    with pytest.warns(UserWarning, match="only to its splitter"):
        search.fit(inputs, inputs[:, 0] > 0, groups=np.arange(200) // 5)
    assert search.best_estimator_.report_.warnings
