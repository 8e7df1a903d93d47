"""Moves each step's statistics from the device into the ledger, many steps at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from itgen.errors import InputError
from itgen.sgld.ledger import Ledger, Scope


def reads_are_free(device: torch.device) -> bool:
    """Whether the host can read a value on `device` without stalling it."""
    return device.type == "cpu"


@dataclass
class Row:
    """One step, as it is being written."""

    step: int
    ledger: Ledger
    values: dict[str, float] = field(default_factory=dict)
    indices: np.ndarray | None = None
    failures: list[str] = field(default_factory=list)

    def void(self, scope: Scope, reason: str, *, fatal: bool = False) -> None:
        self.ledger.void(scope, self.step, message := f"at step {self.step}, {reason}")
        self.failures += [message] * fatal


# Writes part of a row, from tensors that it holds and has not read yet.
Reader = Callable[[Row], None]


class Recorder:
    """Holds steps back, so that an accelerator never waits for the host on an ordinary one."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.pending: list[Sequence[Reader]] = []

    @property
    def steps(self) -> int:
        return self.ledger.steps + len(self.pending)

    def count(self, readers: Sequence[Reader], *, now: bool) -> None:
        """Count a step that is about to be applied. Read `now`, a fatal fault raises instead.

        To go on after that would be to skip a step because of the data, so the ledger is void
        from there.
        """
        if not now:
            self.pending.append(readers)
            return
        self.flush()
        row = self._read(readers)
        if row.failures:
            raise InputError(row.failures[0])
        self._append(row)

    def flush(self) -> Ledger:
        pending, self.pending, failures = self.pending, [], []
        for readers in pending:
            self._append(row := self._read(readers))
            failures += row.failures
        if failures:
            raise InputError(failures[0])
        return self.ledger

    def _read(self, readers: Sequence[Reader]) -> Row:
        row = Row(self.ledger.steps + 1, self.ledger)
        for reader in readers:
            reader(row)
        return row

    def _append(self, row: Row) -> None:
        if row.indices is not None:
            row.values["exposure_roots"] = self.ledger.expose(row.indices, row.values["precision"])
        self.ledger.append(row.values)
