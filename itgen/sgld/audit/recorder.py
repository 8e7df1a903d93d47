"""Moves each step's statistics from the device into the ledger, many steps at a time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from itgen.errors import InputError
from itgen.sgld.audit.ledger import Ledger, Scope

# Steps that wait hold a few numbers for each example of their batches.
_MOST_EXAMPLES_HELD = 2**21


def reads_are_free(device: torch.device) -> bool:
    """Whether the host can read a value on `device` without stalling it."""
    return device.type == "cpu"


@dataclass
class Entry:
    """One step, as it is being written."""

    step: int
    ledger: Ledger
    values: dict[str, float] = field(default_factory=dict)
    indices: np.ndarray | None = None
    # For `Ledger.add`, by name: the values, and the examples that they belong to.
    sums: dict[str, tuple[np.ndarray, np.ndarray | None]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def void(self, scope: Scope, reason: str, *, fatal: bool = False) -> None:
        self.ledger.void(scope, self.step, message := f"at step {self.step}, {reason}")
        self.failures += [message] * fatal


class Reader(Protocol):
    """Writes part of a row, from tensors that it holds and has not read yet."""

    def __call__(self, entry: Entry, /) -> None: ...

    def is_fatal(self) -> bool:
        """Whether it would stop the run; far quicker to tell than its row is to write."""


class Recorder:
    """Holds steps back: an accelerator need not wait, and a CPU writes many rows faster at once.

    Ctrl-C may come at any line. So a step waits with its number, and leaves only after its row.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.pending: deque[tuple[int, Sequence[Reader]]] = deque()

    @property
    def steps(self) -> int:
        return self.pending[-1][0] if self.pending else self.ledger.steps

    @property
    def is_full(self) -> bool:
        setup = self.ledger.setup
        return setup is not None and len(self.pending) * setup.batch_size > _MOST_EXAMPLES_HELD

    def count(self, readers: Sequence[Reader], *, check_now: bool) -> None:
        """Count a step that is about to be applied. With `check_now`, a fatal fault raises instead.

        To go on after that would be to skip a step because of the data, so the ledger is void
        from there.
        """
        if check_now and any(reader.is_fatal() for reader in readers):
            self.flush()
            raise InputError(self._read(readers).failures[0])
        self.pending.append((self.steps + 1, readers))

    def flush(self) -> Ledger:
        failures = []
        while self.pending:
            step, readers = self.pending[0]
            if step > self.ledger.steps:
                self._append(row := self._read(readers))
                failures += row.failures
            self.pending.popleft()
        if failures:
            raise InputError(failures[0])
        return self.ledger

    def _read(self, readers: Sequence[Reader]) -> Entry:
        row = Entry(self.ledger.steps + 1, self.ledger)
        for reader in readers:
            reader(row)
        return row

    def _append(self, row: Entry) -> None:
        if row.indices is not None:
            row.values["exposure_roots"] = self.ledger.expose(row.indices, row.values["precision"])
        for name, (values, at) in row.sums.items():
            self.ledger.add(name, row.step, values, at)
        self.ledger.append(row.values)
