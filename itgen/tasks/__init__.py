"""What is predicted: one file for each kind of target, in one table."""

from collections.abc import Mapping
from typing import Any

from itgen.config.task import TaskConfig
from itgen.data import Split
from itgen.tasks.classification import Classification
from itgen.tasks.regression import Regression
from itgen.tasks.task import Task, TaskFacts

__all__ = ["TASKS", "Task", "TaskFacts", "load_task", "task_for"]

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Classification, Regression)}


def task_for(split: Split, config: TaskConfig) -> Task:
    """Only the config and the reserved rows have a say."""
    return TASKS[split.kind].fit(config, split.classes, split.reserved)


def load_task(stored: Mapping[str, Any]) -> Task:
    """The task of a stored predictor. One that names none classifies."""
    return TASKS[stored.get("task", Classification.kind)].from_state(stored)
