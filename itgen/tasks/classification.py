"""One label of several: trained on the cross-entropy, and judged by the share of errors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from itgen.core.evaluated_loss import ZERO_ONE
from itgen.tasks.task import Task


class Classification(Task):
    kind = "classification"
    evaluated_loss = ZERO_ONE

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.outputs = tuple(classes), len(classes)
        # A label that the reserved rows never showed is -1: always an error, and no gradient.
        self.loss = functools.partial(F.cross_entropy, ignore_index=-1)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def original(self, predictions: np.ndarray) -> list[str]:
        return [self.classes[position] for position in predictions]

    def commonest_class_error(self, targets: np.ndarray) -> float:
        return 1 - int(np.unique(targets, return_counts=True)[1].max()) / len(targets)

    def to_state(self) -> dict[str, Any]:
        return {"classes": list(self.classes)}

    @classmethod
    def from_state(cls, stored: Mapping[str, Any]) -> "Classification":
        return cls(stored["classes"])
