"""A run's curves in float64. TensorBoard rounds and thins its copy, so results come from here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

Columns = dict[str, np.ndarray]


class Table:
    """Named columns over a `step` column. A value that a row lacks is NaN."""

    def __init__(self) -> None:
        self._parts: list[Columns] = []

    def extend(self, rows: Mapping[str, Any]) -> Columns:
        part = {k: np.atleast_1d(np.asarray(v, dtype=np.float64)) for k, v in rows.items()}
        if len(part["step"]):
            self._parts.append(part)
        return part

    @property
    def last_step(self) -> int:
        return int(self._parts[-1]["step"][-1]) if self._parts else 0

    def columns(self) -> Columns:
        names = dict.fromkeys(["step", *(name for part in self._parts for name in part)])
        joined = {
            name: np.concatenate(
                [np.zeros(0), *(p.get(name, np.full(len(p["step"]), np.nan)) for p in self._parts)]
            )
            for name in names
        }
        self._parts = [joined] if len(joined["step"]) else []
        return joined


class History:
    """Every step, every evaluation, and the quantiles behind each histogram."""

    def __init__(self) -> None:
        self.steps = Table()
        self.evaluations = Table()
        self.histograms: list[tuple[int, str, torch.Tensor]] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": {k: torch.tensor(v) for k, v in self.steps.columns().items()},
            "evaluations": {k: torch.tensor(v) for k, v in self.evaluations.columns().items()},
            "histograms": list(self.histograms),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "History":
        history = cls()
        history.steps.extend({k: v.cpu().numpy() for k, v in state["steps"].items()})
        history.evaluations.extend({k: v.cpu().numpy() for k, v in state["evaluations"].items()})
        history.histograms = list(state["histograms"])
        return history
