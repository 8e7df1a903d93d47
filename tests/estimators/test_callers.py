"""Estimators inside scikit-learn's pipelines and searches."""

import warnings

import numpy as np
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import StackingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    PolynomialFeatures,
    StandardScaler,
)
from sklearn.semi_supervised import SelfTrainingClassifier
from torch import nn

from itgen import InputError
from itgen.data import DataConfig, load_split
from itgen.estimators import PacBayesClassifier, SGLDClassifier, SGLDRegressor
from itgen.estimators.mixing import mixing_step

X = np.random.default_rng(0).normal(size=(120, 3))
Y = (X[:, 0] > 0).astype(int)
QUICK = {"sgld.steps": 1, "pacbayes.steps": 1, "pacbayes.prior_steps": 1}


class Doubling(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X


class Centring(Doubling):
    def fit(self, X, y=None):
        self.mean = X.mean(0)
        return self


class Filling(Doubling):
    def __init__(self, held):
        self.held = held

    def fit(self, X, y=None):
        if isinstance(self.held, dict):
            self.held["mean"] = X.mean(0)
        elif isinstance(self.held, list):
            self.held[0].fit(X, y)
        else:
            self.held.bias.data += X.mean()
        return self


class Picking(Doubling):
    def __init__(self, columns):
        self.columns = columns

    def fit(self, X, y=None):
        self.columns.append(int(X.std(0).argmax()))
        return self


class Checking(Doubling):
    def __init__(self, columns):
        self.columns = columns

    def fit(self, X, y=None):
        assert max(self.columns) < X.shape[1]
        return self


class Defaulting(Doubling):
    def __init__(self, centre=None):
        self.centre = centre

    def fit(self, X, y=None):
        self.centre = self.centre or float(X.mean())
        return self


class Pretrained(Doubling):
    def __init__(self):
        self.network = nn.Linear(3, 3)


class Lags(Doubling):
    def __init__(self, steps=2):
        self.steps = steps


class Composite(Lags):
    def fit(self, X, y=None):
        self.fitted_ = [clone(step).fit(X, y) for _, step in self.steps]
        return self


def alarms(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return [str(x.message) for x in caught if "DOES NOT HOLD" in str(x.message)]


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([Normalizer(), SelectKBest(k=2)], "SelectKBest"),
        ([make_column_transformer((make_pipeline(StandardScaler()), [0]))], "StandardScaler"),
        ([Centring()], "Centring"),
        ([type("Normalizer", (Centring,), {})()], "Normalizer"),
        *(([Filling(held)], "Filling") for held in ({}, [GaussianNB()], nn.Linear(3, 3))),
        ([Composite([("scale", StandardScaler())])], "Composite"),
        ([Picking([])], "Picking"),
        ([Defaulting()], "Defaulting"),
        ([Pretrained(), Lags(), Checking([0, 1])], None),
        ([Doubling(), "passthrough", PolynomialFeatures(include_bias=False)], None),
        ([make_column_transformer((Normalizer(), [0, 1]), remainder="passthrough")], None),
        ([FrozenEstimator(StandardScaler().fit(np.eye(3)))], None),
    ],
)
def test_only_steps_that_learn_from_the_rows_are_warned_of(steps, named):
    pipeline = make_pipeline(*steps, SGLDClassifier(config=QUICK))
    found = alarms(pipeline.fit, X, Y)
    assert [f"estimator, {named} had" in text for text in found] == [True] * bool(named)
    assert set(found) <= set(pipeline[-1].report_.warnings)


def test_wrappers_that_label_the_rows_or_change_the_rule_are_warned_of():
    own = SelfTrainingClassifier(SGLDClassifier(config=QUICK), max_iter=1)
    assert "labels the rows" in alarms(own.fit, X, np.where(np.arange(120) < 100, Y, -1))[0]
    with pytest.warns(UserWarning, match="FixedThresholdClassifier predicts by a rule"):
        FixedThresholdClassifier(SGLDClassifier(config=QUICK), threshold=0.9).fit(X, Y)


def test_a_fitted_target_and_a_stack_are_such_steps():
    scaled = TransformedTargetRegressor(SGLDRegressor(config=QUICK), transformer=StandardScaler())
    stack = StackingClassifier([("first", GaussianNB())], SGLDClassifier(config=QUICK), cv=2)
    assert "StandardScaler" in alarms(scaled.fit, X, X[:, 0])[0]
    assert "GaussianNB" in alarms(stack.fit, X, Y)[0]


@pytest.mark.slow
@pytest.mark.parametrize("paid", [1, 2])
def test_a_search_must_be_paid_for(paid):
    model = SGLDClassifier(config=QUICK, candidates=paid)
    search = GridSearchCV(model, {"random_state": [0, 1]}, cv=2)
    found = alarms(search.fit, X, Y)
    assert ["candidates=2" in text for text in found] == [True] * (paid == 1)
    assert set(found) <= set(search.best_estimator_.report_.warnings)
    assert not alarms(cross_val_score, model, X, Y, cv=2)


@pytest.mark.parametrize("kind", [SGLDClassifier, PacBayesClassifier])
def test_classes_and_spellings_may_be_given_for_data_in_memory(kind):
    config = QUICK | {"data.missing": [-999], "data.decimal": "point"}
    model = kind(hidden=(), classes=[10, 2, 7], config=config).fit(X, 8 * Y + 2)
    assert model.classes_.tolist() == [2, 7, 10] and set(model.predict(X)) <= {2, 7, 10}
    with pytest.raises(InputError, match="applies to your own file"):
        load_split(DataConfig(classes=[0, 1]), seed=0)


def test_a_stack_is_seen_through_a_wrapper():
    last = make_pipeline(SGLDClassifier(config=QUICK))
    stack = StackingClassifier([("first", GaussianNB())], last, cv=2)
    assert "GaussianNB had been fitted" in alarms(stack.fit, X, Y)[0]


def test_columns_that_a_function_picks_are_warned_of():
    step = make_column_transformer(("passthrough", lambda x: x.std(0) > x.std(0).min()))
    pipeline = make_pipeline(step, SGLDClassifier(config=QUICK))
    assert "by a function" in alarms(pipeline.fit, X, Y)[0]


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda x: x - x.mean(0), True),
        (lambda x: x.argsort(0).argsort(0), True),
        (lambda x: np.where(x > 1, np.median(x, 0), x), True),
        (lambda x: x - x.mean(1, keepdims=True), False),
        (lambda x: np.multiply(x, 2, out=x), False),
        (lambda x: np.where(x > 0, "up", "down"), False),
        (lambda x: x + np.random.default_rng().normal(size=x.shape), False),
    ],
)
def test_a_step_with_statistics_over_the_rows_of_a_call_is_warned_of(function, mixes):
    step = make_column_transformer((FunctionTransformer(function), [0, 1]))
    found = alarms(make_pipeline(Doubling(), step, SGLDClassifier(config=QUICK)).fit, X, Y)
    assert ["ColumnTransformer gives a row other" in text for text in found] == [True] * mixes


def test_a_count_over_rare_keys_is_found_among_all_rows():
    def counted(x):
        _, codes, counts = np.unique(x[:, 0], return_inverse=True, return_counts=True)
        return counts[codes, None]

    keys = np.arange(400_000)[:, None] // 2
    step = FunctionTransformer(counted)
    assert mixing_step(make_pipeline(step, SGLDClassifier()), keys) is step
