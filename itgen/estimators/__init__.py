"""Certified models with scikit-learn's interface, and the held-out bound for any other model."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.estimators.classifiers import PacBayesClassifier, SGLDClassifier
    from itgen.estimators.regressor import SGLDRegressor

__all__ = ["PacBayesClassifier", "SGLDClassifier", "SGLDRegressor"]

__getattr__ = lazy_exports(
    __name__,
    {".classifiers": ["PacBayesClassifier", "SGLDClassifier"], ".regressor": ["SGLDRegressor"]},
)
