"""What the estimators share: a run of the commands, in memory, with no test rows."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from itgen.config.loading import load_config
from itgen.config.schema import Config
from itgen.data.frames import check_column_order, columns_of, forgotten_groups, index_of, misaligned
from itgen.errors import InputError, warn
from itgen.estimators.callers import caller_warnings
from itgen.estimators.repeats import mark_of
from itgen.methods import Method
from itgen.methods.problem import Prepared
from itgen.runs.fit import fit, prepare_arrays
from itgen.runs.predictor import Predictor

_FILES = ("name", "root", "path", "test_path", "target")


class CertifiedEstimator(BaseEstimator):
    """A subclass names its method, and turns its own arguments into config keys."""

    _method: ClassVar[type[Method]]
    delta: float
    candidates: int
    random_state: Any
    config: Any

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train, and certify on the same rows.

        A few rows are reserved at random for the preprocessing and the default settings. All others
        are trained on, and none is kept for a test.

        Args:
            X: an array or a data frame, as it was collected. It may hold text and missing values. A
                step that was fitted on these rows, such as a scaler earlier in a `Pipeline`, makes
                the certificate false.
            y: the target of each row.
            groups: each row's group, where rows belong together as a patient's visits do.

        Returns:
            The estimator itself, now with `certificate_` and `report_`.
        """
        config, inputs = self._config(), _checked(X, at_least=4)
        doubts = caller_warnings(self, config, grouped=groups is not None)
        doubts += misaligned(X, {"y": index_of(y), "groups": index_of(groups)})
        if groups is None and config.data.group is None:
            doubts += forgotten_groups(X, in_columns=False)  # Loading looks at the columns.
        found = [*map(warn, doubts)]
        self._trained_rows = mark_of(X)
        self._numbered_columns = None if inputs is X else columns_of(X)
        self._note_columns(inputs, y)
        targets = self._targets(column_or_1d(np.asarray(y), warn=True))
        with_test = config.data.test_size is not None
        prepared = prepare_arrays(config, inputs, targets, groups=groups, test=with_test)
        fitted = fit(self._method, config, prepared)
        report = fitted.result.report
        self._fit, self.report_ = fitted, replace(report, warnings=(*report.warnings, *found))
        self.summary_ = prepared.split.summary
        certificate = fitted.result.bounds.get(self._certified())
        risk = None if certificate is None else certificate.risk
        self.certificate_ = float(fitted.result.task.worst if risk is None else risk)
        self._conclude(prepared, targets)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.string = inputs.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The estimator's own arguments as config keys; None leaves a key as it is."""

    @abstractmethod
    def _targets(self, targets: np.ndarray) -> np.ndarray:
        """Refuse targets of another task."""

    @abstractmethod
    def _conclude(self, prepared: Prepared, targets: np.ndarray) -> None:
        """Set the fitted attributes of this task."""

    def _certified(self) -> str:
        """The bound that speaks of `predict`."""
        return "certificate"

    def _config(self) -> Config:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        own = self._settings()
        shared = {"seed": int(seed), "delta": self.delta, "candidates": self.candidates}
        # What an argument leaves at its default, `config` may set.
        defaults = {key: x for key, x in shared.items() if x == getattr(Config(), key)}
        chosen = {
            key: x for key, x in (shared | own).items() if x is not None and key not in defaults
        }
        config = load_config(*[self.config] * (self.config is not None), chosen)
        if named := [key for key in _FILES if getattr(config.data, key) is not None]:
            raise InputError(f"an estimator gets its data from fit: remove data.{named[0]}")
        return config

    def _note_columns(self, inputs: Any, y: Any) -> None:
        named = isinstance(inputs, Mapping)  # scikit-learn knows no dict of columns.
        validate_data(
            self, np.zeros((1, len(inputs))) if named else inputs, y, skip_check_array=True
        )
        if named:
            self.feature_names_in_ = np.array(list(map(str, inputs)), object)

    def _encoded(self, X: Any, predictor: Predictor) -> np.ndarray:
        inputs = _checked(X, at_least=1)
        check_column_order(self._numbered_columns, X)
        for message in misaligned(X, {}):
            warn(message)
        # The encoder finds a frame's columns by their names, and passes over any others.
        by_name = hasattr(inputs, "columns") and hasattr(self, "feature_names_in_")
        if not (by_name or isinstance(inputs, Mapping)):
            validate_data(self, inputs, reset=False, skip_check_array=True)
        return predictor.encoder.encode(inputs)

    def _predictor(self, kind: type[Predictor] = Predictor, **options: Any) -> Predictor:
        """Built for each call, so that an estimator holds only plain values and tensors."""
        check_is_fitted(self)
        return kind(self._fit, factory=self._fit.config.model.factory, **options)

    def _predictions(self, X: Any, kind: type[Predictor] = Predictor) -> np.ndarray:
        predictor = self._predictor(kind)
        return predictor.predict_encoded(self._encoded(X, predictor), check=False)


def network_settings(hidden: Any) -> dict[str, Any]:
    """The `model` keys for an estimator's `hidden`."""
    if hidden is None:
        return {}
    widths = np.atleast_1d(hidden).tolist()
    return {"model.kind": "mlp", "model.hidden": widths} if widths else {"model.kind": "linear"}


def _checked(X: Any, *, at_least: int) -> Any:
    """Arrays of numbers get scikit-learn's checks and messages. itgen reads all else itself."""
    if sparse.issparse(X):
        X = X.toarray()
    if hasattr(X, "iloc") and X.ndim == 2 and not any(isinstance(name, str) for name in X.columns):
        X = np.asarray(X)  # Columns that are only numbered are known by their places.
    if isinstance(X, list) and X and all(isinstance(row, Mapping) for row in X):
        names = dict.fromkeys(name for row in X for name in row)
        return {name: [row.get(name) for row in X] for name in names}
    if hasattr(X, "columns") or isinstance(X, list | tuple | Mapping) or hasattr(X, "detach"):
        return X
    options = {"dtype": None, "allow_nd": True, "ensure_all_finite": False}
    return check_array(X, ensure_min_samples=at_least, **options)
