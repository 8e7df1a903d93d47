"""The interface of a method. The class describes it, and an instance is one model in training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from torch import Tensor

from itgen.config.schema import Config
from itgen.data import Rows, Split
from itgen.methods.problem import Prepared, Problem
from itgen.tasks import Task, TaskFacts
from itgen.theory import Report

if TYPE_CHECKING:
    from itgen.lightning.loop import StepHooks

Shape = tuple[int, ...]
Stored = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Words:
    """How the terminal and the report speak of a method.

    Attributes:
        subject, short_subject: what its certificate is about; `{model}` is the task's word for it.
        evidence: what the certificate rests on, with places for `{n}` and its `{examples}`.
        condition, on_errors, on_curves: a further sentence for the conditions, and for the captions
            of the bars and of the curves.
    """

    label: str
    subject: str
    short_subject: str = "this model"
    evidence: str
    condition: str = ""
    on_errors: str = ""
    on_curves: str = ""


class Method(ABC):
    """Built from a config and a problem, trained, evaluated, and stored.

    Attributes:
        name, folder: in stored files; and of its part of a comparison.
        sections: those of the config that it reads.
        randomized: whether each prediction draws a model. Such a method also has a vote.
        needs_test_rows: whether its certificate rests on them, and not on the training rows.
        config: with every default filled in.
        parameters: the number of those that are trained.
        seen: the ids of the rows that a start or prior has learned from.
    """

    name: ClassVar[str]
    folder: ClassVar[str]
    sections: ClassVar[tuple[str, ...]]
    words: ClassVar[Words]
    randomized: ClassVar[bool] = False
    needs_test_rows: ClassVar[bool] = False
    config: Config
    parameters: int
    seen: np.ndarray = np.zeros(0, np.int64)

    @abstractmethod
    def __init__(self, config: Config, problem: Problem, *, device: str = "cpu") -> None:
        """Refuse here whatever can be refused before the first step."""

    @abstractmethod
    def train(self) -> None:
        """Take all the steps that are left."""

    @abstractmethod
    def evaluate(self) -> tuple[Report, dict[str, Any]]:
        """The bounds, and `test_error` with the method's own fields of the result."""

    @abstractmethod
    def store(self, split: Split) -> dict[str, Any]:
        """The certified predictor, as plain values and tensors."""

    @classmethod
    @abstractmethod
    def load(
        cls, stored: Stored, task: Task, shape: Shape, *, seed: int, factory: str | None, vote: bool
    ) -> Callable[[Tensor], Tensor]:
        """From features to decoded predictions. Any draws come from torch's global generator."""

    def memorized(self) -> list[tuple[int, float]]:
        """Positions in the training rows with the nats held of each, the most first, if known."""
        return []

    @classmethod
    def sections_for(cls, config: Config) -> tuple[str, ...]:
        """`sections`, and any more that these settings make it read."""
        return cls.sections

    @classmethod
    def refusal(cls, task: TaskFacts) -> str | None:
        """Why the method does not apply to such a task, if it does not."""
        return None

    @classmethod
    def stored_factory(cls, stored: Stored) -> str | None:
        """The user's function that `load` needs, if any."""
        return None

    @classmethod
    def earlier_run(cls, config: Config) -> str | None:
        """The folder of the run that this one continues from, if any."""
        return None

    @classmethod
    def transfer(
        cls, config: Config, prepared: Prepared, path: str, stored: Stored, *, resumed: bool
    ) -> tuple[Config, Prepared]:
        """The settings and the rows that go with the predictor of `earlier_run`."""
        return config, prepared


class SteppedMethod(Method):
    """A method with a bound after every step, and a config section that bears its name.

    Attributes:
        command: the one that makes a single run.
    """

    command: ClassVar[str]

    @classmethod
    def resuming(cls, config: Config, problem: Problem) -> Self:
        """One whose module is about to load a checkpoint."""
        return cls(config, problem)

    @classmethod
    @abstractmethod
    def resolve(
        cls, config: Config, task: Task, shape: Shape, n: int, reserved: Rows | None = None
    ) -> Config:
        """`config` with its defaults filled in, from sizes and the reserved rows alone."""

    @classmethod
    @abstractmethod
    def default_grid(cls, config: Config, resolved: Callable[[], Config]) -> dict[str, list[Any]]:
        """What a sweep tries if it is given no grid."""

    @classmethod
    def start_share(cls, config: Config) -> float | None:
        """The share of the training rows that the start learns from; None if it never does."""
        return None

    @property
    @abstractmethod
    def module(self) -> "StepHooks":
        """The same training, for a Lightning Trainer."""

    @abstractmethod
    def advance(self, step: int) -> None:
        """Train until `step` steps have been taken in all."""

    @abstractmethod
    def information(self) -> Report:
        """The bounds that need no pass over the rows."""

    @abstractmethod
    def predict(self, features: Tensor) -> Tensor:
        """The decoded predictions of the certified predictor, as it is now."""

    @abstractmethod
    def template(self) -> tuple[Config, Any]:
        """Before any step: the config and the start that train the same way on other rows."""

    def checked_steps(self) -> list[int]:
        """The steps at which a study looks, the last one included."""
        own = getattr(self.config, self.name)
        every = max(1, own.evaluate_every)
        return [*range(every, own.steps, every), own.steps]

    def train(self) -> None:
        self.advance(self.checked_steps()[-1])
