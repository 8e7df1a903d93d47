"""Classifiers that certify themselves as they are fitted."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from itgen.data.readers.memory import original_labels
from itgen.data.text import value_key
from itgen.errors import InputError, warn
from itgen.estimators.base import CertifiedEstimator, network_settings
from itgen.methods import Langevin, PacBayes
from itgen.methods.problem import Prepared
from itgen.runs.predictor import Predictor
from itgen.tasks.classification import Classification

# So many different rows all but never come again in the same order, unless they are the same rows.
_UNREPEATABLE_ROWS = 16


class _Classifier(ClassifierMixin, CertifiedEstimator):
    claims: Sequence[str] | None
    class_weight: Any
    classes: Any

    def _settings(self) -> dict[str, Any]:
        weights = self.class_weight
        if isinstance(weights, Mapping):
            weights = {str(label): weight for label, weight in weights.items()}
        return {
            "task.kind": "classification",
            "task.claims": self.claims,
            "task.class_weights": weights,
            "data.classes": None if self.classes is None else np.asarray(self.classes).tolist(),
        }

    def _targets(self, targets: np.ndarray) -> np.ndarray:
        if targets.dtype.kind == "f":
            check_classification_targets(targets)
        return targets

    def _conclude(self, prepared: Prepared, targets: np.ndarray) -> None:
        # The model knows the classes that `classes` or the reserved rows gave it, and no others.
        known = original_labels(prepared.split.classes, targets)
        try:
            self.classes_ = np.unique(np.concatenate([known, targets]))
        except TypeError:
            raise InputError("y mixes text and numbers: make all its labels of one type") from None
        self._positions = np.searchsorted(self.classes_, known)
        spellings = Counter(value_key(str(label)) for label in self.classes_.tolist())
        others = np.setdiff1d(self.classes_, known).tolist()
        merged = [label for label in others if spellings[value_key(str(label))] > 1]
        if merged:
            message = (
                f"The labels {merged[:5]} differ from others only in their spelling, and were read "
                "as those. The certificate takes them for one class, and `predict(X) != y` does "
                "not. Spell them alike, or list each in classes."
            )
            self.report_ = replace(self.report_, warnings=(*self.report_.warnings, warn(message)))


class _Probabilities(Classification):
    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.double().softmax(1)


class _ProbabilityPredictor(Predictor):
    def _load_task(self, stored: Mapping[str, Any]) -> Classification:
        return _Probabilities(stored["classes"])


class SGLDClassifier(_Classifier):
    """A classifier trained with SGLD, with the defaults and the certificate of `itgen train`.

    Args:
        hidden: the widths of hidden layers; by default the model is linear.
        claims: what to certify beside the error, as `task.claims`.
        class_weight: `balanced`, which follows the reserved rows, or a weight for each label.
        classes: the labels, as `data.classes`. Give them if the reserved rows may miss a rare one.
        delta: the chance that the certificate or a claim may fail.
        candidates: the number of settings that this one is chosen from, as in a grid search.
        random_state: the seed of the reserved rows, the folds and the noise.
        config: any other config keys, as a dict such as `{"sgld.steps": 200}` or a YAML file.

    Attributes:
        certificate_: with probability 1 − `delta`, the error on new rows is at most this.
        report_: every bound and claim, with its conditions and any warnings.
        summary_: how each column was read.
        classes_: the labels, sorted.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(300, 2))
        >>> y = np.where(X[:, 0] > 0, "yes", "no")
        >>> model = itgen.estimators.SGLDClassifier(config={"sgld.steps": 3}).fit(X, y)
        >>> model.certificate_ < 0.5
        True
        >>> model.predict([[2.0, 0.0]]).tolist(), model.predict_proba(X).shape
        (['yes'], (300, 2))
    """

    _method = Langevin

    def __init__(
        self,
        *,
        hidden: Sequence[int] | None = None,
        claims: Sequence[str] | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        classes: Any = None,
        delta: float = 0.05,
        candidates: int = 1,
        random_state: Any = 0,
        config: Any = None,
    ) -> None:
        self.hidden, self.claims, self.class_weight = hidden, claims, class_weight
        self.classes, self.delta, self.candidates = classes, delta, candidates
        self.random_state, self.config = random_state, config

    def predict(self, X: Any) -> np.ndarray:
        """Predict with the certified model.

        Args:
            X: an array or a data frame with the columns that `fit` was given.

        Returns:
            The label of each row.
        """
        positions = self._predictions(X)
        return self.classes_[self._positions[positions]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The network's probability of each class. Only `predict` is certified.

        Args:
            X: an array or a data frame with the columns that `fit` was given.

        Returns:
            An array with a row for each row of `X`, and a column for each of `classes_`.
        """
        known = self._predictions(X, _ProbabilityPredictor)
        chances = np.zeros((len(known), len(self.classes_)))
        chances[:, self._positions] = known
        return chances

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | network_settings(self.hidden)


class PacBayesClassifier(_Classifier):
    """A PAC-Bayes posterior, with the defaults and the certificate of `itgen pacbayes`.

    Each row is predicted by a classifier of its own, drawn from the posterior, since that is what
    the certificate speaks of. The attributes are those of `SGLDClassifier`.

    Args:
        hidden: the widths of the sign layers; `()` is linear, and None is the command's default.
        vote: predict with the posterior's majority vote instead. `certificate_` is then the vote's,
            which is twice as large.
        claims: what to certify beside the error, as `task.claims`.
        class_weight: `balanced`, which follows the reserved rows, or a weight for each label.
        classes: the labels, as `data.classes`. Give them if the reserved rows may miss a rare one.
        delta: the chance that the certificate or a claim may fail.
        candidates: the number of settings that this one is chosen from, as in a grid search.
        random_state: the seed of the split, the prior and the training.
        config: any other config keys, as a dict such as `{"pacbayes.steps": 200}` or a YAML file.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(300, 2))
        >>> short = {"pacbayes.steps": 3, "pacbayes.prior_steps": 3}
        >>> model = itgen.estimators.PacBayesClassifier(hidden=(), config=short).fit(X, X[:, 0] > 0)
        >>> model.certificate_ < 1, model.predict(X).shape
        (True, (300,))
    """

    _method = PacBayes

    def __init__(
        self,
        *,
        hidden: Sequence[int] | None = None,
        vote: bool = False,
        claims: Sequence[str] | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        classes: Any = None,
        delta: float = 0.05,
        candidates: int = 1,
        random_state: Any = 0,
        config: Any = None,
    ) -> None:
        self.hidden, self.vote, self.claims = hidden, vote, claims
        self.class_weight, self.classes, self.delta = class_weight, classes, delta
        self.candidates, self.random_state, self.config = candidates, random_state, config

    def predict(self, X: Any) -> np.ndarray:
        """Predict with a classifier drawn afresh for each row, or with the vote.

        The same `X` gives the same labels again, unless it has fewer than 16 different rows. Fixed
        draws for so few would add up to one fixed classifier, which is not certified.

        Args:
            X: an array or a data frame with the columns that `fit` was given.

        Returns:
            The label of each row.
        """
        rows = self._encoded(X, self._predictor())
        seed = None
        # The bytes of rows with text would only be addresses.
        plain = (
            np.array([hashlib.sha256(repr(x).encode()).digest() for x in rows.tolist()])
            if rows.dtype == object
            else rows
        )
        if len({row.tobytes() for row in plain[:4096]}) >= _UNREPEATABLE_ROWS:
            content = hashlib.sha256(np.ascontiguousarray(plain).data).digest()
            seed = self._fit.config.seed + int.from_bytes(content[:16])
        positions = self._predictor(vote=self._votes, seed=seed).predict_encoded(rows, check=False)
        return self.classes_[self._positions[positions]]

    def _settings(self) -> dict[str, Any]:
        hidden = None if self.hidden is None else np.atleast_1d(self.hidden).tolist()
        return super()._settings() | {"pacbayes.hidden": hidden}

    def _config(self) -> Any:
        config = super()._config()
        if self.vote and set(config.task.claims) - {"error"}:
            raise InputError("claims speak of a drawn classifier, not of the vote: drop either")
        return config

    def _certified(self) -> str:
        return "vote" if self.vote else "certificate"

    def _conclude(self, prepared: Prepared, targets: np.ndarray) -> None:
        super()._conclude(prepared, targets)
        self._votes = bool(self.vote)  # `certificate_` is for this, whatever is set later.
