"""A regression model that certifies itself as it is fitted."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from itgen.estimators.base import CertifiedEstimator, network_settings
from itgen.methods import Langevin
from itgen.methods.problem import Prepared


class SGLDRegressor(RegressorMixin, CertifiedEstimator):
    """A regression model trained with SGLD, with the defaults and certificate of `itgen train`.

    The certificate bounds the mean of min(|prediction − y|, cap) on new rows, in the units of y. It
    has the attributes of `SGLDClassifier`, except `classes_`.

    Args:
        hidden: the widths of hidden layers; by default the model is linear.
        cap: the cap on each absolute error; by default from the reserved rows. Don't take it from
            `y`.
        delta: the chance that the certificate may fail.
        candidates: the number of settings that this one is chosen from, as in a grid search.
        random_state: the seed of the reserved rows, the folds and the noise.
        config: any other config keys, as a dict such as `{"sgld.steps": 200}` or a YAML file.

    Attributes:
        cap_: the cap that `certificate_` speaks of.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(300, 2))
        >>> model = itgen.estimators.SGLDRegressor(cap=3, config={"sgld.steps": 3}).fit(X, X[:, 0])
        >>> model.certificate_ < model.cap_, model.predict(X).shape
        (True, (300,))
    """

    _method = Langevin

    def __init__(
        self,
        *,
        hidden: Sequence[int] | None = None,
        cap: float | None = None,
        delta: float = 0.05,
        candidates: int = 1,
        random_state: Any = 0,
        config: Any = None,
    ) -> None:
        self.hidden, self.cap, self.delta = hidden, cap, delta
        self.candidates, self.random_state, self.config = candidates, random_state, config

    def predict(self, X: Any) -> np.ndarray:
        """Predict with the certified model.

        Args:
            X: an array or a data frame with the columns that `fit` was given.

        Returns:
            A number for each row, in the units of y.
        """
        return self._predictions(X)

    def _settings(self) -> dict[str, Any]:
        return {"task.kind": "regression", "task.cap": self.cap} | network_settings(self.hidden)

    def _targets(self, targets: np.ndarray) -> np.ndarray:
        return check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")

    def _conclude(self, prepared: Prepared, targets: np.ndarray) -> None:
        self.cap_ = prepared.facts.worst
        notes = (prepared.facts.on_constant, *self.report_.notes)
        self.report_ = dataclasses.replace(self.report_, notes=notes)
