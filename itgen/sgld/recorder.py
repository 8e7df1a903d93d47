"""Moves each step's statistics from the device into the ledger, many steps at a time."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from itgen.errors import InputError
from itgen.sgld.ledger import Ledger, Scope
from itgen.theory.subsampling import subsampled_kl_ceiling


def reads_are_free(device: torch.device) -> bool:
    """Whether the host can read a value on `device` without stalling it."""
    return device.type == "cpu"


@dataclass(frozen=True)
class Alarm:
    """A condition that has failed if the 0-dimensional tensor `raised` is true."""

    raised: Tensor
    scope: Scope
    reason: str
    fatal: bool = False


@dataclass
class Entry:
    """One step, with the values that are still on the device."""

    known: dict[str, float] = field(default_factory=dict)
    measured: dict[str, Tensor] = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)
    indices: np.ndarray | None = None
    # μ_i² = a·‖g_i‖²/b² for each example of the batch.
    squared_shifts: Tensor | None = None


class Recorder:
    """Holds entries back, so that an accelerator never waits for the host on an ordinary step."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.pending: list[Entry] = []

    @property
    def steps(self) -> int:
        return self.ledger.steps + len(self.pending)

    def flush(self) -> Ledger:
        entries, self.pending = self.pending, []
        failures = [failure for entry in entries for failure in self._record(entry)]
        if failures:
            raise InputError(failures[0])
        return self.ledger

    def refuse_if_fatal(self, entry: Entry) -> None:
        """Raise before the step is applied. To go on would be to skip it because of the data."""
        if failures := self._check(entry, self.steps + 1):
            raise InputError(failures[0])

    def _check(self, entry: Entry, step: int) -> list[str]:
        raised = [alarm for alarm in entry.alarms if alarm.raised]
        for alarm in raised:
            self.ledger.void(alarm.scope, step, f"at step {step}, {alarm.reason}")
        return [f"at step {step}, {alarm.reason}" for alarm in raised if alarm.fatal]

    def _record(self, entry: Entry) -> list[str]:
        values = torch.stack([value.double() for value in entry.measured.values()]).tolist()
        row = entry.known | dict(zip(entry.measured, values, strict=True))
        step, setup = self.ledger.steps + 1, self.ledger.setup
        if entry.indices is not None:
            row["exposure_roots"] = self.ledger.expose(entry.indices, row["precision"])
        if entry.squared_shifts is not None and setup is not None:
            shifts = entry.squared_shifts.cpu().numpy()
            row["weighted_examples"] = shifts.sum()
            if setup.sampling in ("poisson", "full"):
                q = setup.batch_size / setup.n
                row["subsampled_sum"] = subsampled_kl_ceiling(q, shifts).sum()
        failures = self._check(entry, step)
        self.ledger.append(row)
        return failures
