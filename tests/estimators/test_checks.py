"""scikit-learn's own checks of an estimator, on runs of a few steps."""

import re

import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator

from itgen.estimators import PacBayesClassifier, SGLDClassifier, SGLDRegressor

pytestmark = pytest.mark.slow

SGLD = {"sgld": {"steps": 8, "folds": 2, "leave_one_out": False}}
PAC_BAYES = {"pacbayes": {"steps": 2, "prior_steps": 40}}
ESTIMATORS = [
    SGLDClassifier(config=SGLD),
    # The checks compare predictions to 1e-7, which is finer than float32.
    SGLDRegressor(config=SGLD | {"trainer.precision": 64}),
    PacBayesClassifier(hidden=(), config=PAC_BAYES),
]

ONE_RESERVED_CLASS = (
    "Its 5 reserved rows show a single class. No other row may shape the model, so itgen asks "
    "for `classes`."
)
RANDOM = "It compares predictions of a few rows, each of which draws a classifier afresh."
# The checks that fail, and why they must.
EXCEPTIONS = {
    SGLDClassifier: {
        "check_classifiers_classes": ONE_RESERVED_CLASS,
        "check_class_weight_classifiers": "It wants one class predicted on 87% of the rows. Under "
        "the noise that 50 training rows need, it is about 80%.",
    },
    SGLDRegressor: {},
    PacBayesClassifier: {
        "check_classifiers_classes": ONE_RESERVED_CLASS,
        "check_classifier_data_not_an_array": RANDOM,
        "check_methods_sample_order_invariance": RANDOM,
        "check_methods_subset_invariance": RANDOM,
    },
}
# These fit once for each sparse format or array library. check_estimator_sparse_tag does run.
SLOW = "sparse_array|sparse_matrix|array_api"
# How the inputs are read is shared too, so only the first estimator gets the checks of that.
OWN = "classif|regress|class_weight|supervised|pickle|invariance|idempotent|init|param|clon"


def cases():
    for estimator in ESTIMATORS:
        for instance, check in estimator_checks_generator(estimator):
            kind, name = type(estimator), check.func.__name__
            wanted = estimator is ESTIMATORS[0] or re.search(OWN, name)
            if wanted and name not in EXCEPTIONS[kind] and not re.search(SLOW, name):
                yield pytest.param(instance, check, id=f"{kind.__name__}-{name}")


@pytest.mark.filterwarnings("ignore::itgen.errors.ItgenWarning")  # The checks' rows repeat.
@pytest.mark.parametrize(("estimator", "check"), list(cases()))
@pytest.mark.long
def test_check(estimator, check):
    check(estimator)
