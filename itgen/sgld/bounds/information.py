"""Bounds on I(S;W), step by step, from the ledger. NaN marks a bound whose conditions fail."""

from dataclasses import dataclass

import numpy as np

from itgen.sgld.audit.ledger import Ledger, Setup
from itgen.sgld.bounds.records import RECORDS, BoundRecord, Columns


def _increments(record: BoundRecord, rows: Columns, ledger: Ledger) -> np.ndarray:
    if record.unmet_need(ledger.setup):
        return np.full(len(rows["step"]), np.nan)
    covered = ledger.covers("all", rows["step"]) * ledger.covers(record.scope, rows["step"])
    # A step without noise has an infinite precision; it is voided, whatever comes out here.
    with np.errstate(invalid="ignore", over="ignore"):
        return record.increment(rows, ledger) * covered


def unit_gaps(rows: Columns, totals: Columns, setup: Setup | None, n: int) -> dict[str, np.ndarray]:
    """Each bound on the expected gap, for a sub-Gaussian constant of 1."""
    gaps = {}
    for record in RECORDS:
        gap = np.sqrt(2 * np.maximum(totals[record.name], 0) / n)
        gaps[record.name] = 2 * gap if record.conditional else gap
        if record.unit_gap is not None and setup is not None:
            direct = record.unit_gap(rows, setup)
            gaps[record.name] = np.where(np.isnan(totals[record.name]), np.nan, direct)
    return gaps


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps: their ledger rows, and each bound's increments and running totals."""

    rows: Columns
    increments: Columns
    totals: Columns


class Tally:
    """Running totals over a ledger that grows, at a cost that does not grow with it."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # One value, so that Ctrl-C cannot leave the steps ahead of their totals.
        self._carry = (0, {record.name: 0.0 for record in RECORDS})

    @property
    def steps(self) -> int:
        return self._carry[0]

    @property
    def totals(self) -> dict[str, float]:
        return self._carry[1]

    def why_unavailable(self, record: BoundRecord) -> str | None:
        ledger = self.ledger
        reason = ledger.why_void("all") or record.unmet_need(ledger.setup)
        reason = reason or ledger.why_void(record.scope)
        return reason or (record.unmeasured(ledger) if np.isnan(self.totals[record.name]) else None)

    def advance(self) -> Stretch:
        """The steps since the last call."""
        rows = self.ledger.columns(self.steps)
        terms = {record.name: _increments(record, rows, self.ledger) for record in RECORDS}
        # Summing on from the carry gives the same bits however the steps are grouped.
        sums = {name: np.cumsum(np.append(self.totals[name], terms[name])) for name in terms}
        self._carry = (self.ledger.steps, {name: float(total[-1]) for name, total in sums.items()})
        return Stretch(rows, terms, {name: total[1:] for name, total in sums.items()})
