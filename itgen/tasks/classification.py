"""One label of several: trained on the cross-entropy, and judged by the share of errors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from itgen.config.task import TaskConfig
from itgen.core.claims import spelled_out
from itgen.core.evaluated_loss import ZERO_ONE
from itgen.data import Rows, Split
from itgen.data.text import listed, value_key
from itgen.errors import InputError
from itgen.tasks.task import Task, TaskFacts, row_shares


class Classification(Task):
    kind, counts_errors = "classification", True
    evaluated_loss = ZERO_ONE

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.outputs = tuple(classes), len(classes)
        # A label that the reserved rows never showed is -1: always an error, and no gradient.
        self.loss = functools.partial(F.cross_entropy, ignore_index=-1)

    @classmethod
    def fit(cls, config: TaskConfig, classes: Sequence[str], reserved: Rows) -> "Classification":
        if config.cap is not None:
            raise InputError(
                "task.cap is for regression, and the target was read as classes: remove it, or "
                "set task.kind=regression"
            )
        task = cls(classes)
        task.claims = spelled_out([_as_spelled(claim, classes) for claim in config.claims], classes)
        if config.class_weights is not None:
            weights = _class_weights(config.class_weights, classes, reserved)
            task.class_weights = tuple((weights / weights.max()).tolist())
        return task

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def original(self, predictions: np.ndarray) -> list[str]:
        return [self.classes[position] for position in predictions]

    def facts(self, split: Split) -> TaskFacts:
        weights = self.class_weights
        return TaskFacts(
            grouped=split.train.groups is not None,
            claims=tuple(claim.name for claim in self.claims),
            class_weights=None
            if weights is None
            else dict(zip(self.classes, weights, strict=True)),
        )

    def commonest_class_error(self, rows: Rows) -> float:
        counts = np.bincount(rows.targets + 1, row_shares(rows))
        return float(1 - counts.max() / counts.sum())

    def to_state(self) -> dict[str, Any]:
        return {"classes": list(self.classes)}

    @classmethod
    def from_state(cls, stored: Mapping[str, Any]) -> "Classification":
        return cls(stored["classes"])


def _position(key: str, label: Any, classes: Sequence[str]) -> int:
    """A label may be written in any way that the data's reader takes for the same."""
    text = str(label)
    found = [k for k, name in enumerate(classes) if name == text]
    found = found or [k for k, name in enumerate(classes) if value_key(name) == value_key(text)]
    if len(found) != 1:
        raise InputError(f"{key} names the class {text!r}, but the classes are {listed(classes)}")
    return found[0]


def _as_spelled(claim: str, classes: Sequence[str]) -> str:
    kind, one, label = claim.partition("/")
    return f"{kind}/{classes[_position('task.claims', label, classes)]}" if one else claim


def _class_weights(
    setting: str | Mapping[str, float], classes: Sequence[str], reserved: Rows
) -> np.ndarray:
    if isinstance(setting, str):
        counts = np.bincount(reserved.targets + 1, row_shares(reserved), len(classes) + 1)[1:]
        # One more of each keeps a class that the reserved rows lack from drowning the others.
        return 1 / (counts + 1)
    weights = np.ones(len(classes))
    for label, weight in setting.items():
        weights[_position("task.class_weights", label, classes)] = weight
    return weights
