"""What a method learns from."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import TensorDataset

from itgen.core.examples import BatchedDataset
from itgen.core.groups import count_independent
from itgen.data import Rows, Split
from itgen.data.lazy import LazyRows
from itgen.models import Features
from itgen.tasks import Task, TaskFacts


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """A task and its rows, as the model reads them.

    Attributes:
        reserved: rows that no bound counts, which may therefore shape the settings.
        start: the model to continue from, which has seen none of these rows.
    """

    task: Task
    train: Rows
    test: Rows | None = None
    reserved: Rows | None = None
    start: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @property
    def n(self) -> int:
        return independent(self.train)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A split, with the task and the features that its reserved rows decided.

    Attributes:
        start, unseen: an earlier run's model, and the training and test rows that it never saw.
    """

    split: Split
    features: Features
    task: Task
    start: Any = None
    unseen: tuple[Rows, Rows] | None = None

    @functools.cached_property
    def reserved(self) -> Rows | None:
        rows = self.split.reserved
        mapped = self.features.transform(rows.inputs).numpy()
        targets = self.task.encode(rows.targets)
        return dataclasses.replace(rows, inputs=mapped, targets=targets) or None

    @functools.cached_property
    def problem(self) -> Problem:
        train, test = map(self._mapped, self.unseen or (self.split.train, self.split.test))
        return Problem(
            task=self.task, train=train, test=test or None, reserved=self.reserved, start=self.start
        )

    @functools.cached_property
    def facts(self) -> TaskFacts:
        return self.task.facts(self.split)

    def _mapped(self, rows: Rows) -> Rows:
        rows = dataclasses.replace(rows, targets=self.task.encode(rows.targets))
        # Embeddings are small, and too costly to look up at every step.
        if isinstance(rows.inputs, LazyRows) and self.features.backbone is None:
            return dataclasses.replace(rows, inputs=rows.inputs.map(self.features.transform))
        return dataclasses.replace(rows, inputs=self.features.transform(rows.inputs).numpy())


def independent(rows: Rows) -> int:
    """The number of examples: of groups, or else of rows. No setting may read any other count."""
    return count_independent(rows.groups, len(rows))


def as_dataset(rows: Rows) -> Any:
    dataset: Any = BatchedDataset(rows.inputs, rows.targets)
    if not isinstance(rows.inputs, LazyRows):
        dataset = TensorDataset(*map(torch.from_numpy, dataset.arrays))
    dataset.checked_for_repeats = True
    return dataset
