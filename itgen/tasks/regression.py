"""A number: judged by min(|error|, cap) in the target's units, since a bound needs a range."""

import functools

# The network sees targets of this mean distance from their median, under a loss with the slope and
# the curvature of a cross-entropy. The default settings of a classifier then suit it too.
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from itgen.config.task import TaskConfig
from itgen.core.evaluated_loss import EvaluatedLoss
from itgen.data import Rows, Split
from itgen.errors import InputError
from itgen.tasks.task import Task, TaskFacts, row_shares

_SPREAD, _BEND = 2.0, 2.0
# The default cap is the error that the constant stays below on this share of the reserved rows.
_CAP_QUANTILE = 0.95
_LARGEST_ENCODED = 1e30


class Regression(Task):
    """The prediction is `centre` + `scale` times the network's output."""

    kind, counts_errors = "regression", False
    outputs = 1

    def __init__(self, *, centre: float, scale: float, cap: float) -> None:
        self.centre, self.scale, self.cap = centre, scale, cap
        self.loss = functools.partial(F.smooth_l1_loss, beta=_BEND)
        capped = functools.partial(_capped_error, scale=scale, cap=cap)
        self.evaluated_loss = EvaluatedLoss(capped, low=0, high=cap)

    @classmethod
    def fit(cls, config: TaskConfig, classes: Sequence[str], reserved: Rows) -> "Regression":
        for key, asked in (
            ("claims", set(config.claims) - {"error"}),
            ("class_weights", config.class_weights),
        ):
            if asked:
                raise InputError(
                    f"task.{key} speaks of classes, and the target was read as a number: remove "
                    "it, or set task.kind=classification"
                )
        targets = reserved.targets
        centre = float(np.median(targets)) if len(targets) else 0.0
        distances = np.abs(targets - centre)
        if (cap := config.cap) is None:
            cap = _default_cap(distances)
        # Capped, so that one absurd target does not flatten all the others.
        limit = max(cap, np.quantile(distances, _CAP_QUANTILE)) if distances.any() else 0
        spread = float(distances.clip(max=limit).mean()) if limit else cap / 4
        return cls(centre=centre, scale=spread / _SPREAD, cap=float(cap))

    def encode(self, targets: np.ndarray) -> np.ndarray:
        # In float64, before single precision could round a large offset's digits away.
        with np.errstate(over="ignore"):
            scaled = (targets[:, None] - self.centre) / self.scale
        return scaled.clip(-_LARGEST_ENCODED, _LARGEST_ENCODED)

    def decode(self, outputs: Tensor) -> Tensor:
        return self.centre + self.scale * outputs[:, 0].double()

    def original(self, predictions: np.ndarray) -> list[float]:
        return predictions.astype(np.float64).tolist()

    def facts(self, split: Split) -> TaskFacts:
        def constant_error(rows: Rows) -> float | None:
            errors = np.abs(rows.targets - self.centre).clip(max=self.cap)
            return float(np.average(errors, weights=row_shares(rows))) if len(rows) else None

        return TaskFacts(
            kind=self.kind,
            grouped=split.train.groups is not None,
            cap=self.cap,
            constant=self.centre,
            constant_train_error=constant_error(split.train),
            constant_test_error=constant_error(split.test),
        )

    def to_state(self) -> dict[str, Any]:
        target = {"centre": self.centre, "scale": self.scale, "cap": self.cap}
        return {"task": self.kind, "classes": [], "target": target}

    @classmethod
    def from_state(cls, stored: Mapping[str, Any]) -> "Regression":
        return cls(**stored["target"])


def _capped_error(outputs: Tensor, targets: Tensor, *, scale: float, cap: float) -> Tensor:
    errors = (outputs.double() - targets.double()).abs()[:, 0] * scale
    return errors.nan_to_num(cap).clamp(max=cap)


def _default_cap(distances: np.ndarray) -> float:
    if not distances.any():
        raise InputError(
            f"the {len(distances):,} reserved rows all have the same target, so they suggest no "
            "cap on the error: set task.cap, or raise data.reserved"
        )
    # Where nearly all targets are equal, as with rare insurance claims, the others set the scale.
    wide = np.quantile(distances, _CAP_QUANTILE) or np.median(distances[distances > 0])
    return float(Context(2, ROUND_CEILING).plus(Decimal(repr(float(wide)))))
