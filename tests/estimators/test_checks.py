"""scikit-learn's own checks of an estimator, on runs of a few steps."""

import warnings

import pytest
from sklearn.utils.estimator_checks import check_estimator

from itgen.estimators import PacBayesClassifier, SGLDClassifier, SGLDRegressor

SGLD = {"sgld": {"steps": 8, "folds": 2, "leave_one_out": False}}
PAC_BAYES = {"pacbayes": {"steps": 2, "prior_steps": 10}}

ANY_CLASSIFIER = {
    "check_classifiers_classes": "Its 20 rows leave 5 reserved ones, which show a single class. "
    "No other row may shape the model, so itgen asks for `classes`.",
}
EXCEPTIONS = {
    SGLDClassifier: ANY_CLASSIFIER,
    SGLDRegressor: {},
    PacBayesClassifier: ANY_CLASSIFIER,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        SGLDClassifier(config=SGLD),
        SGLDRegressor(config=SGLD),
        PacBayesClassifier(hidden=(), config=PAC_BAYES),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_only_the_listed_checks_fail(estimator):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The checks' rows repeat, which itgen warns of.
        results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {x["check_name"]: x["exception"] for x in results if x["status"] == "failed"}
    assert len(results) > 40
    assert not {name: x for name, x in failed.items() if name not in EXCEPTIONS[type(estimator)]}
