"""The interface of a task, and what a result records of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from itgen.config.task import TaskConfig
from itgen.core.claims import Claim
from itgen.core.evaluated_loss import EvaluatedLoss
from itgen.core.groups import Grouping
from itgen.data import Rows, Split
from itgen.errors import check_number
from itgen.theory.bound import format_measure


@dataclass(frozen=True, kw_only=True)
class TaskFacts:
    """What the errors of a result are about. The defaults describe one that names no task.

    Attributes:
        grouped: whether an example is a group of rows.
        claims: the names of those beside the error.
        class_weights: in training, relative to the largest.
        cap: for regression, what each absolute error is capped at. All errors are then in the
            target's units; without a cap they are shares of the examples.
        constant: for regression, the median target of the reserved rows.
        constant_train_error, constant_test_error: those of always predicting it.
    """

    kind: str = "classification"
    grouped: bool = False
    claims: tuple[str, ...] = ()
    class_weights: Mapping[str, float] | None = None
    cap: float | None = None
    constant: float | None = None
    constant_train_error: float | None = None
    constant_test_error: float | None = None

    def __post_init__(self) -> None:
        if self.cap is not None:
            check_number("the cap", self.cap, above=0)

    @property
    def worst(self) -> float:
        """The largest error there can be."""
        return self.cap or 1.0

    @property
    def unit(self) -> str:
        """What the sizes count."""
        return "groups" if self.grouped else "rows"

    @property
    def an_error(self) -> str:
        capped = f"a mean absolute error, with each error capped at {self.worst:,.15g},"
        return "an error" if self.cap is None else capped

    @property
    def on_constant(self) -> str:
        """For a regression, how well one does without a model."""
        if self.constant is None:
            return ""
        tested = self.constant_test_error is not None
        error = self.constant_test_error if tested else self.constant_train_error
        return (
            f"Always predicting {format_measure(self.constant)} has a capped error of "
            f"{format_measure(error)} on the {'test' if tested else 'training'} {self.unit}."
        )

    @property
    def new_examples(self) -> str:
        return "a new group's rows, on average over groups" if self.grouped else "new examples"


class Task(ABC):
    """What a network is trained on, what the bounds speak of, and what its outputs mean.

    Attributes:
        outputs: the width of the network's last layer.
        loss: the training loss, of (outputs, targets, reduction=).
        evaluated_loss: the bounded loss that is measured and certified.
        counts_errors: whether that loss is always 0 or 1.
        claims: what is certified beside it.
        class_weights: for training, relative to the largest.
    """

    kind: ClassVar[str]
    counts_errors: ClassVar[bool]
    outputs: int
    loss: Callable[..., Tensor]
    evaluated_loss: EvaluatedLoss
    claims: tuple[Claim, ...] = ()
    class_weights: tuple[float, ...] | None = None

    @classmethod
    @abstractmethod
    def fit(cls, config: TaskConfig, classes: Sequence[str], reserved: Rows) -> "Task":
        """The task that the config asks for, with what it leaves open taken from `reserved`."""

    def encode(self, targets: np.ndarray) -> np.ndarray:
        """A split's targets, as both losses take them."""
        return targets

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """A prediction for each row of outputs, in the form of a split's targets."""

    @abstractmethod
    def original(self, predictions: np.ndarray) -> list[Any]:
        """Decoded predictions, as the user's data writes its targets."""

    @abstractmethod
    def facts(self, split: Split) -> TaskFacts: ...

    def commonest_class_error(self, rows: Rows) -> float | None:
        """The error of always predicting these rows' commonest class, if they have classes."""
        return None

    @abstractmethod
    def to_state(self) -> dict[str, Any]:
        """The plain values that `from_state` reads from a stored predictor."""

    @classmethod
    @abstractmethod
    def from_state(cls, stored: Mapping[str, Any]) -> "Task": ...


def row_shares(rows: Rows) -> np.ndarray:
    """Each row's part of its example, which is the row itself or its group."""
    grouping = Grouping.of(rows.groups, len(rows))
    return np.ones(len(rows)) if grouping is None else grouping.shares()
