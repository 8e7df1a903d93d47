"""One row for each bound of a run; every form of the table is made from these."""

import csv
import dataclasses
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from itgen._spreadsheets import as_cell
from itgen.report.reading import Finished
from itgen.report.text import visible
from itgen.runs.result import RunResult
from itgen.theory.bound import ESTIMATE_MEANING

NO_BOUND = "no_bound"


@dataclass(frozen=True, kw_only=True)
class BoundRow:
    """The fields are the columns of `bounds.csv`, and the keys in `bounds.json`.

    A certificate fills `certified_risk` and `delta`; any other bound fills `expected_gap` and
    `estimated_risk`. So no column holds both a guarantee and an estimate of the risk. A guess that
    is no bound fills `estimated_gap` and `estimated_risk`.
    """

    run: str
    method: str
    bound: str
    kind: str | None = None
    certified_risk: float | None = None
    delta: float | None = None
    expected_gap: float | None = None
    estimated_risk: float | None = None
    information_nats: float | None = None
    vacuous: bool | None = None
    n: int | None = None
    train_error: float | None = None
    test_error: float | None = None
    conditions: str | None = None
    unavailable: str | None = None
    data_sha256: str | None = None
    estimated_gap: float | None = None
    cap: float | None = None  # of a regression, whose risks and gaps are in the target's units


@dataclass(frozen=True, kw_only=True)
class ClaimRow:
    """The fields are the columns of `claims.csv`, and the keys of a claim in `bounds.json`."""

    run: str
    method: str
    claim: str
    at_least: float
    measured: float | None
    train: float | None
    n: int
    delta: float
    vacuous: bool


def claim_rows(run: Finished) -> Iterator[ClaimRow]:
    for name, claim in run.result.claims.items():
        figures = {key: x for key, x in vars(claim).items() if key != "at_most"}
        yield ClaimRow(run=run.label, method=run.result.method, claim=name, **figures)


def as_csv(kind: type[BoundRow | ClaimRow], rows: Sequence[Any]) -> bytes:
    def cell(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        return as_cell(visible(value)) if isinstance(value, str) else value

    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(kind))
    writer.writerows(map(cell, dataclasses.astuple(row)) for row in rows)
    return buffer.getvalue().encode()


def rows_of(run: Finished) -> Iterator[BoundRow]:
    result = run.result
    shared: dict[str, Any] = {"run": run.label, "method": result.method, "cap": result.task.cap}
    shared["data_sha256"] = result.data and result.data.sha256
    n = result.certified_rows if isinstance(result, RunResult) else result.n
    for name, bound in result.bounds.items():
        values: dict[str, Any] = {"n": n}
        if bound.kind == "certificate":
            values |= {"certified_risk": bound.risk, "delta": bound.delta}
        else:
            values |= {"expected_gap": bound.gap, "estimated_risk": bound.risk}
        # A run's errors are those of a classifier drawn from the posterior, not the vote's.
        prefix = "vote_" if name == "vote" else ""
        values |= {
            key: getattr(result, prefix + key, None) for key in ("train_error", "test_error")
        }
        yield BoundRow(
            bound=name,
            kind=bound.kind,
            information_nats=bound.information,
            vacuous=bool(bound.vacuous),
            conditions=bound.conditions,
            **shared | values,
        )
    for name, estimate in result.estimates.items():
        yield BoundRow(
            bound=name,
            kind=NO_BOUND,
            estimated_gap=estimate.gap,
            estimated_risk=estimate.risk,
            n=n,
            train_error=result.train_error,
            test_error=result.test_error,
            conditions=ESTIMATE_MEANING,
            **shared,
        )
    for name, reason in result.unavailable.items():
        yield BoundRow(bound=name, unavailable=reason, **shared)
