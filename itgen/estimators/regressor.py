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

    The certificate bounds the mean of min(|prediction − y|, cap) on new rows, in the units of y.
    The other arguments and attributes are those of `SGLDClassifier`.

    Args:
        hidden: the widths of hidden layers; by default the model is linear.
        cap: on each absolute error; by default from the reserved rows. Don't take it from `y`.

    Attributes:
        cap_: the cap that `certificate_` speaks of.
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
        """A number for each row, in the units of y."""
        return self._predictions(X)

    def _settings(self) -> dict[str, Any]:
        return {"task.kind": "regression", "task.cap": self.cap} | network_settings(self.hidden)

    def _targets(self, targets: np.ndarray) -> np.ndarray:
        return check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")

    def _conclude(self, prepared: Prepared, targets: np.ndarray) -> None:
        self.cap_ = prepared.facts.worst
        notes = (prepared.facts.on_constant, *self.report_.notes)
        self.report_ = dataclasses.replace(self.report_, notes=notes)
