"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from itgen.core.evaluated_loss import EvaluatedLoss


class Task(ABC):
    """What a network is trained on, what the bounds speak of, and what its outputs mean.

    Attributes:
        outputs: the width of the network's last layer.
        loss: the training loss, of (outputs, targets, reduction=).
        evaluated_loss: the bounded loss that is measured and certified.
    """

    kind: ClassVar[str]
    outputs: int
    loss: Callable[..., Tensor]
    evaluated_loss: EvaluatedLoss

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """A prediction for each row of outputs, encoded as the targets are."""

    @abstractmethod
    def original(self, predictions: np.ndarray) -> list[Any]:
        """Decoded predictions, as the user's data writes its targets."""

    def commonest_class_error(self, targets: np.ndarray) -> float | None:
        """The error of always predicting the commonest of these targets, if they are classes."""
        return None

    @abstractmethod
    def to_state(self) -> dict[str, Any]:
        """The plain values that `from_state` reads from a stored predictor."""

    @classmethod
    @abstractmethod
    def from_state(cls, stored: Mapping[str, Any]) -> "Task": ...
