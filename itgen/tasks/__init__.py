"""What is predicted: one file for each kind of target, in one table."""

from collections.abc import Mapping
from typing import Any

from itgen.data import Split
from itgen.tasks.classification import Classification
from itgen.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Classification,)}


def task_for(split: Split) -> Task:
    return Classification(split.classes)


def load_task(stored: Mapping[str, Any]) -> Task:
    """The task of a stored predictor. One that names none classifies."""
    return TASKS[stored.get("task", Classification.kind)].from_state(stored)
